"""LoRA adapters: `peft` makes the layers, and they are stored as `peft` reads them."""

import copy
import re
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PretrainedConfig, PreTrainedModel

from vlm_ddp.nets.loading import model_files
from vlm_ddp.nets.loading.trainable import embedding_names, find_parts, is_within
from vlm_ddp.util import extras
from vlm_ddp.util.errors import UserError

FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."


def in_4_bits(config: PretrainedConfig, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """QLoRA's options for `from_pretrained`. Only the language model's layers are quantized."""
    extras.require("bitsandbytes")
    with torch.device("meta"):
        parts = find_parts(model_files.auto_class(config).from_config(copy.deepcopy(config)))
    kept = [*filter(None, (parts.vision, *parts.projectors)), "lm_head"]
    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=kept,
    )
    return {"quantization_config": quantization, "device_map": {"": device}}


def attach(net: nn.Module, config: peft.LoraConfig) -> None:
    """Add the layers in place. Only they, and the modules that the adapter holds whole, train."""
    bare = copy.copy(config)
    bare.modules_to_save = None  # peft would keep a second copy of those modules
    bare.inference_mode = False
    with warnings.catch_warnings(action="ignore"):  # about tied layers, which `merge` takes care of
        peft.inject_adapter_in_model(bare, net)
    for name, module in net.named_modules():
        if isinstance(module, LoraLayer):
            module.cast_input_dtype_enabled = False  # autocast would only cast the input back
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # Or validation would repack the 4-bit weights for inference only.
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
        if name.endswith(tuple(config.modules_to_save or ())):
            module.requires_grad_(True)
    for parameter in net.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def stored_name(name: str) -> str:
    """peft's name for a tensor in a file, which leaves out the adapter's own name."""
    name = name.replace("lora_magnitude_vector.default.weight", "lora_magnitude_vector")
    return PREFIX + re.sub(r"\.default(?=\.|$)", "", name)


def tensors(net: nn.Module, config: peft.LoraConfig) -> dict[str, Tensor]:
    """What an adapter's checkpoint holds: nothing frozen."""
    found = {}
    for name, tensor in net.state_dict(keep_vars=True).items():
        if is_within(name, [model_files.HEAD]):
            found[name] = tensor
        elif (".lora_" in name and ".default" in name) or is_within(
            name, config.modules_to_save or ()
        ):
            found[stored_name(name)] = tensor
    return found


def read_config(folder: Path) -> peft.LoraConfig:
    config = peft.PeftConfig.from_pretrained(str(folder))
    if not isinstance(config, peft.LoraConfig):
        raise UserError(f"{folder} is a {config.peft_type} adapter, and only LoRA is supported")
    return config


def load(net: nn.Module, folder: Path, dropout: float = 0.0) -> peft.LoraConfig:
    """Add the layers of the adapter in `folder`, with its weights."""
    config = read_config(folder)
    config.lora_dropout = dropout
    model_files.grow_vocabulary(net, saved_vocabulary(net, folder))
    attach(net, config)
    restore(net, config, folder)
    return config


def saved_vocabulary(net: nn.Module, folder: Path) -> int:
    """The rows of the embeddings in an adapter that was trained with new tokens, or else 0."""
    with safe_open(folder / FILE, "pt") as file:
        names = {f"{PREFIX}{name}.weight" for name in embedding_names(net)} & set(file.keys())
        return max((file.get_slice(name).get_shape()[0] for name in names), default=0)


def restore(net: nn.Module, config: peft.LoraConfig, folder: Path) -> None:
    wanted, saved = tensors(net, config), load_file(folder / FILE)
    fitting = {
        name for name in wanted.keys() & saved.keys() if wanted[name].shape == saved[name].shape
    }
    unmatched = (wanted.keys() | saved.keys()) - fitting
    # peft also stores the frozen weights under an adapted output layer.
    model_files.refuse_missing(
        str(folder), [name for name in unmatched if ".base_layer." not in name]
    )
    with torch.no_grad():
        for name, tensor in wanted.items():
            tensor.copy_(saved[name])


def save(
    state: dict[str, Tensor], config: peft.LoraConfig, base: model_files.ModelFiles, folder: Path
) -> None:
    config = copy.copy(config)
    config.base_model_name_or_path = base.loadable_name
    config.revision = base.revision
    config.inference_mode = True
    config.save_pretrained(str(folder))
    save_file(
        {name: tensor.clone() for name, tensor in state.items()},
        folder / FILE,
        metadata={"format": "pt"},
    )


def merge(net: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """Fold the adapter in `folder` into the weights of `net`, which should be in float32."""
    config = read_config(folder)
    model_files.grow_vocabulary(net, saved_vocabulary(net, folder))  # while they are still tied
    head, embeddings = net.get_output_embeddings(), net.get_input_embeddings()
    touched = str([config.target_modules, config.modules_to_save])
    is_tied = head is not None and head.weight is embeddings.weight
    if is_tied and re.search("lm_head|embed_tokens|shared", touched):
        untie(net)
    load(net, folder)
    for name, module in list(net.named_modules()):
        if isinstance(module, LoraLayer):
            module.merge()
            net.set_submodule(name, module.get_base_layer())
    del net.peft_config
    return net.requires_grad_(True)


def untie(net: PreTrainedModel) -> None:
    """Or merging into the output layer would change the input embeddings too."""
    seen = set()
    for name, module in list(net.named_modules(remove_duplicate=False)):
        if isinstance(module, nn.Embedding | nn.Linear):
            if id(module.weight) in seen:
                net.set_submodule(name, copy.deepcopy(module))
            seen.add(id(module.weight))
        if hasattr(module, "config") and hasattr(module.config, "tie_word_embeddings"):
            module.config.tie_word_embeddings = False
