"""One source of rows, and the scan that turns it into an index with a few numbers per example."""

import os
import re
from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from vlm_ddp.dataset.example import IMAGE, Example
from vlm_ddp.dataset.media.video import Clip
from vlm_ddp.dataset.readers.files import Rows
from vlm_ddp.dataset.rows import formats
from vlm_ddp.dataset.rows.columns import Reading
from vlm_ddp.util import console
from vlm_ddp.util.errors import BadRow

# A row may hold several examples: its parts. Examples with the same images form a group.
COLUMNS = ("row", "part", "group", "images", "turns", "answer_bytes", "prompt_bytes", "shape")
ENTRY = np.dtype([("source", "u2"), ("stream", "u2"), *((name, "u4") for name in COLUMNS)])
UNREADABLE = 0  # the checksum of an image that can't be read
BOXES = re.compile(r"<loc_?\d|box_start|<box>|bbox|point_2d|\[\s*[\d.]+(,\s*[\d.]+){3}\s*\]")
# DocVQA repeats a page's bytes in each of its rows. These columns name the page.
PAGE_ID = ["ucsf_document_id", "ucsf_document_page_no"]


class ImageChecksums(NamedTuple):
    image: int
    document: int  # of the whole file, which the pages of a PDF share


@dataclass
class Source:
    """One file or table, and how to read it."""

    name: str
    rows: Rows
    reading: Reading
    local: bool = True  # the user's own data, whose images are checked before training
    # A named Hub dataset, which the user can't repair: its bad rows are counted and left out.
    lenient: bool = False
    faults: dict[str, str] = field(default_factory=dict)  # by `where`: rows not in the index
    # [images, 2]: the row of each image, and its size in bytes.
    sizes: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    text_hash: str = ""
    has_clips: bool = False
    has_boxes: bool = False  # its text points at places in its images
    notes: list[str] = field(default_factory=list)  # on how its rows were read
    respelling: Callable[[Example], Example] | None = None  # see asking.py
    # The row parsed last, and its examples. One attribute, so that threads swap both at once.
    last: tuple[int, list[Example]] = (-1, [])
    known_checksums: dict[int, list[ImageChecksums]] = field(default_factory=dict)  # by row

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"known_checksums": {}}  # the ranks don't need them

    def parse(self, row: Any) -> list[Example]:
        if self.reading.parse:
            return self.reading.parse(row, self.reading)
        return formats.parse(row, self.reading)

    def checksums(self, row: int) -> list[ImageChecksums]:
        """One for each image of a row. A row without images is known by its text."""
        if row not in self.known_checksums:
            try:
                found = content_checksums(self.parse(self.rows[row]))
            except BadRow:  # reported by the data check, or when training reaches the row
                found = [ImageChecksums(UNREADABLE, UNREADABLE)]
            self.known_checksums[row] = found
        return self.known_checksums[row]

    def respell(self, respelling: Callable[[Example], Example]) -> None:
        """The index and the checksums stay those of the rows as they are written."""
        self.respelling = respelling
        self.last = (-1, [])

    def bad_rows(self) -> list[str]:
        return [f"{where}: {cause}" for where, cause in self.faults.items()]

    def where(self, row: int) -> str:
        return f"{self.name}, row {self.rows.number(row)}"

    def examples(self, row: int) -> list[Example]:
        last_row, examples = self.last
        if last_row == row:  # a row's questions are mostly read one after another
            return examples
        examples = self.parse(self.rows[row])
        if self.respelling:
            examples = list(map(self.respelling, examples))
        for part, example in enumerate(examples):
            example.where = self.where(row)
            if example.id == "":
                example.id = f"{row + 1}.{part + 1}" if len(examples) > 1 else row + 1
        self.last = (row, examples)
        return examples

    def index(self, max_rows: int | None = None) -> np.ndarray:
        """An `ENTRY` for each example."""
        if max_rows and max_rows < len(self.rows):
            self.rows.table = self.rows.table.slice(0, max_rows)
        names = self.rows.table.column_names
        is_cauldron = sorted(names) == ["images", "texts"] and self.rows.image_column
        columns = self.scan_pairs() if is_cauldron and not self.local else self.scan()
        index = np.zeros(len(columns[0]), ENTRY)
        for name, values in zip(COLUMNS, columns, strict=True):
            index[name] = values
        return index

    def scan(self) -> np.ndarray:
        """Parse every row once. Returns the values of `COLUMNS`, as [columns, examples]."""
        self.faults.clear()
        self.reading.notes.clear()
        rows = self.rows
        by_page = rows.image_column == "image" and set(PAGE_ID) <= set(rows.table.column_names)
        if by_page:  # the page's id stands in for its bytes, which are then never read
            rows = Rows(rows.arrow.drop_columns("image"))
        file_size = lru_cache(2**16)(size_on_disk)
        # Flat arrays: a million Python tuples would take many times the memory.
        entries = array("I")
        sizes = array("q")
        hasher = xxhash.xxh3_64()
        groups: dict[str | int, int] = {}
        shapes: dict[Hashable, int] = {}
        for row, raw in enumerate(console.progress(rows, desc=f"Reading {self.name}", unit="row")):
            if by_page:
                raw["image"] = "-".join(str(raw[name]) for name in PAGE_ID)
            try:
                examples = self.parse(rows.decode(raw))
                lengths = [text_bytes(example) for example in examples]
                texts = [(example.turns, example.answers, example.system) for example in examples]
                hasher.update(repr(texts).encode())
            except (BadRow, UnicodeEncodeError) as error:
                self.faults[self.where(row)] = str(error)
                continue
            if not examples:
                continue
            images = examples[0].images
            names = [picture.identity() for picture in images]
            # Without their folders, so that the dataset may be moved.
            file_names = [name.rpartition(os.sep)[2] for name in names]
            hasher.update(repr(file_names).encode(errors="replace"))
            key = "\0".join(names) if names else row  # a row without images is a group by itself
            group = groups.setdefault(key, len(groups))
            for picture in images:
                self.has_clips |= isinstance(picture, Clip)
                size = len(picture.data) if picture.data else file_size(picture.path)
                sizes.extend((row, size))
            for part, example in enumerate(examples):
                shape = shapes.setdefault(shape_of(example), len(shapes))
                turns = len(example.turns)
                answer_bytes, prompt_bytes = lengths[part]
                entry = (row, part, group, len(images), turns, answer_bytes, prompt_bytes, shape)
                entries.extend(entry)
                if example.untrained:
                    hasher.update(repr(example.untrained).encode())
                if example.rejected is not None:
                    hasher.update(repr(example.rejected).encode())
                if not self.has_boxes:
                    self.has_boxes = mentions_boxes(example)
        self.notes = [f"{count:,} {note}." for note, count in self.reading.notes.items()]
        self.sizes = np.array(sizes, np.int64).reshape(-1, 2)
        if by_page:
            bytes_by_row = byte_counts(self.rows.table.column("image").chunks)
            self.sizes[:, 1] = bytes_by_row[self.sizes[:, 0]]
        self.text_hash = hasher.hexdigest()
        return np.frombuffer(entries, np.uint32).reshape(-1, len(COLUMNS)).T

    def scan_pairs(self) -> list[np.ndarray]:
        """`scan` for The Cauldron's layout: a row has a list of images and a list of text pairs.

        It reads only Arrow's offsets, so millions of rows take seconds.
        """
        images = self.rows.table.column("images")
        texts = self.rows.table.column("texts")
        image_counts = pc.list_value_length(images).fill_null(0).to_numpy()
        pair_counts = pc.list_value_length(texts).fill_null(0).to_numpy()
        rows = np.arange(len(self.rows), dtype=np.uint32)
        row = np.repeat(rows, pair_counts)  # of each example
        row_starts = np.cumsum(pair_counts) - pair_counts
        part = np.arange(len(row)) - np.repeat(row_starts, pair_counts)
        answer_bytes = byte_counts([chunk.flatten() for chunk in texts.chunks], "assistant")
        prompt_bytes = byte_counts([chunk.flatten() for chunk in texts.chunks], "user")
        image_bytes = byte_counts([chunk.flatten() for chunk in images.chunks])
        self.sizes = np.stack([np.repeat(rows, image_counts), image_bytes], axis=1).astype(np.int64)
        self.text_hash = xxhash.xxh3_64_hexdigest(self.sizes.tobytes())
        columns = {
            "row": row,
            "part": part,
            "group": row,
            "images": image_counts[row],
            "turns": np.ones_like(row),
            "answer_bytes": answer_bytes,
            "prompt_bytes": prompt_bytes,
            "shape": image_counts[row],
        }
        return [columns[name] for name in COLUMNS]


