"""Why updates fail: the rows behind a loss that is not finite, or a run that learns nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from vlm_ddp.dataset import Examples
from vlm_ddp.inputs import MicroBatch, check
from vlm_ddp.nets import Backbone
from vlm_ddp.parallel import Ranks, machine, sharding
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import RunFailed

UNHARMED = "No weight or checkpoint took it in."


class Task(Protocol):
    why_no_gradient: str

    def loss(self, model: Any, batch: MicroBatch) -> dict[str, Tensor]: ...

    def rollout(
        self, model: Any, batches: list[MicroBatch], ranks: Ranks
    ) -> tuple[list[MicroBatch], dict[str, float]]: ...


class Collator(Protocol):
    examples: Examples

    def __getitem__(self, step: tuple[int, list[int]]) -> list[MicroBatch]: ...

    def with_dummies(self, batches: list[MicroBatch], count: int) -> list[MicroBatch]: ...


class NotFinite(Exception):
    """Raised on all ranks at once, each with its own examples of that step."""

    def __init__(self, step: int, epoch: int, indices: list[int]) -> None:
        self.step = step
        self.epoch = epoch
        self.indices = indices


class NoUpdates(Exception):
    """Raised on all ranks at once, after `steps` in a row that changed no weight."""

    def __init__(self, steps: int, overflowed: bool, bad_row: str) -> None:
        self.steps = steps
        self.overflowed = overflowed
        self.bad_row = bad_row  # one of them, if every row was skipped


@contextmanager
def naming_the_cause(
    model: Backbone, task: Task, collator: Collator, ranks: Ranks
) -> Iterator[None]:
    """End a run whose loss was not finite, or that makes no update, with a message on why."""
    try:
        yield
    except NotFinite as error:
        what = f"step {error.step}"
        bad = culprits(what, error.epoch, error.indices, model, task, collator, ranks)
        rows = "; ".join(collator.examples.where(index) for index in bad)
        raise RunFailed(
            f"the loss or gradient of {what} is not finite, for {rows}. {UNHARMED} Resume with "
            f"--skip-bad-rows to get past such rows{or_wider(ranks)}"
        ) from None
    except NoUpdates as error:
        if error.overflowed:
            cause = f"the gradients overflow in fp16. Resume with {wider_precision(ranks)}"
        elif error.bad_row:
            cause = f"every row was skipped, such as {error.bad_row}"
        else:
            cause = task.why_no_gradient
        steps = "the only step" if error.steps == 1 else f"{error.steps} steps in a row"
        raise RunFailed(f"no weight has changed in {steps}, since {cause}") from None


def wider_precision(ranks: Ranks) -> str:
    if ranks.dtype == torch.float16 and machine.has_bf16(ranks.device):
        return "--precision bf16"
    return "--precision fp32"


def or_wider(ranks: Ranks) -> str:
    return "" if ranks.dtype == torch.float32 else f", or with {wider_precision(ranks)}"


def without_culprits(
    batches: list[MicroBatch], model: Backbone, task: Task, collator: Collator, ranks: Ranks
) -> list[MicroBatch]:
    """The same step again, without the rows that spoilt it."""
    epoch = batches[0].epoch
    indices = [index for batch in batches for index in batch.indices]
    bad = culprits("a step", epoch, indices, model, task, collator, ranks)
    rows = "; ".join(collator.examples.where(index) for index in bad)
    log.info(f"Skipping {rows}: the loss or its gradient is not finite.")
    good = [index for index in indices if index not in bad]
    again, _ = task.rollout(model, collator[epoch, good], ranks)
    again[0].stats["skipped"] += batches[0].stats["skipped"] + len(indices) - len(good)
    return collator.with_dummies(again, ranks.max(len(again))) if ranks.sharded else again


def culprits(
    what: str,
    epoch: int,
    indices: list[int],
    model: Backbone,
    task: Task,
    collator: Collator,
    ranks: Ranks,
) -> list[int]:
    """Run the step's examples one at a time. All ranks run all, as a sharded model needs."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    everyones = [index for of_rank in ranks.gather(indices) for index in of_rank]
    found = []
    for index in everyones:
        batches, _ = task.rollout(model, collator[epoch, [index]], ranks)
        values = []
        for batch in batches:
            with torch.set_grad_enabled(not ranks.sharded), ranks.autocast():
                values.append(model(batch.to(ranks.device), task.loss)["loss"])
            if not ranks.sharded:  # FSDP has no backward pass that leaves `.grad` alone
                values += torch.autograd.grad(values[-1], trained, allow_unused=True)
        finite = all(value.isfinite().all() for value in values if value is not None)
        if ranks.any(not finite):
            found.append(index)
    sharding.release(model)

    if not found or len(found) == len(everyones) > 1:
        rows = list(dict.fromkeys(collator.examples.where(index) for index in everyones))
        raise RunFailed(
            f"the loss or gradient norm of {what} is not finite, and no single row is the cause. "
            f"{UNHARMED} Resume with a lower --lr{or_wider(ranks)}. The step had "
            f"{'; '.join(rows[: check.LISTED])}"
        )
    return found
