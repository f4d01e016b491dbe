"""The index of a dataset: a few numbers per example. Text and images stay in their tables until asked for."""

import os
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from PIL import Image
from torch.utils.data import Dataset

from vlm_ddp.dataset.example import IMAGE, Example
from vlm_ddp.dataset.media.video import Clip
from vlm_ddp.dataset.readers.files import Rows
from vlm_ddp.dataset.rows import format_1, formats
from vlm_ddp.dataset.rows.columns import Reading
from vlm_ddp.util import console, storage
from vlm_ddp.util.errors import BadRow

# A row may hold several examples: its parts. Examples with the same images form a group.
COLUMNS = ("row", "part", "group", "images", "turns", "answer_bytes", "prompt_bytes", "shape")
ENTRY = np.dtype([("source", "u2"), ("stream", "u2"), *((name, "u4") for name in COLUMNS)])
FINGERPRINTED = np.dtype(ENTRY.descr[:8])  # checkpoints store a checksum of exactly these
# Of one image: its group, its content, that of its whole file, and its place in the dataset.
CHECKSUMS = np.dtype([("group", "u4"), ("image", "u8"), ("document", "u8"), ("place", "u8")])
UNREADABLE = 0
BOXES = re.compile(r"<loc_?\d|box_start|<box>|bbox|point_2d|\[\s*[\d.]+(,\s*[\d.]+){3}\s*\]")
PAGE_ID = [
    "ucsf_document_id",
    "ucsf_document_page_no",
]  # DocVQA repeats a page's bytes in each of its rows