def checksum(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"))


def content_checksums(examples: list[Example]) -> list[ImageChecksums]:
    """Of one row's examples, which all have the same images."""
    images = examples[0].images
    if not images:
        of_text = checksum(repr([example.turns for example in examples]))
        return [ImageChecksums(of_text, of_text)]
    return [
        ImageChecksums(checksum(media.digest()), checksum(media.document())) for media in images
    ]


def mentions_boxes(example: Example) -> bool:
    return any(BOXES.search(question) or BOXES.search(answer) for question, answer in example.turns)


def text_bytes(example: Example) -> tuple[int, int]:
    """The bytes of the answers, and those of the prompts."""
    answer_bytes = 0
    prompt_bytes = len(example.system.encode())
    for question, answer in example.turns:
        answer_bytes += len(answer.encode())
        prompt_bytes += len(question.encode())
    if example.answers and answer_bytes == 0:
        answer_bytes = 1  # the answer is empty, but 0 would mean unlabelled
    return answer_bytes, prompt_bytes


def shape_of(example: Example) -> Hashable:
    """Where it has text and images. A chat template takes or refuses all of one shape alike."""
    turns = [tuple(map(bool, question.split(IMAGE))) for question, _ in example.turns]
    return (
        bool(example.system),
        any("</think>" in answer for _, answer in example.turns),
        *turns,
        *map(type, example.images),
    )


def byte_counts(chunks: Sequence[pa.StructArray], name: str = "bytes") -> np.ndarray:
    counts = [pc.binary_length(chunk.field(name)).fill_null(0).to_numpy() for chunk in chunks]
    return np.concatenate(counts) if counts else np.zeros(0, np.int32)


def size_on_disk(path: str) -> int:
    try:
        return os.stat(path).st_size
    except (OSError, ValueError):
        return -1  # the check names it
