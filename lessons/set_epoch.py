"""A forgotten `set_epoch`. This is rank 0 of 4, over 10 epochs of 100 examples."""

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lessons.common import show


def batches(calls_set_epoch: bool) -> list[tuple[int, ...]]:
    dataset = TensorDataset(torch.arange(100))
    sampler: DistributedSampler = DistributedSampler(dataset, num_replicas=4, rank=0, shuffle=True)
    loader = DataLoader(dataset, batch_size=5, sampler=sampler)
    seen = []
    for epoch in range(10):
        if calls_set_epoch:
            # The shuffle is seeded with seed + epoch, so that all ranks agree on it.
            sampler.set_epoch(epoch)
        for (batch,) in loader:
            seen.append(tuple(batch.tolist()))
    return seen


def count_examples(seen: list[tuple[int, ...]]) -> int:
    return len({example for batch in seen for example in batch})


if __name__ == "__main__":
    wrong = batches(calls_set_epoch=False)
    right = batches(calls_set_epoch=True)
    rows: dict[str, tuple[float, float]] = {
        "different batches among the 50": (len(set(wrong)), len(set(right))),
        "examples that this rank ever sees": (count_examples(wrong), count_examples(right)),
    }
    show(rows, "Call set_epoch before each epoch, as train_ddp.py does.")
