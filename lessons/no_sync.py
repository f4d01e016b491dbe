"""Gradient accumulation without `no_sync`.

One step has 8 micro-batches. The gradient is the same either way, and the traffic is not.
"""

from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP

from lessons.common import on_two_ranks, show


def step(rank: int, uses_no_sync: bool) -> tuple[float, float]:
    """Returns the megabytes that were all-reduced, and the gradient's norm."""
    torch.manual_seed(0)
    model = torch.nn.Linear(500, 500, bias=False)
    bytes_sent = []

    def counting_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        bytes_sent.append(bucket.buffer().nbytes)
        return allreduce_hook(state, bucket)  # what DDP does without a hook

    ddp_model = DDP(model)
    ddp_model.register_comm_hook(None, counting_hook)
    micro_batches = torch.randn(2, 8, 4, 500)[rank]  # [micro-batches, examples, features]
    for index, micro_batch in enumerate(micro_batches):
        is_last = index == len(micro_batches) - 1
        skips_all_reduce = uses_no_sync and not is_last
        with ddp_model.no_sync() if skips_all_reduce else nullcontext():
            ddp_model(micro_batch).square().mean().backward()
    assert model.weight.grad is not None
    return sum(bytes_sent) / 1e6, model.weight.grad.norm().item()


def lesson(rank: int) -> None:
    wrong_megabytes, wrong_norm = step(rank, uses_no_sync=False)
    right_megabytes, right_norm = step(rank, uses_no_sync=True)
    rows = {
        "megabytes of gradients exchanged": (wrong_megabytes, right_megabytes),
        "the gradient's norm": (wrong_norm, right_norm),
    }
    show(rows, "All-reduce the gradients once, in the last micro-batch, as train_ddp.py does.")


if __name__ == "__main__":
    on_two_ranks(lesson)
