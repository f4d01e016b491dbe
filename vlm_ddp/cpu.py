"""Stand-ins for the few places where PyTorch on a CPU is slow. None of this acts on a GPU."""

import ctypes
import platform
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
    """`F.dropout` draws a double for each value, on one core. Sixteen bits are enough, and ten times faster."""
    if not probability:
        return values
    if not values.is_cpu or probability == 1 or torch.compiler.is_compiling():
        return F.dropout(values, probability)
    seed = int(torch.randint(2**62, ()))  # so that torch's seed, and its replay under checkpointing, still decide
    bits = np.random.SFC64(seed).random_raw(values.numel() // 4 + 1).view(np.uint16)[: values.numel()]
    threshold = min(round(probability * 2**16), 2**16 - 1)
    kept = torch.from_numpy((bits >= threshold).view(np.uint8)).view(values.shape)
    return Masked.apply(values, kept, 2**16 / (2**16 - threshold))


class Masked(torch.autograd.Function):
    """Keeps one byte for each value until the backward pass."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, values: Tensor, kept: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(kept)
        ctx.scale = scale  # type: ignore[attr-defined]
        return kept.to(values.dtype).mul_(values).mul_(scale)

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (kept,), scale = ctx.saved_tensors, ctx.scale  # type: ignore[attr-defined]
        return kept.to(gradient.dtype).mul_(gradient).mul_(scale), None, None


class Dropout(nn.Dropout):
    def forward(self, values: Tensor) -> Tensor:
        return dropout(values, self.p) if self.training else values


def use_in_bart(layer: Any) -> None:
    """A BART layer calls `F.dropout` itself. Turn those calls off, and drop the same values through hooks."""
    rate, inner_rate, layer.dropout, layer.activation_dropout = layer.dropout, layer.activation_dropout, 0.0, 0.0
    layer.activation_fn.register_forward_hook(lambda own, _, out: dropout(out, inner_rate * own.training))
    layer.fc2.register_forward_hook(lambda own, _, out: dropout(out, rate * own.training))
    for attention in filter(None, (layer.self_attn, getattr(layer, "encoder_attn", None))):
        attention.register_forward_hook(lambda own, _, out: (dropout(out[0], rate * own.training), out[1]))
