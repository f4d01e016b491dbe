"""What an encoder makes: an image as the model takes it, and a sequence of tokens."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vlm_ddp.dataset.media.video import Frames
from vlm_ddp.inputs import pixel_bytes

# What a token is. Answers train. Only to generate may the user's prompt text be shortened.
SYSTEM, FIXED, PROMPT, ANSWER = -1, 0, 1, 2  # the text of a system prompt is prompt text too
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
    def before_question(self) -> int:
        """The tokens up to the end of its leading images, if it has any: see --prefix."""
        words = np.flatnonzero((self.kinds == PROMPT) | self.trains)
        end = words[0] if len(words) else len(self.ids)
        length = 0
        for start, image in zip(self.image_starts(), self.images, strict=True):
            image_end = int(start) + image.placed
            # The token that predicts an answer can't be in the prefix.
            if image_end <= end and not self.trains[image_end : image_end + 1].any():
                length = image_end
        return length

    def split(self, place: int) -> tuple["Tokens", "Tokens"]:
        """The tokens before the place, and those from there on. It must not be within an image."""
        count = np.count_nonzero(self.image_starts() < place)
        ids, kinds, images = self.ids, self.kinds, self.images
        before = Tokens(ids[:place], kinds[:place], images[:count])
        return before, replace(self, ids=ids[place:], kinds=kinds[place:], images=images[count:])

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
