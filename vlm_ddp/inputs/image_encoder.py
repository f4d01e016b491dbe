"""From an image or a clip to the tensors that the model takes, and the tokens that stand for it."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from transformers import PretrainedConfig, ProcessorMixin

from vlm_ddp.dataset.example import Media
from vlm_ddp.dataset.media.images import squared
from vlm_ddp.dataset.media.video import DEFAULT_FRAMES, Clip, Frames
from vlm_ddp.inputs import pixel_bytes
from vlm_ddp.inputs.tokens import MARKS, TOKEN_TYPES, ImageInput
from vlm_ddp.util.errors import BadRow, UserError, first_line

THIN = 20  # an image's long side over its short one. Past that, some processors refuse it


class ImageEncoder(ABC):
    """The half of `PromptEncoder` that needs no text. A subclass says how to call the processor."""

    def __init__(
        self, processor: ProcessorMixin, config: PretrainedConfig, settings: dict[str, Any]
    ) -> None:
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.config = config
        self.image_token: int | None = getattr(config, "image_token_id", None)
        self.longest_edge: int | None = settings.get("longest_edge")  # we shrink larger images
        self.image_fit: str | None = settings.get("image_fit")
        self.frames: int = settings.get("video_frames", DEFAULT_FRAMES)

    @cached_property
    def largest_side(self) -> int:
        """A huge scan is decoded no larger than this, which is twice what the processor needs."""
        sizes = dict(getattr(self.processor.image_processor, "size", None) or {})
        side = max(filter(None, sizes.values()), default=2048)
        if side > 16384:  # an area
            return 2 * math.isqrt(side)
        return max(2 * side, 2048)  # tiles may add up to more than the size

    def open(
        self,
        media: Media,
        key: str = "",
        change: Callable[[Image.Image], Image.Image] | None = None,
        keep_source: bool = False,
    ) -> ImageInput:
        """Decode, `change` each image or frame, and run the processor."""
        change = change or (lambda image: image)
        if isinstance(media, Clip):
            frames = media.sample(self.frames, self.largest_side)
            frames.images = [self.fitted(change(image)) for image in frames.images]
            processed = self.process_clip(frames, key)
        else:
            image = change(media.open(self.largest_side))
            process = self.process if keep_source else self.process_as_bytes
            with refusal_named(media, image):
                processed = process(self.fitted(image), key)
        if not keep_source:
            processed.source = None
        return processed

    def fitted(self, image: Image.Image) -> Image.Image:
        if self.image_fit:
            grey = tuple(int(255 * value) for value in self.processor.image_processor.image_mean)
            image = squared(image, self.image_fit, grey)
        if self.longest_edge and max(image.size) > self.longest_edge:
            image = ImageOps.contain(image, (self.longest_edge, self.longest_edge))
        return image

    def process_as_bytes(self, image: Image.Image, key: str = "") -> ImageInput:
        """`process`, but the pixels are normalized on the device if that gives the same."""
        statistics = pixel_bytes.statistics(self.processor.image_processor)
        if statistics is None:
            return self.process(image, key)
        unnormalized = self.with_image_settings(do_rescale=False, do_normalize=False)
        processed = unnormalized.process(image, key)
        processed.tensors["pixel_values"] = processed.tensors["pixel_values"].to(torch.uint8)
        return replace(processed, statistics=statistics)

    def with_image_settings(self, **settings: Any) -> Self:
        """A copy, since another thread may be using this one."""
        encoder = copy.copy(self)
        encoder.added_tokens = self.added_tokens  # or each copy would list them again
        encoder.processor = copy.copy(self.processor)
        encoder.processor.image_processor = copy.copy(self.processor.image_processor)
        vars(encoder.processor.image_processor).update(settings)
        return encoder

    @abstractmethod
    def process(self, image: Image.Image, key: str = "") -> ImageInput: ...

    def process_clip(self, frames: Frames, key: str = "") -> ImageInput:
        raise UserError(
            f"the data has clips, and a {self.config.model_type} model takes none; "
            "use one such as Qwen3-VL"
        )

    def image_input(
        self, key: str, inputs: Any, source: Image.Image | Frames, length: int | None = None
    ) -> ImageInput:
        """From the processor's output for one image, of whose ids the first `length` are its."""
        tokens = inputs["input_ids"][0, :length].tolist() if "input_ids" in inputs else []
        types = [0] * len(tokens)
        for name in TOKEN_TYPES:
            if name in inputs:
                types = torch.as_tensor(inputs[name])[0, : len(tokens)].tolist()
        image = ImageInput(key, tokens, types, self.media_of(inputs), source, placed=len(tokens))
        image.marks = {name: inputs[name][0] for name in MARKS if name in inputs}
        added = [n for n, token in enumerate(tokens) if token in self.added_tokens]
        if added:
            image.start, image.placed = added[0], added[-1] + 1 - added[0]
        return image

    @cached_property
    def added_tokens(self) -> set[int]:
        """Those that are never a part of a word. White space may be added too, and does merge."""
        added = self.tokenizer.added_tokens_decoder.items()
        numbers = {number for number, token in added if token.content.strip()}
        return numbers if self.image_token is None else numbers | {self.image_token}

    def media_of(self, inputs: Any) -> dict[str, Tensor]:
        of_text = ("input_ids", "attention_mask", "labels", *TOKEN_TYPES, *MARKS)
        tensors = {name: value for name, value in inputs.items() if name not in of_text}
        return {
            name: value.float() if value.is_floating_point() else value
            for name, value in tensors.items()
            if isinstance(value, Tensor)
        }

    # Made-up images, to measure and to test with.

    @cached_property
    def largest_image(self) -> ImageInput:
        side = self.longest_edge or 2048
        return replace(
            self.process(Image.new("RGB", (side, side), "white")), tensors={}, source=None
        )

    @cached_property
    def largest_clip(self) -> ImageInput:
        """Two frames are measured and scaled up. All of them at this size would take gigabytes."""
        frame = Image.new("RGB", (1024, 1024), "white")
        two = self.process_clip(Frames([frame, frame], [0.0, 1.0], 2.0))
        times = math.ceil(self.frames / 2)
        return ImageInput("", two.tokens * times, two.types * times, placed=len(two.tokens) * times)

    def most_tokens(self, clips: bool) -> int:
        return max(1, len(self.largest_image.tokens), len(self.largest_clip.tokens) if clips else 0)

    @cached_property
    def blank_image(self) -> ImageInput:
        return self.process(Image.new("RGB", (448, 112), "white"), "blank")

    def test_image(self) -> ImageInput:
        return self.noise((112, 112), as_bytes=True)

    def noise(self, size: tuple[int, int], as_bytes: bool) -> ImageInput:
        """A fixed image, in one tile."""
        pixels = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
        encoder = self
        if type(self.processor.image_processor).__name__.startswith(("Idefics3", "SmolVLM")):
            encoder = self.with_image_settings(do_image_splitting=False)  # or it makes 17 tiles
        process = encoder.process_as_bytes if as_bytes else encoder.process
        return process(Image.fromarray(pixels), f"noise of {size}")


@contextmanager
def refusal_named(media: Media, image: Image.Image) -> Iterator[None]:
    """A sliver is a bad row. Any other failure of the processor is no fault of one file."""
    try:
        yield
    except (ValueError, RuntimeError, ZeroDivisionError) as error:
        if max(image.size) <= THIN * min(image.size):
            raise
        size = f"{image.width:,} by {image.height:,} pixels"
        raise BadRow(
            f"{media} is too thin for this model, at {size}: {first_line(error)}"
        ) from None
