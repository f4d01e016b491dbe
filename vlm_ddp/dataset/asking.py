"""What a model is asked: its fields with their types, its usual questions and its system prompt.

A run has one set of these, made from all its sources and from the checkpoint that it starts from.
Training, validation, `evaluate.py`, the API and an export all ask by that one set. So what was
scored is what is delivered.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from vlm_ddp.dataset import schemas, splits
from vlm_ddp.dataset.example import Example
from vlm_ddp.dataset.index import Examples
from vlm_ddp.dataset.rows import records, respelling
from vlm_ddp.dataset.rows.columns import Reading
from vlm_ddp.dataset.rows.records import NO_PROMPT
from vlm_ddp.dataset.schemas import Schema
from vlm_ddp.util.checkpoint_info import Info
from vlm_ddp.util.console import log

SAMPLE = 2000  # examples of each source
NESTED = {"object", "array"}


def of_run(train_set: Examples, inherited: Info) -> Info:
    """All that the model was asked before, and then what is new."""
    usual: list[str] = []
    sample: dict[int, Example] = {}
    order = splits.drawn_order(train_set)
    streams = train_set.index["stream"][order]
    for stream in np.unique(streams):
        of_source = train_set.readable(np.sort(order[streams == stream][:SAMPLE]))
        usual += usual_questions(train_set, of_source)
        sample |= of_source

    readings = [source.reading for source in train_set.sources]
    earlier = still_asked(inherited, readings[0].record_format)
    info = Info(questions=list(dict.fromkeys([*earlier, *usual])))
    systems = {example.system or inherited.system for example in sample.values()}
    if len(systems) == 1:
        info.system = systems.pop()
    has_several_pages = any(len(example.images) > 1 for example in sample.values())
    info.several_pages = inherited.several_pages or has_several_pages

    info.schemas = schemas_by_prompt(readings, sample, info.questions, inherited)
    record = record_schema(readings, inherited.schemas.get(NO_PROMPT, {}))
    if record or info.schemas:
        info.record_format = readings[0].record_format
    if record:
        info.schemas = {NO_PROMPT: record} | info.schemas
    if record and (len(readings) > 1 or inherited.schemas):
        info.schemas[NO_PROMPT] = widened(train_set, info)
        name_lacking_fields(train_set, info)
    return info


def still_asked(inherited: Info, record_format: str) -> list[str]:
    """Under another --record-format, the same fields are asked for in other words."""
    record = inherited.schemas.get(NO_PROMPT)
    if not record or not inherited.record_format or inherited.record_format == record_format:
        return inherited.questions
    replaced = {one.text for one in records.questions(NO_PROMPT, record, inherited.record_format)}
    return [text for text in inherited.questions if text not in replaced]


def apply(info: Info, sets: Iterable[Examples]) -> None:
    """From now on, the examples of these sets come as the model with this `info` is asked."""
    asked = records.trained_questions(info)
    by_text = {one.text: one for one in asked if one.field or one.schema}
    for examples in sets:
        for source in examples.sources:
            source.respell(respelling.Respelling(by_text, info.system))


def usual_questions(examples: Examples, sample: dict[int, Example]) -> list[str]:
    """Those that at least half of the images get. One about a single page may quote that page."""
    asked_of: dict[str, set[int]] = {}
    for index, example in sample.items():
        asked_of.setdefault(example.question, set()).add(examples.groups[index])
    images = len(set().union(*asked_of.values()))
    enough = max(2, images / 2)
    usual = [text for text, groups in asked_of.items() if text and len(groups) >= enough]
    return sorted(usual, key=lambda text: -len(asked_of[text]))


def schemas_by_prompt(
    readings: list[Reading], sample: dict[int, Example], usual: list[str], inherited: Info
) -> dict[str, Schema]:
    """Of the records that one of the `usual` questions asks for."""
    found = records.found_in(readings)
    fields = {one.text for one in records.trained_questions(inherited) if one.field}
    by_prompt = {}
    for question in usual:
        schema = schemas.merged(inherited.schemas.get(question, {}), found.get(question, {}))
        asked = [example for example in sample.values() if example.question == question]
        if not schema and question not in fields and asked and all(map(is_object_as_text, asked)):
            schema = {"type": ["object"]}  # as Donut's answers are
        if schema:
            by_prompt[question] = schema
    return by_prompt


def is_object_as_text(example: Example) -> bool:
    _, answer = example.turns[-1]
    return not example.schema and not example.field and isinstance(schemas.parse(answer), dict)


def fields_of(reading: Reading) -> dict[str, Schema]:
    """The type of each field of one source."""
    if reading.schemas:
        return dict(reading.schemas.get(NO_PROMPT, {}).get("properties", {}))
    if reading.parse:
        return {}
    columns = [name for layout in reading.layouts.values() for name in layout.get("fields", ())]
    return dict.fromkeys(map(records.field_name, columns), schemas.of(""))


def record_schema(readings: list[Reading], inherited: Schema) -> Schema:
    """Empty if there are no fields."""
    trained = inherited.get("properties", {})
    kinds = dict(trained)
    spelling = {records.field_question(name): name for name in trained}  # "Total" is "total"
    # A sheet's cells have no type of their own, so sheets come last.
    for reading in sorted(readings, key=lambda reading: reading.sheet):
        for name, kind in fields_of(reading).items():
            name = spelling.setdefault(records.field_question(name), name)
            known = kinds.get(name, {})
            takes_known_type = reading.sheet and schemas.is_text(kind) and holds_values(known)
            stays_text = name in trained and is_only_text(known) and not NESTED & set(kind["type"])
            if not takes_known_type and not stays_text:
                kinds[name] = schemas.merged(known, kind)
    if not kinds:
        return {}
    in_order = [*trained, *(name for reading in readings for name in fields_of(reading))]
    return schemas.of({}) | {"properties": {n: kinds[n] for n in in_order if n in kinds}}


def holds_values(kind: Schema) -> bool:
    return bool(kind) and kind["type"] != ["null"]


def is_only_text(kind: Schema) -> bool:
    return holds_values(kind) and schemas.is_text(kind)


def widened(train_set: Examples, info: Info) -> Schema:
    """The record's schema, with room for each answer that came as text and fits no type of it."""
    record = info.schemas[NO_PROMPT]
    of_record = replace(info, schemas={NO_PROMPT: record}, questions=[])
    typed = {one.text: one for one in records.trained_questions(of_record) if one.schema}
    if not typed:
        return record
    is_local = np.array([source.local for source in train_set.sources])
    for index in np.flatnonzero(is_local[train_set.index["source"]]).tolist():
        example = train_set.example(index)
        question = typed.get(example.question)
        _, answer = example.turns[-1]
        if not question or not answer or not (question.field or example.schema):
            continue
        value = respelling.value_of(answer, example, question)
        if question.field:
            value = {question.field: value}
        record = schemas.merged(record, schemas.of(value))
    return record


def name_lacking_fields(train_set: Examples, info: Info) -> None:
    if info.record_format != "json":  # a source is only asked the questions that it has
        return
    for source in train_set.sources:
        own = set(map(records.field_question, fields_of(source.reading)))
        names = info.schemas[NO_PROMPT]["properties"]
        lacking = [name for name in names if records.field_question(name) not in own]
        if own and lacking:
            log.info(
                f"{source.name} has no {', '.join(lacking)}, so its records train with null there. "
                "If its documents have such values, label them, or use --record-format questions."
            )
