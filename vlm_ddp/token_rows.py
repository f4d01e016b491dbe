"""Rows of tokens that stay in their file: a .npy array of integers, or a .bin file of raw int32 as CogVideo's."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from vlm_ddp import formats
from vlm_ddp.errors import UserError, first_line
from vlm_ddp.example import Example
from vlm_ddp.index import ENTRY, Examples, Source
from vlm_ddp.video_tokenizer import VideoTokenizer

SUFFIXES = (".npy", ".bin")


@dataclass
class TokenFile:
    path: Path
    length: int

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "length": self.length}  # each process maps the file itself

    @cached_property
    def array(self) -> np.ndarray:
        try:
            raw = self.path.suffix.lower() == ".bin"
            array = np.memmap(self.path, "<i4", "r") if raw else np.load(self.path, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"can't read {self.path} as tokens: {first_line(error)}") from None
        if array.dtype.kind not in "iu" or array.size % self.length or array.shape[1:] not in ((), (self.length,)):
            raise UserError(
                f"{self.path} holds {array.dtype} of shape {array.shape}, and --layout asks for rows of "
                f"{self.length} integers"
            )
        return array.reshape(-1, self.length)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.array[rows]


class TokenSource(Source):
    def __init__(self, name: str, rows: TokenFile | np.ndarray, tokenizer: VideoTokenizer | None) -> None:
        """A file may be far larger than memory, so its checksum is of a thousand rows across it."""
        checksum = xxhash.xxh3_64_hexdigest(rows[:: len(rows) // 1000 + 1].astype(np.int32).tobytes())
        super().__init__(name, rows, formats.Reading(), text_hash=checksum)  # type: ignore[arg-type]
        self.tokenizer = tokenizer

    def where(self, row: int) -> str:
        return f"{self.name}, row {row + 1}"

    def examples(self, row: int) -> list[Example]:
        caption = self.tokenizer.caption(self.rows[row]) if self.tokenizer else ""
        return [Example((), ((caption, ""),), (), id=row + 1, where=self.where(row))]

    def indexed(self, has_frames: bool = True) -> Examples:
        index = np.zeros(len(self.rows), ENTRY)
        index["row"] = index["group"] = np.arange(len(index))
        index["answer_bytes"] = has_frames
        return Examples([self], index)


def read(path: Path, length: int) -> Examples:
    """A file, or all such files of a folder. A tokenizer that lies beside them is theirs."""
    paths = sorted(
        file for file in (path.glob("[!.]*") if path.is_dir() else [path]) if file.suffix.lower() in SUFFIXES
    )
    if not paths:
        raise UserError(
            f"{path} is no .npy or .bin file of tokens, or folder of them; docs/recipes/text_to_video.md makes some"
        )
    tokenizer = VideoTokenizer.load(paths[0].parent)
    return Examples.join([TokenSource(str(file), TokenFile(file, length), tokenizer).indexed() for file in paths])
