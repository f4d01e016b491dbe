"""Find the bad rows before the model loads, and list them in one message."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from vlm_ddp.dataset import Example, Examples, Media
from vlm_ddp.dataset.example import IMAGE
from vlm_ddp.dataset.index import Source
from vlm_ddp.dataset.ledger import Ledger
from vlm_ddp.dataset.rows import records
from vlm_ddp.inputs import padding
from vlm_ddp.inputs.prompts import PromptEncoder
from vlm_ddp.inputs.tokens import Tokens
from vlm_ddp.util import console, threads
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import BadRow, UserError

LISTED = 20
type Faults = dict[int, str]  # the cause, by the example's index


def check(
    sets: Sequence[Examples],
    encoder: PromptEncoder,
    skip: bool,
    labelled: bool = True,
    task_faults: Callable[[Examples], Faults] = lambda _: {},
) -> None:
    """With `skip`, rows that parse keep their places, and are passed over when they come up."""
    sources = {id(source): source for examples in sets for source in examples.sources}.values()
    for sentence in dict.fromkeys(line for source in sources for line in how_it_was_read(source)):
        log.info(sentence)

    check_prompt_format(sets[0], encoder, announce=labelled)
    found = [(source, fault) for source in sources for fault in source.bad_rows()]
    for examples in sets:
        faults = bad_images(examples) | bad_shapes(examples, encoder)
        faults = task_faults(examples) | bad_lengths(examples, encoder, labelled) | faults
        for index, cause in faults.items():
            found.append((examples.source(index), f"{examples.where(index)}: {cause}"))
    report([fault for source, fault in found if not source.lenient], skip)
    report([fault for source, fault in found if source.lenient], skip=True)  # can't be repaired


def check_prompt_format(examples: Examples, encoder: PromptEncoder, announce: bool) -> None:
    """We process each image once, apart from its questions. That must give the processor's ids."""
    counts = np.minimum(examples.index["images"], 2)
    for count in (1, 2):
        for index in np.flatnonzero(counts == count)[:1].tolist():
            with suppress(BadRow):  # the other checks name it
                media = examples.example(index).images[:2]
                example = Example(media, ((IMAGE * len(media) + "Why?", ""),), ())
                images = [encoder.open(one, keep_source=True) for one in media]
                ours = encoder.prompt(example, images)
                expected = encoder.processor_inputs(example, images)
                if expected is not None and not ours.cut:
                    compare_with_processor(ours, expected, encoder)
                if count == 1 and announce:
                    log.info(
                        f"The first image takes {len(images[0].tokens):,} tokens. Memory and time "
                        "grow with that, and --image-size sets it."
                    )


def compare_with_processor(prompt: Tokens, expected: Any, encoder: PromptEncoder) -> None:
    ours = {"input_ids": torch.from_numpy(prompt.ids)[None]}
    if len(prompt.images) == 1:
        ours |= padding.media_tensors([prompt], encoder, "right")
    for name, tensor in ours.items():
        if not torch.equal(tensor, expected[name].to(tensor.dtype)):
            raise UserError(
                f"the processor of this {encoder.config.model_type} model makes its {name} in a "
                "way of its own, which needs an exception in vlm_ddp/nets/families.py"
            )


def report(faults: list[str], skip: bool) -> None:
    faults = list(dict.fromkeys(faults))
    if faults and not skip:
        way_out = "Fix them, or pass --skip-bad-rows to leave them out."
        raise UserError(f"{listing(faults, LISTED)}\n{way_out}")
    if faults:
        log.info(f"Skipping {listing(faults, 3)}")


def listing(faults: list[str], limit: int) -> str:
    lines = ["1 bad row:" if len(faults) == 1 else f"{len(faults):,} bad rows:", *faults[:limit]]
    if len(faults) > limit:
        lines.append(f"and {len(faults) - limit:,} more")
    return "\n  ".join(lines)


def listing_of(faults: dict[str, str]) -> str:
    return listing([": ".join(fault) for fault in faults.items()], LISTED)


def how_it_was_read(source: Source) -> Iterator[str]:
    """Every choice that was made for the user, and every key that is not read."""
    yield from source.rows.notes
    for note in source.notes:
        yield f"{os.path.basename(source.name)}: {note}"
    reading = source.reading
    if records.NO_PROMPT in reading.schemas:
        schema = reading.schemas[records.NO_PROMPT]
        asked = records.questions(records.NO_PROMPT, schema, reading.record_format)
        yield f"Each record answers: {' '.join(question.text for question in asked)}"
    for layout in reading.layouts.values():
        if "fields" in layout and not reading.parse:
            if not reading.schemas:
                names = map(records.field_name, layout["fields"])
                questions = " ".join(map(records.field_question, names))
                yield f"Each column answers a question: {questions}"
            for role in layout.keys() & {"system", "page", "id"}:
                yield f"The column {layout[role][0]!r} is not asked: it gives the row's {role}."
    if reading.unread:
        yield f"Not used: the columns {', '.join(sorted(reading.unread))}."


