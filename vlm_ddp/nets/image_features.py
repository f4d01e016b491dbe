"""An image's features, from the model's own `get_image_features`, and how they go back in."""

import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vlm_ddp.inputs import ImageInput

# The fields of the model's output, flat: "pooler_output", or "deepstack_features.2.0" for a tensor
# in nested lists. That is how the cache stores them.
type Features = dict[str, Tensor]
UNNEEDED = {"last_hidden_state", "hidden_states", "attentions"}
UNNEEDED |= {"quantized_last_hidden_state", "image_tokens", "embedding_loss"}  # of a VQ tower


def compute(net: PreTrainedModel, images: list[ImageInput]) -> Features:
    """For one image, or for several with the same `batching_key`."""
    first = images[0]
    method = getattr(net.base_model, f"get_{first.modality}_features")
    moved = [image.tensors_on(net.device) for image in images]
    tensors = moved[0]
    if len(images) > 1:
        tensors = {name: torch.cat([of_image[name] for of_image in moved]) for name in tensors}
    arguments = taken_by(method, tensors)
    if first.modality == "video" and "pixel_values" in inspect.signature(method).parameters:
        arguments["pixel_values"] = tensors["pixel_values_videos"]
    output = method(**arguments, return_dict=True)
    features: Features = {}
    for name, value in output.items():
        is_the_result = name == "last_hidden_state" and "pooler_output" not in output
        if name not in UNNEEDED or is_the_result:
            features |= flat(name, value)
    return features


def batching_key(net: PreTrainedModel, image: ImageInput, any_size: bool) -> object:
    """Images with the same one can go through the tower together."""
    if any_size and net.config.model_type.startswith("qwen") and image.modality == "image":
        return "any size"  # their patches are one list, and each image's features come apart
    return image.modality, len(image.tokens), *(tensor.shape for tensor in image.tensors.values())


def taken_by(function: Callable[..., Any], values: dict[str, Any]) -> dict[str, Any]:
    names = inspect.signature(function).parameters
    return {name: value for name, value in values.items() if name in names}


class Reached(Exception):
    pass


def before_projector(
    net: PreTrainedModel, projector: nn.Module, images: list[ImageInput]
) -> Features:
    """What the projector would be given. The projector itself doesn't run."""
    given: Features = {}
    thread = threading.get_ident()

    def stop(module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if threading.get_ident() == thread:
            given["projector_input"] = arguments[0]
            raise Reached

    with projector.register_forward_pre_hook(stop, prepend=True), suppress(Reached):
        compute(net, images)
    return given


def flat(name: str, value: Any) -> Features:
    if isinstance(value, Tensor):
        return {name: value}
    found: Features = {}
    for number, item in enumerate(value if isinstance(value, list | tuple) else ()):
        found |= flat(f"{name}.{number}", item)
    return found


def nested(features: Features, name: str) -> Any:
    if name in features:
        return features[name]
    numbers = {
        int(key[len(name) + 1 :].split(".")[0]) for key in features if key.startswith(name + ".")
    }
    return [nested(features, f"{name}.{number}") for number in sorted(numbers)]


def by_layer(features: Features) -> dict[str, Any]:
    """{name: a tensor, or a list with one for each image}. Deepstack has a name for each layer."""
    names = set()
    for key in features:
        field, *numbers = key.split(".")
        names.add(field if field == "pooler_output" or not numbers else f"{field}.{numbers[0]}")
    return {name: nested(features, name) for name in names}


def split(features: Features, count: int) -> list[Features]:
    """Those of `count` images with one `batching_key`, apart."""
    parts: list[Features] = [{} for _ in range(count)]
    for name, value in by_layer(features).items():
        size = len(value) // count
        for number, part in enumerate(parts):
            part |= flat(name, value[number * size : (number + 1) * size])
    return parts


def join(parts: list[Features]) -> BaseModelOutputWithPooling:
    """What `get_image_features` would have returned for all these images together."""
    layers = [by_layer(part) for part in parts]
    features: Features = {}
    for name, first in layers[0].items():
        values = [of_image[name] for of_image in layers]
        if isinstance(first, Tensor):
            features[name] = concatenated(values)
        else:
            features |= flat(name, [item for value in values for item in value])
    fields = {key.split(".")[0] for key in features}
    output = BaseModelOutputWithPooling()
    for name in fields:
        setattr(output, name, nested(features, name))
    return output


def concatenated(tensors: list[Tensor]) -> Tensor:
    """Those of unequal length become [tokens, 1, width]. A model only reads the rows."""
    if len({tensor.shape[1:] for tensor in tensors}) == 1:
        return torch.cat(tensors)
    return torch.cat([tensor.flatten(0, -2) for tensor in tensors])[:, None]


def as_arguments(
    net: PreTrainedModel, ids: Tensor, images: list[ImageInput], features: list[Features]
) -> dict[str, Any]:
    """The ids and the features for the model's `forward`. `images` are in the order of the ids."""
    if not images:
        return {"input_ids": ids}
    by_modality: dict[str, list[Features]] = {}
    for image, part in zip(images, features, strict=True):
        # GLM fills a clip with image tokens, so its frames must come in turn with the images.
        as_image = getattr(net.config, "image_token_id", None) in image.tokens
        by_modality.setdefault("image" if as_image else image.modality, []).append(part)
    outputs = {modality: join(parts) for modality, parts in by_modality.items()}
    if "mm_encoder_outputs" in inspect.signature(net.base_model.forward).parameters:
        return {"input_ids": ids, "mm_encoder_outputs": outputs}

    # Florence-2 has no such argument, so its features go into the embeddings.
    embeddings = net.get_input_embeddings()(ids)
    rows = outputs["image"].pooler_output
    rows = rows if isinstance(rows, Tensor) else torch.cat(rows)
    is_image = (ids == net.config.image_token_id)[..., None]
    return {"inputs_embeds": embeddings.masked_scatter(is_image, rows.to(embeddings.dtype))}


def for_positions(net: PreTrainedModel, images: list[ImageInput]) -> dict[str, Tensor]:
    """The images' sizes, for a model with 3D positions. Without them it would count as for text."""
    if not hasattr(net.base_model, "get_rope_index"):
        return {}
    by_name: dict[str, list[Tensor]] = {}
    for image in images:
        for name, tensor in taken_by(net.base_model.get_rope_index, image.tensors).items():
            by_name.setdefault(name, []).append(tensor)
    return {name: torch.cat(tensors) for name, tensors in by_name.items()}
