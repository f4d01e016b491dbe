"""The check at the start: a level must give the loss and the gradients of the plain computation.

That is the model's own `forward` on the processor's tensors, one example at a time.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from vlm_ddp.dataset import Examples
from vlm_ddp.inputs import Encoded, MicroBatch, PromptEncoder, check_sample, micro_batch, packing
from vlm_ddp.nets import feature_cache, image_features
from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.families import LEVELS
from vlm_ddp.nets.model_files import HEAD
from vlm_ddp.parallel import sharding
from vlm_ddp.util.errors import UserError, first_line, is_out_of_memory

# The largest error of the gradient, relative to its norm. Rounding alone stays well below it.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.15, torch.bfloat16: 0.15}
WITH_TF32 = 0.03
type Loss = Callable[[Any, MicroBatch], Tensor]


@dataclass
class Result:
    loss: float
    gradients: dict[str, Tensor]  # of the weights that got one

    @cached_property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.loss) and np.isfinite(distance(self, Result(0, {}))))


@dataclass
class Check:
    model: Backbone
    encoder: PromptEncoder
    loss: Loss  # summed over a micro-batch
    autocast: Callable[[], AbstractContextManager[Any]]
    any_rank: Callable[[bool], bool]
    batch_size: int  # with the next two as in training, so that it takes a step's memory at most
    pack_tokens: int
    pack_images: int

    def choose(self, examples: Examples, wanted: str) -> dict[str, Any]:
        """Find the highest level that is exact. The result is for `Backbone.use`."""
        model, was_training = self.model, self.model.training
        levels = allowed_levels(model, wanted)
        report = []
        model.eval()  # no dropout
        forget = remember_tower(model)
        try:
            chunk = check_sample.choose(examples, self.encoder, not model.family.tested)
            plain = self.plain(chunk)
            for level in levels:
                fault, closeness = self.compare(level, chunk, plain)
                if not fault:
                    report.append(f"Sharing: {level}, {closeness}.")
                    break
                if wanted != "auto" and level != "none":
                    raise UserError(
                        f"--sharing {level} is not exact for this model: {fault}. "
                        "Leave the flag out"
                    )
                report.append(f"Sharing: {level} is not exact for this model: {fault}.")
        finally:
            forget()
            model.zero_grad()
            sharding.release(model)
            model.train(was_training)
        if fault:  # even padding changes its results
            report.append("Sharing: none, with one example in each micro-batch.")

        unused = never_used(model, plain)
        if unused:
            report.append(
                f"{len(unused)} tensors get no gradient and stay frozen, such as {unused[0]}."
            )
        return {
            "level": level,
            "unused": unused,
            "one_at_a_time": bool(fault),
            "report": report,
            "transformers": transformers.__version__,
        }

    def plain(self, chunk: list[Encoded]) -> Result:
        kind = self.model.net.config.model_type
        for image in packing.distinct_images([one.sequences[0] for one in chunk]):
            pixels = {name: t for name, t in image.tensors.items() if t.is_floating_point()}
            if not image_features.taken_by(self.model.net.forward, pixels):
                raise UserError(
                    f"this {kind} model would ignore its images, which its processor calls "
                    f"{', '.join(pixels)}. That needs an exception in vlm_ddp/nets/families.py"
                )
        try:
            return self.run("none", [[encoded] for encoded in chunk])
        except Exception as error:
            if isinstance(error, UserError) or is_out_of_memory(error):
                raise
            raise UserError(
                f"the processor's output doesn't fit this {kind} model, whose forward raises "
                f"{type(error).__name__}: {first_line(error)}"
            ) from error

    def compare(self, level: str, chunk: list[Encoded], plain: Result) -> tuple[str, str]:
        """(what is wrong, or else how close it is)."""
        chunks: list[list[Encoded]] = [[]]
        for encoded in chunk:
            if chunks[-1] and not self.fits(level, [*chunks[-1], encoded]):
                chunks.append([])
            chunks[-1].append(encoded)
        try:
            ours = self.run(level, chunks)
            leaks = level == "prefix" and self.leaks()
        except UserError as error:
            return str(error), ""
        except Exception as error:  # whatever a model does that this level didn't expect
            if is_out_of_memory(error):
                raise
            return f"it raises {type(error).__name__}: {first_line(error).rstrip('.')}", ""
        if not plain.is_finite:
            return "", "unchecked, since the plain loss or gradient is not finite"

        loss_error = abs(ours.loss - plain.loss) / max(abs(plain.loss), 1.0)
        gradient_error = distance(plain, ours)
        tolerance = TOLERANCE[self.model.dtype]
        if self.model.device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32:
            tolerance = max(tolerance, WITH_TF32)
        errors = f"the loss is off by {loss_error:.1e} and the gradients by {gradient_error:.1e}"
        if self.any_rank(not (loss_error <= tolerance and gradient_error <= tolerance)):
            return errors, ""
        if self.any_rank(leaks):
            return "a sequence reads its neighbour in the row", ""
        closeness = (
            f"loss within {loss_error:.0e} and gradients within {gradient_error:.0e} of plain"
        )
        return "", f"checked on {len(chunk)} examples: {closeness}"

    def fits(self, level: str, chunk: list[Encoded]) -> bool:
        if level == "prefix" and len(chunk) == 2 and chunk[0].index == chunk[1].index:
            return True  # a second question on the same images adds only a few tokens
        return micro_batch.fits(level, chunk, self.batch_size, self.pack_tokens, self.pack_images)

    def leaks(self) -> bool:
        """Rounding can hide a small leak. A gradient that must be zero is so in any precision."""
        if not self.encoder.takes_text_alone:
            return False
        chunk = [check_sample.short_question(self.encoder)] * 2
        batch = micro_batch.assemble(self.encoder, "prefix", chunk, True, 0).to(self.model.device)
        assert batch.inputs is not None
        length = len(batch.inputs.ids)
        probe = torch.zeros(length, 1, device=self.model.device, requires_grad=True)

        def add_probe(embeddings: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            return output + probe.to(output.dtype)

        def last_state(model: Backbone, batch: MicroBatch) -> Tensor:
            assert batch.inputs is not None
            return model.hidden_states(batch, batch.inputs, [])[-1].float().sum()

        self.model.zero_grad()
        with self.model.net.get_input_embeddings().register_forward_hook(add_probe):
            with self.autocast():
                value = self.model(batch, last_state)
            value.backward()
        return probe.grad is not None and bool(probe.grad[: length // 2].any())

    def run(self, level: str, chunks: list[list[Encoded]]) -> Result:
        model = self.model
        model.set_level(level)
        model.zero_grad()
        batches = [micro_batch.assemble(self.encoder, level, chunk, True, 0) for chunk in chunks]
        count = sum(batch.count for batch in batches)
        total = 0.0
        for batch in batches:
            with self.autocast():
                loss = model(batch.to(model.device), self.loss) / max(count, 1)
            if loss.requires_grad:  # not for text alone, if only the vision side trains
                loss.backward()
            total += loss.item()
            sharding.release(model)  # without a backward pass, FSDP would keep gathered copies
        weights = model.net.named_parameters()
        return Result(
            total, {name: weight.grad for name, weight in weights if weight.grad is not None}
        )


def remember_tower(model: Backbone) -> Callable[[], None]:
    """Both sides give a frozen tower the same pixels, for each question. It is most of the work,
    so it only runs for arguments that it has not had. Returns what ends this."""
    if not model.family.tested or any(w.requires_grad for w in model.part("vision").parameters()):
        return lambda: None
    tower = model.part("vision")
    forward, outputs = tower.forward, {}

    def remembering(*args: Any, **kwargs: Any) -> Any:
        given = dict([*enumerate(args), *sorted(kwargs.items())])
        tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        options = {name: v for name, v in given.items() if name not in tensors and v}
        key = feature_cache.digest(tensors.values(), (list(tensors), options))
        if key not in outputs:
            outputs[key] = forward(*args, **kwargs)
        return copy.deepcopy(outputs[key])  # the model may change it

    tower.forward = remembering
    return lambda: setattr(tower, "forward", forward)


def never_used(model: Backbone, plain: Result) -> list[str]:
    """Weights that are set to train, but got no gradient, and won't from other examples either."""
    unused = []
    for name, weight in model.net.named_parameters():
        is_used_later = name.startswith(HEAD) or ".experts." in name
        if weight.requires_grad and name not in plain.gradients and not is_used_later:
            unused.append(name)
    return unused


