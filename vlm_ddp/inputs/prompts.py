"""From an example to token ids: the prompt format, which tokens train, and the length limit."""

import copy
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PretrainedConfig, ProcessorMixin

from vlm_ddp.dataset.example import IMAGE, Example, Media
from vlm_ddp.dataset.media.images import squared
from vlm_ddp.dataset.media.video import DEFAULT_FRAMES, Clip, Frames
from vlm_ddp.inputs import pixel_bytes
from vlm_ddp.util.errors import BadRow, UserError

# What a token is. Answers train. Only to generate may the user's prompt text be shortened.
FIXED, PROMPT, ANSWER = 0, 1, 2
MEDIA = 3  # stands for an image or a clip. The processor's token type is added to this
TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")  # a processor gives one of these, or none
# Tensors with a row for each token, which say where the image is.
MARKS = (
    "cross_attention_mask",
    "image_attention_mask",
    "image_embeds_position_mask",
    "moe_mm_token_type_ids",
    "grounding_indices",
)
NO_LIMIT = 2**31
# Flags that a checkpoint keeps.
REMEMBERED = ("prompt_template", "max_length", "image_fit", "video_frames", "longest_edge")
SPARE_TOKENS = 128  # that a prompt which fills the model gives up to its answer


class Piece(NamedTuple):
    """A stretch of a conversation's text."""

    text: str
    kind: int = FIXED
    by_user: bool = False  # rather than from a template


@dataclass
class ImageInput:
    """One image, or one clip, as the model takes it."""

    key: str  # names the image, so that its questions can share it
    tokens: list[int]  # stand for it in a prompt
    types: list[int] = field(default_factory=list)  # of the tokens, if the processor marks them
    tensors: dict[str, Tensor] = field(default_factory=dict)  # all else that the processor gives
    source: Image.Image | Frames | None = None  # kept if the processor may have to see it again
    will_recur: bool = False  # it will be seen again, so its features are worth caching
    start: int = 0  # `tokens[start : start + placed]` go into a prompt as they are. Those around
    placed: int = 0  # them are words, which are tokenized together with their neighbours
    marks: dict[str, Tensor] = field(default_factory=dict)  # of `tokens` and some text after them
    among_others: "ImageInput | None" = None  # its other form, for a processor that has two
    statistics: Tensor | None = None  # set if its pixels are still bytes: see pixel_bytes.py

    @property
    def modality(self) -> str:
        return "video" if "pixel_values_videos" in self.tensors else "image"

    def tensors_on(self, device: torch.device) -> dict[str, Tensor]:
        """As the model takes them."""
        tensors = {name: t.to(device, non_blocking=True) for name, t in self.tensors.items()}
        if self.statistics is not None:
            statistics = self.statistics.to(device, non_blocking=True)
            tensors["pixel_values"] = pixel_bytes.normalized(tensors["pixel_values"], statistics)
        return tensors


@dataclass
class Tokens:
    """One sequence. An encoder-decoder's decoder gets the answer, and its encoder the rest."""

    ids: np.ndarray
    kinds: np.ndarray
    images: list[ImageInput]
    cut: int = 0  # tokens that the length limit removed
    example: int = -1  # its index in the dataset, once it is in a micro-batch

    @property
    def prefix_length(self) -> int:
        """The tokens up to the end of its last image."""
        return len(np.trim_zeros(self.kinds >= MEDIA, "b"))

    @property
    def trains(self) -> np.ndarray:
        return self.kinds == ANSWER

    @property
    def types(self) -> np.ndarray:
        return np.maximum(self.kinds.astype(np.int64) - MEDIA, 0)

    def image_starts(self) -> np.ndarray:
        """The place of each image's first token."""
        lengths = np.array([image.placed for image in self.images], np.int64)
        return np.flatnonzero(self.kinds >= MEDIA)[np.cumsum(lengths) - lengths]

    @property
    def answer_ends(self) -> np.ndarray:
        """The place after each answer that trains."""
        return np.flatnonzero(self.trains & ~np.append(self.trains[1:], False)) + 1


