"""Loading a model to answer with, and its prompt format. This needs no process group."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from vlm_ddp.inputs import PromptEncoder
from vlm_ddp.inputs.prompts import REMEMBERED
from vlm_ddp.inputs.resolution import Resolution
from vlm_ddp.nets import adapters, attention, families, model_files
from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.model_files import ModelFiles

Model = TypeVar("Model", bound=Backbone)


@dataclass(frozen=True)
class PromptOptions:
    """The flags of these names. What is None comes from the checkpoint, or else the processor."""

    processor: str | None = None
    prompt_template: str | None = None
    max_length: int | None = None
    image_fit: str | None = None
    video_frames: int | None = None
    image_size: int | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> "PromptOptions":
        return cls(**{field.name: flags[field.name] for field in dataclasses.fields(cls)})


def load_encoder(files: ModelFiles, options: PromptOptions | None = None) -> PromptEncoder:
    options = options or PromptOptions()
    config = files.config()
    family = families.of(config)
    if options.processor:
        processor = model_files.find_processor(options.processor, config)
    else:
        processor = files.processor()
    resolution = Resolution(options.image_size, options.min_pixels, options.max_pixels)
    family.set_resolution(processor, config, resolution)

    settings = {name: getattr(options, name) or files.info.get(name) for name in REMEMBERED}
    encoder = family.encoder(processor, config, {k: v for k, v in settings.items() if v})
    # Many models have spare rows of embeddings. A new token in one of those has to learn as well.
    tokens, rows = len(processor.tokenizer), config.text_config.vocab_size
    if tokens > rows or (options.processor and tokens > len(files.processor().tokenizer)):
        encoder.vocabulary = max(tokens, rows)
    return encoder


def load_model(
    files: ModelFiles,
    dtype: torch.dtype,
    device: torch.device,
    kernel: str = "auto",
    family: type[families.Family] | None = None,
    model_class: type[Model] = Backbone,  # type: ignore[assignment]
) -> Model:
    """Frozen, and on the device."""
    family = family or families.of(files.config())
    options: dict[str, Any] = {"attn_implementation": attention.register(kernel)}
    if files.base and files.info.get("qlora"):  # so that it answers as it did in its run
        options |= adapters.in_4_bits(family.parts, dtype, device)
    model = model_class(model_files.load(files.root, **options), family, dtype)
    if files.base:
        model.lora = adapters.load(model.net, files.folder)
    return model.requires_grad_(False).eval().place(device)
