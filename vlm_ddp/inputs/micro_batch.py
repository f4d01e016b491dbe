"""The tensors of one forward pass, and how examples become them."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlm_ddp.dataset import Example
from vlm_ddp.dataset.example import IMAGE
from vlm_ddp.dataset.media.images import Picture
from vlm_ddp.inputs import packing, padding
from vlm_ddp.inputs.packing import Packed, Runs
from vlm_ddp.inputs.padding import Padded
from vlm_ddp.inputs.prompts import FIXED, ImageInput, PromptEncoder, Tokens

BLANK = Example((Picture(),), ((IMAGE + "Why?", ""),), ())


@dataclass
class MicroBatch:
    """One forward pass. A dummy has no examples, and its loss is zero."""

    indices: list[int]  # of its examples in the dataset
    images: list[ImageInput] = field(default_factory=list)  # each distinct image once
    inputs: Packed | Padded | None = None  # questions with their answers, for the loss
    prompts: Packed | Padded | None = None  # questions alone, for generation
    count: int = 0  # the terms of its summed loss: answer tokens, unless the task says otherwise
    room: list[int] = field(default_factory=list)  # the most tokens for each prompt's answer
    extra: Any = None  # a task's own tensor, or a second micro-batch
    epoch: int = 0
    stats: Counter[str] = field(default_factory=Counter)  # for the log
    error: str = ""  # names a bad row that may not be skipped
    # In validation, what the loss has computed and the predictions can use again.
    computed: dict[str, Any] = field(default_factory=dict)

    def to(self, device: torch.device) -> "MicroBatch":
        """The pixels stay behind. They only move if the feature cache doesn't have them."""

        def move(value: Any) -> Any:
            if isinstance(value, MicroBatch):
                return value.to(device)
            return with_tensors(value, lambda tensor: tensor.to(device, non_blocking=True))

        moved = {name: move(getattr(self, name)) for name in ("inputs", "prompts", "extra")}
        return dataclasses.replace(self, **moved, computed={})

    def pin_memory(self) -> "MicroBatch":  # `DataLoader` calls this
        return with_tensors(self, Tensor.pin_memory)


def with_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a dataclass or a list, with each tensor in it changed."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Runs):
        return Runs(*(with_tensors(item, change) for item in value))
    if type(value) is dict:
        return {name: with_tensors(item, change) for name, item in value.items()}
    if isinstance(value, list) and value and dataclasses.is_dataclass(value[0]):
        return [with_tensors(item, change) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = {name: with_tensors(item, change) for name, item in vars(value).items()}
        return dataclasses.replace(value, **changed)
    return value


@dataclass
class Encoded:
    """One example as token ids."""

    index: int
    sequences: list[Tokens] = field(default_factory=list)  # to train on
    prompt: Tokens | None = None  # to generate from
    shortened: bool = False  # by the length limit
    fits_at_all: bool = True


def encode(
    encoder: PromptEncoder,
    index: int,
    example: Example,
    images: list[ImageInput],
    loss: bool,
    generate: int,
) -> Encoded:
    encoded = Encoded(index)
    if loss:
        encoded.sequences = encoder.encode(example, images)
        encoded.fits_at_all = bool(encoded.sequences)
        turns = sum(len(sequence.answer_ends) for sequence in encoded.sequences)
        was_cut = any(sequence.cut for sequence in encoded.sequences)
        encoded.shortened = was_cut or turns < example.trained_turns
    if generate:
        encoded.prompt = encoder.prompt(example, images, generate)
        encoded.shortened = encoded.shortened or encoded.prompt.cut > 0
    return encoded


def fits(level: str, chunk: list[Encoded], examples: int, tokens: int, images: int) -> bool:
    """Whether these can be one micro-batch, within the three limits."""
    its_tokens, its_images = size(level, chunk)
    within_limits = len(chunk) <= examples and its_tokens <= tokens and its_images <= images
    return within_limits and go_together(level, chunk)


def go_together(level: str, chunk: list[Encoded]) -> bool:
    """At `none` the processor's tensors are stacked, which their shapes must allow."""
    if level != "none":
        return True
    sequences = [s for encoded in chunk for s in (*encoded.sequences, encoded.prompt) if s]
    layouts = [padding.layout(sequence.images) for sequence in sequences]
    return all(layout == layouts[0] for layout in layouts)


def size(level: str, chunk: list[Encoded]) -> tuple[int, int]:
    """(tokens, distinct images) of the micro-batch that these examples would make."""
    sequences = []
    for encoded in chunk:
        if encoded.sequences:
            sequences += encoded.sequences
        elif encoded.prompt:
            sequences.append(encoded.prompt)
    images = packing.distinct_images(sequences)
    tokens = sum(len(sequence.ids) for sequence in sequences)
    if level == "prefix":  # an image's tokens stand once in the row
        tokens -= sum(len(image.tokens) for sequence in sequences for image in sequence.images)
        tokens += sum(len(image.tokens) for image in images)
    return tokens, len(images)


def assemble(
    encoder: PromptEncoder,
    level: str,
    chunk: list[Encoded],
    loss: bool,
    generate: int,
    needs_image: bool = False,
    buckets: bool = False,
) -> MicroBatch:
    """With an empty chunk, a dummy. `buckets` pads the loss's inputs to one of a few shapes."""
    sequences = [sequence for encoded in chunk for sequence in encoded.sequences]
    prompts = [encoded.prompt for encoded in chunk if encoded.prompt]
    batch = MicroBatch([encoded.index for encoded in chunk])
    batch.images = packing.distinct_images(sequences + prompts)
    # A model that needs an image gets one, in a sequence without an answer.
    wants_image = (needs_image or not encoder.takes_text_alone) and not batch.images
    filler = [Tokens(np.full(2, encoder.pad_token), np.full(2, FIXED), images=[])]
    if wants_image and (level == "none" or not chunk):
        filler = [encoder.prompt(BLANK, [encoder.blank_image])]
    if wants_image:
        batch.images = [encoder.blank_image]

    def arranged(sequences: list[Tokens], for_generation: bool) -> Packed | Padded:
        rounded = buckets and not for_generation
        if level == "prefix":
            pad_token = encoder.pad_token if rounded else None
            return packing.pack(sequences, batch.images, encoder.balances_experts, pad_token)
        with_media = level == "none"
        return padding.pad(sequences, batch.images, encoder, for_generation, with_media, rounded)

    if generate:
        batch.prompts = arranged(prompts or filler, for_generation=True)
        batch.room = [min(generate, encoder.room_after(prompt)) for prompt in prompts]
    if loss:
        with_filler = not sequences or (wants_image and level == "none")
        batch.inputs = arranged(sequences + filler if with_filler else sequences, False)
        batch.count = len(batch.inputs.targets)
    if level == "none":  # `media` has them now
        batch.images = []

    batch.stats["examples"] = len(chunk)
    # As if each question ran alone, so that rates compare with those of other trainers.
    batch.stats["tokens"] = sum(len(sequence.ids) for sequence in sequences or prompts)
    tensors = batch.inputs or batch.prompts
    if tensors and chunk:
        batch.stats["real positions"], batch.stats["positions"] = tensors.positions_used()
    return batch
