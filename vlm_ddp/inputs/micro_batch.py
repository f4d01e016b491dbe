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
from vlm_ddp.inputs.prompts import PromptEncoder
from vlm_ddp.inputs.tokens import FIXED, ImageInput, Tokens

BLANK = Example((Picture(),), ((IMAGE + "Why?", ""),), ())
type Inputs = Packed | Padded  # one row at the level `prefix`, or else a row for each sequence


@dataclass
class MicroBatch:
    """One forward pass. A dummy has no examples, and its loss is zero."""

    indices: list[int]  # of its examples in the dataset
    images: list[ImageInput] = field(default_factory=list)  # each distinct image once
    inputs: Inputs | None = None  # questions with their answers, for the loss
    prompts: Inputs | None = None  # questions alone, for generation
    count: int = 0  # the terms of its summed loss: answer tokens, unless the task says otherwise
    room: list[int] = field(default_factory=list)  # the most tokens for each prompt's answer
    extra: Any = None  # a task's own tensor, or a second micro-batch
    epoch: int = 0
    stats: Counter[str] = field(default_factory=Counter)  # for the log
    faults: dict[str, str] = field(default_factory=dict)  # the rows left out: where, and why
    error: str = ""  # names a bad row that may not be skipped

    def token_examples(self) -> Tensor:
        """In the shape of `inputs.ids`: the index in the dataset of each token's example.

        It is -1 for padding, for all up to the end of an example's last image, and for the last
        token, which predicts nothing. It is also -1 for text that several examples share, unless
        the task sets `shares_text = False`.
        """
        assert self.inputs is not None
        examples = torch.from_numpy(self.inputs.token_examples())
        return examples.to(self.inputs.ids.device, non_blocking=True)

    def answer_examples(self) -> Tensor:
        """[answer tokens]: the index in the dataset of each one's example."""
        assert self.inputs is not None
        sequences = self.inputs.sequences
        examples = [one.example for one in sequences for _ in range(one.trains.sum())]
        return torch.tensor(examples, dtype=torch.long).to(
            self.inputs.ids.device, non_blocking=True
        )

    def to(self, device: torch.device) -> "MicroBatch":
        """The pixels stay behind. They only move if the feature cache doesn't have them."""

        def move(value: Any) -> Any:
            if isinstance(value, MicroBatch):
                return value.to(device)
            return on_device(value, device)

        moved = {name: move(getattr(self, name)) for name in ("inputs", "prompts", "extra")}
        return dataclasses.replace(self, **moved)

    def pin_memory(self) -> "MicroBatch":  # `DataLoader` calls this
        return with_tensors(self, Tensor.pin_memory)


def on_device[T](value: T, device: torch.device) -> T:
    return with_tensors(value, lambda tensor: tensor.to(device, non_blocking=True))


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


def chunked[Item](items: list[Item], can_hold: Callable[[list[Item]], bool]) -> list[list[Item]]:
    """In their order. A chunk takes the next item for as long as it can hold it."""
    chunks: list[list[Item]] = []
    for item in items:
        if chunks and can_hold([*chunks[-1], item]):
            chunks[-1].append(item)
        else:
            chunks.append([item])
    return chunks


def go_together(level: str, chunk: list[Encoded]) -> bool:
    """At `whole` the processor's tensors are stacked, which their shapes must allow."""
    if level != "whole":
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
    if level == "none":  # each is encoded once for every example
        images = [image for sequence in sequences for image in sequence.images]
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
    shares_text: bool = True,
) -> MicroBatch:
    """With an empty chunk, a dummy. `buckets` pads the loss's inputs to one of a few shapes."""
    sequences, prompts = [], []
    for number, encoded in enumerate(chunk):
        suffix = f" in example {number}" if level == "none" else ""  # so no image is shared
        sequences += [named(sequence, encoded.index, suffix) for sequence in encoded.sequences]
        if encoded.prompt:
            prompts.append(named(encoded.prompt, encoded.index, suffix))
    batch = MicroBatch([encoded.index for encoded in chunk])
    batch.images = packing.distinct_images(sequences + prompts)
    # A model that needs an image gets one, in a sequence without an answer.
    wants_image = (needs_image or not encoder.takes_text_alone) and not batch.images
    filler = [Tokens(np.full(2, encoder.pad_token), np.full(2, FIXED), images=[])]
    if wants_image and (level == "whole" or not chunk):
        filler = [encoder.prompt(BLANK, [encoder.blank_image])]
    if wants_image:
        batch.images = [encoder.blank_image]

    def arranged(sequences: list[Tokens], for_generation: bool) -> Inputs:
        rounded = buckets and not for_generation
        if level == "prefix":
            pad_token = encoder.pad_token if rounded else None
            keep_last = encoder.balances_experts
            return packing.pack(sequences, batch.images, keep_last, pad_token, shares_text)
        style = padding.Style.of(encoder, for_generation, rounded and level != "whole")
        padded = padding.pad(sequences, batch.images, style)
        if level == "whole":
            padded.media = padding.media_tensors(sequences, encoder, style.side)
            padded.sequences = tuple(map(without_pixels, sequences))  # `media` has them
        return padded

    if generate:
        batch.prompts = arranged(prompts or filler, for_generation=True)
        batch.room = [min(generate, encoder.room_after(prompt)) for prompt in prompts]
    if loss:
        with_filler = not sequences or (wants_image and level == "whole")
        batch.inputs = arranged(sequences + filler if with_filler else sequences, False)
        batch.count = len(batch.inputs.targets)
    if level == "whole":
        batch.images = []

    batch.stats["examples"] = len(chunk)
    # As if each question ran alone, so that rates compare with those of other trainers.
    batch.stats["tokens"] = sum(len(sequence.ids) for sequence in sequences or prompts)
    tensors = batch.inputs or batch.prompts
    if tensors and chunk:
        batch.stats["real positions"], batch.stats["positions"] = tensors.positions_used()
    return batch


def named(sequence: Tokens, example: int, suffix: str) -> Tokens:
    """With its example's index, and with `suffix` after the key of each of its images."""
    images = sequence.images
    if suffix:
        images = [dataclasses.replace(image, key=image.key + suffix) for image in images]
    return dataclasses.replace(sequence, images=images, example=example)


def without_pixels(sequence: Tokens) -> Tokens:
    return dataclasses.replace(sequence, images=[])
