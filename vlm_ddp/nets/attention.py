"""The attention that models are loaded with, through the `AttentionInterface` of `transformers`.

It takes one mask for each block of a packed row, so the cost is the sum of the blocks' squares, not
the square of the row. `transformers` builds no masks for a name that it doesn't know.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from vlm_ddp.util.errors import UserError

# (query, key, value, mask, dropout, scale, is_causal), with tensors of [batch, heads, tokens,
# width]
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, float, float, bool], Tensor]


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    scale: float,
    is_causal: bool = False,
) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, scale=scale)


def eager(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    scale: float,
    is_causal: bool = False,
    drop: Callable[[Tensor, float], Tensor] = F.dropout,
) -> Tensor:
    scores = (query * scale) @ key.mT
    if is_causal:
        mask = causal_mask(query, key)
    if mask is not None:
        scores = scores + mask
    return drop(scores.softmax(-1), dropout) @ value


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """The form of a mask that every kernel takes: 0 where visible, minus infinity elsewhere."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def causal_mask(query: Tensor, key: Tensor) -> Tensor:
    """The queries are the last of the keys, and none sees a later one."""
    queries, keys = query.shape[-2], key.shape[-2]
    visible = torch.ones(queries, keys, dtype=torch.bool, device=key.device).tril(keys - queries)
    return additive(visible, key.dtype)


@torch.compiler.disable  # the number and sizes of blocks change with every batch
def attend(
    kernel: Kernel,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    block_masks: list[Tensor] | None = None,
    whole_rows: bool = False,  # each row is one causal sequence
    **others: Any,
) -> tuple[Tensor, None]:
    has_mask = block_masks is not None or attention_mask is not None or whole_rows
    lacks_mask = getattr(module, "is_causal", False) and not has_mask
    if lacks_mask or others.get("softcap") or others.get("s_aux") is not None:
        raise UserError(f"{type(module).__name__} needs more than plain, masked attention")
    query, key = query.to(value.dtype), key.to(value.dtype)  # rotary embeddings may widen them
    scale = scaling or query.shape[-1] ** -0.5
    heads = query.shape[1]
    repeats = heads // key.shape[1]  # query heads for each key head

    if whole_rows:
        if repeats > 1:
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        is_square = query.shape[2] == key.shape[2]
        mask = None if is_square or query.shape[2] == 1 else causal_mask(query, key)
        output = kernel(query, key, value, mask, dropout, scale, is_square)
        return output.transpose(1, 2).contiguous(), None

    masks, blocks = [attention_mask], [(query, key, value)]
    if block_masks is not None:
        masks = list(block_masks)
        rows = [mask.shape[0] for mask in block_masks]
        columns = [mask.shape[1] for mask in block_masks]
        pieces = (query.split(rows, 2), key.split(columns, 2), value.split(columns, 2))
        blocks = list(zip(*pieces, strict=True))
    outputs = []
    for (q, k, v), mask in zip(blocks, masks, strict=True):
        if repeats > 1:  # query heads that share a key head are stacked, so keys are not copied
            q = q.reshape(len(q), heads // repeats, -1, q.shape[-1])
            mask = None if mask is None else mask.tile(repeats, 1)
        output = kernel(q, k, v, mask, dropout, scale, False)
        outputs.append(output.reshape(len(q), heads, -1, output.shape[-1]).transpose(1, 2))
    return torch.cat(outputs, dim=1).contiguous(), None


def register(name: str, kernel: Kernel | None = None) -> str:
    """The `attn_implementation` for a value of --attention, or for another kernel."""
    # With "sdpa" in its name, `transformers` would refuse it for models whose own SDPA is off.
    known_as = f"blocks_{name.replace('sdpa', 'fused')}"
    kernel = kernel or (eager if name == "eager" else sdpa)
    AttentionInterface.register(known_as, partial(attend, kernel))
    return known_as
