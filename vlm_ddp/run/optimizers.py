"""The optimizer's parameter groups, the schedule's shape, and clipping."""

import math
from argparse import Namespace
from typing import Any

import torch
from torch import Tensor

from vlm_ddp.parallel import layers, sharding

EPSILON = 1e-6  # that of the `transformers.AdamW` behind Florence-2's published fine-tuning


def parameter_groups(model: Any, args: Namespace) -> list[dict[str, Any]]:
    """By rate and by decay; and by mesh, since one fused call can't mix tensors that are sharded differently."""
    rates = {"language": args.lr, "projector": args.projector_lr, "vision": args.vision_lr}
    groups: dict[Any, dict[str, Any]] = {}
    for name, parameter in model.net.named_parameters():
        if parameter.requires_grad:
            rate = rates[model.parts.of(name)]
            options = {
                "lr": args.lr if rate is None else rate,
                "weight_decay": args.weight_decay * (parameter.ndim > 1),
            }
            key = (*options.values(), getattr(parameter, "device_mesh", None))
            groups.setdefault(key, {"params": [], **options})["params"].append(parameter)
    return list(groups.values())


def zero_optimizer(groups: list[dict[str, Any]], options: dict[str, Any]) -> torch.optim.Optimizer:
    """AdamW with each tensor's state on one rank only, which updates the tensor and sends it to the others."""
    from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

    return ZeroRedundancyOptimizer(groups, torch.optim.AdamW, **options)


def lr_factor(step: int, total_steps: int, args: Namespace) -> float:
    """The share of the peak rate for the update that follows `step` finished ones."""
    warmup = math.ceil(args.warmup_ratio * total_steps)
    if step < warmup:
        return (step + 1) / warmup
    done = min(1.0, (step - warmup) / max(1, total_steps - warmup))
    shape = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}[
        args.schedule
    ]
    floor = args.min_lr / args.lr if args.lr else 0.0
    return floor + (1 - floor) * shape


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def clip_gradients(optimizer: torch.optim.Optimizer, max_norm: float) -> Tensor:
    """Returns the norm before clipping. Unlike `clip_grad_norm_`, this takes tensors on different meshes."""
    gradients = [
        parameter.grad for parameter in parameters_of(optimizer) if parameter.grad is not None
    ]
    norm = sharding.norm(gradients)
    if max_norm:
        torch._foreach_mul_(
            [sharding.local(gradient) for gradient in gradients],
            (max_norm / (norm + 1e-6)).clamp(max=1),
        )
    return norm


def skip_unless_finite(optimizer: torch.optim.Optimizer, value: Tensor) -> None:
    """Fused AdamW reads `found_inf` on the device and then leaves everything as it is, so nothing waits here."""
    local_optimizer(optimizer).found_inf = (~value.isfinite()).float()


def local_optimizer(optimizer: torch.optim.Optimizer) -> Any:
    """Under ZeRO, the one that holds this rank's part of the state."""
    return getattr(optimizer, "optim", optimizer)


def gradient_statistics(optimizer: torch.optim.Optimizer) -> dict[str, float]:
    parameters = parameters_of(optimizer)
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    zeros = [(sharding.local(gradient) == 0).sum(dtype=torch.float64) for gradient in gradients]
    norm = sharding.norm([parameter.detach() for parameter in parameters])
    return {"param_norm": norm.item(), "zero_grads": round(sharding.total(gradients, zeros).item())}


def gigabytes_held(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, device: torch.device
) -> dict[str, float]:
    """By this rank."""
    state = [
        tensor for entry in local_optimizer(optimizer).state.values() for tensor in entry.values()
    ]
    held = {"weights_gb": list(model.parameters()), "optimizer_gb": state}
    sizes = {
        name: sum(sharding.local(tensor).nbytes for tensor in tensors) / 1e9
        for name, tensors in held.items()
    }
    return sizes | {"peak_memory_gb": layers.peak_bytes(device) / 1e9}
