"""Find the bad rows before the model loads, and list them in one message."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from vlm_ddp.dataset.example import Media
from vlm_ddp.dataset.index import Examples, Source
from vlm_ddp.dataset.ledger import Ledger
from vlm_ddp.dataset.rows import formats
from vlm_ddp.inputs.prompts import PromptEncoder
from vlm_ddp.util import console
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import BadRow, UserError

LISTED = 20


def check(
    sets: Sequence[Examples], encoder: PromptEncoder, skip: bool, labelled: bool = True
) -> None:
    """With `skip`, rows that parse keep their places in the order, and are passed over when they come up."""
    sources = list(
        {id(source): source for examples in sets for source in examples.sources}.values()
    )
    for sentence in dict.fromkeys(line for source in sources for line in how_it_was_read(source)):
        log.info(sentence)

    found = [(source.lenient, fault) for source in sources for fault in source.faults]
    for examples in sets:
        faults = [*bad_images(examples), *bad_shapes(examples, encoder)]
        faults += bad_lengths(examples, encoder, labelled)
        found += [(examples.source(number).lenient, fault) for number, fault in faults]
    report(list(dict.fromkeys(found)), skip)


def how_it_was_read(source: Source) -> Iterator[str]:
    """Every choice that was made for the user, and every key that is not read."""
    yield from source.rows.notes
    for note in source.notes:
        yield f"{os.path.basename(source.name)}: {note}"
    for layout in source.reading.layouts.values():
        if "fields" in layout and not source.reading.parse:
            questions = " ".join(map(formats.field_question, layout["fields"]))
            yield f"Each column answers a question: {questions}"
            for role in layout.keys() & {"system", "page", "id"}:
                yield f"The column {layout[role][0]!r} is not asked: it gives the row's {role}."
    if source.reading.unread:
        yield f"Not used: the columns {', '.join(sorted(source.reading.unread))}."


def report(found: list[tuple[bool, str]], skip: bool) -> None:
    """Each fault comes with whether its source is one that the user can't repair."""
    if faults := [fault for lenient, fault in found if not lenient and not skip]:
        raise UserError(
            f"{listing(faults, LISTED)}\nFix them, or pass --skip-bad-rows to leave them out."
        )
    if found:
        log.info(f"Skipping {listing([fault for _, fault in found], 3)}")


def check_sets(dataset: str, train_set: Examples, val_sets: dict[str, Examples]) -> None:
    if not len(train_set):
        raise UserError(f"{dataset} has no examples to train on")
    for name, examples in val_sets.items():
        if not len(examples):
            raise UserError(
                f"the validation set {name} is empty; pass another --val-dataset, or --no-validation"
            )


def mark_trained(name: str, examples: Examples, ledger: Ledger, unit: str) -> None:
    """Note which examples of a set to score the model trains on, so that they are scored apart."""
    examples.trained_on = np.flatnonzero(ledger.trained_on(examples, unit))
    if len(examples.trained_on):
        count = len(np.unique(examples.groups[examples.trained_on]))
        log.info(
            f"{count:,} images of {name} are in the training set too, or are pages of a document in "
            f"it. Only the held-out scores leave them out. One is at {examples.where(examples.trained_on[0])}."
        )


def listing(faults: list[str], limit: int) -> str:
    more = [f"and {len(faults) - limit:,} more"] if len(faults) > limit else []
    return "\n  ".join(
        [f"{len(faults):,} bad row{'s' * (len(faults) > 1)}:", *faults[:limit], *more]
    )


def bad_images(examples: Examples) -> Iterator[tuple[int, str]]:
    """Decode each local image once, on threads. Every row that uses a bad one is named."""
    firsts = examples.firsts()
    local = np.array([source.local for source in examples.sources])[
        examples.index["source"][firsts]
    ]
    firsts = firsts[local & (examples.index["images"][firsts] > 0)]
    causes: dict[int, str] = {}
    bar = console.progress(total=len(firsts), desc="Checking images", unit="image")
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as threads, bar:
        for start in range(0, len(firsts), 256):
            numbers = firsts[start : start + 256]
            outcomes = threads.map(
                image_fault, [examples.example(number).images for number in numbers]
            )
            causes |= {
                examples.groups[n]: cause
                for n, cause in zip(numbers, outcomes, strict=True)
                if cause
            }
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


def bad_shapes(examples: Examples, encoder: PromptEncoder) -> Iterator[tuple[int, str]]:
    """Conversations that the model's prompt format can't hold as they are written."""
    shapes = examples.index["source"].astype(np.int64) << 32 | examples.index["shape"]
    for shape, first in zip(*np.unique(shapes, return_index=True), strict=True):
        try:
            example = examples.example(first)
        except BadRow:  # of a Hub dataset, whose rows are parsed when training reaches them
            continue
        try:
            encoder.check_shape(example)
        except BadRow as error:
            for number in np.flatnonzero(shapes == shape).tolist():
                yield number, f"{examples.where(number)}: {error}"


def bad_lengths(
    examples: Examples, encoder: PromptEncoder, labelled: bool
) -> list[tuple[int, str]]:
    """Answers that are missing or can't fit. A token holds a byte or more, so few need tokenizing."""
    index, faults = examples.index, []
    if labelled:
        for number in np.flatnonzero(index["answer_bytes"] == 0).tolist():
            faults.append((number, f"{examples.where(number)}: there is no answer"))
    doubtful = np.flatnonzero(encoder.may_not_fit(index, examples.has_clips))
    lost: dict[int, int] = {}  # turns, by example
    kept = len(examples) - len(doubtful)
    for number in console.progress(doubtful.tolist(), desc="Checking lengths", unit="row"):
        try:
            example = examples.example(number)
            turns = encoder.turns_that_fit(example)
        except BadRow as error:
            faults.append((number, f"{examples.where(number)}: {error}"))
            continue
        kept += turns
        if turns < example.trained_turns:
            lost[number] = example.trained_turns - turns
    if lost and labelled:
        message = (
            f"{sum(lost.values()):,} turns of {len(lost):,} examples are over the limit of "
            f"{encoder.max_length:,} tokens, such as at {examples.where(min(lost))}"
        )
        if not kept:
            raise UserError(
                f"{message}; raise --max-length or lower --image-size, if the model allows"
            )
        log.info(
            f"{message}. They are dropped whole, and the shortened examples train without them."
        )
    return faults
