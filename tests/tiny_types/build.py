"""Put a tokenizer, a config and a processor together, and save them with random weights."""

from pathlib import Path

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tiny_types import configs, processors, tokens
from tiny_types.special_cases import IMPOSSIBLE
from vlm_ddp.nets import random_models

TYPES: list[str] = list(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
BUILDER_NAMES = {"idefics3": "smolvlm", "smolvlm": "smolvlm2"}
MAX_PARAMETERS = 20_000_000


class NotBuilt(Exception):
    """There is no tiny model of this type. The message says why, in one line."""


def write(model_type: str, folder: Path) -> Path:
    """Save a model and a processor that the `Auto` classes load from `folder`."""
    if model_type not in TYPES:
        raise NotBuilt(f"{model_type} is not an image-text-to-text type of transformers")
    if model_type in IMPOSSIBLE:
        raise NotBuilt(IMPOSSIBLE[model_type])
    family = BUILDER_NAMES.get(model_type, model_type)
    try:
        if family in random_models.BUILDERS:
            return random_models.write(family, folder, tokens.CORPUS)
        return write_shrunk(model_type, folder)
    except NotBuilt:
        raise
    except Exception as error:  # another release of transformers may break any one type
        raise NotBuilt(one_line(error)) from error


def write_shrunk(model_type: str, folder: Path) -> Path:
    tokenizer = tokens.tokenizer(model_type, processors.processor_class(model_type))
    settings = configs.tiny_settings(model_type)
    processor = processors.tiny_processor(model_type, settings, tokenizer)
    # Some processors add tokens, so the ids and the vocabulary's size come last.
    tokens.point_at_tokens(settings, processor)
    config = hf.CONFIG_MAPPING[model_type](**settings)
    # Under ShieldGemma 2's original names, the language model's weights do not load again.
    original_names = model_type != "shieldgemma2"
    random_net(config).save_pretrained(folder, save_original_format=original_names)
    processor.save_pretrained(folder)
    return folder


def random_net(config: hf.PreTrainedConfig) -> hf.PreTrainedModel:
    with torch.device("meta"):
        count = hf.AutoModelForImageTextToText.from_config(config).num_parameters()
    if count > MAX_PARAMETERS:
        raise NotBuilt(f"the shrunk config still has {count:,} parameters")
    torch.manual_seed(0)
    net = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        # A gate or a projection that starts at zero would hide all that comes before it.
        for name, weight in net.named_parameters():
            if name.endswith("quantize.embedding.weight"):
                # Codes of one length compete by direction, so that patches get different ones.
                weight.copy_(torch.nn.functional.normalize(torch.randn_like(weight)))
            if weight.is_floating_point():
                noise = configs.WEIGHT_STD * torch.randn_like(weight)
                weight.copy_(torch.where(weight == 0, noise, weight))
    return net


def one_line(error: Exception) -> str:
    words = " ".join(str(error).split())
    return f"{type(error).__name__}: {words[:200]}"
