"""The answers that `evaluate.py` has so far, on disk, so that the same command does only the rest.

Each rank appends a line for each micro-batch to a file of its own. An example is known by its
images and its text, so files may be added, renamed or repaired between two tries.
"""

import json
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from vlm_ddp.dataset import Examples
from vlm_ddp.dataset.index import checksum
from vlm_ddp.scoring.metrics import Line
from vlm_ddp.util import storage
from vlm_ddp.util.errors import BadRow


@dataclass
class Scored:
    """What one micro-batch has given."""

    indices: list[int]
    lines: list[Line]  # one for each example, or none
    counts: Counter[str]  # its statistics and its summed losses
    faults: dict[str, str] = field(default_factory=dict)  # of bad rows, which are tried again


@dataclass
class Journal:
    folder: Path  # its name stands for the model and the settings
    examples: Examples
    rank: int
    digests: dict[int, list[str]] = field(default_factory=dict)  # of each group's images

    def key(self, index: int) -> int:
        example = self.examples.example(index)
        group = int(self.examples.groups[index])
        if group not in self.digests:
            self.digests[group] = [media.digest() for media in example.images]
        return checksum(repr((self.digests[group], example.system, example.turns, example.answers)))

    def add(self, scored: Scored) -> None:
        entry = {
            "keys": list(map(self.key, scored.indices)),
            "lines": scored.lines,
            "counts": {name: count for name, count in scored.counts.items() if name != "skipped"},
        }
        self.folder.mkdir(exist_ok=True)
        with (self.folder / f"rank-{self.rank}.jsonl").open("a", encoding="utf-8") as file:
            # A kill may have left half a line, so each entry starts a new one.
            file.write("\n" + json.dumps(entry))

    def read(self) -> list[Scored]:
        """Of all ranks and all tries, with the indices that their examples have now."""
        files = sorted(self.folder.glob("rank-*.jsonl"))
        if not files:
            return []
        unscored: dict[int, list[int]] = defaultdict(list)  # copies of a document have one key
        for index in reversed(range(len(self.examples))):
            with suppress(BadRow):
                unscored[self.key(index)].append(index)

        found = []
        for entry in (entry for file in files for entry in whole_entries(file)):
            wanted: Counter[int] = Counter(entry["keys"])
            # Its sums can't be parted, so a micro-batch counts only if all its examples are there.
            if all(len(unscored[key]) >= count for key, count in wanted.items()):
                indices = [unscored[key].pop() for key in entry["keys"]]
                lines = list(map(self.renumbered, entry["lines"], indices))
                found.append(Scored(indices, lines, Counter(entry["counts"])))
        return found

    def renumbered(self, line: Line, index: int) -> Line:
        line = line | {"questionId": self.examples.example(index).as_line()["questionId"]}
        if "document" in line:
            line["document"] = int(self.examples.groups[index])
        return line | {"index": index}

    def discard(self) -> None:
        storage.discard(self.folder)


def whole_entries(file: Path) -> list[Line]:
    entries = []
    for text in file.read_text(encoding="utf-8").splitlines():
        with suppress(ValueError):
            entries.append(json.loads(text))
    return entries
