"""Rows of tokens, mapped from a .npy array of integers or from CogVideo's .bin of raw int32."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tasks.text_to_video import tokenizing, video_tokenizer
from tasks.text_to_video.video_tokenizer import Layout, VideoTokenizer
from vlm_ddp.dataset.example import Example
from vlm_ddp.dataset.index import ENTRY, Examples, Source
from vlm_ddp.dataset.rows.columns import Reading
from vlm_ddp.dataset.scan import ImageChecksums
from vlm_ddp.synthetic import shapes
from vlm_ddp.util import console, scripts_folder, storage
from vlm_ddp.util.errors import UserError, first_line

SUFFIXES = (".npy", ".bin")


@dataclass
class TokenFile:
    path: Path
    length: int
    max_rows: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the mapped array, which pickling would copy whole."""
        return {"path": self.path, "length": self.length, "max_rows": self.max_rows}

    @cached_property
    def array(self) -> np.ndarray:
        try:
            if self.path.suffix.lower() == ".bin":
                array = np.memmap(self.path, "<i4", "r")
            else:
                array = np.load(self.path, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"can't read {self.path} as tokens: {first_line(error)}") from None
        holds_integers = array.dtype.kind in "iu"
        holds_rows = array.size % self.length == 0 and array.shape[1:] in ((), (self.length,))
        if not holds_integers or not holds_rows:
            raise UserError(
                f"{self.path} holds {array.dtype} of shape {array.shape}, "
                f"and --layout asks for rows of {self.length} integers"
            )
        return array.reshape(-1, self.length)[: self.max_rows]

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, rows: int | slice) -> np.ndarray:
        return self.array[rows]


def summary(rows: TokenFile | np.ndarray, text: int) -> np.ndarray:
    """[rows, 3]: a checksum of each row's text, one of its frames, and its highest id.

    Ids are read as unsigned, so a negative one counts as very high.
    """
    checksum = xxhash.xxh3_64_intdigest
    table = np.zeros((len(rows), 3), np.uint64)
    starts = range(0, len(rows), 1024)
    for start in console.progress(starts, desc="Reading tokens", unit="1024 rows"):
        chunk = slice(start, start + 1024)
        ids = rows[chunk].astype(np.uint64)
        table[chunk, :2] = [(checksum(row[:text].data), checksum(row[text:].data)) for row in ids]
        table[chunk, 2] = ids.max(axis=1)
    return table


def cached_summary(file: TokenFile, text: int) -> np.ndarray:
    """A file may be far larger than memory, so it is read through again only if it has changed."""
    status = file.path.stat()
    key = (file.path.resolve(), status.st_size, status.st_ctime_ns, text, file.length, len(file))

    def write(draft: Path) -> None:
        np.save(draft / "summary.npy", summary(file, text))

    folder = storage.cached_folder("tokens", repr(key).encode(), write)
    return np.load(folder / "summary.npy")


class TokenSource(Source):
    def __init__(
        self, name: str, rows: TokenFile | np.ndarray, text: int, tokenizer: VideoTokenizer | None
    ) -> None:
        table = cached_summary(rows, text) if isinstance(rows, TokenFile) else summary(rows, text)
        checksum = xxhash.xxh3_64_hexdigest(table.tobytes())
        super().__init__(name, rows, Reading(), text_hash=checksum)  # type: ignore[arg-type]
        self.tokenizer = tokenizer
        self.clips = table[:, 1]  # a checksum of each row's frames
        self.highest = table[:, 2]  # each row's highest id

    def where(self, row: int) -> str:
        return f"{self.name}, row {row + 1}"

    def examples(self, row: int) -> list[Example]:
        caption = self.tokenizer.caption(self.rows[row]) if self.tokenizer else ""
        return [Example((), ((caption, ""),), (), id=row + 1, where=self.where(row))]

    def checksums(self, row: int) -> list[ImageChecksums]:
        return [ImageChecksums(int(self.clips[row]), int(self.clips[row]))]

    def indexed(self) -> Examples:
        index = np.zeros(len(self.rows), ENTRY)
        index["row"] = index["group"] = np.arange(len(index))
        return Examples([self], index)


def read(path: Path, layout: Layout, max_rows: int | None = None) -> Examples:
    """A file, or all such files of a folder. A tokenizer that lies beside them is theirs."""
    found = path.glob("[!.]*") if path.is_dir() else [path]
    paths = sorted(file for file in found if file.suffix.lower() in SUFFIXES and file.is_file())
    if not paths:
        maker = scripts_folder.command("tokenize")
        raise UserError(
            f"{path} is no .npy or .bin file of tokens, or a folder of them; `{maker}` makes them"
        )
    tokenizer = VideoTokenizer.load(paths[0].parent)
    files = [TokenFile(file, layout.length, max_rows) for file in paths]
    sources = [TokenSource(str(file.path), file, layout.text, tokenizer) for file in files]
    whole = Examples.join([source.indexed() for source in sources])
    # Rows with the same frames form a group, so that a split keeps them on one side.
    clip_checksums = np.concatenate([source.clips for source in sources])
    _, groups = np.unique(clip_checksums, return_inverse=True)
    whole.index["group"] = groups
    whole.index["answer_bytes"] = 1
    return whole


def drawn_folder() -> Path:
    """Holds squares.npy, discs.npy and their tokenizer: drawn clips, tokenized as a user's are."""

    def write(folder: Path) -> None:
        files = shapes.moving_clips(folder / "clips")
        tokenizing.tokenize(files, folder, Layout(8, 72, 328), codes=64, patch=8)

    # Made on first use, and again when the code that makes it changes.
    code_files = (__file__, shapes.__file__, tokenizing.__file__, video_tokenizer.__file__)
    key = b"".join(Path(file).read_bytes() for file in code_files)
    return storage.cached_folder("demo", key, write)
