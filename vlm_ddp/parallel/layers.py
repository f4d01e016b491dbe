"""Trading computation for memory, and the layers that such choices apply to."""

import resource
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

LOGITS_AT_ONCE = 2**25  # 128 MB in float32


def summed_cross_entropy(head: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    """Long answers over a large vocabulary go in chunks, whose logits are computed again for the backward pass.

    `F.linear_cross_entropy` chunks too, but it takes a bare weight, and the head may carry an adapter.
    """

    def loss(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(head(hidden).float(), targets, reduction="sum")

    rows = max(1, LOGITS_AT_ONCE // head.out_features)
    if len(targets) <= rows:
        return loss(hidden, targets)
    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.stack([checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks]).sum()


def find(module: nn.Module) -> list[nn.Module]:
    """The repeated blocks of a tower or language model: the units of checkpointing, compiling and sharding."""
    found = []
    for child in module.children():
        is_block = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        found += [child] if is_block else find(child)
    return found


def checkpoint_activations(model: nn.Module) -> None:
    """Keep only each layer's input. The switch in `transformers` would skip Florence-2's vision tower."""
    for layer in find(model):
        layer.forward = partial(recomputed, layer.forward)


def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The re-entrant kind gives no gradient to adapters behind frozen inputs, and confuses DDP.
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
