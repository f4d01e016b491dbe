"""The attention that the models are loaded with, through the `AttentionInterface` of `transformers`.

It takes one mask for each block of a packed row, so the cost is the sum of the blocks' squares rather than the
square of the row. `transformers` builds no masks for a name that it doesn't know: models.py passes every one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from vlm_ddp.nets import cpu
from vlm_ddp.util.errors import UserError

STRIP = 512  # queries
Kernel = Callable[
    [Tensor, Tensor, Tensor, Tensor | None, float, float], Tensor
]  # all [batch, heads, tokens, width]


def sdpa(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, scale: float
) -> Tensor:
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask=mask, dropout_p=dropout, scale=scale
    )


def eager(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, scale: float
) -> Tensor:
    scores = (query * scale) @ key.mT
    if mask is not None:
        scores = scores + mask
    return cpu.dropout(scores.softmax(-1), dropout) @ value


def auto(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, scale: float
) -> Tensor:
    """On a CPU, SDPA misses the fast bf16 matrix product: plain products, a head at a time, take half as long."""
    scores = query.shape[2] * key.shape[2]
    if not query.is_cpu or value.dtype != torch.bfloat16 or scores > 2048**2:
        return sdpa(query, key, value, mask, dropout, scale)
    if scores < 512**2:
        return eager(query, key, value, mask, dropout, scale)
    masks = [None] * len(query) if mask is None else list(mask.expand(len(query), 1, -1, -1)[:, 0])
    heads = [
        eager(q, k, v, own, dropout, scale)
        for queries, keys, values, own in zip(query, key, value, masks, strict=True)
        for q, k, v in zip(queries, keys, values, strict=True)
    ]
    return torch.stack(heads).unflatten(0, query.shape[:2])


def causal(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float
) -> Tensor:
    """For rows that hold one sequence each. The queries are the last of the keys, and none sees a later one."""
    count, seen = query.shape[2], key.shape[2] - query.shape[2]
    if count == 1:
        return kernel(query, key, value, None, dropout, scale)
    if (
        not seen
        and kernel is not eager
        and not (kernel is auto and query.is_cpu and value.dtype == torch.bfloat16)
    ):
        return F.scaled_dot_product_attention(
            query, key, value, is_causal=True, dropout_p=dropout, scale=scale
        )
    outputs = []
    for strip in query.split(
        STRIP, dim=2
    ):  # plain products would also compute the half that is masked
        start, seen = seen, seen + strip.shape[2]
        mask = additive(
            torch.ones(strip.shape[2], seen, dtype=torch.bool, device=key.device).tril(start),
            value.dtype,
        )
        outputs.append(kernel(strip, key[:, :, :seen], value[:, :, :seen], mask, dropout, scale))
    return torch.cat(outputs, dim=2)


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """The form of a mask that every kernel takes: 0 where visible, minus infinity elsewhere."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


@torch.compiler.disable  # the number and sizes of blocks change with every batch
def attend(
    kernel: Kernel,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    block_masks: list[Tensor] | None = None,
    whole_rows: bool = False,
    **others: Any,
) -> tuple[Tensor, None]:
    unmasked = (
        block_masks is None
        and attention_mask is None
        and not whole_rows
        and getattr(module, "is_causal", False)
    )
    if unmasked or others.get("softcap") or others.get("s_aux") is not None:
        raise UserError(
            f"{type(module).__name__} needs more than the masked attention that packed examples use"
        )
    query, key = (
        query.to(value.dtype),
        key.to(value.dtype),
    )  # rotary embeddings may have widened them
    scale = scaling or query.shape[-1] ** -0.5
    heads, repeats = query.shape[1], query.shape[1] // key.shape[1]
    if whole_rows:
        key, value = (
            tensor.repeat_interleave(repeats, 1) if repeats > 1 else tensor
            for tensor in (key, value)
        )
        return causal(kernel, query, key, value, dropout, scale).transpose(1, 2).contiguous(), None
    if block_masks is None:
        masks, blocks = [attention_mask], [(query, key, value)]
    else:
        masks = list(block_masks)
        rows, columns = ([mask.shape[axis] for mask in block_masks] for axis in (0, 1))
        blocks = list(
            zip(query.split(rows, 2), key.split(columns, 2), value.split(columns, 2), strict=True)
        )
    outputs = []
    for (q, k, v), mask in zip(blocks, masks, strict=True):
        if (
            repeats > 1
        ):  # query heads that share a key head are stacked as rows, so keys are not copied
            q = q.reshape(len(q), heads // repeats, -1, q.shape[-1])
            mask = None if mask is None else mask.tile(repeats, 1)
        output = kernel(q, k, v, mask, dropout, scale)
        outputs.append(output.reshape(len(q), heads, -1, output.shape[-1]).transpose(1, 2))
    return torch.cat(outputs, dim=1).contiguous(), None


def register(name: str) -> str:
    """The `attn_implementation` for one of the kernels above."""
    # With "sdpa" in its name, `transformers` would refuse it for models whose own SDPA path is turned off.
    known_as = f"blocks_{name.replace('sdpa', 'fused')}"
    AttentionInterface.register(
        known_as, partial(attend, {"auto": auto, "sdpa": sdpa, "eager": eager}[name])
    )
    return known_as
