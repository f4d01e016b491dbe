"""Stand-ins for the few places where PyTorch on a CPU is slow. None of this acts on a GPU."""

import ctypes
import platform
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


def has_bf16() -> bool:
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def keep_freed_memory() -> None:
    """glibc hands large tensors back to the kernel, and every step then faults the same pages in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)


def dropout(values: Tensor, probability: float) -> Tensor:
    """`F.dropout` draws each value's fate on one core, which can take as long as the layer. Here the mask is a window,
    at a random place, into a long strip of independent draws: it costs one product, and no memory of its own."""
    if not probability:
        return values
    if not values.is_cpu or probability == 1 or torch.compiler.is_compiling():
        return F.dropout(values, probability)
    count = values.numel()
    masks = strip(2 ** max(22, (count + count // 4).bit_length()), probability, values.dtype)
    start = int(
        torch.randint(len(masks) - count, ())
    )  # torch's seed decides, and checkpointing replays it
    return values * masks[start : start + count].view(values.shape)


@cache
def strip(length: int, probability: float, dtype: torch.dtype) -> Tensor:
    kept = np.random.default_rng(length).random(length, np.float32) >= probability
    return torch.from_numpy(kept).to(dtype).div_(1 - probability)


class Dropout(nn.Dropout):
    def forward(self, values: Tensor) -> Tensor:
        return dropout(values, self.p) if self.training else values


def use_in_bart(layer: Any) -> None:
    """A BART layer calls `F.dropout` itself. Turn those calls off, and drop the same values through hooks."""
    rate, inner_rate, layer.dropout, layer.activation_dropout = (
        layer.dropout,
        layer.activation_dropout,
        0.0,
        0.0,
    )
    layer.activation_fn.register_forward_hook(
        lambda own, _, out: dropout(out, inner_rate * own.training)
    )
    layer.fc2.register_forward_hook(lambda own, _, out: dropout(out, rate * own.training))
    for attention in filter(None, (layer.self_attn, getattr(layer, "encoder_attn", None))):
        attention.register_forward_hook(
            lambda own, _, out: (dropout(out[0], rate * own.training), out[1])
        )
