"""A dataset as an index over its sources. Text and images stay in their tables until asked for."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from PIL import Image
from torch.utils.data import Dataset

from vlm_ddp.dataset.example import Example
from vlm_ddp.dataset.scan import ENTRY, UNREADABLE, Source, checksum
from vlm_ddp.util import console, storage
from vlm_ddp.util.errors import BadRow

__all__ = ["ENTRY", "UNREADABLE", "Examples", "Source", "checksum"]

FINGERPRINTED = np.dtype(ENTRY.descr[:8])  # checkpoints store a checksum of exactly these
# Of one image: its group, its content, that of its whole file, and its place in the dataset.
CHECKSUMS = np.dtype([("group", "u4"), ("image", "u8"), ("document", "u8"), ("place", "u8")])
type Item = tuple[str, str, Image.Image | list[Image.Image] | None]


class Examples(Dataset):
    """Some of the examples of some sources."""

    def __init__(self, sources: list[Source], index: np.ndarray) -> None:
        self.sources = sources
        self.index = index  # an `ENTRY` for each example
        # Only a mixture has several streams. Each has a name and a quota: the number of examples
        # that it gives to an epoch, or None for all of them.
        self.streams: list[str] = [""]
        self.quotas: list[int | None] = [None]
        # In a set to score: the indices of the examples that the model has trained on.
        self.trained_on = np.zeros(0, np.int64)

    @classmethod
    def join(cls, parts: Sequence["Examples"]) -> "Examples":
        """Concatenate datasets, and renumber their sources and groups so that none collide."""
        index = np.concatenate([part.index for part in parts])
        sources: list[Source] = []
        start = 0
        first_group = 0
        for part in parts:
            entries = index[start : start + len(part)]  # a view
            entries["source"] += len(sources)
            entries["group"] += first_group
            sources += part.sources
            start += len(part)
            first_group = int(entries["group"].max(initial=first_group)) + 1
        return Examples(sources, index)

    def select(self, chosen: np.ndarray) -> "Examples":
        selection = Examples(self.sources, self.index[chosen])
        selection.streams = self.streams
        selection.quotas = self.quotas
        return selection

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, index: int) -> Item:
        """(question, answer, image); a list where there are several images."""
        example = self.example(index)
        _, answer = example.turns[-1]
        images = [picture.open() for picture in example.images]
        if not images:
            return example.question, answer, None
        if len(images) == 1:
            return example.question, answer, images[0]
        return example.question, answer, images

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))

    def example(self, index: int) -> Example:
        entry = self.index[index]
        return self.source(index).examples(int(entry["row"]))[entry["part"]]

    def readable(self, indices: np.ndarray) -> dict[int, Example]:
        found = {}
        for index in indices.tolist():
            with suppress(BadRow):  # of a Hub dataset, whose rows are parsed when they come up
                found[index] = self.example(index)
        return found

    def row(self, index: int) -> dict[str, Any]:
        """The example's row as its file has it, with every column."""
        return dict(self.source(index).rows[int(self.index["row"][index])])

    def where(self, index: int) -> str:
        return self.source(index).where(int(self.index["row"][index]))

    def source(self, index: int) -> Source:
        return self.sources[self.index["source"][index]]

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
        """The index of each group's first example."""
        _, indices = np.unique(self.groups, return_index=True)
        return np.sort(indices)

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
        progress = console.progress(entries, desc="Identifying images", unit="image")
        for source_id, row, group in progress:
            source = self.sources[source_id]
            for position, (image, document) in enumerate(source.checksums(row)):
                place = checksum(f"{source.text_hash} {row} {position}")
                lines.append((group, image, document, place))
        return np.array(lines, CHECKSUMS)

    def describe(self) -> str:
        images = np.count_nonzero(self.index["images"][self.firsts()])
        if not images:
            return f"{len(self):,} examples"
        kind = "clips" if self.has_clips else "images"
        description = f"{len(self):,} questions on {images:,} {kind}"
        text_only = np.sum(self.index["images"] == 0)
        if text_only:
            description += f" ({text_only:,} have no image)"
        return description

    def identity(self) -> str:
        return f"{len(self):,} questions with checksum {self.fingerprint()}"

    def fingerprint(self) -> str:
        """Changes with the text and the grouping, but not with an image's bytes or its folder."""
        text_hashes = [source.text_hash for source in self.sources]
        hasher = xxhash.xxh3_64(repr([self.quotas, text_hashes]).encode())
        columns = list(FINGERPRINTED.names or ())
        packed = self.index[columns].astype(FINGERPRINTED)
        hasher.update(packed.view(np.uint8).data)
        return hasher.hexdigest()
