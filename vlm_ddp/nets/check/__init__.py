"""The check at the start. It comes last in setting a model up, so what is checked is what runs.

library.py    our steps against the library's own `forward`. This finds the edits
gradients.py  each level of sharing, with the speed-ups, against the same code without them
prefix.py     what --prefix adds to that
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import peft
import torch
import transformers
from torch import Tensor

from vlm_ddp.inputs import MicroBatch
from vlm_ddp.nets import changes, edits
from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.check import prefix, remembering, sample
from vlm_ddp.nets.check.gradients import Comparison, Way, repeatable
from vlm_ddp.nets.check.library import Library
from vlm_ddp.nets.families import LEVELS
from vlm_ddp.nets.loading.model_files import HEAD
from vlm_ddp.nets.sharing import towers
from vlm_ddp.parallel import layers, sharding
from vlm_ddp.util.checkpoint_info import Verdict
from vlm_ddp.util.errors import UserError


@dataclass
class Check:
    model: Backbone
    wanted: str = "auto"  # the value of --sharing
    any_rank: Callable[[bool], bool] = bool

    def key(self) -> str:
        """A verdict holds for this code, these libraries and this device."""
        model = self.model
        device = model.device.type
        if device == "cuda":
            device = torch.cuda.get_device_name(model.device)
        words = [f"code {edits.code_checksum()}"]
        words += [f"{one.__name__} {one.__version__}" for one in (torch, transformers, peft)]
        words += [device, str(model.dtype), f"sharing {self.wanted}", model.kernel.__name__]
        if model.prefix:
            words.append(f"prefix {model.prefix.mode}")
        words += [*edits.in_methods(model), *edits.in_layers(model)]
        return ", ".join(words)

    def holds(self, stored: Verdict) -> bool:
        is_known = stored.key == self.key() and set(self.speed_ups()) <= set(stored.tried)
        return not self.any_rank(not is_known)

    def speed_ups(self) -> list[str]:
        return [speed_up.name for speed_up in self.model.speed_ups if speed_up.changes]

    def on_prompts(self, examples: sample.Sample) -> Verdict:
        """Find the highest level that is exact, and the speed-ups that are."""
        model = self.model
        verdict = Verdict(self.key(), tried=self.speed_ups())
        ways = allowed_ways(model, self.wanted)
        library = Library(model, examples.encoder, examples.short(), self.any_rank)
        plain = Way("none", one_at_a_time=True, is_reference=True)
        leaks = partial(sample.leaks, model, examples.encoder)
        comparison = Comparison(model, plain, examples.batches, loss, leaks, self.any_rank)
        with changes.made(remembering.tower(model)):
            with self.checking():
                if model.family.tested and "vision" in model.trained:
                    # First, so that the library reuses its tower's output. An error comes again
                    # below, unless the library has a better message for it.
                    with suppress(ValueError, TypeError, RuntimeError):
                        _ = comparison.reference
                finding = library.compare()
                if finding.why_whole:
                    comparison.plain = plain._replace(level="whole")
                    ways = self.ways_to_run_whole(finding.why_whole, verdict)
                verdict.unused = never_used(model, comparison.reference.gradients)
                what = f"checked on {len(examples.chunk)} examples"
                self.choose(comparison, ways, verdict, what)
                if model.prefix:
                    prefix.refuse_untrained_edit(comparison)
                    verdict.report.append(prefix.describe(model.prefix.mode, examples))
            model.use(verdict)
            if examples.will_recur:  # while the tower remembers the cache's test image
                with repeatable(model):
                    towers.open_cache(model)

        verdict.edits = list(finding.edits)
        if verdict.edits:
            verdict.report.append(f"Edits in effect: {', '.join(verdict.edits)}.")
        if verdict.unused:
            count, first = len(verdict.unused), verdict.unused[0]
            verdict.report.append(
                f"{count} tensors get no gradient and stay frozen, such as {first}."
            )
        return verdict

    def ways_to_run_whole(self, why: str, verdict: Verdict) -> list[Way]:
        if self.model.prefix:
            raise UserError(f"--prefix {self.model.prefix.mode} doesn't suit this model: {why}")
        if self.wanted not in ("auto", "none"):
            raise UserError(f"--sharing {self.wanted} doesn't suit this model: {why}")
        verdict.report.append(f"The model runs whole, since {why}.")
        return [Way("whole"), Way("whole", one_at_a_time=True)]

    def on_batches(self, batches: list[MicroBatch], loss: Callable[..., Tensor]) -> Verdict:
        """A task without images and prompts shares nothing, so this checks only the speed-ups."""
        verdict = Verdict(self.key(), tried=self.speed_ups(), edits=edits.in_methods(self.model))
        plain = Way("none", is_reference=True)
        comparison = Comparison(self.model, plain, lambda _: batches, loss, bool, self.any_rank)
        with self.checking():
            self.choose(comparison, [Way("none")], verdict, "checked on one example")
        return verdict

    def choose(self, comparison: Comparison, ways: list[Way], verdict: Verdict, what: str) -> None:
        """The first of the `ways` that is exact. The last is the reference's own, and always is."""
        for way in ways:
            level = "none" if way.level == "whole" else way.level
            fault, closeness = comparison.compare(way._replace(speed_ups=verdict.tried))
            if fault and verdict.tried:  # is it the level, or a speed-up?
                fault, closeness = comparison.compare(way)
                if not fault:
                    closeness = leave_out_faulty(comparison, way, verdict) or closeness
            if not fault:
                alone = " with one example in each micro-batch," if way.one_at_a_time else ""
                verdict.report.append(f"Sharing: {level},{alone} {what}: {closeness}.")
                verdict.level, verdict.one_at_a_time = way.level, way.one_at_a_time
                return
            if self.model.prefix and not self.model.family.tested:
                raise UserError(
                    f"--prefix {self.model.prefix.mode} doesn't suit this model: {fault}"
                )
            if self.wanted not in ("auto", "none"):
                raise UserError(
                    f"--sharing {level} is not exact for this model: {fault}. Leave the flag out"
                )
            verdict.report.append(f"Sharing: {level} is not exact for this model: {fault}.")
        raise UserError(
            f"the same examples give two results in this model: {fault}. An edit may draw random "
            "numbers from torch, or while `self.training` is true"
        )

    @contextmanager
    def checking(self) -> Iterator[None]:
        model = self.model
        was_training = model.training
        edits.refuse_unsaved(model)
        # A model that only answers has no gradients to compare, so a few weights get one.
        lent = [] if any(w.requires_grad for w in model.parameters()) else some_weights(model)
        for weight in lent:
            weight.requires_grad_(True)
        model.eval()  # no dropout
        try:
            with torch.enable_grad():
                yield
        finally:
            for weight in lent:
                weight.requires_grad_(False)
            model.zero_grad()
            sharding.release(model)
            model.train(was_training)


