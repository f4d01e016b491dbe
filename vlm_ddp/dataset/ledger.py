"""Which images a model has trained on, and which were held out for it. Checkpoints store this.

It holds 64-bit checksums only, so it says nothing of an image to someone who doesn't have it.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from vlm_ddp.dataset.index import UNREADABLE, Examples
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import UserError, first_line

FILE = "data/images.safetensors"
TRAIN, VALIDATION, TEST, UNKNOWN = 0, 1, 2, 3
LINE = np.dtype([("image", "u8"), ("document", "u8"), ("place", "u8"), ("split", "u1")])
FEW = 5  # images that may be replaced before a resume, if that is at most a quarter of them


def no_lines() -> np.ndarray:
    return np.zeros(0, LINE)


@dataclass
class Ledger:
    stored: np.ndarray = field(default_factory=no_lines)  # what the checkpoint knew
    added: np.ndarray = field(default_factory=no_lines)  # by this command

    @classmethod
    def read(cls, checkpoint: Path) -> "Ledger":
        if not (checkpoint / FILE).exists():
            return cls()
        try:
            columns = load_file(checkpoint / FILE)
        except SafetensorError as error:
            raise UserError(f"can't read {checkpoint / FILE}: {first_line(error)}") from None
        lines = np.zeros(len(columns["split"]), LINE)
        for name, values in columns.items():
            lines[name] = values
        return cls(lines)

    def write(self, checkpoint: Path) -> None:
        lines = self.lines()
        (checkpoint / FILE).parent.mkdir(exist_ok=True)
        save_file({name: lines[name].copy() for name in LINE.names or ()}, checkpoint / FILE)

    def lines(self) -> np.ndarray:
        repeated = np.isin(self.stored["image"], self.added["image"])
        repeated &= np.isin(self.stored["place"], self.added["place"])
        return np.concatenate([self.stored[~repeated], self.added])

    def trained_only(self) -> "Ledger":
        """For a new run from this checkpoint, which draws its own split."""
        return Ledger(self.stored[self.stored["split"] == TRAIN])

    def record(self, examples: Examples, split: int) -> None:
        checksums = examples.checksums()
        lines = np.zeros(len(checksums), LINE)
        for name in ("image", "document", "place"):
            lines[name] = checksums[name]
        lines["split"] = split
        self.added = np.concatenate([self.added, lines])

    def split_of(self, checksums: np.ndarray, unit: str) -> np.ndarray:
        """The stored split of each image: by its `unit`, or by its place if it was replaced."""
        split = np.full(len(checksums), UNKNOWN, np.uint8)
        for key in ("place", unit):
            for side in (TEST, VALIDATION, TRAIN):  # training wins
                known = self.stored[key][self.stored["split"] == side]
                split[np.isin(checksums[key], known[known != UNREADABLE])] = side
        return split

    def trained_on(self, examples: Examples, unit: str) -> np.ndarray:
        """For each example, whether one of its images, or that image's document, has trained."""
        lines = self.lines()
        if not len(lines):
            return np.zeros(len(examples), bool)
        checksums = examples.checksums()
        trained = lines[unit][lines["split"] == TRAIN]
        found = np.isin(checksums[unit], trained[trained != UNREADABLE])
        return np.isin(examples.groups, checksums["group"][found])

    def check_unchanged(self, train_set: Examples) -> None:
        """Before a resume. A damaged file may be repaired, but other images make another run."""
        before = self.stored[self.stored["split"] == TRAIN]
        before = before[before["image"] != UNREADABLE]
        now = train_set.checksums()
        image_at = dict(zip(before["place"].tolist(), before["image"].tolist(), strict=True))
        pairs = zip(now["place"].tolist(), now["image"].tolist(), strict=True)
        differs = np.array([image_at.get(place, image) != image for place, image in pairs], bool)
        changed = now[differs & (now["image"] != UNREADABLE)]
        if not len(changed):
            return
        first_changed = int(np.argmax(train_set.groups == changed["group"][0]))
        first = train_set.where(first_changed)
        message = (
            f"{len(changed):,} of the {len(now):,} training images have changed since the "
            f"checkpoint, such as that of {first}"
        )
        tolerated = max(1, min(FEW, len(now) // 4))
        if len(changed) > tolerated:
            raise UserError(
                f"can't resume: {message}. Put them back, or start a new run from the checkpoint "
                "with --model and another --run-name"
            )
        log.info(f"{message}.")