def check_sets(dataset: str, train_set: Examples, val_sets: dict[str, Examples]) -> None:
    if not len(train_set):
        raise UserError(f"{dataset} has no examples to train on")
    for name, examples in val_sets.items():
        if not len(examples):
            raise UserError(
                f"the validation set {name} is empty; pass another --val-dataset, or "
                "--no-validation"
            )


def mark_trained(name: str, examples: Examples, ledger: Ledger, unit: str) -> None:
    """Note which examples of a set to score the model trains on, so that they are scored apart."""
    examples.trained_on = np.flatnonzero(ledger.trained_on(examples, unit))
    if len(examples.trained_on):
        count = len(np.unique(examples.groups[examples.trained_on]))
        log.info(
            f"{count:,} images of {name} are in the training set too, or are pages of a document "
            "in it. Only the held-out scores leave them out. One is at "
            f"{examples.where(int(examples.trained_on[0]))}."
        )


def within_image_limit(examples: Examples, encoder: PromptEncoder) -> Examples:
    """The named Hub datasets run on any model as they are. In a user's data such a row is bad."""
    index = examples.index
    lenient = np.array([source.lenient for source in examples.sources])[index["source"]]
    if not (lenient & (index["images"] > 1)).any():
        return examples
    dropped = lenient & (index["images"] > encoder.max_images)
    if dropped.any():
        rows = len(np.unique(index["group"][dropped]))
        log.info(
            f"Leaving out {rows:,} rows ({dropped.sum():,} questions) with more than "
            f"{encoder.max_images} images."
        )
    return examples.select(~dropped)


def bad_images(examples: Examples) -> Faults:
    """Decode each local image once, on threads. Every row that uses a bad one is named."""
    firsts = examples.firsts()
    is_local = np.array([source.local for source in examples.sources])
    entries = examples.index[firsts]
    firsts = firsts[is_local[entries["source"]] & (entries["images"] > 0)]
    images = (examples.example(index).images for index in firsts)
    outcomes = threads.map_with_bar(
        image_fault, images, total=len(firsts), chunk_size=256, desc="Checking images", unit="image"
    )
    causes = {}
    for index, (_, cause) in zip(firsts, outcomes, strict=True):
        if cause:
            causes[examples.groups[index]] = cause
    affected = np.flatnonzero(np.isin(examples.groups, list(causes)))
    return {index: causes[examples.groups[index]] for index in affected.tolist()}


def image_fault(images: Sequence[Media]) -> str | None:
    try:
        for media in images:
            media.check()
    except BadRow as error:
        return str(error)
    return None


def bad_shapes(examples: Examples, encoder: PromptEncoder) -> Faults:
    """Conversations that the model's prompt format can't hold as they are written."""
    faults: Faults = {}
    shapes = examples.index["source"].astype(np.int64) << 32 | examples.index["shape"]
    for shape, first in zip(*np.unique(shapes, return_index=True), strict=True):
        try:
            example = examples.example(int(first))
        except BadRow:  # of a Hub dataset, whose rows are parsed when training reaches them
            continue
        try:
            encoder.check_shape(example)
        except BadRow as error:
            faults |= dict.fromkeys(np.flatnonzero(shapes == shape).tolist(), str(error))
    return faults


def bad_lengths(examples: Examples, encoder: PromptEncoder, labelled: bool) -> Faults:
    """Answers that are missing or can't fit. A token holds a byte or more, so few are tokenized."""
    faults: Faults = {}
    if labelled:
        unlabelled = np.flatnonzero(examples.index["answer_bytes"] == 0)
        faults = dict.fromkeys(unlabelled.tolist(), "there is no answer")
    doubtful = np.flatnonzero(encoder.may_not_fit(examples.index, examples.has_clips))
    lost_turns: dict[int, int] = {}
    any_fits = len(doubtful) < len(examples)
    for index in console.progress(doubtful.tolist(), desc="Checking lengths", unit="row"):
        try:
            example = examples.example(index)
            turns = encoder.turns_that_fit(example)
        except BadRow as error:
            faults[index] = str(error)
            continue
        any_fits = any_fits or turns > 0
        if turns < example.trained_turns:
            lost_turns[index] = example.trained_turns - turns

    if lost_turns and labelled:
        message = (
            f"{sum(lost_turns.values()):,} turns of {len(lost_turns):,} examples are over the "
            "limit "
            f"of {encoder.max_length:,} tokens, such as at {examples.where(min(lost_turns))}"
        )
        if not any_fits:
            raise UserError(f"{message}; raise --max-length or lower --image-size")
        log.info(f"{message}. They are dropped whole, and the shortened examples go without them.")
    return faults
