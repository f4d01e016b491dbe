"""FSDP2 and tensor parallelism, from PyTorch's own engines, and working with their sharded tensors."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from vlm_ddp.parallel import layers
from vlm_ddp.parallel.ranks import Ranks
from vlm_ddp.util.errors import UserError

# Each rank computes some heads, or a part of the MLP; the layer that follows adds their results up.
BY_OUTPUT = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "fc1"}
BY_INPUT = {"o_proj", "out_proj", "down_proj", "fc2"}


def check(config: Any, world_size: int, tensor_parallel: int) -> None:
    sizes = {"the number of ranks": world_size}
    for name, value in getattr(config, "text_config", config).to_dict().items():
        if (
            name.endswith(("attention_heads", "key_value_heads", "intermediate_size", "ffn_dim"))
            and value
        ):
            sizes[f"the language model's {name}"] = value
    for name, value in sizes.items():
        if value % tensor_parallel:
            raise UserError(
                f"--tensor-parallel {tensor_parallel} must divide {name}, which is {value}"
            )


def shard(model: Any, ranks: Ranks, parallel: str) -> Any:
    """Layer by layer: a layer is only mapped from its file until its turn, so no rank ever holds the whole model.

    A frozen vision tower stays whole. Cache hits skip it, and a sharded module must run on all ranks or on none.
    """
    across_data = parallel != "ddp"
    shape = (1, ranks.data_ranks) if across_data else (ranks.data_ranks, 1)
    mesh = init_device_mesh(
        ranks.device.type,
        (*shape, ranks.tensor_parallel),
        mesh_dim_names=("copy", "shard", "split"),
    )
    options: dict[str, Any] = {
        "mesh": mesh["shard"] if across_data else mesh["copy", "shard"],
        "reshard_after_forward": False
        if parallel == "zero"
        else None,  # ZeRO keeps the weights whole through a pass
        "mp_policy": MixedPrecisionPolicy(
            param_dtype=ranks.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        ),
    }
    for layer in layers.find(model.part("language")):
        model.place(ranks.device, layer)
        if ranks.tensor_parallel > 1:
            split(layer, mesh["split"])
        fully_shard(layer, **options)
    whole = set()
    if "vision" in model.trained:
        for layer in layers.find(model.part("vision")):
            model.place(ranks.device, layer)
            fully_shard(layer, **options)
    else:
        before_cut = {"vision", "projector"} - model.trained
        whole = {
            parameter
            for name, parameter in model.net.named_parameters()
            if model.parts.of(name) in before_cut
        }
    model.place(ranks.device)
    fully_shard(
        model, ignored_params=whole, **options
    )  # the rest as one unit, which keeps tied weights tied
    model.no_sync = partial(no_sync, model)
    return model


def split(layer: nn.Module, mesh: DeviceMesh) -> None:
    """Of an adapter's two matrices, the one that touches the split side is split with it."""
    plan: dict[str, ParallelStyle] = {}
    for name, module in layer.named_modules():
        if (kind := name.rpartition(".")[2]) in BY_OUTPUT | BY_INPUT:
            style, side = (
                (ColwiseParallel, "lora_B") if kind in BY_OUTPUT else (RowwiseParallel, "lora_A")
            )
            for target in (
                (f"{name}.base_layer", f"{name}.{side}.default")
                if isinstance(module, LoraLayer)
                else [name]
            ):
                plan[target] = style()
    parallelize_module(
        layer, mesh, plan, src_data_rank=None
    )  # every rank has loaded the same weights


@contextmanager
def no_sync(model: Any) -> Iterator[None]:
    """Like DDP's. Gradients are still reduced into their shards each pass, or they would have to be held whole."""
    model.set_requires_all_reduce(False)
    yield
    model.set_requires_all_reduce(True)


def release(model: nn.Module) -> None:
    """Without a backward pass, FSDP leaves the outermost unit's weights gathered."""
    if hasattr(model, "reshard"):
        model.reshard()  # type: ignore[operator]


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def copies(tensor: Tensor) -> float:
    """How many ranks hold each of its values."""
    placements = enumerate(tensor.placements) if isinstance(tensor, DTensor) else ()
    shards = [tensor.device_mesh.size(axis) for axis, how in placements if not how.is_replicate()]  # type: ignore[attr-defined]
    return dist.get_world_size() / math.prod(shards)


def total(tensors: list[Tensor], values: list[Tensor]) -> Tensor:
    """Sum over the whole model, given a value for this rank's piece of each tensor."""
    if not isinstance(tensors[0], DTensor):
        return torch.stack(values).sum()
    summed = torch.stack(
        [value / copies(tensor) for tensor, value in zip(tensors, values, strict=True)]
    ).sum()
    dist.all_reduce(summed)
    return summed


def norm(tensors: list[Tensor]) -> Tensor:
    if not isinstance(tensors[0], DTensor):
        return nn.utils.get_total_norm(tensors, foreach=True)
    return total(tensors, [local(tensor).square().sum() for tensor in tensors]).sqrt()


def gathered(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Whole tensors in the first rank's main memory, one at a time. All ranks take part. Tied ones stay tied."""
    whole: dict[int, Tensor] = {}
    for tensor in state.values():
        if id(tensor) not in whole:
            value = tensor.detach()
            value = value.full_tensor() if isinstance(value, DTensor) else value
            whole[id(tensor)] = value.cpu() if dist.get_rank() == 0 else torch.empty(0)
    return {name: whole[id(tensor)] for name, tensor in state.items()}
