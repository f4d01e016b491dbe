"""A padded validation sampler. The model gets 1 of 7 examples right, and two ranks share the work."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, TensorDataset

from lessons.common import on_two_ranks, show

CORRECT = torch.tensor([1, 0, 0, 0, 0, 0, 0])


def validate(share: Iterable[int]) -> tuple[float, float]:
    own = CORRECT[list(share)]
    totals = torch.tensor([len(own), own.sum()])
    dist.all_reduce(totals)
    return float(totals[0]), float(totals[1] / totals[0])


def lesson(rank: int) -> None:
    wrong = validate(
        DistributedSampler(TensorDataset(CORRECT), shuffle=False)
    )  # it repeats examples to even out
    right = validate(torch.arange(7).tensor_split(2)[rank].tolist())  # shares of 4 and 3
    moral = "Let the shares be unequal. See GroupedSampler in data.py."
    show({"examples scored": (wrong[0], right[0]), "accuracy": (wrong[1], right[1])}, moral)


if __name__ == "__main__":
    on_two_ranks(lesson)
