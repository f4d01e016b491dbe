"""From ids and image features to the language model's arguments, and back to hidden states."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from vlm_ddp.inputs import ImageInput, MicroBatch
from vlm_ddp.inputs.micro_batch import Inputs
from vlm_ddp.inputs.packing import Packed
from vlm_ddp.inputs.padding import Padded
from vlm_ddp.inputs.tokens import TOKEN_TYPES
from vlm_ddp.nets import image_features, image_tokens
from vlm_ddp.nets.image_features import Features
from vlm_ddp.nets.sharing import attention, prefix
from vlm_ddp.util.errors import UserError

if TYPE_CHECKING:
    from vlm_ddp.nets.backbone import Backbone

NEEDED: ContextVar[Tensor | None] = ContextVar("needed", default=None)  # see speed/idle.py


def in_place(
    model: "Backbone", batch: MicroBatch, inputs: Inputs, features: list[Features]
) -> tuple[Inputs, dict[str, Any]]:
    """The arguments of `language_model`, with each image's features in the place of its tokens.

    If an edit has changed the number of those, the inputs that come back are new ones.
    """
    net = model.net
    inputs, images = fitted(model, batch, inputs, features)
    if isinstance(inputs, Packed):
        arguments = with_features(net, inputs, images, features)
        positions = prefix.positions(net, inputs)
        return inputs, arguments | prefix.arguments(prefix.Tree(inputs), positions)
    if model.level == "whole":
        return inputs, with_pixels(net, inputs)

    arguments = with_features(net, inputs, images, features)
    arguments["attention_mask"] = inputs.real.long()
    in_order = [images[number] for number in inputs.image_order]
    for name, size in image_features.for_positions(net, in_order).items():
        arguments[name] = size.to(model.device)
    return inputs, arguments


def fitted(
    model: "Backbone", batch: MicroBatch, inputs: Inputs, features: list[Features]
) -> tuple[Inputs, list[ImageInput]]:
    """The inputs and the batch's images, with as many tokens as each image has features."""
    if isinstance(inputs, Packed) != (model.level == "prefix"):
        raise UserError(
            f"this batch was made for another level of sharing than the model's, {model.level}. "
            "A second model needs `second.set_level(model.level)`, once the check has run"
        )
    if model.family.tested and model.level != "whole":
        return image_tokens.fitted(model.net, inputs, batch.images, features)
    return inputs, batch.images


def with_features(
    net: PreTrainedModel, inputs: Inputs, images: list[ImageInput], features: list[Features]
) -> dict[str, Any]:
    ids, types = torch.atleast_2d(inputs.ids, inputs.types)  # a packed row is a batch of one
    images = [images[number] for number in inputs.image_order]
    in_order = [features[number] for number in inputs.image_order]
    return image_features.as_arguments(net, ids, images, in_order) | token_types(net, types)


def with_pixels(net: PreTrainedModel, inputs: Padded) -> dict[str, Any]:
    """What the processor would give the model."""
    text = {"input_ids": inputs.ids, "attention_mask": inputs.real.long()}
    return token_types(net, inputs.types) | inputs.media | text


def token_types(net: PreTrainedModel, types: Tensor) -> dict[str, Any]:
    return image_features.taken_by(net.forward, dict.fromkeys(TOKEN_TYPES, types))


def hidden_states(
    model: "Backbone",
    batch: MicroBatch,
    inputs: Inputs | None,
    features: list[Features],
    only_answers: bool = False,
) -> tuple[Inputs, Tensor]:
    """Calls `language_model`. Returns the inputs as `in_place` does, and [tokens, width].

    With `only_answers`, no state is to be read but those at the new inputs' `answer_at`.
    """
    assert inputs is not None
    if not model.prefix or not model.prefix.applies():
        inputs, arguments = in_place(model, batch, inputs, features)
        return inputs, last_states(model, inputs, arguments, features, only_answers)

    if not only_answers:
        raise UserError(
            f"--prefix {model.prefix.mode} keeps no hidden states of the prefix, and this task or "
            "edit asks for those of every token. Leave the flag out"
        )
    with model.prefix.naming_hooks():
        inputs, arguments = model.prefix.after_first_call(batch, inputs, features)
        return inputs, last_states(model, inputs, arguments, features, only_answers)


def last_states(
    model: "Backbone",
    inputs: Inputs,
    arguments: dict[str, Any],
    features: list[Features],
    only_answers: bool,
) -> Tensor:
    if isinstance(inputs, Padded) and inputs.decoder_ids is not None:
        arguments["decoder_input_ids"] = inputs.decoder_ids
        if model.family.tested:
            arguments |= ready_masks(inputs, model.dtype)
    needed = inputs.predictors if only_answers and isinstance(inputs, Packed) else None
    with only_for(model, needed):
        output = model.language_model(**arguments, use_cache=False)
    has_encoder = model.net.config.is_encoder_decoder and "inputs_embeds" in arguments
    if has_encoder and model.memory is not None and not torch.is_grad_enabled():
        model.memory["encoder"] = (arguments["inputs_embeds"], output.encoder_last_hidden_state)

    hidden = output.last_hidden_state.flatten(0, 1)
    if features and not inputs.image_order:  # a blank image gives its weights a zero gradient
        hidden = hidden + 0 * sum(
            tensor.sum(dtype=torch.float32) for tensor in features[0].values()
        )
    return hidden


@contextmanager
def only_for(model: "Backbone", places: Tensor | None) -> Iterator[None]:
    """Of a packed row in this block, only the last states at these `places` will be read."""
    earlier = NEEDED.set(places if places is not None and model.may_skip() else None)
    try:
        yield
    finally:
        NEEDED.reset(earlier)


def ready_masks(inputs: Padded, dtype: torch.dtype) -> dict[str, Tensor]:
    """From a 2D mask, an encoder-decoder builds a square one and reads back if it has padding."""
    assert inputs.decoder_ids is not None
    length = inputs.decoder_ids.shape[1]
    causal = inputs.real.new_ones(1, 1, length, length).tril()
    return {
        "attention_mask": attention.additive(inputs.real[:, None, None], dtype),
        "decoder_attention_mask": attention.additive(causal, dtype),
    }