def still_holds(sharing: dict[str, Any] | None) -> bool:
    """Whether the result of an earlier check can be trusted."""
    return sharing is not None and sharing.get("transformers") == transformers.__version__


@contextmanager
def some_gradients(model: Backbone) -> Iterator[None]:
    """To check a frozen model. The language model's norms are small, and are in every layer."""
    norms = [weight for weight in model.part("language").parameters() if weight.ndim == 1]
    for weight in norms:
        weight.requires_grad_(weight.is_floating_point())
    yield
    model.requires_grad_(False).eval()


def distance(plain: Result, ours: Result) -> float:
    """The norm of the gradients' difference, relative to that of the plain gradients."""
    if not plain.gradients:
        return 0.0
    gradients = list(plain.gradients.values())
    squares, errors = [], []
    for name, gradient in plain.gradients.items():  # one at a time, to keep no third copy
        expected = sharding.local(gradient).float()
        found = sharding.local(ours.gradients[name]) if name in ours.gradients else 0
        squares.append(expected.square().sum())
        errors.append((expected - found).square().sum())
    norm = sharding.total(gradients, squares).sqrt().clamp(min=1e-12)
    return (sharding.total(gradients, errors).sqrt() / norm).item()


def allowed_levels(model: Backbone, wanted: str) -> list[str]:
    family = model.family
    possible = list(LEVELS[LEVELS.index(family.highest_level) :])
    if wanted == "auto":
        return possible
    if wanted not in possible:
        raise UserError(f"--sharing {wanted} doesn't suit this model: {family.why_no_higher}")
    return [wanted]
