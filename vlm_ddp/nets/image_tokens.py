"""Editing an image's tokens. If that changes their number, the prompts are made to fit."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from vlm_ddp.inputs import ImageInput, micro_batch
from vlm_ddp.inputs.length_limit import NO_LIMIT
from vlm_ddp.inputs.micro_batch import Inputs
from vlm_ddp.inputs.tokens import MEDIA, Tokens
from vlm_ddp.nets import families, image_features
from vlm_ddp.nets.image_features import Features
from vlm_ddp.util.errors import UserError


def edited(net: PreTrainedModel, features: Features, edit: Callable[[Tensor], Tensor]) -> Features:
    """`edit` gets [tokens, width]. Qwen3-VL has several such tensors, for its first layers."""
    result: Features = {}
    for name, value in image_features.by_layer(features).items():
        pieces = image_features.flat(name, value)
        if not all(piece.is_floating_point() for piece in pieces.values()):
            result |= pieces
            continue
        # `cat` makes a copy, so an edit in place leaves the cache alone.
        before = torch.cat([piece.reshape(-1, piece.shape[-1]) for piece in pieces.values()])
        count, width = before.shape
        after = edit(before)
        if not isinstance(after, Tensor) or after.shape[1:] != (width,) or not len(after):
            found = list(after.shape) if isinstance(after, Tensor) else type(after).__name__
            raise UserError(f"edit_features must return a tensor of [tokens, {width}], not {found}")

        if len(after) == count:
            parts = [after]
            if len(pieces) > 1:
                parts = list(after.split([piece.numel() // width for piece in pieces.values()]))
            for (key, piece), part in zip(pieces.items(), parts, strict=True):
                result[key] = part.reshape(piece.shape)
        else:
            refuse_fixed_count(net, count, len(after))
            key, piece = next(iter(pieces.items()))
            result[key] = after if piece.ndim == 2 else after[:, None]
    return result


def refuse_fixed_count(net: PreTrainedModel, before: int, after: int) -> None:
    if hasattr(net.base_model, "get_rope_index"):
        reason = "takes each token's position from the image's rows and columns"
    elif not families.of(net.config).tested:
        reason = "is not first class, so we don't know which of its tokens stand for which features"
    else:
        return
    raise UserError(
        f"an edit makes {after} tokens of an image's {before}, and a {net.config.model_type} model "
        f"{reason}. Keep their number, and zero or repeat tokens instead"
    )


def fitted(
    net: PreTrainedModel, inputs: Inputs, images: list[ImageInput], features: list[Features]
) -> tuple[Inputs, list[ImageInput]]:
    """With as many placeholders for each image as it has features. Only shapes are read."""
    marks = {getattr(net.config, f"{kind}_token_id", -1) for kind in ("image", "video")}
    repeats = {}  # how often each token of an image is to stand in a prompt
    for image, of_image in zip(images, features, strict=True):
        rows = [tensor for name, tensor in of_image.items() if name.startswith("pooler_output")]
        wanted = sum(tensor.shape[:-1].numel() for tensor in rows)
        placeholders = sum(map(image.tokens.count, marks))
        if wanted != placeholders:
            refuse_fixed_count(net, placeholders, wanted)
            # They stay spread evenly between the tokens that mark tiles and rows.
            repeats[image.key] = np.ones(len(image.tokens), np.int64)
            ends = np.arange(placeholders + 1) * wanted // placeholders
            repeats[image.key][[token in marks for token in image.tokens]] = np.diff(ends)
    if not repeats:
        return inputs, images

    sequences = [resized(sequence, repeats) for sequence in inputs.sequences]
    limit = getattr(net.config.get_text_config(), "max_position_embeddings", None) or NO_LIMIT
    if max(len(sequence.ids) for sequence in sequences) > limit:
        raise UserError(f"with the image tokens that an edit adds, a prompt has over {limit:,}")
    images = [resized_image(image, repeats) for image in images]
    return micro_batch.on_device(inputs.rearrange(sequences, images), inputs.ids.device), images


def resized_image(image: ImageInput, repeats: dict[str, np.ndarray]) -> ImageInput:
    if image.key not in repeats:
        return image
    tokens = np.repeat(image.tokens, repeats[image.key]).tolist()
    types = np.repeat(image.types, repeats[image.key]).tolist()
    placed = image.placed + len(tokens) - len(image.tokens)
    return replace(image, tokens=tokens, types=types, placed=placed)


def resized(sequence: Tokens, repeats: dict[str, np.ndarray]) -> Tokens:
    of_images = [np.zeros(0, np.int64)]
    for image in sequence.images:
        of_image = repeats.get(image.key, np.ones(len(image.tokens), np.int64))
        of_images.append(of_image[image.start : image.start + image.placed])
    counts = np.ones(len(sequence.ids), np.int64)
    counts[sequence.kinds >= MEDIA] = np.concatenate(of_images)
    return replace(
        sequence,
        ids=np.repeat(sequence.ids, counts),
        kinds=np.repeat(sequence.kinds, counts),
        images=[resized_image(image, repeats) for image in sequence.images],
    )
