"""A run that began in checkpoint format 1 goes on under today's flags, with the split that it had.

That format kept no list of images, and drew its split by each image's place in the data. So the
data is surveyed once, with a place for every row that had one. This gives the run a ledger, and
finds the flags that come closest to how its rows were read.
"""

import json
import re
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from vlm_ddp.dataset import catalog
from vlm_ddp.dataset.example import Example, Media
from vlm_ddp.dataset.index import Examples, Source
from vlm_ddp.dataset.ledger import TRAIN, UNKNOWN, Ledger
from vlm_ddp.dataset.readers.files import Rows
from vlm_ddp.dataset.rows import conversations, formats
from vlm_ddp.dataset.rows.columns import DOUBTFUL_FIELDS, Reading, plain, why_unsupported
from vlm_ddp.dataset.sources import Options
from vlm_ddp.util import checkpoint_format
from vlm_ddp.util.errors import BadRow, UserError

CHOOSE_ROWS = ("fields", "max_rows", "split_ratios", "split_by", "validation")
NESTED_KEY = re.compile(r"""['"](\w+)['"]\s*:""")
# Headers that have had a meaning of their own only since format 2.
SPECIAL_HEADER = re.compile(r".* \((json|field)\)|to check|image folder", re.IGNORECASE)


@dataclass
class Migration:
    flags: dict[str, Any]  # to add to the run's own, at every resume
    ledger: Ledger


@dataclass
class Survey:
    """A row format that leaves no row out, and notes what keeps today's from reading it as then."""

    keeps_bad_rows: bool = True  # False if the rows that are bad now were bad then
    used: set[str] = field(default_factory=set)  # columns
    unused: set[str] = field(default_factory=set)  # columns, and keys of messages
    roles: dict[str, str] = field(default_factory=dict)  # as for --columns
    has_bad_rows: bool = False
    text_may_differ: bool = False
    count_may_differ: bool = False

    def parse(self, row: Any, reading: Reading) -> list[Example]:
        """With a parser in `reading`, a column has a role by its own name only, as it had then."""
        images: tuple[Media, ...] = ()
        try:
            if isinstance(row, dict):
                row = self.as_then(row, reading)
            _, images = formats.by_role(row, reading)
            examples = formats.parse(row, reading)
        except BadRow:
            self.has_bad_rows = self.text_may_differ = True
            if not self.keeps_bad_rows:
                raise
            return [Example(images, (("", ""),), ())]
        # The images of a row were those of its column, or else its messages', but no <img> tags.
        names_images = images or conversations.IMAGE_TAG.search(str(row))
        if names_images and examples and examples[0].images != images:
            self.text_may_differ = True
            return [replace(example, images=images) for example in examples]
        return examples

    def as_then(self, row: dict[str, Any], reading: Reading) -> dict[str, Any]:
        """The first filled column of each role counted, and unknown keys were passed over."""
        row = dict(row)
        try:
            layout = reading.layout(tuple(row))
        except BadRow:
            roles = {DOUBTFUL_FIELDS[plain(n)]: n for n in row if plain(n) in DOUBTFUL_FIELDS}
            reading.columns = roles | reading.columns
            layout = reading.layout(tuple(row))
            self.roles |= roles

        for role, columns in layout.items():
            if role == "unused":
                self.unused.update(columns)
                continue
            filled = [name for name in columns if row[name] not in (None, "")]
            taken = columns if role == "fields" else filled[:1]
            self.used.update(taken)
            for name in set(filled) - set(taken):
                self.unused.add(name)
                row[name] = None
            if role not in ("image", "video"):
                for name in taken:
                    self.look_into(name, role, row[name], reading)
        return row

    def look_into(self, column: str, role: str, cell: Any, reading: Reading) -> None:
        if SPECIAL_HEADER.fullmatch(column) or role in ("marks", "folder"):
            self.count_may_differ = True
        keys = NESTED_KEY.findall(str(cell)) if role in ("messages", "question", "answer") else []
        has_marker = re.search(r"<(image|video|img)", str(cell))
        has_exponent = not isinstance(cell, str) and re.search(r"\de[+-]\d", str(cell))
        if keys or has_marker or has_exponent:
            self.text_may_differ = True
        for key in keys:
            if key in conversations.LOSS_FLAGS or why_unsupported(key):
                self.unused.add(key)
                if not reading.ignores(key):
                    reading.ignored += (key,)

    def look_at(self, source: Source) -> None:
        from vlm_ddp.dataset.readers import xlsx

        if not isinstance(source.rows, Rows):  # a task's own kind of file
            return
        is_workbook = source.name.lower().endswith(".xlsx")
        if is_workbook or source.rows.labels or source.rows.notes:
            self.text_may_differ = True
        # Merged cells are filled now, and the columns that pandas calls "Unnamed" are left out.
        has_merges = is_workbook and any(sheet.merged for sheet in xlsx.read(Path(source.name)))
        if has_merges or any("column" in note for note in source.rows.notes):
            self.count_may_differ = True

    def flags(self, sources: list[Source], is_exact: bool) -> dict[str, Any]:
        found: dict[str, Any] = {"skip_empty_cells": True}
        ignored = self.unused - self.used
        headers = [names for source in sources for names in source.reading.layouts]
        for role, name in self.roles.items():
            if all(name in names for names in headers):
                found.setdefault("columns", []).append(f"{role}={name}")
            else:  # --columns would make bad rows of the other sources
                ignored.add(name)
        if ignored:
            found["ignore_columns"] = sorted(ignored)
        if self.has_bad_rows or not is_exact or self.unused & self.used:
            found["skip_bad_rows"] = True
        return found


