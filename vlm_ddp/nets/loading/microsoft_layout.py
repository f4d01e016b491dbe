"""Convert `microsoft/Florence-2-*`. Unconverted, most of its tensors would load as random."""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from vlm_ddp.util.errors import UserError

RENAMES = (
    (r"^language_model\.model\.", "model.language_model."),
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^vision_tower\.", "model.vision_tower."),
    (r"(convs\.\d+)\.proj\.", r"\1.conv."),
    (r"\.(window|channel)_attn\.norm\.", ".norm1."),
    (r"\.ffn\.norm\.", ".norm2."),
    (r"\.fn(\.dw|\.net)?\.", "."),
    (r"^image_projection$", "image_projection.weight"),
    (r"^image_pos_embed\.", "image_position_embed."),
    (r"^(image_|visual_)", r"model.multi_modal_projector.\1"),
)


def tag_pairs(*names: str) -> list[str]:
    tags = []
    for name in names:
        tags += [f"<{name}>", f"</{name}>"]
    return tags


# The original processor adds these at run time, in this order, so its files may lack them.
TOKENS = [
    *tag_pairs("od", "ocr"),
    *(f"<loc_{n}>" for n in range(1000)),
    *tag_pairs("cap", "ncap", "dcap", "grounding", "seg"),
    "<sep>",
    *tag_pairs("region_cap", "region_to_desciption", "proposal", "poly"),  # its spelling
    "<and>",
]


def matches(config: dict[str, Any]) -> bool:
    vision = config.get("vision_config", {})
    return config.get("model_type") == "florence2" and "dim_embed" in vision


def convert(source: Path, weight_files: list[Path], target: Path) -> None:
    import transformers as hf

    tokenizer = hf.BartTokenizer.from_pretrained(
        source, extra_special_tokens={"image_token": "<mask>"}
    )
    tokenizer.add_tokens([*TOKENS, "<image>"], special_tokens=True)
    tokenizer.image_token = "<image>"
    image_processor = hf.CLIPImageProcessor.from_pretrained(source)
    for part in (image_processor.__dict__, tokenizer.init_kwargs):
        part.pop("auto_map", None)
    hf.Florence2Processor(image_processor, tokenizer).save_pretrained(target)

    old = json.loads((source / "config.json").read_text())
    text = old["text_config"]
    old_vocab_size = text["vocab_size"]
    text["model_type"] = "bart"
    text["vocab_size"] = max(old_vocab_size, 64 * math.ceil(len(tokenizer) / 64))

    old_vision = old["vision_config"]
    vision = {
        key: value for key, value in old_vision.items() if hasattr(hf.Florence2VisionConfig, key)
    }
    vision["model_type"] = "florence_vision"
    vision["embed_dim"] = old_vision["dim_embed"]
    temporal = old_vision["visual_temporal_embedding"]
    vision["max_temporal_embeddings"] = temporal["max_temporal_embeddings"]
    vision["max_position_embeddings"] = old_vision["image_pos_embed"]["max_pos_embeddings"]

    tensors = read_tensors(weight_files)
    bias = tensors.pop("language_model.final_logits_bias", None)
    if bias is not None and bias.any():
        raise UserError(
            f"{source} has a final_logits_bias that is not zero, "
            "which the native Florence-2 can't hold"
        )
    converted = convert_tensors(tensors, new_tokens=text["vocab_size"] - old_vocab_size)
    save_file(converted, target / "model.safetensors", metadata={"format": "pt"})
    dtype = next(iter(converted.values())).dtype
    config = hf.Florence2Config(
        text_config=text, vision_config=vision, image_token_id=tokenizer.image_token_id
    )
    config.dtype = config.text_config.dtype = dtype
    config.save_pretrained(target)


def read_tensors(files: list[Path]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for file in files:
        if file.suffix == ".safetensors":
            tensors |= load_file(file)
        else:
            tensors |= torch.load(file, "cpu", weights_only=True)
    return tensors


def convert_tensors(tensors: dict[str, torch.Tensor], new_tokens: int) -> dict[str, torch.Tensor]:
    converted = {}
    for name, tensor in tensors.items():
        if name == "image_projection":  # a bare matrix there, and an nn.Linear here
            tensor = tensor.T
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        if re.search(r"(shared|embed_tokens|lm_head)\.weight$", name):
            # New tokens get the mean row, whose logit is never the largest.
            new_rows = tensor.mean(0, keepdim=True).expand(new_tokens, -1)
            tensor = torch.cat([tensor, new_rows])
        converted[name] = tensor.clone(memory_format=torch.contiguous_format)
    return converted
