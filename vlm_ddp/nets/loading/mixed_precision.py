"""Load a checkpoint whose frozen weights have 16 bits and whose trained ones have 32, as it is.

`from_pretrained` gives all tensors one precision. In float32 a frozen 7B model would take 28 GB on
each rank, and in 16 bits the trained weights would be rounded.
"""

from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from vlm_ddp.nets.loading.downloads import weight_files

NARROW = {"BF16": torch.bfloat16, "F16": torch.float16}


def stored_dtypes(file: Path) -> dict[str, str]:
    with safe_open(file, "pt") as stored:
        return {name: stored.get_slice(name).get_dtype() for name in stored.keys()}  # noqa: SIM118


def narrow_dtype(folder: Path) -> torch.dtype | None:
    """The one 16-bit precision in the files, if there is one."""
    found = {dtype for file in weight_files(folder) for dtype in stored_dtypes(file).values()}
    narrow = found & NARROW.keys()
    return NARROW[narrow.pop()] if len(narrow) == 1 else None


def restore_float32(net: PreTrainedModel, folder: Path) -> bool:
    """Give a model that was loaded in 16 bits its float32 tensors back.

    False if that can't be done, because `transformers` stores one of them in pieces.
    """
    tensors: dict[str, Tensor] = net.state_dict(keep_vars=True)
    own = {id(tensor) for tensor in tensors.values()}
    by_stored_name = revert_weight_conversion(net, tensors)
    for file in weight_files(folder):
        names = [name for name, dtype in stored_dtypes(file).items() if dtype == "F32"]
        with safe_open(file, "pt") as stored:
            for name in names:
                if id(by_stored_name.get(name)) not in own:
                    return False
                by_stored_name[name].data = stored.get_tensor(name)
    return True
