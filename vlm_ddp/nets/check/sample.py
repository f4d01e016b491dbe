"""The few examples that the check at the start computes in several ways."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vlm_ddp.dataset import Example, Examples, Media
from vlm_ddp.dataset.example import IMAGE
from vlm_ddp.dataset.media.images import Picture
from vlm_ddp.inputs import MicroBatch, micro_batch, packing
from vlm_ddp.inputs.micro_batch import Encoded
from vlm_ddp.inputs.prompts import PromptEncoder
from vlm_ddp.inputs.tokens import ImageInput
from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.check.gradients import Way, repeatable
from vlm_ddp.util.errors import BadRow

TRIES = 20


@dataclass
class Sample:
    model: Backbone
    encoder: PromptEncoder
    examples: Examples | None = None  # without any, it asks about an image of noise
    # The questions, tokens and images of a micro-batch, so that the check takes no more memory.
    limits: tuple[int, int, int] = (8, 16384, 8)
    buckets: bool = False  # as under --compile
    will_recur: bool = False  # training meets these images again, so the cache may keep them

    @cached_property
    def chunk(self) -> list[Encoded]:
        """With the pixels as the processor gives them."""
        return self.encode(as_bytes=False)

    @cached_property
    def as_in_training(self) -> list[Encoded]:
        return self.encode(as_bytes=True)

    def encode(self, as_bytes: bool) -> list[Encoded]:
        encoder, family = self.encoder, self.model.family
        chunk = []
        if self.examples is not None:
            chunk = choose(self.examples, encoder, as_bytes)
        for image in packing.distinct_images([one.sequences[0] for one in chunk]):
            image.will_recur = self.will_recur

        has_image = any(one.sequences[0].images for one in chunk)
        wants_image = self.examples is None or self.examples.index["images"].any()
        if wants_image and not has_image:
            image = encoder.noise((96, 64), as_bytes)
            chunk += [
                short_question(encoder, -3, [image], text) for text in ("What is it?", "Why?")
            ]
        if not family.tested:  # two images' features must be joined in the right way
            chunk.append(short_question(encoder, -2, [encoder.noise((144, 80), as_bytes)]))
        if encoder.takes_text_alone:  # as a neighbour in the row
            chunk.append(short_question(encoder))
        return [encoded for encoded in chunk if encoded.sequences]

    def short(self) -> list[Encoded]:
        """Enough to compare with the library. In a first-class family the longest adds nothing."""
        if self.model.family.tested and len(self.chunk) > 1:
            return self.chunk[1:]
        return self.chunk

    def batches(self, way: Way) -> list[MicroBatch]:
        plain_pixels = way.is_reference or way.level == "whole"
        examples = self.chunk if plain_pixels else self.as_in_training
        chunks = micro_batch.chunked(examples, lambda chunk: self.fits(way, chunk))
        buckets = self.buckets and not way.is_reference
        return [
            micro_batch.assemble(self.encoder, way.level, chunk, True, 0, buckets=buckets)
            for chunk in chunks
        ]

    def fits(self, way: Way, chunk: list[Encoded]) -> bool:
        if way.one_at_a_time:
            return False
        if way.level == "prefix" and len(chunk) == 2 and chunk[0].index == chunk[1].index:
            return True  # a second question on the same images adds only a few tokens
        return micro_batch.fits(way.level, chunk, *self.limits)


def choose(examples: Examples, encoder: PromptEncoder, as_bytes: bool) -> list[Encoded]:
    """Examples that make a level do all that it will have to.

    The longest, which may pass a window, has a second question on its images. Then come one with
    several images and one with a clip, if there are any.
    """
    index = examples.index
    lengths = index["prompt_bytes"].astype(np.int64) + index["answer_bytes"]
    longest_first = np.lexsort((-lengths, index["images"] == 0))
    # The very longest may be over the length limit, so we go down the list in growing strides.
    places = np.unique(np.geomspace(1, len(index), TRIES).astype(int)) - 1
    one_of_each_shape = np.unique(index["shape"][longest_first], return_index=True)[1]

    chunk: list[Encoded] = []
    kinds_seen: set[tuple[type, ...]] = set()
    for number in longest_first[[*places, *one_of_each_shape[:TRIES]]].tolist():
        try:
            example = answered(examples.example(number))
            kind = tuple(type(media) for media in example.images[:2])
            if kind in kinds_seen or (chunk and not kind):
                continue
            images = [encoder.open(one, one.digest(), None, not as_bytes) for one in example.images]
            encoded = micro_batch.encode(encoder, number, example, images, True, 0)
        except BadRow:  # under --skip-bad-rows
            continue
        if not encoded.sequences:
            continue
        kinds_seen.add(kind)
        chunk.append(encoded)
        if len(chunk) == 1:
            chunk.append(short_question(encoder, number, images, media=example.images))
    return [encoded for encoded in chunk if encoded.sequences]


def short_question(
    encoder: PromptEncoder,
    number: int = -1,
    images: Sequence[ImageInput] = (),
    text: str = "Why?",
    media: Sequence[Media] = (),
) -> Encoded:
    media = media or [Picture()] * len(images)
    example = Example(tuple(media), ((IMAGE * len(media) + text, "No"),), ("No",))
    return micro_batch.encode(encoder, number, example, list(images), True, 0)


def answered(example: Example) -> Example:
    """An unlabelled example gets any answer."""
    if example.answers:
        return example
    turns = (*example.turns[:-1], (example.turns[-1][0], "Yes"))
    return Example(example.images, turns, ("Yes",), example.system)


def leaks(model: Backbone, encoder: PromptEncoder) -> bool:
    """Rounding can hide a small leak. A gradient that must be zero is so in any precision."""
    if not encoder.takes_text_alone:
        return False
    chunk = [short_question(encoder)] * 2
    batch = micro_batch.assemble(encoder, "prefix", chunk, True, 0).to(model.device)
    assert batch.inputs is not None
    length = len(batch.inputs.ids)
    probe = torch.zeros(length, 1, device=model.device, requires_grad=True)

    def add_probe(embeddings: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # the first call under --prefix
            return output
        return output + probe.to(output.dtype)

    def last_state(model: Backbone, batch: MicroBatch) -> Tensor:
        return model.answer_states(batch)[-1].float().sum()

    with model.net.get_input_embeddings().register_forward_hook(add_probe):
        with repeatable(model):
            value = model(batch, last_state)
        value.backward()
    model.zero_grad()
    return probe.grad is not None and bool(probe.grad[: length // 2].any())
