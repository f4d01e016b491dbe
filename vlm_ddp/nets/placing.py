"""From ids and image features to the language model's arguments, and back to hidden states."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from vlm_ddp.inputs import MicroBatch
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


def in_place(
    model: "Backbone", batch: MicroBatch, inputs: Inputs, features: list[Features]
) -> tuple[Inputs, dict[str, Any]]:
    """The arguments of `language_model`, with each image's features in the place of its tokens.

    If an edit has changed the number of those, the inputs that come back are new ones.
    """
    net = model.net
    if isinstance(inputs, Packed) != (model.level == "prefix"):
        raise UserError(
            f"this batch was made for another level of sharing than the model's, {model.level}. "
            "A second model needs `second.set_level(model.level)`, once the check has run"
        )
    if isinstance(inputs, Padded) and model.level == "whole":
        return inputs, with_pixels(net, inputs)
    images = batch.images
    if model.family.tested:
        inputs, images = image_tokens.fitted(net, inputs, images, features)
    images = [images[number] for number in inputs.image_order]
    in_order = [features[number] for number in inputs.image_order]

    if isinstance(inputs, Packed):
        arguments = image_features.as_arguments(net, inputs.ids[None], images, in_order)
        arguments |= token_types(net, inputs.types[None])
        return inputs, arguments | prefix.arguments(net, inputs)

    arguments = image_features.as_arguments(net, inputs.ids, images, in_order)
    arguments |= token_types(net, inputs.types)
    arguments["attention_mask"] = inputs.real.long()
    for name, size in image_features.for_positions(net, images).items():
        arguments[name] = size.to(model.device)
    return inputs, arguments


def with_pixels(net: PreTrainedModel, inputs: Padded) -> dict[str, Any]:
    """What the processor would give the model."""
    text = {"input_ids": inputs.ids, "attention_mask": inputs.real.long()}
    return token_types(net, inputs.types) | inputs.media | text


def token_types(net: PreTrainedModel, types: Tensor) -> dict[str, Any]:
    return image_features.taken_by(net.forward, dict.fromkeys(TOKEN_TYPES, types))


def hidden_states(
    model: "Backbone", batch: MicroBatch, inputs: Inputs | None, features: list[Features]
) -> tuple[Inputs, Tensor]:
    """One call of `language_model`. Returns the inputs as `in_place` does, and [tokens, width]."""
    assert inputs is not None
    inputs, arguments = in_place(model, batch, inputs, features)
    if isinstance(inputs, Padded) and inputs.decoder_ids is not None:
        arguments["decoder_input_ids"] = inputs.decoder_ids
        if model.family.tested:
            arguments |= ready_masks(inputs, model.dtype)
    output = model.language_model(**arguments, use_cache=False)
    has_encoder = model.net.config.is_encoder_decoder and "inputs_embeds" in arguments
    if has_encoder and model.memory is not None and not torch.is_grad_enabled():
        model.memory["encoder"] = (arguments["inputs_embeds"], output.encoder_last_hidden_state)

    hidden = output.last_hidden_state.flatten(0, 1)
    if features and not inputs.image_order:  # a blank image gives its weights a zero gradient
        hidden = hidden + 0 * sum(tensor.sum() for tensor in features[0].values())
    return inputs, hidden


def ready_masks(inputs: Padded, dtype: torch.dtype) -> dict[str, Tensor]:
    """From a 2D mask, an encoder-decoder builds a square one and reads back if it has padding."""
    assert inputs.decoder_ids is not None
    length = inputs.decoder_ids.shape[1]
    causal = inputs.real.new_ones(1, 1, length, length).tril()
    return {
        "attention_mask": attention.additive(inputs.real[:, None, None], dtype),
        "decoder_attention_mask": attention.additive(causal, dtype),
    }
