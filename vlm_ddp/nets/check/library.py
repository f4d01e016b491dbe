"""Do our steps give the logits of the library's own `forward`? If not, is an edit the reason?"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from vlm_ddp.inputs import Encoded, MicroBatch, PromptEncoder, micro_batch, packing
from vlm_ddp.nets import changes, edits, image_features, views
from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.check import gradients
from vlm_ddp.parallel import sharding
from vlm_ddp.util.errors import UserError, is_out_of_memory, named

ANSWER_TOKENS = 16  # of each sequence. The library makes all their logits at once
SAME = 1e-6  # the same operations on the same numbers differ by no more


@dataclass
class Finding:
    why_whole: str = ""  # why this model can't be run step by step, if it can't
    edits: tuple[str, ...] = ()  # those that change its answers


@dataclass
class Library:
    model: Backbone
    encoder: PromptEncoder
    chunk: list[Encoded]
    any_rank: Callable[[bool], bool]
    unnamed: list[str] = field(default_factory=list)  # an edit that shows only in the logits

    def compare(self) -> Finding:
        model = self.model
        methods, layers = edits.in_methods(model), edits.in_layers(model)
        with changes.made(change for undoing in layers.values() for change in undoing):
            stock, why_whole = self.stock_logits()
        level = "whole" if why_whole else "none"
        steps = [name for name in methods if name in edits.STEPS]
        if why_whole and steps:
            raise UserError(
                f"`{steps[0]}` is edited, and a {model.net.config.model_type} model would never "
                f"call it: {why_whole}. Use a hook in `edit_layers` instead"
            )

        found = []
        if methods or layers or edits.is_edited(model, "answer_states"):
            ours = self.logits(level, type(model).answer_logits)
            if not why_whole:
                self.refuse_edit_between_steps(ours)
            if self.differ(ours, stock, SAME):
                found = [*methods, *layers]
            else:  # but it may on another image, or once it has trained
                found = [name for name in methods if not edits.asks_if_training(model, name)]
                found += [name for name, undoing in layers.items() if not undoing]
        if model.own_weights:
            found.append(edits.OWN_WEIGHTS)
        return Finding(why_whole, (*found, *self.unnamed))

    def stock_logits(self) -> tuple[Tensor, str]:
        """With no edit, and why they have to come from the whole `forward`, if they do."""
        family = self.model.family
        whole = self.whole_logits()
        if family.highest_level == "whole":
            return whole, family.why_no_higher
        try:
            in_steps = self.logits("none", with_stock_steps)
        except Exception as error:
            if family.tested or is_out_of_memory(error):
                raise
            return whole, f"step by step it raises {named(error).rstrip('.')}"
        if not self.differ(in_steps, whole, gradients.tolerance(self.model)):
            return in_steps, ""
        if not family.tested:
            return whole, "step by step it gives other logits"
        self.unnamed.append(edits.in_package())  # the tests show that they are the same without one
        return in_steps, ""

    def whole_logits(self) -> Tensor:
        net = self.model.net
        kind = net.config.model_type
        for image in packing.distinct_images([one.sequences[0] for one in self.chunk]):
            pixels = {name: t for name, t in image.tensors.items() if t.is_floating_point()}
            if not image_features.taken_by(net.forward, pixels):
                raise UserError(
                    f"this {kind} model would ignore its images, which its processor calls "
                    f"{', '.join(pixels)}. That needs an exception in vlm_ddp/nets/families.py"
                )
        try:
            return self.logits("whole", with_stock_steps)
        except Exception as error:
            if isinstance(error, UserError) or is_out_of_memory(error):
                raise
            raise UserError(
                f"the processor's output doesn't fit this {kind} model, whose forward raises "
                f"{named(error)}"
            ) from error

    def refuse_edit_between_steps(self, ours: Tensor) -> None:
        def by_the_steps_alone(model: Backbone, batch: MicroBatch) -> Tensor:
            return model.head(Backbone.answer_states(model, batch)).float()

        if not edits.is_edited(self.model, "answer_states"):
            return
        if self.differ(ours, self.logits("none", by_the_steps_alone), SAME):
            raise UserError(
                "`answer_states` is edited, and generation doesn't call it, so the model would "
                "answer without the edit. Move it into `edit_features`, `language_model` or `head`"
            )

    @torch.no_grad()
    def logits(self, level: str, work: Callable[[Backbone, MicroBatch], Tensor]) -> Tensor:
        model = self.model
        gradients.set_up(model, level)
        found = []
        for encoded in map(with_short_answers, self.chunk):
            batch = micro_batch.assemble(self.encoder, level, [encoded], True, 0)
            with gradients.repeatable(model):
                found.append(model(batch.to(model.device), work))
            sharding.release(model)
        return torch.cat(found)

    def differ(self, ours: Tensor, plain: Tensor, limit: float) -> bool:
        finite = plain.isfinite()  # some models rule tokens out with minus infinity
        error = (ours[finite] - plain[finite]).norm()
        return self.any_rank(not error <= limit * plain[finite].norm())


def with_stock_steps(model: Backbone, batch: MicroBatch) -> Tensor:
    stock = views.of(model, Backbone)
    for name in edits.STEPS:
        vars(stock).pop(name, None)  # set on this instance, as in a notebook
    return stock.answer_logits(batch)


def with_short_answers(encoded: Encoded) -> Encoded:
    sequences = []
    for sequence in encoded.sequences:
        ends = np.flatnonzero(sequence.trains) + 1
        end = max(ends[:ANSWER_TOKENS][-1], sequence.prefix_length + 1)
        sequences.append(replace(sequence, ids=sequence.ids[:end], kinds=sequence.kinds[:end]))
    return replace(encoded, sequences=sequences)