@dataclass
class Source:
    """One file or table, and how to read it."""

    name: str
    rows: Rows
    reading: Reading
    local: bool = True  # the user's own data, whose images are checked before training
    lenient: bool = (
        False  # a named Hub dataset, which the user can't repair: bad rows are counted and left out
    )
    faults: list[str] = field(default_factory=list)  # of the rows that are not in the index
    sizes: np.ndarray = field(
        default_factory=lambda: np.zeros((0, 2), np.int64)
    )  # (row, bytes) of each image
    text_hash: str = ""
    has_clips: bool = False
    has_boxes: bool = False  # its text points at places in its images
    notes: list[str] = field(default_factory=list)  # on how its rows were read
    last: tuple[int, list[Example]] = (-1, [])
    known_checksums: dict[int, list[tuple[int, int]]] = field(default_factory=dict)  # by row

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"known_checksums": {}}  # the ranks don't need them

    def parse(self, row: Any) -> list[Example]:
        if self.reading.parse:
            return self.reading.parse(row, self.reading)
        return (format_1 if self.reading.format_1 else formats).parse(row, self.reading)

    def checksums(self, row: int) -> list[tuple[int, int]]:
        """(image, document) for each image of a row. A row without one is known by its text."""
        if row not in self.known_checksums:
            try:
                examples = self.examples(row)
                names = [(media.digest(), media.document()) for media in examples[0].images]
                text = repr([example.turns for example in examples])
                pairs = [(checksum(a), checksum(b)) for a, b in names or [(text, text)]]
            except BadRow:  # named by the check, or when training reaches it
                pairs = [(UNREADABLE, UNREADABLE)]
            self.known_checksums[row] = pairs
        return self.known_checksums[row]

    def where(self, row: int) -> str:
        return f"{self.name}, row {self.rows.number(row)}"

    def examples(self, row: int) -> list[Example]:
        last = self.last  # a row's questions are mostly asked for one after another
        if last[0] != row:
            last = self.last = (row, self.parse(self.rows[row]))
            for part, example in enumerate(last[1]):
                example.where = self.where(row)
                if example.id == "":
                    example.id = f"{row + 1}.{part + 1}" if len(last[1]) > 1 else row + 1
        return last[1]

    def index(self, max_rows: int | None = None) -> np.ndarray:
        if max_rows and max_rows < len(self.rows):
            self.rows.table = self.rows.table.slice(0, max_rows)
        names = self.rows.table.column_names
        paired = sorted(names) == ["images", "texts"] and self.rows.image_column and not self.local
        columns = self.scan_pairs() if paired else self.scan()
        index = np.zeros(len(columns[0]), ENTRY)
        for name, values in zip(COLUMNS, columns, strict=True):
            index[name] = values
        return index

    def scan(self) -> np.ndarray:
        """Parse every row once. Examples with the same images form a group."""
        rows = self.rows
        by_page = rows.image_column == "image" and set(PAGE_ID) <= set(rows.table.column_names)
        if by_page:  # the page's id stands in for its bytes, which are then never read
            rows = Rows(rows.arrow.drop_columns("image"))
        file_size = lru_cache(2**16)(size_on_disk)
        entries, sizes, hasher = array("I"), array("q"), xxhash.xxh3_64()
        groups: dict[Any, int] = {}
        shapes: dict[Any, int] = {}
        for row, raw in enumerate(console.progress(rows, desc=f"Reading {self.name}", unit="row")):
            if by_page:
                raw["image"] = "-".join(str(raw[name]) for name in PAGE_ID)
            try:
                examples = self.parse(rows.decode(raw))
                lengths = [text_bytes(example) for example in examples]
                hasher.update(repr([(e.turns, e.answers, e.system) for e in examples]).encode())
            except (BadRow, UnicodeEncodeError) as error:
                self.faults.append(f"{self.where(row)}: {error}")
                continue
            if not examples:
                continue
            images = examples[0].images
            names = [picture.identity() for picture in images]
            hasher.update(
                repr([name.rpartition(os.sep)[2] for name in names]).encode(errors="replace")
            )
            key = "\0".join(names) or row
            group = groups.setdefault(key, len(groups))
            for picture in images:
                self.has_clips |= isinstance(picture, Clip)
                sizes.extend((row, len(picture.data) if picture.data else file_size(picture.path)))
            for part, example in enumerate(examples):
                shape = shapes.setdefault(shape_of(example), len(shapes))
                entries.extend(
                    (row, part, group, len(images), len(example.turns), *lengths[part], shape)
                )
                if example.untrained:
                    hasher.update(repr(example.untrained).encode())
                self.has_boxes |= any(BOXES.search(text) for turn in example.turns for text in turn)
        self.notes = [f"{count:,} {note}." for note, count in self.reading.notes.items()]
        self.sizes = np.array(sizes, np.int64).reshape(-1, 2)
        if by_page:
            self.sizes[:, 1] = byte_counts(self.rows.table.column("image").chunks)[self.sizes[:, 0]]
        self.text_hash = hasher.hexdigest()
        return np.frombuffer(entries, np.uint32).reshape(-1, len(COLUMNS)).T

    def scan_pairs(self) -> list[np.ndarray]:
        """The Cauldron's layout, from Arrow's offsets alone: millions of rows in seconds, and no image read."""
        images, texts = self.rows.table.column("images"), self.rows.table.column("texts")
        image_counts, pair_counts = (
            pc.list_value_length(c).fill_null(0).to_numpy() for c in (images, texts)
        )
        rows = np.arange(len(self.rows), dtype=np.uint32)
        row = np.repeat(rows, pair_counts)
        part = np.arange(len(row)) - np.repeat(np.cumsum(pair_counts) - pair_counts, pair_counts)
        answer_bytes = byte_counts([chunk.flatten() for chunk in texts.chunks], "assistant")
        prompt_bytes = byte_counts([chunk.flatten() for chunk in texts.chunks], "user")
        image_bytes = byte_counts([chunk.flatten() for chunk in images.chunks])
        self.sizes = np.stack([np.repeat(rows, image_counts), image_bytes], axis=1).astype(np.int64)
        self.text_hash = xxhash.xxh3_64_hexdigest(self.sizes.tobytes())
        return [
            row,
            part,
            row,
            image_counts[row],
            np.ones_like(row),
            answer_bytes,
            prompt_bytes,
            image_counts[row],
        ]


