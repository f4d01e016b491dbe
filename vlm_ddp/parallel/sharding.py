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
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)
from transformers import PretrainedConfig

from vlm_ddp.parallel.ranks import Ranks
from vlm_ddp.util.errors import UserError

# Each rank computes some heads, or a part of the MLP. The next layer adds their results up. These
# names are for a model that has no plan of its own.
BY_OUTPUT = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "fc1"}
BY_INPUT = {"o_proj", "out_proj", "down_proj", "fc2"}


@dataclass
class Plan:
    place: Callable[..., object]  # moves the model, or one module of it, to a device
    language_layers: list[nn.Module]
    split_styles: dict[str, str] = field(default_factory=dict)  # the model's tensor-parallel plan
    kept_whole: set[nn.Parameter] = field(default_factory=set)


def check(config: PretrainedConfig, world_size: int, tensor_parallel: int) -> None:
    sizes = {"the number of ranks": world_size}
    split_sizes = ("attention_heads", "key_value_heads", "intermediate_size", "ffn_dim")
    for name, value in config.get_text_config().to_dict().items():
        if name.endswith(split_sizes) and isinstance(value, int):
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
            split(layer, styles_for(layer, plan.split_styles), mesh["split"])
        fully_shard(layer, **options)
    plan.place(ranks.device)
    # The rest is one unit, which keeps tied weights tied.
    sharded = fully_shard(model, ignored_params=plan.kept_whole, **options)
    model.no_sync = partial(no_sync, sharded)  # type: ignore[assignment]
    return model


def styles_for(layer: nn.Module, model_plan: dict[str, str]) -> dict[str, str]:
    """How to split each module of a layer. An attention or MLP is split whole, or not at all."""
    by_name = {name.removeprefix("layers.*."): style for name, style in model_plan.items()}
    styles = {}
    for name, _ in layer.named_modules():
        kind = name.rpartition(".")[2]
        if name in by_name:
            styles[name] = by_name[name]
        elif not model_plan and kind in BY_OUTPUT | BY_INPUT:
            styles[name] = "colwise" if kind in BY_OUTPUT else "rowwise"
    known = ("colwise", "rowwise", "replicated_with_grad_allreduce")
    whole = {name.rpartition(".")[0] for name, style in styles.items() if style not in known}
    return {name: style for name, style in styles.items() if name.rpartition(".")[0] not in whole}


def split(layer: nn.Module, styles: dict[str, str], mesh: DeviceMesh) -> None:
    """Of an adapter's two matrices, the one that touches the split side is split with it."""
    plan: dict[str, ParallelStyle] = {}
    for name, style_name in styles.items():
        module = layer.get_submodule(name)
        if style_name == "replicated_with_grad_allreduce":
            module.forward = partial(with_summed_gradients, module, module.forward, mesh)
            continue
        style = ColwiseParallel if style_name == "colwise" else RowwiseParallel
        if isinstance(module, LoraLayer):
            side = "lora_B" if style_name == "colwise" else "lora_A"
            plan[f"{name}.base_layer"] = style()
            plan[f"{name}.{side}.default"] = style()
        else:
            plan[name] = style()
    if plan:
        parallelize_module(layer, mesh, plan, src_data_rank=None)  # all have the same weights


def with_summed_gradients(
    module: nn.Module, forward: Callable[..., Tensor], mesh: DeviceMesh, *args: Tensor
) -> Tensor:
    """For a norm over each head. A rank sees only its own heads, so its gradient is a part."""
    weights = dict(module.named_parameters(recurse=False))
    try:
        for name, weight in weights.items():
            copy = DTensor.from_local(weight, mesh, [Replicate()], run_check=False)
            module._parameters[name] = copy.to_local(grad_placements=[Partial()])  # type: ignore[assignment]
        return forward(*args)
    finally:
        module._parameters.update(weights)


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
