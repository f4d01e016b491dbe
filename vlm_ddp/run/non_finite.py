"""Find the rows behind a loss or a gradient that is not finite."""

from collections.abc import Callable
from typing import Any

import torch

from vlm_ddp.inputs import check
from vlm_ddp.inputs.micro_batch import Request
from vlm_ddp.parallel import sharding
from vlm_ddp.parallel.ranks import Ranks
from vlm_ddp.util.errors import RunFailed


class NotFinite(Exception):
    """Raised on all ranks at once, each with what it was asked to load for that step."""

    def __init__(self, step: int, request: Request) -> None:
        self.step, self.request = step, request


def culprits(
    error: NotFinite, model: Any, loss: Callable[..., torch.Tensor], collator: Any, ranks: Ranks
) -> list[int]:
    """Run the step's examples one at a time. All ranks run all, as a sharded model needs."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    examples = [n for numbers in ranks.gather(error.request.numbers.tolist()) for n in numbers]
    found = []
    for number in examples:
        for batch in collator[error.request.only([number])].batches:
            with torch.set_grad_enabled(not ranks.sharded), ranks.autocast():
                values = [model(batch.to(ranks.device), loss)]
            if not ranks.sharded:  # FSDP has no backward pass that leaves `.grad` alone
                values += torch.autograd.grad(values[0], trained, allow_unused=True)
            if ranks.any(not all(value.isfinite().all() for value in values if value is not None)):
                found.append(number)
    sharding.release(model)

    if not found or len(found) == len(examples) > 1:
        rows = dict.fromkeys(collator.examples.where(number) for number in examples)
        raise RunFailed(
            f"the loss or gradient norm of step {error.step} is not finite, and no single row is "
            "the cause. No weight or checkpoint took it in. Resume with a lower --lr, or with "
            f"--precision bf16 or fp32. The step had {'; '.join(list(rows)[: check.LISTED])}"
        )
    return found


def refuse(error: NotFinite, rows: list[str]) -> RunFailed:
    return RunFailed(
        f"the loss or gradient of step {error.step} is not finite, for {'; '.join(rows)}. No weight "
        "or checkpoint took it in. Resume with --skip-bad-rows to get past such rows, or with "
        "--precision bf16 or fp32"
    )
