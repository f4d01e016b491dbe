"""A small tokenizer for captioned clips: each patch becomes the nearest entry of a codebook.

A row is [padding, caption][frame 1][frame 2]... Ids below the codebook's size are patches, and the
rest are text.
"""

import io
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from vlm_ddp.util.errors import BadRow, UserError

CODEBOOK = "task_codebook.safetensors"
WORDS = "task_words.json"


@dataclass(frozen=True)
class Layout:
    """Where the text ends, where the first frame ends, and where the row ends."""

    text: int
    first_frame: int
    length: int

    def __post_init__(self) -> None:
        tokens = self.first_frame - self.text
        if (
            tokens < 1
            or self.side**2 != tokens
            or self.length < self.first_frame
            or (self.length - self.text) % tokens
        ):
            raise UserError(
                f"--layout {self}: after the text come whole frames of n by n tokens, as in "
                "64 464 2064"
            )

    def __str__(self) -> str:
        return f"{self.text} {self.first_frame} {self.length}"

    @property
    def side(self) -> int:
        """A frame is `side` by `side` tokens."""
        return math.isqrt(self.first_frame - self.text)

    @property
    def frames(self) -> int:
        return (self.length - self.text) // self.side**2


def patches(frames: Sequence[Image.Image], side: int, patch: int) -> torch.Tensor:
    """[frames * side * side, patch, patch, 3], from the middle square of each frame."""
    size = (side * patch, side * patch)
    pixels = torch.from_numpy(np.array([ImageOps.fit(frame, size) for frame in frames]))
    grid = pixels.view(-1, side, patch, side, patch, 3).transpose(2, 3)
    return grid.flatten(0, 2)


def nearest(points: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    """The index of each point's nearest centre. |c|^2 - 2 p.c ranks them as distance does."""
    centres = centres.flatten(1).float()
    squares = centres.square().sum(1)
    indices = []
    for chunk in points.split(1024):
        scores = torch.addmm(squares, chunk.flatten(1).float(), centres.T, alpha=-2)
        indices.append(scores.numpy().argmin(1))
    return torch.from_numpy(np.concatenate(indices))


def k_means(points: torch.Tensor, count: int, rounds: int = 10) -> torch.Tensor:
    """Over the distinct patches, or a plain background would draw most of the centres."""
    distinct = points.unique(dim=0).float()
    order = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(0))
    centres = distinct[order[:count]]
    for _ in range(rounds):
        assigned = nearest(distinct, centres)
        counts = assigned.bincount(minlength=len(centres)).view(-1, 1, 1, 1)
        sums = torch.zeros_like(centres).index_add_(0, assigned, distinct)
        centres = torch.where(counts > 0, sums / counts, centres)
    return centres.round().byte()


@dataclass
class VideoTokenizer:
    layout: Layout
    codebook: torch.Tensor  # [codes, patch, patch, 3]
    text_tokenizer: Tokenizer  # its id 0 is the padding

    @classmethod
    def learn(
        cls, captions: Sequence[str], points: torch.Tensor, layout: Layout, codes: int
    ) -> "VideoTokenizer":
        text_tokenizer = Tokenizer(models.BPE())
        text_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
        text_tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=8192,
            show_progress=False,
            special_tokens=["<pad>"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        )
        text_tokenizer.train_from_iterator(captions, trainer)
        return cls(layout, k_means(points, codes), text_tokenizer)

    @classmethod
    def load(cls, folder: Path) -> "VideoTokenizer | None":
        if not (folder / CODEBOOK).exists():
            return None
        tensors = load_file(folder / CODEBOOK)
        return cls(
            Layout(*tensors["layout"].tolist()),
            tensors["codebook"],
            Tokenizer.from_file(str(folder / WORDS)),
        )

    def save_pretrained(self, folder: Path) -> None:
        layout = torch.tensor(astuple(self.layout))
        save_file({"codebook": self.codebook, "layout": layout}, folder / CODEBOOK)
        self.text_tokenizer.save(str(folder / WORDS))

    def same_as(self, other: "VideoTokenizer") -> bool:
        return (
            torch.equal(self.codebook, other.codebook)
            and self.text_tokenizer.to_str() == other.text_tokenizer.to_str()
        )

    @property
    def codes(self) -> int:
        return len(self.codebook)

    @property
    def patch_size(self) -> int:
        return self.codebook.shape[1]

    @property
    def vocabulary(self) -> int:
        return self.codes + self.text_tokenizer.get_vocab_size()

    def encode(self, caption: str, frames: torch.Tensor | None = None) -> np.ndarray:
        """A row. `frames` come from `patches`; without them, their places hold zeros."""
        self.text_tokenizer.encode_special_tokens = True  # a typed <pad> stays text
        ids = self.text_tokenizer.encode(caption).ids
        layout = self.layout
        if len(ids) > layout.text:
            raise BadRow(
                f"the caption has {len(ids)} tokens, and the layout has room for {layout.text}"
            )
        row = np.zeros(layout.length, np.int32)
        padding = [0] * (layout.text - len(ids))
        row[: layout.text] = np.array(padding + ids) + self.codes
        if frames is not None:
            row[layout.text :] = nearest(frames, self.codebook).numpy()
        return row

    def caption(self, row: np.ndarray) -> str:
        text_ids = [token - self.codes for token in row.tolist() if token >= self.codes]
        return self.text_tokenizer.decode(text_ids).strip()

    def pixels(self, codes: torch.Tensor) -> np.ndarray:
        """[frames, height, width, 3] for the part of a row after its text."""
        side = self.layout.side
        patch = self.patch_size
        cells = self.codebook[codes.cpu()].view(-1, side, side, patch, patch, 3)
        return cells.transpose(2, 3).reshape(-1, side * patch, side * patch, 3).numpy()


def gif(pixels: np.ndarray) -> bytes:
    scale = max(1, 256 // pixels.shape[1])
    first, *rest = (Image.fromarray(frame.repeat(scale, 0).repeat(scale, 1)) for frame in pixels)
    buffer = io.BytesIO()
    first.save(buffer, "GIF", save_all=True, append_images=rest, duration=250, loop=0)
    return buffer.getvalue()
