"""From an example to token ids: the model's prompt format, which tokens train, and the length limit."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlm_ddp import images
from vlm_ddp.errors import BadRow, UserError
from vlm_ddp.example import IMAGE, Example, Media
from vlm_ddp.video import DEFAULT_FRAMES, Clip, Frames

# What a token is. The user's prompt text may be shortened, and answers train.
FIXED, PROMPT, ANSWER = 0, 1, 2
REMEMBERED = ("prompt_template", "max_length", "image_fit", "video_frames")  # flags that a checkpoint keeps
Piece = tuple[str, int, bool]  # text, its kind, and whether the user wrote it


@dataclass
class Page:
    """One image, or one clip, as the model takes it."""

    key: str  # names the image's content
    tokens: list[int]  # stand for it in a prompt
    grid: list[int]  # Qwen2-VL's (time, height, width) in patches; empty for other models
    pixels: torch.Tensor | None = None  # for the vision tower, unless the cache has...
    features: torch.Tensor | None = None  # ...its output
    keep: bool = False  # it will be seen again, so its features are worth caching


@dataclass
class Tokens:
    """One sequence. For Florence-2 the answer is the decoder's side, and the rest the encoder's."""

    ids: np.ndarray
    trains: np.ndarray  # true at answer tokens
    pages: list[Page]
    cut: int = 0  # prompt tokens that the length limit removed


class Prompter(ABC):
    """Knows the processor but not the weights, so it is cheap to load and goes into loader workers."""

    default_template = "{question}"
    control: set[int]  # token ids that users' text must never become
    stop: set[int]  # token ids that end an answer

    def __init__(self, processor: Any, config: Any, settings: dict[str, Any]) -> None:
        """`settings` are those of the flags in `REMEMBERED` that have a value."""
        self.processor, self.tokenizer, self.config = processor, processor.tokenizer, config
        self.image_token: int = config.image_token_id
        self.template: str = settings.get("prompt_template", self.default_template)
        self.image_fit, self.frames = settings.get("image_fit"), settings.get("video_frames", DEFAULT_FRAMES)
        max_length = settings.get("max_length")
        text = config.text_config
        # Our attention masks have no sliding window, so sequences stay within it.
        limit = min(text.max_position_embeddings, getattr(text, "sliding_window", None) or 2**31)
        if max_length and max_length > limit:
            raise UserError(f"--max-length {max_length} is more than this model's limit of {limit}")
        self.model_limit, self.max_length = limit, max_length or limit

    def settings(self) -> dict[str, Any]:
        return dict(zip(REMEMBERED, (self.template, self.max_length, self.image_fit, self.frames), strict=True))

    def preprocessing(self) -> object:
        """All that decides the pixels which the tower gets."""
        parts = [getattr(self.processor, name, None) for name in ("image_processor", "video_processor")]
        return [part and part.to_json_string() for part in parts], self.largest_page.tokens, self.image_fit, self.frames

    def open(self, media: Media, key: str = "") -> Page:
        grey = tuple(int(255 * value) for value in self.processor.image_processor.image_mean)
        if isinstance(media, Clip):
            frames = media.sample(self.frames)
            frames.images = [images.squared(image, self.image_fit, grey) for image in frames.images]
            return self.clip(frames, key)
        return self.page(images.squared(media.open(), self.image_fit, grey), key)

    @abstractmethod
    def page(self, image: Image.Image, key: str = "") -> Page: ...

    def clip(self, frames: Frames, key: str = "") -> Page:
        raise UserError(
            f"the data has clips, and a {self.config.model_type} model takes none; use SmolVLM2 or Qwen2-VL"
        )

    @abstractmethod
    def encode(self, example: Example, pages: list[Page], generate: int = 0) -> list[Tokens]:
        """The sequences to train on; or the prompt of the last answer, with room to `generate` tokens if possible."""

    @abstractmethod
    def may_not_fit(self, image_tokens: np.ndarray, turns: np.ndarray, answer_bytes: np.ndarray) -> np.ndarray: ...

    @property
    @abstractmethod
    def max_images(self) -> int: ...

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    @cached_property
    def largest_page(self) -> Page:
        page = self.page(Image.new("RGB", (2048, 2048), "white"))
        return Page("", page.tokens, page.grid)

    @cached_property
    def largest_clip(self) -> Page:
        """Two frames are measured and scaled up, since all of them at this size would take gigabytes."""
        page = self.clip(Frames([Image.new("RGB", (1024, 1024), "white")] * 2, [0.0, 1.0], 2.0))
        return Page("", page.tokens * -(-self.frames // 2), page.grid)

    def most_tokens(self, clips: bool) -> int:
        return max(len(self.largest_page.tokens), len(self.largest_clip.tokens) if clips else 0)

    @cached_property
    def blank_page(self) -> Page:
        return self.page(Image.new("RGB", (448, 56), "white"), "blank")

    def check_fit(self, example: Example) -> None:
        try:
            largest = [self.largest_clip if isinstance(media, Clip) else self.largest_page for media in example.images]
            self.encode(example, largest)
        except BadRow:  # its own images may take fewer tokens
            self.encode(example, [self.open(media) for media in example.images])

    def split(self, page: Page) -> tuple[str, list[int], str]:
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
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        spans = encoded["offset_mapping"]
        owners = np.searchsorted(ends, [max(start, end - 1) for start, end in spans], side="right")
        ids, kinds = [], []
        for token, (start, end), owner in zip(encoded["input_ids"], spans, owners.tolist(), strict=True):
            _, kind, by_user = pieces[min(owner, len(pieces) - 1)]
            own = [token]
            if by_user and token in self.control:  # a typed "<image>" or "</s>" stays text
                own = self.tokenizer(text[start:end], add_special_tokens=False, split_special_tokens=True)["input_ids"]
            ids += own
            kinds += [kind] * len(own)
        return np.array(ids, np.int64), np.array(kinds, np.int8)

    def fit(self, ids: np.ndarray, kinds: np.ndarray, pages: list[Page], counted: np.ndarray, spare: int = 0) -> Tokens:
        """Put in each image's tokens, and cut the end of the prompt text if the `counted` tokens are too many."""
        places = np.flatnonzero(ids == self.image_token)
        fills = [self.split(page)[1] for page in pages]
        image_tokens = sum(map(len, fills))
        length = int(counted.sum()) - len(places) + image_tokens
        prompt = np.flatnonzero(kinds == PROMPT)
        if length - self.max_length >= max(len(prompt), 1):
            raise BadRow(
                f"it needs {length - len(prompt) + 1} tokens ({image_tokens} for images) with one token of its prompt, "
                f"over the limit of {self.max_length}; raise --max-length or lower --image-size, if the model allows"
            )
        # Room to generate comes out of the prompt only where the model itself has none left.
        cut = max(0, length - self.max_length, min(length + spare - self.model_limit, len(prompt) // 2))
        repeats = np.ones(len(ids), np.int64)
        repeats[prompt[len(prompt) - cut :]] = 0
        repeats[places] = [len(fill) for fill in fills]
        ids, kinds = np.repeat(ids, repeats), np.repeat(kinds, repeats)
        ids[ids == self.image_token] = [token for fill in fills for token in fill]
        return Tokens(ids, kinds == ANSWER, pages, cut)
