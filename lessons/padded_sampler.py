"""A padded validation sampler.

The model gets 1 of 7 examples right, and two ranks share the work.
"""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, TensorDataset

from lessons.common import on_two_ranks, show

CORRECT = torch.tensor([1, 0, 0, 0, 0, 0, 0])


def validate(indices: Iterable[int]) -> tuple[int, float]:
    """Score this rank's examples. Returns the count and the accuracy over all ranks."""
    scores = CORRECT[list(indices)]
    totals = torch.tensor([len(scores), scores.sum()])
    dist.all_reduce(totals)
    count, correct = totals.tolist()
    return count, correct / count


def lesson(rank: int) -> None:
    # Wrong: DistributedSampler repeats the first example, so that both ranks get 4.
    sampler: DistributedSampler = DistributedSampler(TensorDataset(CORRECT), shuffle=False)
    wrong_count, wrong_accuracy = validate(sampler)

    # Right: one rank gets 4 examples, and the other 3.
    indices = torch.arange(7).tensor_split(2)[rank]
    right_count, right_accuracy = validate(indices.tolist())

    rows: dict[str, tuple[float, float]] = {
        "examples scored": (wrong_count, right_count),
        "accuracy": (wrong_accuracy, right_accuracy),
    }
    show(rows, "Let ranks score unequal numbers of examples, as the sampler in data.py does.")


if __name__ == "__main__":
    on_two_ranks(lesson)