def checksum(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"))


def text_bytes(example: Example) -> tuple[int, int]:
    """(of the answers, of the prompts). An empty answer counts as 1, since 0 means unlabelled."""
    answer_bytes, prompt_bytes = 0, len(example.system.encode())
    for question, answer in example.turns:
        answer_bytes += len(answer.encode())
        prompt_bytes += len(question.encode())
    return max(answer_bytes, len(example.answers[:1])), prompt_bytes


def shape_of(example: Example) -> tuple[Any, ...]:
    """Where it has text and images. A chat template takes or refuses all of one shape alike."""
    turns = [tuple(map(bool, question.split(IMAGE))) for question, _ in example.turns]
    return (bool(example.system), *turns, *map(type, example.images))


def byte_counts(chunks: Sequence[pa.StructArray], name: str = "bytes") -> np.ndarray:
    counts = [pc.binary_length(chunk.field(name)).fill_null(0).to_numpy() for chunk in chunks]
    return np.concatenate(counts) if counts else np.zeros(0, np.int32)


def size_on_disk(path: str) -> int:
    try:
        return os.stat(path).st_size
    except (OSError, ValueError):
        return -1  # the check names it


class Examples(Dataset):
    """Some of the examples of some sources."""

    def __init__(self, sources: list[Source], index: np.ndarray) -> None:
        self.sources, self.index = sources, index
        # Only a mixture has several streams. Each has a name, and gives an epoch a quota of examples, or all.
        self.streams: list[str] = [""]
        self.quotas: list[int | None] = [None]
        self.trained_on = np.zeros(
            0, np.int64
        )  # in a set to score: examples that the model has seen

    @classmethod
    def join(cls, parts: Sequence["Examples"]) -> "Examples":
        index = np.concatenate([part.index for part in parts])
        start = sources = groups = 0
        for part in parts:
            own = index[start : start + len(part)]
            own["source"] += sources
            own["group"] += groups
            start, sources = start + len(part), sources + len(part.sources)
            groups = int(own["group"].max(initial=groups)) + 1
        return Examples([source for part in parts for source in part.sources], index)

    def select(self, chosen: np.ndarray) -> "Examples":
        selection = Examples(self.sources, self.index[chosen])
        selection.streams, selection.quotas = self.streams, self.quotas
        return selection

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> tuple[str, str, Image.Image | list[Image.Image] | None]:
        """(question, answer, image); a list where there are several images."""
        example = self.example(number)
        images = [picture.open() for picture in example.images]
        return (
            example.question,
            example.turns[-1][1],
            images[0] if len(images) == 1 else images or None,
        )

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def example(self, number: int) -> Example:
        entry = self.index[number]
        return self.source(number).examples(int(entry["row"]))[entry["part"]]

    def where(self, number: int) -> str:
        return self.source(number).where(int(self.index["row"][number]))

    def source(self, number: int) -> Source:
        return self.sources[self.index["source"][number]]

    @property
    def groups(self) -> np.ndarray:
        return self.index["group"]

    @property
    def has_clips(self) -> bool:
        return any(source.has_clips for source in self.sources)

    @property
    def epoch_size(self) -> int:
        sizes = np.bincount(self.index["stream"], minlength=len(self.quotas)).tolist()
        return sum(quota or size for quota, size in zip(self.quotas, sizes, strict=True) if size)

    def firsts(self) -> np.ndarray:
        """The first example of each group."""
        return np.sort(np.unique(self.groups, return_index=True)[1])

    def checksums(self) -> np.ndarray:
        """A line of `CHECKSUMS` for each image of each group. This reads the images' bytes."""
        if all(source.local for source in self.sources):
            return self.read_checksums()

        def save(folder: Path) -> None:
            np.save(folder / "checksums.npy", self.read_checksums())

        # A Hub dataset may have hundreds of gigabytes, and is read once.
        key = repr([(source.name, int(source.sizes.sum())) for source in self.sources])
        folder = storage.cached_folder("checksums", (key + self.fingerprint()).encode(), save)
        return np.load(folder / "checksums.npy")

    def read_checksums(self) -> np.ndarray:
        lines = []
        entries = self.index[self.firsts()][["source", "row", "group"]].tolist()
        for number, row, group in console.progress(
            entries, desc="Identifying images", unit="image"
        ):
            source = self.sources[number]
            for position, (image, document) in enumerate(source.checksums(row)):
                place = checksum(f"{source.text_hash} {row} {position}")
                lines.append((group, image, document, place))
        return np.array(lines, CHECKSUMS)

    def describe(self) -> str:
        images, alone = (
            np.count_nonzero(self.index["images"][self.firsts()]),
            np.sum(self.index["images"] == 0),
        )
        if not images:
            return f"{len(self):,} examples"
        kind = "clips" if self.has_clips else "images"
        return f"{len(self):,} questions on {images:,} {kind}" + (
            f" ({alone:,} have no image)" if alone else ""
        )

    def identity(self) -> str:
        return f"{len(self):,} questions with checksum {self.fingerprint()}"

    def fingerprint(self) -> str:
        """Changes with the text and the grouping. A damaged image may be replaced, and the folder moved."""
        hasher = xxhash.xxh3_64(
            repr([self.quotas, [source.text_hash for source in self.sources]]).encode()
        )
        hasher.update(
            self.index[list(FINGERPRINTED.names or ())].astype(FINGERPRINTED).view(np.uint8).data
        )
        return hasher.hexdigest()
