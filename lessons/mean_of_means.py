"""Averaging per-rank means. Rank 0 has 2 answer tokens and rank 1 has 40: each token should count the same."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

from lessons.common import on_two_ranks, show


def lesson(rank: int) -> None:
    torch.manual_seed(0)
    model, inputs, targets = (
        torch.nn.Linear(8, 5, bias=False),
        torch.randn(42, 8),
        torch.randint(5, (42,)),
    )
    (true,) = torch.autograd.grad(
        F.cross_entropy(model(inputs), targets), model.weight
    )  # one process, all 42 tokens
    parallel, own = DDP(model), (slice(0, 2), slice(2, 42))[rank]

    def error(loss: torch.Tensor) -> float:
        model.zero_grad()
        loss.backward()  # DDP averages the two ranks' gradients
        assert model.weight.grad is not None
        return round(float((model.weight.grad - true).norm() / true.norm()), 5)

    wrong = error(F.cross_entropy(parallel(inputs[own]), targets[own]))  # a mean on each rank

    count = torch.tensor(len(targets[own]))
    dist.all_reduce(count)
    right = error(F.cross_entropy(parallel(inputs[own]), targets[own], reduction="sum") * 2 / count)

    moral = (
        "Sum on each rank, and divide by the count over all ranks. See train_step in train_ddp.py."
    )
    show({"the gradient's error, relative to its size": (wrong, right)}, moral)


if __name__ == "__main__":
    on_two_ranks(lesson)
