"""Convert the layout of `microsoft/Florence-2-*`, which the native classes would load with most tensors random."""

import json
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
# The original processor adds these at run time, in this order, so its tokenizer files may lack them.
PAIRED = ("cap", "ncap", "dcap", "grounding", "seg")
TOKENS = [
    *("<od>", "</od>", "<ocr>", "</ocr>"),
    *(f"<loc_{n}>" for n in range(1000)),
    *(f"<{end}{name}>" for name in PAIRED for end in ("", "/")),
    "<sep>",
    *(
        f"<{end}{name}>"
        for name in ("region_cap", "region_to_desciption", "proposal", "poly")
        for end in ("", "/")
    ),
    "<and>",
]


def matches(config: dict[str, Any]) -> bool:
    return config.get("model_type") == "florence2" and "dim_embed" in config.get(
        "vision_config", {}
    )


def convert(source: Path, weight_files: list[Path], target: Path) -> None:
    import transformers as hf

    tokenizer = hf.BartTokenizer.from_pretrained(
        source, extra_special_tokens={"image_token": "<mask>"}
    )
    tokenizer.add_tokens([*TOKENS, "<image>"], special_tokens=True)
    tokenizer.image_token = "<image>"
    pictures = hf.CLIPImageProcessor.from_pretrained(source)
    for part in (pictures.__dict__, tokenizer.init_kwargs):
        part.pop("auto_map", None)
    hf.Florence2Processor(pictures, tokenizer).save_pretrained(target)

    old = json.loads((source / "config.json").read_text())
    vision, text = old["vision_config"], old["text_config"]
    rows = text["vocab_size"]
    text |= {"model_type": "bart", "vocab_size": max(rows, -(-len(tokenizer) // 64) * 64)}
    vision = {
        key: value for key, value in vision.items() if hasattr(hf.Florence2VisionConfig, key)
    } | {
        "model_type": "florence_vision",
        "embed_dim": vision["dim_embed"],
        "max_temporal_embeddings": vision["visual_temporal_embedding"]["max_temporal_embeddings"],
        "max_position_embeddings": vision["image_pos_embed"]["max_pos_embeddings"],
    }

    tensors: dict[str, torch.Tensor] = {}
    for file in weight_files:
        tensors |= (
            load_file(file)
            if file.suffix == ".safetensors"
            else torch.load(file, "cpu", weights_only=True)
        )
    if tensors.pop("language_model.final_logits_bias", torch.zeros(1)).any():
        raise UserError(
            f"{source} has a final_logits_bias that is not zero, which the native Florence-2 can't hold"
        )
    converted = {}
    for name, tensor in tensors.items():
        tensor = tensor.T if name == "image_projection" else tensor
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        if re.search(
            r"(shared|embed_tokens|lm_head)\.weight$", name
        ):  # a mean row's logit is never the largest
            tensor = torch.cat(
                [tensor, tensor.mean(0, keepdim=True).expand(text["vocab_size"] - rows, -1)]
            )
        converted[name] = tensor.clone(memory_format=torch.contiguous_format)
    save_file(converted, target / "model.safetensors", metadata={"format": "pt"})
    dtype = next(iter(converted.values())).dtype
    config = hf.Florence2Config(
        text_config=text, vision_config=vision, image_token_id=tokenizer.image_token_id
    )
    config.dtype = config.text_config.dtype = dtype
    config.save_pretrained(target)
