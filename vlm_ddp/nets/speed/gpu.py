"""What spares a GPU launches and waits.

A step launches thousands of small kernels, and Python takes longer to launch one than the GPU to
run it. Reading a value back is worse: Python then waits until the GPU has nothing left to do.
Each part here gives a module of ours a subclass, or a method, that computes the same. Within the
repeated layers it must be a subclass, or `--compile` would compile each layer anew.
"""

import inspect
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlm_ddp.nets import stock, views
from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.changes import Change, SpeedUp


def speed_ups(model: Backbone) -> list[SpeedUp]:
    rms_norms, layer_norms, patches, reads = [], [], [], []
    for module in model.modules():
        if not stock.is_from_a_library(module.forward):
            continue
        if type(module).__name__.endswith("RMSNorm"):
            rms_norms += fuse_rms_norm(module)
        if type(module) is nn.LayerNorm and model.dtype == torch.bfloat16:
            layer_norms += narrow_layer_norm(module)
        if type(module) is nn.Conv3d:
            patches.append(Change(module, "__class__", PatchConv3d))
        if model.family.tested and is_stock_method(module, "_deepstack_process"):
            reads.append(Change(module, "_deepstack_process", add_at_images))
    if model.family.tested and is_stock_method(model.net.base_model, "get_placeholder_mask"):
        reads += skip_counting_placeholders(model.net.base_model)
    return [
        SpeedUp("fused RMSNorm", rms_norms),
        SpeedUp("LayerNorm in bf16", layer_norms),
        SpeedUp("patches by a matrix product", patches),
        SpeedUp("placing images without a read from the GPU", reads),
    ]


def is_stock_method(module: nn.Module, name: str) -> bool:
    return stock.package_of(getattr(module, name, None)) == "transformers"


def fuse_rms_norm(norm: nn.Module) -> list[Change]:
    """`transformers` spells it out in 8 operations, and 14 more for the backward pass.

    Most multiply by the weight, and some by 1 + the weight. We try both on random numbers.
    """
    eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    weights = dict(norm.named_parameters())
    if eps is None or list(weights) != ["weight"] or weights["weight"].ndim != 1:
        return []
    generator = torch.Generator().manual_seed(0)
    numbers = torch.randn(3, len(weights["weight"]), generator=generator)
    weight, inputs = numbers[0], numbers[None, 1:] * eps**0.5  # so small that eps matters
    expected = torch.func.functional_call(views.without_hooks(norm), {"weight": weight}, inputs)
    for offset in (0, 1):
        found = F.rms_norm(inputs, weight.shape, weight + offset, eps)
        if torch.allclose(found, expected, atol=1e-4):
            return [Change(norm, "__class__", fused_kind(type(norm), eps, offset))]  # type: ignore[arg-type]
    return []


@cache
def fused_kind(kind: type, eps: float, offset: int) -> type:
    def forward(norm: Any, inputs: Tensor) -> Tensor:
        weight = norm.weight + offset if offset else norm.weight
        with torch.autocast(inputs.device.type, enabled=False):  # it sums in float32 anyway
            return F.rms_norm(inputs, weight.shape, weight.to(inputs.dtype), eps)

    return type(f"{kind.__name__}Fused", (kind,), {"forward": forward})


def narrow_layer_norm(norm: nn.LayerNorm) -> list[Change]:
    """Autocast would widen a frozen norm's input to float32, and the next layer narrow it again."""
    weights = [norm.weight, norm.bias]
    if all(type(weight) is nn.Parameter and not weight.requires_grad for weight in weights):
        weight, bias = (weight.detach().bfloat16() for weight in weights)
        norm.register_buffer("narrow_weight", weight, persistent=False)
        norm.register_buffer("narrow_bias", bias, persistent=False)
        return [Change(norm, "__class__", NarrowLayerNorm)]
    return []


class NarrowLayerNorm(nn.LayerNorm):
    narrow_weight: Tensor
    narrow_bias: Tensor

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.dtype != torch.bfloat16:
            return super().forward(inputs)
        with torch.autocast(inputs.device.type, enabled=False):
            shape = self.normalized_shape
            return F.layer_norm(inputs, shape, self.narrow_weight, self.narrow_bias, self.eps)


class PatchConv3d(nn.Conv3d):
    """A kernel as large as its input is a matrix product, with no cuDNN plan for each size."""

    def forward(self, patches: Tensor) -> Tensor:
        is_plain = self.groups == 1 and self.padding == (0, 0, 0) and self.dilation == (1, 1, 1)
        if not is_plain or patches.shape[2:] != self.kernel_size:
            return super().forward(patches)
        output = F.linear(patches.flatten(1), self.weight.flatten(1), self.bias)
        return output[..., None, None, None]


def add_at_images(hidden: Tensor, is_image: Tensor, features: Tensor) -> Tensor:
    """Qwen3-VL indexes with the mask, which reads back how many places it has."""
    spread = torch.zeros_like(hidden).masked_scatter_(is_image[..., None], features.to(hidden))
    return hidden + spread


def skip_counting_placeholders(base_model: Any) -> list[Change]:
    """Given the features, it reads back the number of image tokens to compare. image_tokens.py has
    compared them already, from their shapes."""
    find = base_model.get_placeholder_mask
    features = inspect.signature(find).parameters.get("image_features")
    if not features or features.default is not None:
        return []

    def without_features(input_ids: Tensor, inputs_embeds: Tensor, **_: Any) -> Any:
        return find(input_ids, inputs_embeds)

    return [Change(base_model, "get_placeholder_mask", without_features)]
