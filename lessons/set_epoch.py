"""A forgotten `set_epoch`. This is rank 0 of 4, over 10 epochs of 100 examples."""

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lessons.common import show


def batches(calls_set_epoch: bool) -> list[tuple[int, ...]]:
    dataset = TensorDataset(torch.arange(100))
    sampler: DistributedSampler = DistributedSampler(dataset, num_replicas=4, rank=0, shuffle=True)
    seen = []
    for epoch in range(10):
        if calls_set_epoch:
            sampler.set_epoch(
                epoch
            )  # the shuffle is seeded with seed + epoch, so that all ranks agree on it
        seen += [
            tuple(batch.tolist()) for (batch,) in DataLoader(dataset, batch_size=5, sampler=sampler)
        ]
    return seen


if __name__ == "__main__":
    wrong, right = batches(False), batches(True)
    rows: dict[str, tuple[float, float]] = {
        "different batches among the 50": (len(set(wrong)), len(set(right))),
        "examples that this rank ever sees": (len(set().union(*wrong)), len(set().union(*right))),
    }
    show(rows, "Call set_epoch before each epoch. See loop in train_ddp.py.")
