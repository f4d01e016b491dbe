"""Accumulation without `no_sync`. One step of 8 passes: the gradient is the same, and the traffic is not."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP

from lessons.common import on_two_ranks, show


def step(rank: int, uses_no_sync: bool) -> tuple[float, float]:
    torch.manual_seed(0)
    model, sent = torch.nn.Linear(500, 500, bias=False), []

    def counted(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        sent.append(bucket.buffer().nbytes)
        return allreduce_hook(state, bucket)

    parallel = DDP(model)
    parallel.register_comm_hook(None, counted)
    for number, batch in enumerate(torch.randn(2, 8, 4, 500)[rank]):
        with parallel.no_sync() if uses_no_sync and number < 7 else nullcontext():
            parallel(batch).square().mean().backward()
    assert model.weight.grad is not None
    return sum(sent) / 1e6, float(model.weight.grad.norm())


def lesson(rank: int) -> None:
    wrong, right = step(rank, uses_no_sync=False), step(rank, uses_no_sync=True)
    moral = "Exchange gradients once, in the last pass. See train_step in train_ddp.py."
    show(
        {
            "megabytes of gradients exchanged": (wrong[0], right[0]),
            "the gradient's norm": (wrong[1], right[1]),
        },
        moral,
    )


if __name__ == "__main__":
    on_two_ranks(lesson)
