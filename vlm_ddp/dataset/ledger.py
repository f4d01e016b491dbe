"""Which images a model has trained on, and which were held out for it. Checkpoints store this.

A run from a checkpoint inherits it, so a held-out document stays so in every later round.
It holds 64-bit checksums only, so it says nothing of an image to someone who doesn't have it.
"""

from collections.abc import Sequence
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


def as_lines(examples: Examples, split: int) -> np.ndarray:
    checksums = examples.checksums()
    lines = np.zeros(len(checksums), LINE)
    for name in ("image", "document", "place"):
        lines[name] = checksums[name]
    lines["split"] = split
    return lines


@dataclass
class Ledger:
    stored: np.ndarray = field(default_factory=no_lines)  # what the checkpoint knew
    added: np.ndarray = field(default_factory=no_lines)  # by this command
    # The splits that this command has drawn. A document in two sources of a mixture has one side.
    drawn: np.ndarray = field(default_factory=no_lines)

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
        repeated = np.zeros(len(self.stored), bool)
        for side in (TRAIN, VALIDATION, TEST):
            added = self.added[self.added["split"] == side]
            is_added = np.isin(self.stored["image"], added["image"])
            is_added &= np.isin(self.stored["place"], added["place"])
            repeated |= is_added & (self.stored["split"] == side)
        return np.concatenate([self.stored[~repeated], self.added])

    def trained_only(self) -> "Ledger":
        """For --train-on-held-out."""
        return Ledger(self.stored[self.stored["split"] == TRAIN])

    def record(self, examples: Examples, split: int) -> None:
        self.added = np.concatenate([self.added, as_lines(examples, split)])

    def record_draw(self, examples: Examples, split: int) -> None:
        lines = as_lines(examples, split)
        self.drawn = np.concatenate([self.drawn, lines])
        if split != TRAIN:  # what really trains is recorded later
            self.added = np.concatenate([self.added, lines])

    def split_of(self, checksums: np.ndarray, keys: Sequence[str]) -> np.ndarray:
        """The known split of each image, by the last of the `keys` that has one."""
        lines = np.concatenate([self.stored, self.drawn])
        split = np.full(len(checksums), UNKNOWN, np.uint8)
        for key in keys:
            for side in (TEST, VALIDATION, TRAIN):  # training wins
                known = lines[key][lines["split"] == side]
                split[np.isin(checksums[key], known[known != UNREADABLE])] = side
        return split

    def held_out(self, examples: Examples) -> np.ndarray:
        """For each example: VALIDATION or TEST if one of its images is held out, or else UNKNOWN.

        An image is known by its content, so it may be renamed, or stand in another file's rows.
        """
        sides = np.full(len(examples), UNKNOWN, np.uint8)
        checksums = examples.checksums()
        split = self.split_of(checksums, ("document", "image"))
        for side in (TEST, VALIDATION):
            sides[np.isin(examples.groups, checksums["group"][split == side])] = side
        return sides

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
