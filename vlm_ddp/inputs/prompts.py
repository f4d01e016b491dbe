"""From an example to token ids: the prompt format, which tokens train, and the length limit."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from transformers import PretrainedConfig, ProcessorMixin

from vlm_ddp.dataset.example import IMAGE, Example, Media
from vlm_ddp.dataset.media.images import squared
from vlm_ddp.dataset.media.video import DEFAULT_FRAMES, Clip, Frames
from vlm_ddp.util.errors import BadRow, UserError

# What a token is. Answers train. Only to generate may the user's prompt text be shortened.
FIXED, PROMPT, ANSWER = 0, 1, 2
# Flags that a checkpoint keeps.
REMEMBERED = ("prompt_template", "max_length", "image_fit", "video_frames")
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
    grid: list[int]  # Qwen2-VL's (time, height, width) in patches; empty for other models
    pixels: torch.Tensor | None = None  # for the vision tower
    will_recur: bool = False  # it will be seen again, so its features are worth caching


@dataclass
class Tokens:
    """One sequence. For Florence-2 the answer is the decoder's side, and the rest the encoder's."""

    ids: np.ndarray
    trains: np.ndarray  # true at answer tokens
    images: list[ImageInput]
    cut: int = 0  # tokens that the length limit removed

    @property
    def answer_ends(self) -> np.ndarray:
        """The place after each answer that trains."""
        return np.flatnonzero(self.trains & ~np.append(self.trains[1:], False)) + 1


class PromptEncoder(ABC):
    """Knows the processor but not the weights, so it is cheap enough for loader workers."""

    default_template = "{question}"
    stop: set[int]  # token ids that end an answer
    vocabulary = 0  # the number of tokens, if some are new to the model
    cuts_questions = False  # only a run of checkpoint format 1 trains on shortened questions

    def __init__(
        self, processor: ProcessorMixin, config: PretrainedConfig, settings: dict[str, Any]
    ) -> None:
        """`settings` are those of the flags in `REMEMBERED` that have a value."""
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.config = config
        self.image_token: int = config.image_token_id
        self.template: str = settings.get("prompt_template", self.default_template)
        self.image_fit: str | None = settings.get("image_fit")
        self.frames: int = settings.get("video_frames", DEFAULT_FRAMES)

        self.model_limit: int = config.text_config.max_position_embeddings
        window = getattr(config.text_config, "sliding_window", None)
        if window:  # our attention masks have none, so sequences stay within it
            self.model_limit = min(self.model_limit, window)
        self.max_length: int = settings.get("max_length", self.model_limit)
        if self.max_length > self.model_limit:
            raise UserError(
                f"--max-length {self.max_length} is more than this model's limit of "
                f"{self.model_limit}"
            )

    def settings(self) -> dict[str, Any]:
        values = (self.template, self.max_length, self.image_fit, self.frames)
        return dict(zip(REMEMBERED, values, strict=True))

    @cached_property
    def control(self) -> set[int]:
        """The ids that frame a turn or stand for an image. Users' text never becomes one of them.

        A model's other added tokens, such as <loc_12> or <doctag>, are its words like any others.
        """
        tokenizer = self.tokenizer
        named = (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id)
        return {self.image_token, *(token for token in named if token is not None)}

    @cached_property
    def largest_side(self) -> int:
        """Twice the longest side that the processor gives, which is all a huge scan needs."""
        sizes = dict(self.processor.image_processor.size)
        side = max(value for value in sizes.values() if value)
        return 2 * (math.isqrt(side) if self.largest_image.grid else side)  # Qwen2-VL's are areas

    def open(
        self,
        media: Media,
        key: str = "",
        change: Callable[[Image.Image], Image.Image] | None = None,
    ) -> ImageInput:
        """Decode, `change` each image or frame, and run the processor."""
        grey = tuple(int(255 * value) for value in self.processor.image_processor.image_mean)

        def prepared(image: Image.Image) -> Image.Image:
            return squared(change(image) if change else image, self.image_fit, grey)

        if isinstance(media, Clip):
            frames = media.sample(self.frames, self.largest_side)
            frames.images = [prepared(image) for image in frames.images]
            return self.process_clip(frames, key)
        return self.process(prepared(media.open(self.largest_side)), key)

    @abstractmethod
    def process(self, image: Image.Image, key: str = "") -> ImageInput: ...

    def process_clip(self, frames: Frames, key: str = "") -> ImageInput:
        raise UserError(
            f"the data has clips, and a {self.config.model_type} model takes none; "
            "use SmolVLM2 or Qwen2-VL"
        )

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

    @abstractmethod
    def check_shape(self, example: Example) -> None:
        """Refuse a conversation whose parts the model would drop or move."""

    @abstractmethod
    def may_not_fit(self, index: np.ndarray, clips: bool) -> np.ndarray:
        """For each entry of a dataset's index, whether it has to be tokenized to tell."""

    @property
    @abstractmethod
    def max_images(self) -> int: ...

    def decode(self, ids: list[int]) -> str:
        words = [token for token in ids if token not in self.control]
        return self.tokenizer.decode(words, clean_up_tokenization_spaces=False).strip()

    @cached_property
    def largest_image(self) -> ImageInput:
        processed = self.process(Image.new("RGB", (2048, 2048), "white"))
        return ImageInput("", processed.tokens, processed.grid)

    @cached_property
    def largest_clip(self) -> ImageInput:
        """Two frames are measured and scaled up. All of them at this size would take gigabytes."""
        frame = Image.new("RGB", (1024, 1024), "white")
        two = self.process_clip(Frames([frame, frame], [0.0, 1.0], 2.0))
        return ImageInput("", two.tokens * math.ceil(self.frames / 2), two.grid)

    def most_tokens(self, clips: bool) -> int:
        return max(len(self.largest_image.tokens), len(self.largest_clip.tokens) if clips else 0)

    @cached_property
    def blank_image(self) -> ImageInput:
        return self.process(Image.new("RGB", (448, 56), "white"), "blank")

    def test_image(self) -> ImageInput:
        """A fixed image of noise, and only its first tile."""
        noise = np.random.default_rng(0).integers(0, 256, (56, 448, 3), np.uint8)
        processed = self.process(Image.fromarray(noise))
        assert processed.pixels is not None
        return processed if processed.grid else ImageInput("", [], [], processed.pixels[:1])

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

    def split(self, image: ImageInput) -> tuple[str, list[int], str]:
        """(text before, tokens, text after). SmolVLM2 puts words around a clip, and those have to
        be tokenized together with their neighbours."""
        places = [n for n, token in enumerate(image.tokens) if token in self.control]
        start, end = places[0], places[-1] + 1
        before, after = image.tokens[:start], image.tokens[end:]
        return self.tokenizer.decode(before), image.tokens[start:end], self.tokenizer.decode(after)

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
        """Put in all the tokens of each image, where `ids` has one."""
        fills = [self.split(image)[1] for image in images]
        repeats = np.ones(len(ids), np.int64)
        repeats[ids == self.image_token] = [len(fill) for fill in fills]
        ids, kinds = np.repeat(ids, repeats), np.repeat(kinds, repeats)
        ids[ids == self.image_token] = [token for fill in fills for token in fill]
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
        return Tokens(np.delete(ids, removed), np.delete(kinds, removed) == ANSWER, images, cut)
