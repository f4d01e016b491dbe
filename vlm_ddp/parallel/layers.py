"""A model's repeated layers: the units of activation checkpointing, compiling and sharding."""

from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def find(module: nn.Module) -> list[nn.Module]:
    found = []
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            found.append(child)
        else:
            found += find(child)
    return found


def checkpoint_activations(model: nn.Module) -> None:
    """Keep only each layer's input. The switch in `transformers` skips Florence-2's tower."""
    for layer in find(model):
        layer.forward = partial(recomputed, layer.forward)


def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if not torch.compiler.is_compiling():  # its second run must see the same context variables
        forward = partial(in_context, copy_context(), forward)
    # The re-entrant kind gives no gradient to adapters behind frozen inputs, and confuses DDP.
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def in_context(context: Context, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return context.copy().run(forward, *args, **kwargs)
