"""Rows of tokens that stay in their file: a .npy array of integers, or a .bin file of raw int32 as CogVideo's."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from vlm_ddp.dataset.example import Example
from vlm_ddp.dataset.index import ENTRY, Examples, Source
from vlm_ddp.dataset.rows.columns import Reading
from vlm_ddp.tasklib.video_tokenizer import Layout, VideoTokenizer
from vlm_ddp.util import console, scripts_folder, storage
from vlm_ddp.util.errors import UserError, first_line

SUFFIXES = (".npy", ".bin")


@dataclass
class TokenFile:
    path: Path
    length: int
    max_rows: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "length": self.length,
            "max_rows": self.max_rows,
        }  # not the mapped array

    @cached_property
    def array(self) -> np.ndarray:
        try:
            raw = self.path.suffix.lower() == ".bin"
            array = np.memmap(self.path, "<i4", "r") if raw else np.load(self.path, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"can't read {self.path} as tokens: {first_line(error)}") from None
        if (
            array.dtype.kind not in "iu"
            or array.size % self.length
            or array.shape[1:] not in ((), (self.length,))
        ):
            raise UserError(
                f"{self.path} holds {array.dtype} of shape {array.shape}, and --layout asks for rows of "
                f"{self.length} integers"
            )
        return array.reshape(-1, self.length)[: self.max_rows]

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.array[rows]


def summary(rows: TokenFile | np.ndarray, text: int) -> np.ndarray:
    """[rows, 3]: a checksum of each row's text, one of its frames, and its highest id. A negative id is very high."""
    table, checksum = np.zeros((len(rows), 3), np.uint64), xxhash.xxh3_64_intdigest
    for start in console.progress(
        range(0, len(rows), 1024), desc="Reading tokens", unit="1024 rows"
    ):
        part = rows[start : start + 1024].astype(np.uint64)
        table[start : start + 1024, :2] = [
            (checksum(row[:text].data), checksum(row[text:].data)) for row in part
        ]
        table[start : start + 1024, 2] = part.max(axis=1)
    return table


def kept_summary(file: TokenFile, text: int) -> np.ndarray:
    """A file may be far larger than memory, so it is read through once, and again only when it has changed."""
    status = file.path.stat()
    key = repr(
        (file.path.resolve(), status.st_size, status.st_ctime_ns, text, file.length, len(file))
    ).encode()
    folder = storage.cached_folder(
        "tokens", key, lambda draft: np.save(draft / "summary.npy", summary(file, text))
    )
    return np.load(folder / "summary.npy")


class TokenSource(Source):
    def __init__(
        self, name: str, rows: TokenFile | np.ndarray, text: int, tokenizer: VideoTokenizer | None
    ) -> None:
        table = kept_summary(rows, text) if isinstance(rows, TokenFile) else summary(rows, text)
        checksum = xxhash.xxh3_64_hexdigest(table.tobytes())
        super().__init__(name, rows, Reading(), text_hash=checksum)  # type: ignore[arg-type]
        self.tokenizer, self.clips, self.highest = tokenizer, table[:, 1], table[:, 2]

    def where(self, row: int) -> str:
        return f"{self.name}, row {row + 1}"

    def examples(self, row: int) -> list[Example]:
        caption = self.tokenizer.caption(self.rows[row]) if self.tokenizer else ""
        return [Example((), ((caption, ""),), (), id=row + 1, where=self.where(row))]

    def checksums(self, row: int) -> list[tuple[int, int]]:
        return [(int(self.clips[row]), int(self.clips[row]))]

    def indexed(self) -> Examples:
        index = np.zeros(len(self.rows), ENTRY)
        index["row"] = index["group"] = np.arange(len(index))
        return Examples([self], index)


def read(path: Path, layout: Layout, max_rows: int | None = None) -> Examples:
    """A file, or all such files of a folder. A tokenizer that lies beside them is theirs."""
    found = path.glob("[!.]*") if path.is_dir() else [path]
    if not (
        paths := sorted(
            file for file in found if file.suffix.lower() in SUFFIXES and file.is_file()
        )
    ):
        maker = scripts_folder.command("tokenize")
        raise UserError(
            f"{path} is no .npy or .bin file of tokens, or a folder of them; `{maker}` makes them"
        )
    tokenizer, files = (
        VideoTokenizer.load(paths[0].parent),
        [TokenFile(file, layout.length, max_rows) for file in paths],
    )
    sources = [TokenSource(str(file.path), file, layout.text, tokenizer) for file in files]
    whole = Examples.join([source.indexed() for source in sources])
    # Rows with the same frames form a group, so that a split keeps them on one side.
    whole.index["group"] = np.unique(
        np.concatenate([source.clips for source in sources]), return_inverse=True
    )[1]
    whole.index["answer_bytes"] = 1
    return whole
