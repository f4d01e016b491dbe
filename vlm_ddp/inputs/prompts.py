"""From an example to token ids: the model's prompt format, which tokens train, and the length limit."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlm_ddp.dataset.example import IMAGE, Example, Media
from vlm_ddp.dataset.media import images
from vlm_ddp.dataset.media.video import DEFAULT_FRAMES, Clip, Frames
from vlm_ddp.util.errors import BadRow, UserError

# What a token is. Answers train. Only to generate may the user's prompt text be shortened.
FIXED, PROMPT, ANSWER = 0, 1, 2
REMEMBERED = (
    "prompt_template",
    "max_length",
    "image_fit",
    "video_frames",
)  # flags that a checkpoint keeps
SPARE_TOKENS = 128  # that a prompt which fills the model gives up to its answer
Piece = tuple[str, int, bool]  # text, its kind, and whether the user wrote it


@dataclass
class ImageInput:
    """One image, or one clip, as the model takes it."""

    key: str  # names the image, so that its questions can share it
    tokens: list[int]  # stand for it in a prompt
    grid: list[int]  # Qwen2-VL's (time, height, width) in patches; empty for other models
    pixels: torch.Tensor | None = None  # for the vision tower
    keep: bool = False  # it will be seen again, so its features are worth caching


@dataclass
class Tokens:
    """One sequence. For Florence-2 the answer is the decoder's side, and the rest the encoder's."""

    ids: np.ndarray
    trains: np.ndarray  # true at answer tokens
    pages: list[ImageInput]
    cut: int = 0  # tokens that the length limit removed

    @property
    def answer_ends(self) -> np.ndarray:
        """The place after each answer that trains."""
        return np.flatnonzero(self.trains & ~np.append(self.trains[1:], False)) + 1


class PromptEncoder(ABC):
    """Knows the processor but not the weights, so it is cheap to load and goes into loader workers."""

    default_template = "{question}"
    stop: set[int]  # token ids that end an answer
    vocabulary = 0  # the number of tokens, if some are new to the model
    cuts_questions = False  # only a run of checkpoint format 1 trains on shortened questions

    def __init__(self, processor: Any, config: Any, settings: dict[str, Any]) -> None:
        """`settings` are those of the flags in `REMEMBERED` that have a value."""
        self.processor, self.tokenizer, self.config = processor, processor.tokenizer, config
        self.image_token: int = config.image_token_id
        self.template: str = settings.get("prompt_template", self.default_template)
        self.image_fit, self.frames = (
            settings.get("image_fit"),
            settings.get("video_frames", DEFAULT_FRAMES),
        )
        max_length = settings.get("max_length")
        text = config.text_config
        # Our attention masks have no sliding window, so sequences stay within it.
        limit = min(text.max_position_embeddings, getattr(text, "sliding_window", None) or 2**31)
        if max_length and max_length > limit:
            raise UserError(f"--max-length {max_length} is more than this model's limit of {limit}")
        self.model_limit, self.max_length = limit, max_length or limit

    def for_the_card(self, questions: list[str], system: str) -> dict[str, Any]:
        """What plain `transformers` has to be told, to answer the first question as we do."""
        facts: dict[str, Any] = {
            "stop_tokens": sorted(self.stop),
            "control_tokens": sorted(self.control),
        }
        if questions:
            before = system + "\n" if system and self.config.is_encoder_decoder else ""
            facts["prompt"] = before + "".join(text for text, _, _ in self.ask(questions[0]))
        return facts

    def settings(self) -> dict[str, Any]:
        return dict(
            zip(
                REMEMBERED,
                (self.template, self.max_length, self.image_fit, self.frames),
                strict=True,
            )
        )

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
        """Twice the longest side that the processor gives, so a huge scan needs no more than this."""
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
            return images.squared(change(image) if change else image, self.image_fit, grey)

        if isinstance(media, Clip):
            frames = media.sample(self.frames, self.largest_side)
            frames.images = [prepared(image) for image in frames.images]
            return self.clip(frames, key)
        return self.page(prepared(media.open(self.largest_side)), key)

    @abstractmethod
    def page(self, image: Image.Image, key: str = "") -> ImageInput: ...

    def clip(self, frames: Frames, key: str = "") -> ImageInput:
        raise UserError(
            f"the data has clips, and a {self.config.model_type} model takes none; use SmolVLM2 or Qwen2-VL"
        )

    @abstractmethod
    def encode(self, example: Example, pages: list[ImageInput]) -> list[Tokens]:
        """The sequences to train on. A turn that doesn't fit with its whole question is left out."""

    @abstractmethod
    def encode_prompt(self, example: Example, pages: list[ImageInput], room: int) -> Tokens: ...

    def prompt(self, example: Example, pages: list[ImageInput], room: int = 1) -> Tokens:
        """What the last answer is generated from. If it is too long, the oldest turns go first."""
        room = min(room, SPARE_TOKENS)
        prompt = self.encode_prompt(example, pages, room)
        excess = prompt.cut
        while prompt.cut and len(example.turns) > 1:
            example = example.without_first_turn()
            prompt = self.encode_prompt(example, pages, room)
        prompt.cut = excess
        return prompt

    def sequences_for(self, example: Example) -> int:
        """How many `encode` gives if everything fits."""
        return example.trained_turns if self.config.is_encoder_decoder else 1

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
        page = self.page(Image.new("RGB", (2048, 2048), "white"))
        return ImageInput("", page.tokens, page.grid)

    @cached_property
    def largest_clip(self) -> ImageInput:
        """Two frames are measured and scaled up, since all of them at this size would take gigabytes."""
        page = self.clip(Frames([Image.new("RGB", (1024, 1024), "white")] * 2, [0.0, 1.0], 2.0))
        return ImageInput("", page.tokens * -(-self.frames // 2), page.grid)

    def most_tokens(self, clips: bool) -> int:
        return max(len(self.largest_image.tokens), len(self.largest_clip.tokens) if clips else 0)

    @cached_property
    def blank_image(self) -> ImageInput:
        return self.page(Image.new("RGB", (448, 56), "white"), "blank")

    def test_image(self) -> ImageInput:
        """A fixed image of noise, and only its first tile."""
        page = self.page(
            Image.fromarray(np.random.default_rng(0).integers(0, 256, (56, 448, 3), np.uint8))
        )
        assert page.pixels is not None
        return page if page.grid else ImageInput("", [], [], page.pixels[:1])

    def turns_that_fit(self, example: Example) -> int:
        def count(pages: list[ImageInput]) -> int:
            return sum(len(sequence.answer_ends) for sequence in self.encode(example, pages))

        largest = [
            self.largest_clip if isinstance(media, Clip) else self.largest_image
            for media in example.images
        ]
        with suppress(BadRow):
            if count(largest) == example.trained_turns:
                return example.trained_turns
        return count([self.open(media) for media in example.images])  # they may take fewer tokens

    def split(self, page: ImageInput) -> tuple[str, list[int], str]:
        """SmolVLM2 puts words before and after a clip. They are tokenized with their neighbours, so they stay text."""
        tokens = page.tokens
        if tokens[0] in self.control and tokens[-1] in self.control:
            return "", tokens, ""
        first, *_, last = (n for n, token in enumerate(tokens) if token in self.control)
        return (
            self.tokenizer.decode(tokens[:first]),
            tokens[first : last + 1],
            self.tokenizer.decode(tokens[last + 1 :]),
        )

    def ask(self, question: str) -> list[Piece]:
        """A question inside the prompt template. Leading images stay in front of it."""
        before, _, after = self.template.partition("{question}")
        words = question.lstrip(IMAGE)
        return [(question[: len(question) - len(words)], FIXED, False), (before, FIXED, False),
                (words, PROMPT, True), (after, FIXED, False)]  # fmt: skip

    def tokenize(self, pieces: list[Piece]) -> tuple[np.ndarray, np.ndarray]:
        """(ids, kinds). The pieces are tokenized as one string, exactly as the model saw such text before."""
        text = "".join(piece for piece, _, _ in pieces)
        ends = np.cumsum([len(piece) for piece, _, _ in pieces])
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        spans = encoded["offset_mapping"]
        owners = np.searchsorted(ends, [max(start, end - 1) for start, end in spans], side="right")
        ids, kinds = [], []
        for token, (start, end), owner in zip(
            encoded["input_ids"], spans, owners.tolist(), strict=True
        ):
            _, kind, by_user = pieces[min(owner, len(pieces) - 1)]
            own = [token]
            if by_user and token in self.control:  # a typed "<image>" or "</s>" stays text
                own = self.tokenizer(
                    text[start:end], add_special_tokens=False, split_special_tokens=True
                )["input_ids"]
            ids += own
            kinds += [kind] * len(own)
        return np.array(ids, np.int64), np.array(kinds, np.int8)

    def with_images(
        self, ids: np.ndarray, kinds: np.ndarray, pages: list[ImageInput]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Put in all the tokens of each image, where `ids` has one."""
        fills = [self.split(page)[1] for page in pages]
        repeats = np.ones(len(ids), np.int64)
        repeats[ids == self.image_token] = [len(fill) for fill in fills]
        ids, kinds = np.repeat(ids, repeats), np.repeat(kinds, repeats)
        ids[ids == self.image_token] = [token for fill in fills for token in fill]
        return ids, kinds

    def refuse_too_long(self, kinds: np.ndarray, pages: list[ImageInput]) -> None:
        """If the tokens wouldn't fit even with one token of prompt text."""
        needed = np.count_nonzero(kinds != PROMPT) + int(PROMPT in kinds)
        if needed > self.max_length:
            image_tokens = sum(len(page.tokens) for page in pages)
            raise BadRow(
                f"it needs {needed} tokens ({image_tokens} for images) with one token of its prompt, "
                f"over the limit of {self.max_length}; raise --max-length or lower --image-size, if the model allows"
            )

    def shortened(
        self, ids: np.ndarray, kinds: np.ndarray, pages: list[ImageInput], room: int = 0
    ) -> Tokens:
        """Cut the end of the prompt text if the tokens are too many."""
        self.refuse_too_long(kinds, pages)
        prompt = np.flatnonzero(kinds == PROMPT)
        # Room to generate comes out of the prompt only where the model itself has none left.
        for_answer = min(len(ids) + room - self.model_limit, len(prompt) // 2)
        cut = max(0, len(ids) - self.max_length, for_answer)
        removed = prompt[len(prompt) - cut :]
        return Tokens(np.delete(ids, removed), np.delete(kinds, removed) == ANSWER, pages, cut)
