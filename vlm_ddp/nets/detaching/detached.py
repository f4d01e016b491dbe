"""The two calls of the language model, with the current weights in both."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vlm_ddp.inputs import ImageInput, MicroBatch, micro_batch, packing
from vlm_ddp.inputs.micro_batch import Inputs
from vlm_ddp.inputs.packing import Packed
from vlm_ddp.inputs.padding import Padded
from vlm_ddp.inputs.tokens import Tokens
from vlm_ddp.nets import placing, stock
from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.detaching import packed, plain
from vlm_ddp.nets.image_features import Features
from vlm_ddp.nets.sharing import prefix
from vlm_ddp.util.errors import UserError, is_out_of_memory, named


class Detached:
    mode = "detached"

    def __init__(self, model: Backbone, sharded: bool) -> None:
        self.model = model
        self.sharded = sharded
        self.starting_weights: dict[str, Tensor] = {}
        self.without_gradient = False  # see `as_in_training`

    def applies(self) -> bool:
        """Validation and generation need no gradient. They run as a server would."""
        return torch.is_grad_enabled() or self.without_gradient

    @contextmanager
    def naming_hooks(self) -> Iterator[None]:
        """A hook that was written for a whole row fails on a part of it, with a shape's error."""
        try:
            yield
        except (RuntimeError, IndexError) as error:
            has_hooks = self.model.level == "prefix" and stock.edits_in(self.model.net)
            if is_out_of_memory(error) or not has_hooks:
                raise
            raise UserError(
                f"under --prefix {self.mode} a hook gets the prefixes and the rest as two rows, "
                f"and this raises {named(error).rstrip('.')}. With --sharing features it gets "
                "whole sequences"
            ) from error

    def after_first_call(
        self, batch: MicroBatch, inputs: Inputs, features: list[Features]
    ) -> tuple[Inputs, dict[str, Any]]:
        """As `placing.in_place`, for the second call."""
        if isinstance(inputs, Padded):
            return self.plainly(batch, inputs, features)
        model = self.model
        row, images = placing.fitted(model, batch, inputs, features)
        assert isinstance(row, Packed)
        split = packed.Split(row, images)
        entries = self.entries(split.prefixes, images, features)
        if self.sharded and not split.prefixes:  # all ranks must gather the weights equally often
            self.read([split.filler()], images, features)

        rest = micro_batch.on_device(split.rest, model.device)
        arguments = placing.with_features(model.net, rest, images, features)
        places = split.places_in_row().to(model.device, non_blocking=True)
        positions = prefix.positions(model.net, row)[..., places]
        return rest, arguments | prefix.arguments(packed.Rest(rest, split, entries), positions)

    def plainly(
        self, batch: MicroBatch, inputs: Padded, features: list[Features]
    ) -> tuple[Inputs, dict[str, Any]]:
        fitted, arguments = placing.in_place(self.model, batch, inputs, features)
        assert isinstance(fitted, Padded)
        row = plain.Exchange(fitted)
        with self.first_call():
            self.model.language_model(**arguments, row=row, use_cache=False)
        row.is_first_call = False
        fitted, arguments = placing.in_place(self.model, batch, inputs, features)
        return fitted, arguments | {"row": row}

    def entries(
        self, prefixes: list[Tokens], images: list[ImageInput], features: list[Features]
    ) -> list[Features]:
        """The keys, values and states of each prefix."""
        return self.read(prefixes, images, features)

    def read(
        self, prefixes: list[Tokens], images: list[ImageInput], features: list[Features]
    ) -> list[Features]:
        if not prefixes:
            return []
        model = self.model
        row = packing.pack(prefixes, images, roots=range(len(prefixes)))
        row = micro_batch.on_device(row, model.device)
        reading = packed.Reading(row, states={})
        arguments = placing.with_features(model.net, row, images, features)
        arguments |= prefix.arguments(reading, prefix.positions(model.net, row))
        with self.first_call(), placing.only_for(model, row.answer_at):  # which is no token
            model.language_model(**arguments, use_cache=False)
        return reading.entries()

    @contextmanager
    def first_call(self) -> Iterator[None]:
        with torch.no_grad():
            yield
        torch.clear_autocast_cache()  # or the second call could get casts that have no gradient
