"""A LoRA layer as one node of the autograd graph, with a third fewer operations than peft's.

    output = inputs @ weight.T + scale * dropout(inputs) @ down.T @ up.T

peft computes the second term, scales it and adds it, and each of those reads and writes a tensor of
the output's size. Here the last matrix product adds into the output, and so does the backward pass.
"""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from vlm_ddp.nets import stock
from vlm_ddp.nets.changes import Change, SpeedUp
from vlm_ddp.nets.speed import cpu

STOCK_PARTS = (nn.Linear, nn.Identity, nn.Dropout, cpu.Dropout)


def speed_up(model: nn.Module) -> SpeedUp:
    """DoRA, quantized and convolutional layers stay as peft has them."""
    changes, spared = [], []
    modules: list[Any] = list(model.modules())
    for layer in modules:
        if type(layer) is not lora.Linear or type(layer.base_layer) is not nn.Linear:
            continue
        if layer.lora_variant or any(up.bias is not None for up in layer.lora_B.values()):
            continue
        reason = in_the_way(layer)
        if stock.package_of(layer.forward) != "peft":
            reason = "another `forward`"
        if reason:
            spared.append(reason)
        else:
            changes.append(Change(layer, "__class__", FusedLinear))
    return SpeedUp("fused LoRA", changes, spared)


def in_the_way(layer: Any) -> str:
    """What the fused layer would skip, if anything. It asks at every call, for a later edit."""
    if layer.active_adapters != ["default"] or "default" not in layer.lora_A:
        return "another adapter"
    dropout = layer.lora_dropout["default"]
    for part in (layer.base_layer, layer.lora_A["default"], layer.lora_B["default"], dropout):
        has_forward_hook = part._forward_hooks or part._forward_pre_hooks
        if has_forward_hook or part._backward_hooks or part._backward_pre_hooks:
            return "a hook"
        if type(part) not in STOCK_PARTS or "forward" in part.__dict__:
            return "another `forward`"
    return ""


class FusedLinear(lora.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        base = self.base_layer
        device = inputs.device.type
        dtype = (
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype
        )
        is_plain = not self.disable_adapters and not self.merged_adapters and not in_the_way(self)
        if not is_plain or base.weight.requires_grad or base.weight.dtype != dtype:
            return super().forward(inputs)

        inputs = inputs.to(dtype)
        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        scale = self.scaling["default"]
        probability = getattr(self.lora_dropout["default"], "p", 0.0) if self.training else 0.0
        if torch.compiler.is_compiling():  # the compiler fuses this by itself
            low = F.linear(F.dropout(inputs, probability), down) * scale
            return F.linear(inputs, base.weight, base.bias) + F.linear(low, up)
        return Adapted.apply(inputs, base.weight, base.bias, down, up, scale, probability)


class Adapted(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor,
        up: Tensor,
        scale: float,
        probability: float,
    ) -> Tensor:
        ctx.scale, ctx.shape, ctx.master_dtype = scale, inputs.shape, down.dtype
        ctx.probability = probability
        down, up = down.to(inputs.dtype), up.to(inputs.dtype)
        rows = inputs.reshape(-1, inputs.shape[-1])
        dropped, kept = dropout(rows, probability)
        low = scaled_product(dropped, down.T, scale)  # [tokens, rank]
        ctx.save_for_backward(weight, down, up, dropped, kept, low)

        output = F.linear(rows, weight, bias).addmm_(low, up.T)
        # Detached, since a view that leaves this function could not be changed in place.
        return output.view(*inputs.shape[:-1], -1).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, down, up, dropped, kept, low = ctx.saved_tensors
        grad = grad.reshape(-1, grad.shape[-1])
        grad_low = scaled_product(grad, up, ctx.scale)
        wide = {"out_dtype": ctx.master_dtype} if grad.is_cuda else {}  # saves a cast
        grad_down = torch.mm(grad_low.T, dropped, **wide)
        grad_up = torch.mm(grad.T, low, **wide)

        grad_inputs = None
        if ctx.needs_input_grad[0]:
            grad_inputs = dropout_backward(grad_low @ down, kept, ctx.probability)
            grad_inputs = grad_inputs.addmm_(grad, weight).view(ctx.shape)
        return grad_inputs, None, None, grad_down, grad_up, None, None


def scaled_product(a: Tensor, b: Tensor, scale: float) -> Tensor:
    return torch.addmm(b[0], a, b, beta=0, alpha=scale)  # at beta 0, the first is not read


def dropout(rows: Tensor, probability: float) -> tuple[Tensor, Tensor | None]:
    """The result, and what was kept: as a mask on a GPU, and as factors on a CPU."""
    if not probability:
        return rows, None
    if rows.is_cpu or probability == 1:
        factors = cpu.dropout_factors(rows, probability)
        return rows * factors, factors
    return torch.native_dropout(rows, probability, True)


def dropout_backward(grad: Tensor, kept: Tensor | None, probability: float) -> Tensor:
    if kept is None:
        return grad
    if kept.dtype == torch.bool:
        return torch.ops.aten.native_dropout_backward(grad, kept, 1 / (1 - probability))
    return grad.mul_(kept)
