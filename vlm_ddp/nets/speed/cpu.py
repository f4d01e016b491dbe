"""All that is faster only on a CPU. A GPU runs none of this."""

from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.changes import Change, SpeedUp
from vlm_ddp.nets.sharing import attention
from vlm_ddp.nets.stock import package_of
from vlm_ddp.parallel import layers

STRIP = 512  # queries


def speed_ups(model: Backbone, kernel: str) -> list[SpeedUp]:
    """`kernel` is the value of --attention."""
    found = [cheaper_dropout(model)]
    if kernel == "auto" and model.dtype == torch.bfloat16:
        found.append(by_products(model))
    return found


def cheaper_dropout(model: Backbone) -> SpeedUp:
    changes = []
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            stock = [one for one in layer.lora_dropout.values() if type(one) is nn.Dropout]
            changes += [Change(dropout, "__class__", Dropout) for dropout in stock]
    for layer in layers.find(model.part("language")):
        # BART's layers, as in Florence-2, call `F.dropout` themselves.
        is_stock = package_of(layer.forward) == "transformers" and "forward" not in vars(layer)
        if is_stock and getattr(layer, "activation_dropout", None):
            changes.append(Change(layer, "__class__", with_fast_dropout(type(layer))))  # type: ignore[arg-type]
    return SpeedUp("cheaper dropout", changes)


def by_products(model: Backbone) -> SpeedUp:
    AttentionInterface.register("products", unpacked_attention)
    AttentionMaskInterface.register("products", sdpa_mask)
    name = "attention by matrix products"
    if model.own_attention:
        return SpeedUp(name, [], [f"the attention function {model.own_attention}"])

    if model.family.tested and model.plain_attention == "eager":  # which is not its default
        return SpeedUp(name, [], ["eager attention"])

    changes = [Change(model, "kernel", attention_by_products)]
    if model.family.tested or not model.parts.vision:  # others may need more than this
        changes.append(Change(model, "plain_attention", "products"))
        set_by_level = set(map(id, attention.configs_of(model.part("language"))))
        for config in attention.configs_of(model.net):
            if id(config) not in set_by_level and attention.is_stock(config._attn_implementation):
                changes.append(Change(config, "_attn_implementation_internal", "products"))
    return SpeedUp(name, changes)


def unpacked_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """For a vision tower or a padded batch. It takes what SDPA takes in `transformers`."""
    if others.get("position_bias") is not None:
        arguments = (module, query, key, value, attention_mask)
        return sdpa_attention_forward(*arguments, dropout, scaling, is_causal, **others)
    repeats = query.shape[1] // key.shape[1]
    query, key, value = (
        query.to(value),
        repeat_kv(key.to(value), repeats),
        repeat_kv(value, repeats),
    )
    scale = scaling or query.shape[-1] ** -0.5
    if attention_mask is not None and attention_mask.dtype == torch.bool:
        # A row of padding sees nothing. With minus infinity throughout, its softmax would be NaN.
        attention_mask = attention.additive(attention_mask, value.dtype).clamp(min=-1e30)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    causal = is_causal and attention_mask is None and query.shape[2] > 1
    output = attention_by_products(query, key, value, attention_mask, dropout, scale, causal)
    return output.transpose(1, 2).contiguous(), None


def attention_by_products(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    scale: float,
    causal: bool = False,
) -> Tensor:
    """SDPA misses the fast bf16 matrix product.

    Plain products, a head at a time, take half as long.
    """
    if causal:
        strips, seen = [], 0  # or the products would also compute the half that is masked
        for strip in query.split(STRIP, dim=2):
            start, seen = seen, seen + strip.shape[2]
            visible = torch.ones(strip.shape[2], seen, dtype=torch.bool).tril(start)
            mask = attention.additive(visible, value.dtype)
            keys, values = key[:, :, :seen], value[:, :, :seen]
            strips.append(attention_by_products(strip, keys, values, mask, dropout, scale))
        return torch.cat(strips, dim=2)

    products = partial(attention.eager, dropout=dropout, scale=scale, drop=fast_dropout)
    scores = query.shape[2] * key.shape[2]
    if value.dtype != torch.bfloat16 or scores > 2048**2:
        return attention.sdpa(query, key, value, mask, dropout, scale)
    if scores < 512**2:
        return products(query, key, value, mask)
    heads = []
    for row in range(len(query)):
        row_mask = None if mask is None else mask.expand(len(query), 1, -1, -1)[row, 0]
        for q, k, v in zip(query[row], key[row], value[row], strict=True):
            heads.append(products(q, k, v, row_mask))
    return torch.stack(heads).unflatten(0, query.shape[:2])


def fast_dropout(values: Tensor, probability: float) -> Tensor:
    if not probability:
        return values
    if torch.compiler.is_compiling():
        return F.dropout(values, probability)
    return values * dropout_factors(values, probability)


def dropout_factors(values: Tensor, probability: float) -> Tensor:
    """`F.dropout` draws its mask on one core, which can take as long as the layer. Here the mask
    is a window, at a random place, into one long row of independent draws."""
    if probability == 1:
        return torch.zeros_like(values)
    count = values.numel()
    length = 2 ** max(22, (count + count // 4).bit_length())
    draws = row_of_draws(length, probability, values.dtype)
    start = int(torch.randint(length - count, ()))  # torch's seed decides, so it can be replayed
    return draws[start : start + count].view(values.shape)


@cache
def row_of_draws(length: int, probability: float, dtype: torch.dtype) -> Tensor:
    kept = np.random.default_rng(length).random(length, np.float32) >= probability
    return torch.from_numpy(kept).to(dtype).div_(1 - probability)


class Dropout(nn.Dropout):
    def forward(self, values: Tensor) -> Tensor:
        return fast_dropout(values, self.p) if self.training else values


class FastDropout(TorchFunctionMode):
    """In this block, and in this thread, `F.dropout` is `fast_dropout`."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.dropout and kwargs["training"] and not kwargs["inplace"]:
            return fast_dropout(args[0], kwargs["p"])
        return function(*args, **kwargs or {})


@cache
def with_fast_dropout(kind: Any) -> type:
    def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not layer.training or torch.compiler.is_compiling():
            return kind.forward(layer, *args, **kwargs)
        with FastDropout():
            return kind.forward(layer, *args, **kwargs)

    return type(f"{kind.__name__}WithFastDropout", (kind,), {"forward": forward})
