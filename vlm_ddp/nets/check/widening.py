"""Running a 16-bit model in float32, to tell rounding from a fault, in about the same memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.changes import Change
from vlm_ddp.parallel import layers

NARROW = (torch.bfloat16, torch.float16)


def changes(model: Backbone) -> list[Change]:
    """A module's weights are widened only while it runs. A repeated layer runs again in the
    backward pass, so that its wide weights and its activations needn't be kept."""
    found = [Change(model, "dtype", torch.float32)]
    repeated = layers.find(model.net)
    for layer in repeated:
        wide = partial(widened, list(layer.modules()), layer.forward)
        found.append(Change(layer, "forward", partial(layers.recomputed, wide)))

    within_layers = {module for layer in repeated for module in layer.modules()}
    for module in model.modules():
        if hasattr(module, "compute_dtype"):  # of 4-bit weights
            found.append(Change(module, "compute_dtype", torch.float32))
        if module in within_layers or not list(module.parameters(recurse=False)):
            continue
        # A table of embeddings can be gigabytes, and only the rows that it gives need widening.
        holders = [] if isinstance(module, nn.Embedding) else [module]
        found.append(Change(module, "forward", partial(widened, holders, module.forward)))
    return found


def widened(
    holders: list[nn.Module], forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    narrow = [dict(holder._parameters) for holder in holders]
    for holder in holders:
        holder._parameters.update({name: wide(w) for name, w in holder._parameters.items()})
    try:
        return wide(forward(*map(wide, args), **kwargs))
    finally:
        for holder, weights in zip(holders, narrow, strict=True):
            holder._parameters.update(weights)


def wide(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in NARROW else value
