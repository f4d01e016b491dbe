"""The tensors of one forward pass, and how examples become them."""

import dataclasses
import os
import pickle
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlm_ddp.dataset import Example
from vlm_ddp.inputs import packing
from vlm_ddp.inputs.packing import Packed, Padded
from vlm_ddp.inputs.prompts import ImageInput, PromptEncoder, Tokens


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
    computed: dict[str, Tensor] = field(default_factory=dict)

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

    def __reduce__(self) -> tuple[Any, ...]:
        """How a loader worker hands this over: in a file without a name, which lives in memory.

        Tensors would go through /dev/shm, which in a Docker container has 64 MB: less than a batch.
        """
        in_memory = sys.platform == "linux"
        with (
            open(os.memfd_create("batch"), "wb") if in_memory else tempfile.TemporaryFile() as file
        ):
            pickle.dump(vars(self), file, pickle.HIGHEST_PROTOCOL)
            file.flush()
            return receive, (DupFd(file.fileno()),)


def receive(descriptor: Any) -> MicroBatch:
    with open(descriptor.detach(), "rb") as file:
        file.seek(0)
        return MicroBatch(**pickle.load(file))


def with_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a dataclass or a list, with each tensor in it changed."""
    if isinstance(value, Tensor):
        return change(value)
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


def size(encoder: PromptEncoder, chunk: list[Encoded]) -> tuple[int, int]:
    """(tokens, distinct images) of the micro-batch that these examples would make."""
    sequences = []
    for encoded in chunk:
        if encoded.sequences:
            sequences += encoded.sequences
        elif encoded.prompt:
            sequences.append(encoded.prompt)
    images = packing.distinct_images(sequences)
    tokens = sum(len(sequence.ids) for sequence in sequences)
    if not encoder.config.is_encoder_decoder:  # an image's tokens stand once in the row
        tokens -= sum(len(image.tokens) for sequence in sequences for image in sequence.images)
        tokens += sum(len(image.tokens) for image in images)
    return tokens, len(images)


def assemble(
    encoder: PromptEncoder,
    chunk: list[Encoded],
    loss: bool,
    generate: int,
    needs_image: bool = False,
) -> MicroBatch:
    """With an empty chunk, a dummy."""
    sequences = [sequence for encoded in chunk for sequence in encoded.sequences]
    prompts = [encoded.prompt for encoded in chunk if encoded.prompt]
    batch = MicroBatch([encoded.index for encoded in chunk])
    batch.images = packing.distinct_images(sequences + prompts)
    if needs_image and not batch.images:
        batch.images = [encoder.blank_image]

    filler = [Tokens(np.zeros(2, np.int64), trains=np.zeros(2, bool), images=[])]
    if generate:
        batch.prompts = packing.arrange(prompts or filler, batch.images, encoder.config)
        batch.room = [min(generate, encoder.room_after(prompt)) for prompt in prompts]
    if loss:
        batch.inputs = packing.arrange(sequences or filler, batch.images, encoder.config)
        batch.count = len(batch.inputs.targets)

    batch.stats["examples"] = len(chunk)
    # As if each question ran alone, so that rates compare with those of other trainers.
    batch.stats["tokens"] = sum(len(sequence.ids) for sequence in sequences or prompts)
    arranged = batch.inputs or batch.prompts
    if arranged and chunk:
        batch.stats["real positions"], batch.stats["positions"] = arranged.positions_used()
    return batch