def find(args: Namespace, checkpoint: Path, open_dataset: catalog.Opener) -> Migration | None:
    """None if `args` names other data than the run had, as far as that can be told."""
    state = checkpoint_format.read_state(checkpoint)
    stored = Ledger.read(checkpoint).stored  # it has lines if a later release resumed the run
    skipped_rows = state["settings"]["skip_bad_rows"]
    # In a run that skipped none, every row had a place. Otherwise the count has to tell.
    for keeps_bad_rows in (False, True) if skipped_rows else (True,):
        survey = Survey(keeps_bad_rows)
        ledger = Ledger(stored)
        options = Options.of(args, migrated=True, ledger=ledger, parse=survey.parse)
        options.skip_empty_cells = True
        train_set, val_sets = catalog.load(args, open_dataset, options)
        sources = [source for one in (train_set, *val_sets.values()) for source in one.sources]
        for source in sources:
            survey.look_at(source)
        if skipped_rows:
            survey.text_may_differ = True
        if skipped_rows and (len(stored) or not len(ledger.added)):  # no split rests on the count
            survey.count_may_differ = True

        is_exact = train_set.identity() == state["identity"]["dataset"]
        if not is_exact and not could_be_the_same(train_set, survey, args, state):
            continue
        if not is_exact and contradicts(checkpoint, ledger, train_set, val_sets):
            continue
        if not len(stored):
            ledger.record(train_set, TRAIN)
            ledger = Ledger(ledger.lines())
        return Migration(survey.flags(sources, is_exact), Ledger(ledger.stored))
    return None


def could_be_the_same(
    train_set: Examples, survey: Survey, args: Namespace, state: dict[str, Any]
) -> bool:
    """The checksum differs. Whether today's reading can explain that."""
    before = state["settings"]
    now = json.loads(json.dumps({name: getattr(args, name) for name in CHOOSE_ROWS}))
    if any(before[name] != now[name] for name in CHOOSE_ROWS):
        return False
    if bool(before["val_dataset"]) != bool(args.val_dataset):
        return False
    if survey.count_may_differ:
        return True
    same_count = state["identity"]["dataset"].startswith(f"{len(train_set):,} questions")
    return survey.text_may_differ and same_count


def contradicts(
    checkpoint: Path, ledger: Ledger, train_set: Examples, val_sets: dict[str, Examples]
) -> bool:
    """Whether what the run has stored shows that this is not its training set."""
    if len(ledger.stored):
        unknown = ledger.split_of(train_set.checksums(), ("place", "image")) == UNKNOWN
        return bool(np.mean(unknown) > 0.5)
    if not len(ledger.added):  # no split was drawn
        return False
    # Its predictions name some questions that it held out. None of them may have changed sides.
    held_out = set()
    for path in checkpoint.parent.glob("predictions/*.jsonl"):
        for line in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
            held_out.add((line["question"], tuple(line["answers"])))
    for examples in val_sets.values():
        held_out -= questions_and_answers(examples)
    return bool(held_out and held_out & questions_and_answers(train_set))


def questions_and_answers(examples: Examples) -> set[tuple[str, tuple[str, ...]]]:
    each = map(examples.example, range(len(examples)))
    return {(example.question, example.answers) for example in each}


def add_flags(args: Namespace, flags: dict[str, Any]) -> None:
    for name, value in flags.items():
        if isinstance(value, list):
            value = list(dict.fromkeys([*value, *getattr(args, name)]))
        setattr(args, name, value)


def ledger_of(checkpoint: Path, dataset: str, open_dataset: catalog.Opener) -> Ledger | None:
    """The images that a checkpoint has trained on. None if it has trained on unknown ones.

    Those of format 1 are found again if its data is unchanged.
    """
    if checkpoint_format.read_info(checkpoint).format != 1:
        return Ledger.read(checkpoint)
    if not (checkpoint / checkpoint_format.STATE).exists():
        return None
    settings = checkpoint_format.read_state(checkpoint)["settings"]
    for place in dict.fromkeys([dataset, settings["dataset"]]):
        if place.partition(":")[0] in ("docvqa", *catalog.ONE_TABLE):
            continue  # their splits are fixed, and their training data is too large to fetch
        if place != dataset and not Path(place).exists():
            continue
        with suppress(UserError):
            migration = find(Namespace(**settings | {"dataset": place}), checkpoint, open_dataset)
            if migration:
                return migration.ledger
    return None
