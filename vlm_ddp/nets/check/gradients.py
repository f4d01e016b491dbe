"""Does a level of sharing, with some speed-ups, give the loss and the gradients of the reference?

The reference is the same code with nothing shared and no speed-up, one example at a time. So an
edit is on both sides.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlm_ddp.inputs import MicroBatch
from vlm_ddp.nets import changes
from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.changes import Change
from vlm_ddp.nets.check import widening
from vlm_ddp.nets.sharing import towers
from vlm_ddp.nets.speed import compiling
from vlm_ddp.parallel import layers, sharding
from vlm_ddp.util.errors import UserError, is_out_of_memory, named

# The largest error of the gradient, relative to its norm.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.15, torch.bfloat16: 0.15}
WITH_TF32 = 0.03  # also for a widened model, whose gradients FSDP still rounds to 16 bits


class Way(NamedTuple):
    level: str
    one_at_a_time: bool = False
    speed_ups: Collection[str] = ()
    is_reference: bool = False  # its pixels are the processor's floats, not bytes


@dataclass
class Result:
    loss: float
    gradients: dict[str, Tensor]  # of the weights that got one

    @cached_property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.loss) and np.isfinite(self.norm))

    @cached_property
    def norm(self) -> float:
        return sharding.norm(list(self.gradients.values())).item() if self.gradients else 0.0


class Errors(NamedTuple):
    loss: float
    gradients: float

    def within(self, limit: float) -> bool:
        return self.loss <= limit and self.gradients <= limit


@dataclass
class Comparison:
    model: Backbone
    plain: Way
    batches: Callable[[Way], list[MicroBatch]]
    loss: Callable[[Any, MicroBatch], Tensor]  # summed over a micro-batch
    leaks: Callable[[], bool]  # at the level `prefix`
    any_rank: Callable[[bool], bool]

    @cached_property
    def reference(self) -> Result:
        return self.run(self.plain)

    @cached_property
    def wide_reference(self) -> Result:
        return self.run(self.plain, wide=True)

    def compare(self, way: Way) -> tuple[str, str]:
        """(what is wrong, or else how close it is). All ranks agree on whether anything is."""
        try:
            fault, closeness = self.judge(way)
        except UserError as error:
            fault, closeness = str(error), ""
        except Exception as error:  # whatever a model does that this way didn't expect
            if is_out_of_memory(error):
                raise
            fault, closeness = f"it raises {named(error).rstrip('.')}", ""
        if self.any_rank(bool(fault)):
            return fault or "it fails on another rank", ""
        return "", closeness

    def judge(self, way: Way) -> tuple[str, str]:
        errors = errors_between(self.reference, self.run(way))
        if way.level == "prefix" and self.leaks():
            return "a sequence reads its neighbour in the row", ""
        if not self.reference.is_finite:
            return "", "unchecked, since the plain loss or gradient is not finite"

        limit = tolerance(self.model)
        if errors.within(limit):
            return "", closeness(errors)
        if self.model.dtype != torch.float32:
            # How far rounding alone moves this model's gradients. Two roundings differ by more.
            rounding = distance(self.wide_reference, self.reference)
            if errors.within(limit + 3 * rounding):
                in_float32 = errors_between(self.wide_reference, self.run(way, wide=True))
                if in_float32.within(WITH_TF32):
                    return "", f"{closeness(in_float32)} in float32, since 16 bits round too much"
        return (
            f"the loss is off by {errors.loss:.1e} and the gradients by {errors.gradients:.1e}",
            "",
        )

    def run(self, way: Way, wide: bool = False) -> Result:
        model = self.model
        names = set(way.speed_ups)
        if wide:
            names -= {towers.CACHE, compiling.NAME}  # they are made for one precision
        set_up(model, way.level, names)
        model.zero_grad()
        batches = self.batches(way)
        count = sum(batch.count for batch in batches)
        total = 0.0
        for_this_run = []
        if wide:
            for_this_run = widening.changes(model)
        elif model.prefix and way.is_reference:  # training keeps no activations of the prefix
            for layer in layers.find(model.part("language")):
                recomputed = partial(layers.recomputed, layer.forward)
                for_this_run.append(Change(layer, "forward", recomputed))
        with changes.made(for_this_run):
            for batch in batches:
                with repeatable(model):
                    loss = model(batch.to(model.device), self.loss) / max(count, 1)
                if loss.requires_grad:  # not for text alone, if only the vision side trains
                    loss.backward()
                total += loss.item()
                sharding.release(model)  # without a backward pass, FSDP would keep gathered copies
        weights = model.named_weights()
        gradients = {name: weight.grad for name, weight in weights if weight.grad is not None}
        model.zero_grad()
        return Result(total, gradients)


def set_up(model: Backbone, level: str, speed_ups: Collection[str] = ()) -> None:
    for speed_up in model.speed_ups:
        speed_up.turn(speed_up.name in speed_ups)
    model.set_level(level)


@contextmanager
def repeatable(model: Backbone) -> Iterator[None]:
    """In the model's precision, and with the same random numbers each time, for a random edit."""
    device = model.device
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.autocast(device.type, model.dtype, enabled=model.dtype != torch.float32),
    ):
        yield


def tolerance(model: Backbone) -> float:
    if model.device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32:
        return max(TOLERANCE[model.dtype], WITH_TF32)
    return TOLERANCE[model.dtype]


def closeness(errors: Errors) -> str:
    return f"loss within {errors.loss:.0e} and gradients within {errors.gradients:.0e} of plain"


def errors_between(plain: Result, ours: Result) -> Errors:
    return Errors(abs(ours.loss - plain.loss) / max(abs(plain.loss), 1.0), distance(plain, ours))


def distance(plain: Result, ours: Result) -> float:
    """The norm of the gradients' difference, relative to that of the plain gradients."""
    if not plain.gradients:
        return 0.0
    squares = []
    for name, gradient in plain.gradients.items():  # one at a time, to keep no third copy
        expected = sharding.local(gradient).float()
        found = sharding.local(ours.gradients[name]) if name in ours.gradients else 0
        squares.append((expected - found).square_().sum())
    error = sharding.total(list(plain.gradients.values()), squares).sqrt().item()
    return error / max(plain.norm, 1e-12)
