"""Qwen3-VL's experts are published with their inputs first, and `transformers` holds them the other
way round. It reads both, and tells them apart by shape. vLLM takes only the published layout."""

import shutil
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import PretrainedConfig

from vlm_ddp.nets.loading.downloads import digest, weight_files
from vlm_ddp.util import storage
from vlm_ddp.util.console import log

MODEL_TYPE = "qwen3_vl_moe"


def transpose(file: Path, target: Path) -> None:
    tensors = load_file(file)
    for name, tensor in tensors.items():
        if ".experts." in name and tensor.shape[1] != tensor.shape[2]:
            tensors[name] = tensor.transpose(1, 2).contiguous()
    draft = target.with_suffix(".new")  # the other tensors are still mapped from `file`
    save_file(tensors, draft, metadata={"format": "pt"})
    draft.replace(target)


def is_published(folder: Path, config: PretrainedConfig) -> bool:
    if config.model_type != MODEL_TYPE:
        return False
    width = config.get_text_config().hidden_size
    for file in weight_files(folder):
        if file.suffix != ".safetensors":
            return False
        with safe_open(file, "pt") as stored:
            for name in stored.keys():  # noqa: SIM118
                shape = stored.get_slice(name).get_shape()
                if ".experts." in name and shape[1] != shape[2]:
                    inputs_are_wide = name.endswith("gate_up_proj")
                    return inputs_are_wide == (shape[1] == width)
    return False


def as_held(folder: Path) -> Path:
    """A copy in the cache. Ranks can map it, where each would transpose a copy of its own."""
    weights = weight_files(folder)

    def convert(target: Path) -> None:
        log.info("Transposing the experts into the cache, so that the ranks can share them.")
        for file in folder.glob("*.json"):
            shutil.copyfile(file, target / file.name)
        for file in weights:
            transpose(file, target / file.name)

    key = digest([*weights, *sorted(folder.glob("*.json"))])
    return storage.cached_folder("converted", f"experts {key}".encode(), convert)
