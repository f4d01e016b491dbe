"""Saving and restoring the state of any optimizer, by parameter name, in any layout of ranks.

The files are safetensors, also when sharded: `torch.distributed.checkpoint` would write a pickle.
"""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from vlm_ddp.nets import Backbone
from vlm_ddp.nets.loading import model_files
from vlm_ddp.run.optimizers import local_optimizer, parameters_of
from vlm_ddp.util import storage
from vlm_ddp.util.checkpoint_format import OPTIMIZER

EXTRA = "extra_state"
# Before these, a key says that its value is no tensor with axes. safetensors gets one of length 1.
SCALAR, NUMBER = "@scalar", "@number"


def kind(optimizer: Optimizer) -> str:
    return type(local_optimizer(optimizer)).__name__


def held_parameters(model: Backbone, optimizer: Optimizer) -> dict[str, Any]:
    """Those whose state this rank holds. Names are the same in every layout, as places aren't."""
    held = set(map(id, parameters_of(local_optimizer(optimizer))))
    return {name: value for name, value in model.named_weights() if id(value) in held}


def save(
    model: Backbone, optimizer: Optimizer, extra_state: dict[str, Tensor], checkpoint: Path
) -> None:
    local = local_optimizer(optimizer)
    tensors = {}
    for name, parameter in held_parameters(model, optimizer).items():
        for key, value in local.state.get(parameter, {}).items():
            if isinstance(value, int | float):
                dtype = torch.int64 if isinstance(value, int) else torch.float64
                tensors[f"{name}.{key}{NUMBER}"] = torch.tensor([value], dtype=dtype)
            elif isinstance(value, Tensor) and value.ndim == 0:
                suffix = "" if key == "step" else SCALAR
                tensors[f"{name}.{key}{suffix}"] = value.reshape(1)
            elif value is not None:
                tensors[f"{name}.{key}"] = value
    extra = {f"{EXTRA}.{name}": torch.atleast_1d(value) for name, value in extra_state.items()}

    folder, first = checkpoint / OPTIMIZER, dist.get_rank() == 0
    if any(isinstance(value, DTensor) for value in (tensors | extra).values()):
        writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
        dcp.save(tensors | extra, storage_writer=writer)
    elif first or local is not optimizer:  # under ZeRO each rank has its own tensors
        file = folder / f"rank-{dist.get_rank()}.safetensors"
        save_file(tensors | extra if first else tensors, file)
        storage.flush(file)


def restore(
    model: Backbone, optimizer: Optimizer, extra_state: dict[str, Tensor], checkpoint: Path
) -> None:
    """Each rank reads the pieces that it needs, whatever layout wrote them."""
    local = local_optimizer(optimizer)
    reader = dcp.HuggingFaceStorageReader(str(checkpoint / OPTIMIZER))
    saved: dict[str, Any] = reader.read_metadata().state_dict_metadata
    parameters = held_parameters(model, optimizer)

    # `dcp.load` fills tensors that exist already.
    wanted = {f"{EXTRA}.{name}": torch.atleast_1d(value) for name, value in extra_state.items()}
    missing = [name for name in wanted if name not in saved]
    for full_name, metadata in saved.items():
        name = full_name.rpartition(".")[0]
        if name in parameters:
            parameter, dtype = parameters[name], metadata.properties.dtype
            if metadata.size == parameter.shape and not is_scalar(full_name):
                wanted[full_name] = torch.zeros_like(parameter, dtype=dtype)  # sharded like it
            else:
                wanted[full_name] = torch.zeros(metadata.size, dtype=dtype, device=parameter.device)
    if any(not name.startswith(EXTRA) for name in saved):  # plain SGD has no state
        found = {full_name.rpartition(".")[0] for full_name in wanted}
        missing += parameters.keys() - found
    model_files.refuse_missing(str(checkpoint / OPTIMIZER), missing)
    dcp.load(wanted, storage_reader=reader)

    steps_on_device = local.defaults.get("fused") or local.defaults.get("capturable")
    for full_name, tensor in wanted.items():
        name, _, key = full_name.rpartition(".")
        if name not in parameters:
            continue
        value: Any = tensor.reshape(()) if is_scalar(full_name) else tensor
        if key.endswith(NUMBER):
            value = value.item()
        elif key == "step" and not steps_on_device:
            value = value.cpu()
        local.state[parameters[name]][key.removesuffix(SCALAR).removesuffix(NUMBER)] = value


def is_scalar(full_name: str) -> bool:
    return full_name.endswith((".step", SCALAR, NUMBER))
