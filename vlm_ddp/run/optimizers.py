"""Parameter groups, ZeRO, and clipping, for any optimizer and any layout of ranks."""

import inspect
from argparse import Namespace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from vlm_ddp.nets import Backbone
from vlm_ddp.parallel import machine, sharding
from vlm_ddp.util.errors import UserError


def check_something_trains(model: Backbone, args: Namespace) -> None:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(f"--freeze {' '.join(args.freeze)} leaves nothing to train")


def parameter_groups(model: Backbone, args: Namespace) -> list[dict[str, Any]]:
    """A group at --lr comes first if there is one. Its learning rate is the one that is logged."""
    rates = {"language": args.lr, "projector": args.projector_lr, "vision": args.vision_lr}
    groups: dict[Any, dict[str, Any]] = {}
    for name, parameter in model.named_weights():
        if not parameter.requires_grad:
            continue
        lr = rates[model.parts.of(name)]
        if lr is None:
            lr = args.lr
        weight_decay = args.weight_decay if parameter.ndim > 1 else 0.0  # not of norms and biases
        mesh = getattr(parameter, "device_mesh", None)  # one fused call can't mix meshes
        empty = {"params": [], "lr": lr, "weight_decay": weight_decay}
        groups.setdefault((lr, weight_decay, mesh), empty)["params"].append(parameter)
    return sorted(groups.values(), key=lambda group: group["lr"] != args.lr)


def shard_state(optimizer: Optimizer) -> Optimizer:
    """ZeRO: one rank holds each tensor's state, updates the tensor and sends it to the others."""
    from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

    accepted = inspect.signature(type(optimizer)).parameters
    options = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    return ZeroRedundancyOptimizer(optimizer.param_groups, type(optimizer), **options)


def local_optimizer(optimizer: Optimizer) -> Optimizer:
    """Under ZeRO, the one that holds this rank's part of the state."""
    return getattr(optimizer, "optim", optimizer)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradients_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter.grad for parameter in parameters_of(optimizer) if parameter.grad is not None]


def clip_gradients(optimizer: Optimizer, max_norm: float) -> Tensor:
    """`clip_grad_norm_`, also for tensors on different meshes. Returns the norm before clipping."""
    gradients = gradients_of(optimizer)
    norm = sharding.norm(gradients)
    if max_norm:
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)
        torch._foreach_mul_([sharding.local(gradient) for gradient in gradients], factor)
    return norm


def may_step(optimizer: Optimizer, finite: Tensor) -> bool:
    """Keep an update that is not `finite` from the weights.

    A fused optimizer reads `found_inf` on the GPU and then does nothing, so we needn't wait to see.
    """
    local = local_optimizer(optimizer)
    if local.defaults.get("fused"):
        local.found_inf = (~finite).float()  # type: ignore[attr-defined]
        return True
    return bool(finite)


def gradient_statistics(optimizer: Optimizer) -> dict[str, Tensor]:
    gradients = gradients_of(optimizer)
    zeros = [(sharding.local(gradient) == 0).sum(dtype=torch.float64) for gradient in gradients]
    return {
        "param_norm": sharding.norm([weight.detach() for weight in parameters_of(optimizer)]),
        "zero_grads": sharding.total(gradients, zeros).round().long(),
    }


def gigabytes_held(model: Backbone, optimizer: Optimizer) -> dict[str, float]:
    """By this rank."""

    def gigabytes(tensors: list[Any]) -> float:
        return sum(sharding.local(t).nbytes for t in tensors if isinstance(t, Tensor)) / 1e9

    state = [
        value for entry in local_optimizer(optimizer).state.values() for value in entry.values()
    ]
    return {
        "weights_gb": gigabytes(list(model.parameters())),
        "optimizer_gb": gigabytes(state),
        "peak_memory_gb": machine.peak_bytes(model.device) / 1e9,
    }
