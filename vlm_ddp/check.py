"""Find the bad rows before the model loads, and list them in one message."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from vlm_ddp import console, formats, splits
from vlm_ddp.console import log
from vlm_ddp.errors import BadRow, UserError
from vlm_ddp.example import Media
from vlm_ddp.index import Examples
from vlm_ddp.prompts import Prompter

LISTED = 20


def check(sets: Sequence[Examples], prompter: Prompter, skip: bool, labelled: bool = True) -> None:
    """With `skip`, rows that parse keep their places in the order, and are passed over when they come up."""
    sources = list({id(source): source for examples in sets for source in examples.sources}.values())
    for note, count in sum((source.reading.notes for source in sources), Counter[str]()).items():
        log.info(f"{count:,} {note}.")
    layouts = [layout for source in sources if not source.reading.parse for layout in source.reading.layouts.values()]
    for columns in dict.fromkeys(tuple(layout["fields"]) for layout in layouts if "fields" in layout):
        log.info(f"Each column answers a question: {' '.join(map(formats.field_question, columns))}")
    for columns in dict.fromkeys(tuple(layout["unused"]) for layout in layouts if "unused" in layout):
        log.info(f"Not used: the columns {', '.join(columns)}.")

    found = [(source.lenient, fault) for source in sources for fault in source.faults]
    for examples in sets:
        for number, fault in [*bad_images(examples), *bad_answers(examples, prompter, labelled)]:
            found.append((examples.source(number).lenient, fault))
    report(list(dict.fromkeys(found)), skip)


def report(found: list[tuple[bool, str]], skip: bool) -> None:
    """Each fault comes with whether its source is one that the user can't repair."""
    if faults := [fault for lenient, fault in found if not lenient and not skip]:
        raise UserError(f"{listing(faults, LISTED)}\nFix them, or pass --skip-bad-rows to leave them out.")
    if found:
        log.info(f"Skipping {listing([fault for _, fault in found], 3)}")


def check_sets(dataset: str, train_set: Examples, val_sets: dict[str, Examples]) -> None:
    if not len(train_set):
        raise UserError(f"{dataset} has no examples to train on")
    for name, examples in val_sets.items():
        if not len(examples):
            raise UserError(f"the validation set {name} is empty; pass another --val-dataset, or --no-validation")
        if len(seen := np.flatnonzero(splits.twins(examples, train_set))):
            log.info(
                f"{len(np.unique(examples.groups[seen])):,} images of the validation set {name} are in the training "
                f"set too, byte for byte, so its scores will flatter the model. One is at {examples.where(seen[0])}."
            )


def listing(faults: list[str], limit: int) -> str:
    more = [f"and {len(faults) - limit:,} more"] if len(faults) > limit else []
    return "\n  ".join([f"{len(faults):,} bad row{'s' * (len(faults) > 1)}:", *faults[:limit], *more])


def bad_images(examples: Examples) -> Iterator[tuple[int, str]]:
    """Decode each local image once, on threads. Every row that uses a bad one is named."""
    firsts = examples.firsts()
    local = np.array([source.local for source in examples.sources])[examples.index["source"][firsts]]
    firsts = firsts[local & (examples.index["images"][firsts] > 0)]
    causes: dict[int, str] = {}
    bar = console.progress(total=len(firsts), desc="Checking images", unit="image")
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as threads, bar:
        for start in range(0, len(firsts), 256):
            numbers = firsts[start : start + 256]
            outcomes = threads.map(image_fault, [examples.example(number).images for number in numbers])
            causes |= {examples.groups[n]: cause for n, cause in zip(numbers, outcomes, strict=True) if cause}
            bar.update(len(numbers))
    for number in np.flatnonzero(np.isin(examples.groups, list(causes))).tolist():
        yield number, f"{examples.where(number)}: {causes[examples.groups[number]]}"


def image_fault(pictures: Sequence[Media]) -> str | None:
    try:
        for picture in pictures:
            picture.check()
    except BadRow as error:
        return str(error)
    return None


def bad_answers(examples: Examples, prompter: Prompter, labelled: bool) -> Iterator[tuple[int, str]]:
    """Answers that are missing or can't fit. A token holds at least a byte, so few need tokenizing to tell."""
    index = examples.index
    if labelled:
        for number in np.flatnonzero(index["answer_bytes"] == 0).tolist():
            yield number, f"{examples.where(number)}: there is no answer"
    image_tokens = index["images"].astype(np.int64) * prompter.most_tokens(examples.has_clips)
    doubtful = np.flatnonzero(prompter.may_not_fit(image_tokens, index["turns"], index["answer_bytes"]))
    for number in console.progress(doubtful.tolist(), desc="Checking lengths", unit="row"):
        try:
            prompter.check_fit(examples.example(number))
        except BadRow as error:
            yield number, f"{examples.where(number)}: {error}"
