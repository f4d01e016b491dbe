"""Loading a model to answer with, and its prompt format. This needs no process group."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from vlm_ddp.inputs import PromptEncoder, resolution
from vlm_ddp.inputs.chat import ChatEncoder
from vlm_ddp.inputs.prompts import REMEMBERED
from vlm_ddp.inputs.resolution import Resolution
from vlm_ddp.inputs.without_chat import PlainEncoder
from vlm_ddp.nets import edits, families
from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.loading import adapters, model_files, placement
from vlm_ddp.nets.loading.model_files import ModelFiles
from vlm_ddp.util.errors import UserError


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
    families.check_supported(config)
    family = families.of(config)
    if options.processor:
        processor = model_files.find_processor(options.processor, config)
    else:
        processor = files.processor()
    if not hasattr(processor, "tokenizer") or not hasattr(processor, "image_processor"):
        raise UserError(f"{files.name} has no processor for both images and text")
    wanted = Resolution(options.image_size, options.min_pixels, options.max_pixels)
    given = dataclasses.asdict(options)
    given["longest_edge"] = resolution.apply(processor, config, wanted)

    settings = {name: given[name] or getattr(files.info, name) for name in REMEMBERED}
    has_chat = getattr(processor, "chat_template", None) and not config.is_encoder_decoder
    encoder_class = family.encoder or ChatEncoder
    if issubclass(encoder_class, ChatEncoder) and not has_chat:
        encoder_class = PlainEncoder
    encoder = encoder_class(processor, config, {k: v for k, v in settings.items() if v})
    encoder.marks_answers = family.marks_answers
    # Many models have spare rows of embeddings. A new token in one of those has to learn as well.
    tokens, rows = len(processor.tokenizer), config.get_text_config(decoder=True).vocab_size
    if not files.info.vocabulary and has_idle_last_token(processor, rows):
        tokens -= 1
        encoder.control.add(rows)  # it has no embedding, so a user who types it gets its letters
    if tokens > rows or (options.processor and tokens > len(files.processor().tokenizer)):
        encoder.vocabulary = max(tokens, rows)
    return encoder


def has_idle_last_token(processor: Any, rows: int) -> bool:
    """Idefics3's processor adds its end of turn to any tokenizer. granite-docling never uses it."""
    token = str(getattr(processor, "end_of_utterance_token", ""))
    if not token or token in str(processor.chat_template):
        return False
    return bool(
        processor.tokenizer.convert_tokens_to_ids(token) == rows == len(processor.tokenizer) - 1
    )


def load_model[Model: Backbone](
    files: ModelFiles,
    dtype: torch.dtype,
    device: torch.device,
    kernel: str = "auto",
    model_class: type[Model] = Backbone,  # type: ignore[assignment]
) -> Model:
    """Frozen, and on the device. A first-class family starts at the level that it is tested at."""
    options = attention_options(kernel)
    if files.base and files.info.qlora:  # so that it answers as it did in its run
        options |= adapters.in_4_bits(files.config(), dtype, device)
    model = model_class(model_files.load(files.root, **options), dtype)
    if files.base:
        model.lora = adapters.load(model.net, files.folder)
    edits.apply(model, files.folder)
    placement.place(model.requires_grad_(False).eval(), device)
    if model.family.tested:
        model.set_level(model.family.highest_level)
    return model


def attention_options(kernel: str) -> dict[str, Any]:
    """For a value of --attention. By default a model uses SDPA if it can."""
    return {"attn_implementation": "eager"} if kernel == "eager" else {}