class PromptEncoder(ABC):
    """Knows the processor but not the weights, so it is cheap enough for loader workers."""

    default_template = "{question}"
    stop: set[int]  # token ids that end an answer
    vocabulary = 0  # the number of tokens, if some are new to the model
    marks_answers = False  # the token types mark the answer, not the images

    def __init__(
        self, processor: ProcessorMixin, config: PretrainedConfig, settings: dict[str, Any]
    ) -> None:
        """`settings` are those of the flags in `REMEMBERED` that have a value."""
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.config = config
        self.image_token: int | None = getattr(config, "image_token_id", None)
        mark = getattr(processor, "image_placeholder_token", getattr(processor, "image_token", ""))
        self.image_mark = str(mark or "")  # stands for an image in a text
        model_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        arguments = inspect.signature(model_class.forward).parameters
        self.wants_token_types = "mm_token_type_ids" in arguments
        pixels = arguments.get("pixel_values")
        self.requires_pixels = pixels is not None and pixels.default is pixels.empty
        self.pad_token: int = self.tokenizer.pad_token_id or 0
        self.longest_edge: int | None = settings.get("longest_edge")  # we shrink larger images
        self.template: str = settings.get("prompt_template", self.default_template)
        self.image_fit: str | None = settings.get("image_fit")
        self.frames: int = settings.get("video_frames", DEFAULT_FRAMES)

        text_config = config.get_text_config()
        # A mixture of experts with this set adds a loss, which counts every token.
        self.balances_experts = bool(getattr(text_config, "output_router_logits", False))
        self.model_limit: int = getattr(text_config, "max_position_embeddings", None) or NO_LIMIT
        self.max_length: int = settings.get("max_length", self.model_limit)
        if self.max_length > self.model_limit:
            raise UserError(
                f"--max-length {self.max_length} is more than this model's limit of "
                f"{self.model_limit}"
            )

    def settings(self) -> dict[str, Any]:
        values = (self.template, self.max_length, self.image_fit, self.frames, self.longest_edge)
        return dict(zip(REMEMBERED, values, strict=True))

    @cached_property
    def control(self) -> set[int]:
        """The ids that frame a turn or stand for an image. Users' text never becomes one of them.

        A model's other added tokens, such as <loc_12> or <doctag>, are its words like any others.
        """
        tokenizer = self.tokenizer
        named = (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id)
        return {token for token in (self.image_token, *named) if token is not None}

    @cached_property
    def any_control_token(self) -> str:
        """Holds an image's place while a text is tokenized."""
        token = min(self.control) if self.image_token is None else self.image_token
        return str(self.tokenizer.convert_ids_to_tokens(token) or self.tokenizer.eos_token)

    @property
    def decoder_start(self) -> int:
        for config in (self.config, self.config.get_text_config(decoder=True)):
            if getattr(config, "decoder_start_token_id", None) is not None:
                return int(config.decoder_start_token_id)
        return int(self.tokenizer.bos_token_id)

    @property
    def takes_text_alone(self) -> bool:
        """A model does if it puts features in the place of tokens. Others may need an image."""
        if self.requires_pixels or self.largest_image.marks:
            return False
        return self.image_token in self.largest_image.tokens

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

        def prepared(image: Image.Image) -> Image.Image:
            if change:
                image = change(image)
            if self.image_fit:
                grey = tuple(
                    int(255 * value) for value in self.processor.image_processor.image_mean
                )
                image = squared(image, self.image_fit, grey)
            if self.longest_edge and max(image.size) > self.longest_edge:
                image = ImageOps.contain(image, (self.longest_edge, self.longest_edge))
            return image

        if isinstance(media, Clip):
            frames = media.sample(self.frames, self.largest_side)
            frames.images = [prepared(image) for image in frames.images]
            processed = self.process_clip(frames, key)
        elif keep_source:
            processed = self.process(prepared(media.open(self.largest_side)), key)
        else:
            processed = self.process_as_bytes(prepared(media.open(self.largest_side)), key)
        if not keep_source:
            processed.source = None
        return processed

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

    @abstractmethod
    def process_together(self, images: list[ImageInput]) -> Any:
        """The processor's output for several images of one example."""

    @abstractmethod
    def processor_inputs(self, example: Example, images: list[ImageInput]) -> Any:
        """The example's prompt as the processor itself makes it. None if it can't be asked."""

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

    @abstractmethod
    def encode(self, example: Example, images: list[ImageInput]) -> list[Tokens]:
        """The sequences to train on. A turn that doesn't fit whole is left out."""

    @abstractmethod
    def encode_prompt(self, example: Example, images: list[ImageInput], room: int) -> Tokens: ...

    def prompt(self, example: Example, images: list[ImageInput], room: int = 1) -> Tokens:
        """What the last answer is generated from. If it is too long, the oldest turns go first."""
        room = min(room, SPARE_TOKENS)
        prompt = self.encode_prompt(example, images, room)
        excess = prompt.cut
        while prompt.cut and len(example.turns) > 1:
            example = example.without_first_turn()
            prompt = self.encode_prompt(example, images, room)
        prompt.cut = excess
        return prompt

    def room_after(self, prompt: Tokens) -> int:
        """The tokens that an answer can have before the model runs out of positions."""
        used = 2 if self.config.is_encoder_decoder else len(prompt.ids)  # a decoder starts afresh
        return max(1, self.model_limit - used)

    def check_shape(self, example: Example) -> None:
        """Refuse a conversation that the prompt format can't hold as it is written."""
        model = f"a {self.config.model_type} model"
        if not example.images and not self.takes_text_alone:
            raise BadRow(f"it has no image, and {model} needs one")
        if len(example.images) > 1 and self.largest_image.marks:
            raise BadRow(f"it has {len(example.images)} images, and {model} takes 1")

    @abstractmethod
    def may_not_fit(self, index: np.ndarray, clips: bool) -> np.ndarray:
        """For each entry of a dataset's index, whether it has to be tokenized to tell."""

    @property
    def max_images(self) -> int:
        if self.largest_image.marks:
            return 1
        for_text = 256
        return max(1, (self.max_length - for_text) // self.most_tokens(clips=False))

    def decode(self, ids: list[int]) -> str:
        words = [token for token in ids if token not in self.control]
        return self.tokenizer.decode(words, clean_up_tokenization_spaces=False).strip()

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
        """A small, fixed image of noise."""
        noise = np.random.default_rng(0).integers(0, 256, (112, 112, 3), np.uint8)
        image = self.process_as_bytes(Image.fromarray(noise))
        if image.tensors.keys() == {"pixel_values", "pixel_attention_mask"}:  # one tile is enough
            image.tensors = {name: tensor[:, :1] for name, tensor in image.tensors.items()}
        return image

    def turns_that_fit(self, example: Example) -> int:
        def count(images: list[ImageInput]) -> int:
            return sum(len(sequence.answer_ends) for sequence in self.encode(example, images))

        largest = [
            self.largest_clip if isinstance(media, Clip) else self.largest_image
            for media in example.images
        ]
        with suppress(BadRow):
            if count(largest) == example.trained_turns:
                return example.trained_turns
        return count([self.open(media) for media in example.images])  # they may take fewer tokens

    def pieces_for(self, image: ImageInput) -> list[Piece]:
        before = self.tokenizer.decode(image.tokens[: image.start])
        after = self.tokenizer.decode(image.tokens[image.start + image.placed :])
        return [Piece(before), Piece(self.any_control_token, MEDIA), Piece(after)]

    def ask(self, question: str) -> list[Piece]:
        """A question inside the prompt template. Leading images stay in front of it."""
        before, _, after = self.template.partition("{question}")
        words = question.lstrip(IMAGE)
        leading_images = question[: len(question) - len(words)]
        return [Piece(leading_images), Piece(before), Piece(words, PROMPT, True), Piece(after)]

    def tokenize(self, pieces: list[Piece]) -> tuple[np.ndarray, np.ndarray]:
        """(ids, kinds).

        The pieces are tokenized as one string, as the model has always seen text.
        """
        text = "".join(piece.text for piece in pieces)
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        # A token belongs to the piece that its last character is in.
        spans = encoded["offset_mapping"]
        piece_ends = np.cumsum([len(piece.text) for piece in pieces])
        last_characters = [max(start, end - 1) for start, end in spans]
        owners = np.searchsorted(piece_ends, last_characters, side="right").tolist()

        ids, kinds = [], []
        for token, (start, end), owner in zip(encoded["input_ids"], spans, owners, strict=True):
            piece = pieces[min(owner, len(pieces) - 1)]
            tokens = [token]
            if piece.by_user and token in self.control:  # a typed "<image>" or "</s>" stays text
                options = {"add_special_tokens": False, "split_special_tokens": True}
                tokens = self.tokenizer(text[start:end], **options)["input_ids"]
            ids += tokens
            kinds += [piece.kind] * len(tokens)
        return np.array(ids, np.int64), np.array(kinds, np.int8)

    def with_images(
        self, ids: np.ndarray, kinds: np.ndarray, images: list[ImageInput]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Put in all the tokens of each image, where `ids` has one that holds its place."""
        repeats = np.ones(len(ids), np.int64)
        repeats[kinds == MEDIA] = [image.placed for image in images]
        ids, kinds = np.repeat(ids, repeats), np.repeat(kinds, repeats)
        places, done = np.flatnonzero(kinds == MEDIA), 0
        for image in images:
            its_places = places[done : done + image.placed]
            ids[its_places] = image.tokens[image.start :][: image.placed]
            kinds[its_places] += np.array(image.types[image.start :][: image.placed], kinds.dtype)
            done += image.placed
        return ids, kinds

    def refuse_too_long(self, kinds: np.ndarray, images: list[ImageInput]) -> None:
        """If the tokens wouldn't fit even with one token of prompt text."""
        needed = np.count_nonzero(kinds != PROMPT) + int(PROMPT in kinds)
        if needed > self.max_length:
            image_tokens = sum(len(image.tokens) for image in images)
            raise BadRow(
                f"it needs {needed} tokens ({image_tokens} for images) with one token of its "
                f"prompt, over the limit of {self.max_length}; raise --max-length or lower "
                "--image-size, if the model allows"
            )

    def shortened(
        self, ids: np.ndarray, kinds: np.ndarray, images: list[ImageInput], room: int = 0
    ) -> Tokens:
        """Cut the end of the prompt text if the tokens are too many."""
        self.refuse_too_long(kinds, images)
        prompt = np.flatnonzero(kinds == PROMPT)
        # Room to generate comes out of the prompt only where the model itself has none left.
        for_answer = min(len(ids) + room - self.model_limit, len(prompt) // 2)
        cut = max(0, len(ids) - self.max_length, for_answer)
        removed = prompt[len(prompt) - cut :]
        return Tokens(np.delete(ids, removed), np.delete(kinds, removed), images, cut)
