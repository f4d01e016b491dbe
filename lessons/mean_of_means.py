"""Averaging per-rank means.

Rank 0 has 2 answer tokens and rank 1 has 40. Each token should count the same.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

from lessons.common import on_two_ranks, show


def lesson(rank: int) -> None:
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 5, bias=False)
    all_inputs = torch.randn(42, 8)
    all_targets = torch.randint(5, (42,))

    # The gradient that one process would get from all 42 tokens.
    true_loss = F.cross_entropy(model(all_inputs), all_targets)
    (true_gradient,) = torch.autograd.grad(true_loss, model.weight)

    ddp_model = DDP(model)
    tokens = slice(0, 2) if rank == 0 else slice(2, 42)
    inputs = all_inputs[tokens]
    targets = all_targets[tokens]

    def gradient_error(loss: torch.Tensor) -> float:
        model.zero_grad()
        loss.backward()  # DDP averages the two ranks' gradients
        assert model.weight.grad is not None
        error = (model.weight.grad - true_gradient).norm() / true_gradient.norm()
        return round(error.item(), 5)

    # Wrong: a mean on each rank, so 2 tokens weigh as much as 40.
    wrong = gradient_error(F.cross_entropy(ddp_model(inputs), targets))

    # Right: a sum over the global token count. The world size undoes DDP's average.
    token_count = torch.tensor(len(targets))
    dist.all_reduce(token_count)
    summed_loss = F.cross_entropy(ddp_model(inputs), targets, reduction="sum")
    right = gradient_error(summed_loss * dist.get_world_size() / token_count)

    moral = "Sum on each rank, and divide by the count over all ranks, as train_ddp.py does."
    show({"the gradient's relative error": (wrong, right)}, moral)


if __name__ == "__main__":
    on_two_ranks(lesson)
