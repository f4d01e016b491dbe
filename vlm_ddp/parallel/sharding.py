"""FSDP2 and tensor parallelism, from PyTorch's own engines, and working with sharded tensors."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)
from transformers import PretrainedConfig

from vlm_ddp.parallel.ranks import Ranks
from vlm_ddp.util.errors import UserError

# Each rank computes some heads, or a part of the MLP. The next layer adds their results up.
BY_OUTPUT = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "fc1"}
BY_INPUT = {"o_proj", "out_proj", "down_proj", "fc2"}


@dataclass
class Plan:
    place: Callable[..., object]  # moves the model, or one module of it, to a device
    language_layers: list[nn.Module]
    vision_layers: list[nn.Module] = field(default_factory=list)
    kept_whole: set[nn.Parameter] = field(default_factory=set)


def check(config: PretrainedConfig, world_size: int, tensor_parallel: int) -> None:
    sizes = {"the number of ranks": world_size}
    split_sizes = ("attention_heads", "key_value_heads", "intermediate_size", "ffn_dim")
    for name, value in getattr(config, "text_config", config).to_dict().items():
        if name.endswith(split_sizes) and value:
            sizes[f"the language model's {name}"] = value
    for name, value in sizes.items():
        if value % tensor_parallel:
            raise UserError(
                f"--tensor-parallel {tensor_parallel} must divide {name}, which is {value}"
            )


def shard(model: nn.Module, plan: Plan, ranks: Ranks, parallel: str) -> nn.Module:
    """Layer by layer.

    One is only mapped from its file until its turn, so no rank holds them all.
    """
    if parallel == "ddp":  # tensor parallelism alone: each group of ranks has a copy of the model
        shape = (ranks.data_ranks, 1, ranks.tensor_parallel)
    else:
        shape = (1, ranks.data_ranks, ranks.tensor_parallel)
    mesh = init_device_mesh(ranks.device.type, shape, mesh_dim_names=("copy", "shard", "split"))
    options: dict[str, Any] = {
        "mesh": mesh["copy", "shard"] if parallel == "ddp" else mesh["shard"],
        # ZeRO keeps the weights whole from the forward pass to the backward pass.
        "reshard_after_forward": False if parallel == "zero" else None,
        "mp_policy": MixedPrecisionPolicy(
            param_dtype=ranks.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        ),
    }
    for layer in plan.language_layers:
        plan.place(ranks.device, layer)
        if ranks.tensor_parallel > 1:
            split(layer, mesh["split"])
        fully_shard(layer, **options)
    for layer in plan.vision_layers:
        plan.place(ranks.device, layer)
        fully_shard(layer, **options)
    plan.place(ranks.device)
    # The rest is one unit, which keeps tied weights tied.
    sharded = fully_shard(model, ignored_params=plan.kept_whole, **options)
    model.no_sync = partial(no_sync, sharded)  # type: ignore[assignment]
    return model


def split(layer: nn.Module, mesh: DeviceMesh) -> None:
    """Of an adapter's two matrices, the one that touches the split side is split with it."""
    plan: dict[str, ParallelStyle] = {}
    for name, module in layer.named_modules():
        kind = name.rpartition(".")[2]
        if kind not in BY_OUTPUT | BY_INPUT:
            continue
        style = ColwiseParallel if kind in BY_OUTPUT else RowwiseParallel
        if isinstance(module, LoraLayer):
            side = "lora_B" if kind in BY_OUTPUT else "lora_A"
            plan[f"{name}.base_layer"] = style()
            plan[f"{name}.{side}.default"] = style()
        else:
            plan[name] = style()
    parallelize_module(layer, mesh, plan, src_data_rank=None)  # all have loaded the same weights


@contextmanager
def no_sync(model: FSDPModule) -> Iterator[None]:
    """Like DDP's. Gradients are still reduced into their shards, or they would be held whole."""
    model.set_requires_all_reduce(False)
    yield
    model.set_requires_all_reduce(True)


def release(model: nn.Module) -> None:
    """Without a backward pass, FSDP leaves the outermost unit's weights gathered."""
    if isinstance(model, FSDPModule):
        model.reshard()


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def copies(tensor: Tensor) -> float:
    """How many ranks hold each of its values."""
    shards = []
    if isinstance(tensor, DTensor):
        for axis, placement in enumerate(tensor.placements):
            if not placement.is_replicate():
                shards.append(tensor.device_mesh.size(axis))
    return dist.get_world_size() / math.prod(shards)


def total(tensors: list[Tensor], values: list[Tensor]) -> Tensor:
    """Sum over the whole model, given a value for this rank's piece of each tensor."""
    if not isinstance(tensors[0], DTensor):
        return torch.stack(values).sum()
    shares = [value / copies(tensor) for tensor, value in zip(tensors, values, strict=True)]
    summed = torch.stack(shares).sum()
    dist.all_reduce(summed)
    return summed


def norm(tensors: list[Tensor]) -> Tensor:
    if not isinstance(tensors[0], DTensor):
        return nn.utils.get_total_norm(tensors, foreach=True)
    return total(tensors, [local(tensor).square().sum() for tensor in tensors]).sqrt()


def gathered(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Whole tensors in the first rank's main memory. All ranks take part. Tied ones stay tied."""
    whole: dict[int, Tensor] = {}
    for tensor in state.values():
        if id(tensor) in whole:
            continue
        value = tensor.detach()
        if isinstance(value, DTensor):
            value = value.full_tensor()
        whole[id(tensor)] = value.cpu() if dist.get_rank() == 0 else torch.empty(0)
    return {name: whole[id(tensor)] for name, tensor in state.items()}
