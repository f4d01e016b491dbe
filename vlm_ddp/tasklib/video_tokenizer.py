"""A small tokenizer for captioned clips. Each patch of a frame becomes the nearest entry of a learned codebook.

A row is [padding, caption][frame 1][frame 2]... Ids below the codebook's size are patches, and the rest are text.
"""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from vlm_ddp.util.errors import BadRow, UserError

CODEBOOK, WORDS = "task_codebook.safetensors", "task_words.json"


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
                f"--layout {self}: after the text come whole frames of n by n tokens, as in 64 464 2064"
            )

    def __str__(self) -> str:
        return f"{self.text} {self.first_frame} {self.length}"

    @property
    def side(self) -> int:
        return math.isqrt(self.first_frame - self.text)

    @property
    def frames(self) -> int:
        return (self.length - self.text) // self.side**2


def patches(frames: Sequence[Image.Image], side: int, patch: int) -> torch.Tensor:
    """[frames * side * side, patch, patch, 3], from the middle square of each frame."""
    pixels = torch.from_numpy(
        np.array([ImageOps.fit(frame, (side * patch,) * 2) for frame in frames])
    )
    return pixels.view(-1, side, patch, side, patch, 3).transpose(2, 3).flatten(0, 2)


def nearest(points: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    """By |c|^2 - 2 p.c, which orders centres as the distance does, in one matrix product."""
    centres = centres.flatten(1).float()
    squares = centres.square().sum(1)
    scores = (
        torch.addmm(squares, part.flatten(1).float(), centres.T, alpha=-2)
        for part in points.split(1024)
    )
    return torch.from_numpy(np.concatenate([part.numpy().argmin(1) for part in scores]))


def k_means(points: torch.Tensor, count: int, rounds: int = 10) -> torch.Tensor:
    """Over the distinct patches, or a plain background would draw most of the centres."""
    distinct = points.unique(dim=0).float()
    centres = distinct[
        torch.randperm(len(distinct), generator=torch.Generator().manual_seed(0))[:count]
    ]
    for _ in range(rounds):
        owners = nearest(distinct, centres)
        members = owners.bincount(minlength=len(centres)).view(-1, 1, 1, 1)
        sums = torch.zeros_like(centres).index_add_(0, owners, distinct)
        centres = torch.where(members > 0, sums / members, centres)
    return centres.round().byte()


@dataclass
class VideoTokenizer:
    layout: Layout
    codebook: torch.Tensor  # [codes, patch, patch, 3]
    words: Tokenizer  # its id 0 is the padding

    @classmethod
    def learn(
        cls, captions: Sequence[str], points: torch.Tensor, layout: Layout, codes: int
    ) -> "VideoTokenizer":
        words = Tokenizer(models.BPE())
        words.pre_tokenizer, words.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
        basics: dict[str, Any] = {
            "special_tokens": ["<pad>"],
            "initial_alphabet": pre_tokenizers.ByteLevel.alphabet(),
        }
        words.train_from_iterator(
            captions, trainers.BpeTrainer(vocab_size=8192, show_progress=False, **basics)
        )
        return cls(layout, k_means(points, codes), words)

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
        save_file(
            {"codebook": self.codebook, "layout": torch.tensor([*vars(self.layout).values()])},
            folder / CODEBOOK,
        )
        self.words.save(str(folder / WORDS))

    def same_as(self, other: "VideoTokenizer") -> bool:
        return (
            torch.equal(self.codebook, other.codebook)
            and self.words.to_str() == other.words.to_str()
        )

    @property
    def codes(self) -> int:
        return len(self.codebook)

    @property
    def vocabulary(self) -> int:
        return self.codes + self.words.get_vocab_size()

    def encode(self, caption: str, frames: torch.Tensor | None = None) -> np.ndarray:
        """A row. `frames` come from `patches`; without them, their places hold zeros."""
        self.words.encode_special_tokens = True  # a typed <pad> stays text
        ids, layout = self.words.encode(caption).ids, self.layout
        if len(ids) > layout.text:
            raise BadRow(
                f"the caption has {len(ids)} tokens, and the layout has room for {layout.text}"
            )
        row = np.zeros(layout.length, np.int32)
        row[: layout.text] = np.array([0] * (layout.text - len(ids)) + ids) + self.codes
        if frames is not None:
            row[layout.text :] = nearest(frames, self.codebook).numpy()
        return row

    def caption(self, row: np.ndarray) -> str:
        return str(
            self.words.decode(
                [token - self.codes for token in row.tolist() if token >= self.codes]
            ).strip()
        )

    def pixels(self, codes: torch.Tensor) -> np.ndarray:
        """[frames, height, width, 3] for the part of a row after its text."""
        side, patch = self.layout.side, self.codebook.shape[1]
        cells = self.codebook[codes.cpu()].view(-1, side, side, patch, patch, 3)
        return cells.transpose(2, 3).reshape(-1, side * patch, side * patch, 3).numpy()


def gif(pixels: np.ndarray) -> bytes:
    scale = max(1, 256 // pixels.shape[1])
    first, *rest = (Image.fromarray(frame.repeat(scale, 0).repeat(scale, 1)) for frame in pixels)
    first.save(
        buffer := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=250, loop=0
    )
    return buffer.getvalue()
