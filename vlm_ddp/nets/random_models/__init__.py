"""Tiny models of the real classes, with random weights."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from vlm_ddp.nets.random_models import classic, gemma, others, qwen
from vlm_ddp.nets.random_models.parts import ConfigAndProcessor, llama, tokenizer, turns, vit
from vlm_ddp.synthetic import demo, shapes
from vlm_ddp.util import storage
from vlm_ddp.util.errors import UserError

__all__ = ["BUILDERS", "llama", "small", "tokenizer", "turns", "vit", "write"]

CLASSIC: dict[str, Callable[..., ConfigAndProcessor]] = {
    "florence2": classic.florence2,
    "smolvlm": classic.smolvlm,
    "smolvlm2": classic.smolvlm2,
    "llava": classic.llava,
    "qwen2_vl": classic.qwen2_vl,
}
BUILDERS: dict[str, Callable[..., ConfigAndProcessor]] = {
    **CLASSIC,
    "qwen3_5": qwen.qwen3_5,
    "qwen3_5_moe": qwen.qwen3_5_moe,
    "qwen3_vl": qwen.qwen3_vl,
    "qwen3_vl_moe": qwen.qwen3_vl_moe,
    "qwen2_5_vl": qwen.qwen2_5_vl,
    "internvl": qwen.internvl,
    "llava_onevision": qwen.llava_onevision,
    "gemma4": gemma.gemma4,
    "gemma3": gemma.gemma3,
    "paligemma": gemma.paligemma,
    "mistral3": others.mistral3,
    "lfm2_vl": others.lfm2_vl,
    "glm_ocr": others.glm_ocr,
    "paddleocr_vl": others.paddleocr_vl,
}


@torch.no_grad()
def add_noise(net: torch.nn.Module) -> None:
    """Some weights start at or near zero, which would hide the image and the positions."""
    for name, weight in net.named_parameters():
        if name.endswith("A_log"):
            weight.fill_(-3.0)  # or linear attention would forget its state within a token
        weight.add_(torch.randn_like(weight), alpha=0.1)


def write(family: str, folder: Path, corpus: Iterable[str], **options: bool) -> Path:
    config, processor = BUILDERS[family](corpus, **options)
    torch.manual_seed(0)
    net = hf.AutoModelForImageTextToText.from_config(config)
    if family not in CLASSIC:
        add_noise(net)
    net.to(torch.float32).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def small(family: str) -> Path:
    """`--model random:FAMILY`. Its tokenizer knows the words of the drawn datasets."""
    if family not in BUILDERS:
        raise UserError(f"there is no model random:{family}, only {', '.join(BUILDERS)}")
    words = [*shapes.COLOURS, *shapes.SHAPES, *shapes.CORNERS, *shapes.WORDS, *demo.CITIES.split()]
    corpus = ["What does the image describe? What is the text in the image? A in the corner."]
    corpus += ["Locate the objects with category name in the image. What colour is the shape?"]
    for word in words:
        corpus += [word, " " + word]
    options: dict[str, Any] = {"grown": True} if family == "florence2" else {}
    sources = sorted(Path(__file__).parent.glob("*.py"))
    key = repr((family, corpus)).encode() + b"".join(path.read_bytes() for path in sources)
    return storage.cached_folder(
        "new_models", key, lambda folder: write(family, folder, corpus, **options)
    )