def loss(model: Backbone, batch: MicroBatch) -> Tensor:
    return -model.token_logprobs(batch).sum()


def leave_out_faulty(comparison: Comparison, way: Way, verdict: Verdict) -> str:
    """Add the speed-ups one by one to a way that is exact. Returns how close the result is."""
    kept: list[str] = []
    closest = ""
    for name in verdict.tried:
        fault, closeness = comparison.compare(way._replace(speed_ups=[*kept, name]))
        if fault:
            verdict.left_out.append(name)
            verdict.report.append(f"Speed-ups: {name} is left out, since {fault}.")
        else:
            kept.append(name)
            closest = closeness
    return closest


def allowed_ways(model: Backbone, wanted: str) -> list[Way]:
    family = model.family
    possible = [level for level in LEVELS[LEVELS.index(family.highest_level) :] if level != "whole"]
    if model.prefix and not family.tested:
        # Only this level shows that keys, values and states are all that a prefix leaves behind.
        if wanted not in ("auto", "prefix"):
            raise UserError(f"for this model, --prefix {model.prefix.mode} needs --sharing prefix")
        return [Way("prefix")]
    if wanted in ("auto", "none"):
        levels = possible if wanted == "auto" else ["none"]
        return [*map(Way, levels), Way("none", one_at_a_time=True)]
    if wanted not in possible:
        raise UserError(f"--sharing {wanted} doesn't suit this model: {family.why_no_higher}")
    return [Way(wanted)]


def some_weights(model: Backbone) -> list[torch.nn.Parameter]:
    """The matrices of the first layer, whose gradients pass through all. Of an adapter, only its
    own: a layer whose frozen weight had a gradient would run in another way."""
    first_layer = layers.find(model.part("language"))[0]
    named = dict(first_layer.named_parameters())
    adapted = [weight for name, weight in named.items() if "lora_" in name]
    return adapted or [w for w in named.values() if w.ndim == 2 and w.is_floating_point()]


def never_used(model: Backbone, gradients: dict[str, Tensor]) -> list[str]:
    """Weights that are set to train, but got no gradient, and won't from other examples either."""
    unused = []
    for name, weight in model.named_weights():
        is_used_later = name.startswith(HEAD) or ".experts." in name or name in model.own_weights
        if weight.requires_grad and name not in gradients and not is_used_later:
            unused.append(name)
    return unused
