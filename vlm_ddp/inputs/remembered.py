"""What a checkpoint remembers of its prompts and of its training data."""

import numpy as np

from vlm_ddp.dataset import schemas, splits
from vlm_ddp.dataset.example import Example
from vlm_ddp.dataset.index import Examples
from vlm_ddp.dataset.rows import records
from vlm_ddp.inputs.prompts import PromptEncoder
from vlm_ddp.inputs.without_chat import PlainEncoder
from vlm_ddp.util.checkpoint_info import Info
from vlm_ddp.util.errors import BadRow

SHORTEST_LIMIT = 128  # tokens
SAMPLE = 2000  # examples


def of_training(train_set: Examples, encoder: PromptEncoder, max_new_tokens: int | None) -> Info:
    sample = readable(train_set, np.sort(splits.drawn_order(train_set)[:SAMPLE]))
    questions, system = usual_questions(train_set, sample)
    info = Info(
        **encoder.settings(),
        questions=questions,
        system=system,
        max_new_tokens=max_new_tokens or answer_limit(train_set, encoder),
        vocabulary=encoder.vocabulary,
        schemas=record_schemas(train_set, sample, questions),
        several_pages=any(len(example.images) > 1 for example in sample.values()),
        two_stacks=encoder.config.is_encoder_decoder,
        stop_tokens=sorted(encoder.stop),
        control_tokens=sorted(encoder.control),
    )
    if info.schemas:
        info.record_format = train_set.sources[0].reading.record_format
    if questions:
        before = system + "\n" if system and isinstance(encoder, PlainEncoder) else ""
        info.prompt = before + "".join(piece.text for piece in encoder.ask(questions[0]))
    return info


def record_schemas(
    train_set: Examples, sample: dict[int, Example], usual: list[str]
) -> dict[str, schemas.Schema]:
    """By the question that asks for the record. As below, an unusual question is not kept."""
    readings = [source.reading for source in train_set.sources]
    found = records.found_in(readings)
    for reading in readings:
        for layout in reading.layouts.values():
            if "fields" in layout and not reading.schemas and not reading.parse:  # columns of text
                columns = schemas.of(dict.fromkeys(map(records.field_name, layout["fields"]), ""))
                found[records.NO_PROMPT] = schemas.merged(found.get(records.NO_PROMPT, {}), columns)
    for question in usual:  # answers may be JSON as text, as Donut's are
        asked = [example for example in sample.values() if example.question == question]
        if all(map(is_object_as_text, asked)):
            found[question] = {"type": ["object"]}
    return {prompt: found[prompt] for prompt in (records.NO_PROMPT, *usual) if prompt in found}


def is_object_as_text(example: Example) -> bool:
    _, answer = example.turns[-1]
    return not example.schema and not example.field and isinstance(schemas.parse(answer), dict)


def readable(examples: Examples, indices: np.ndarray) -> dict[int, Example]:
    found = {}
    for index in indices.tolist():
        try:
            found[index] = examples.example(index)
        except BadRow:  # of a Hub dataset, whose rows are parsed when training reaches them
            continue
    return found


def answer_limit(examples: Examples, encoder: PromptEncoder) -> int:
    """The default of --max-new-tokens: a quarter more than the longest training answer.

    JSON gets twice as much, since another document may have a longer list.
    """
    by_length = np.argsort(examples.index["answer_bytes"])
    longest = readable(examples, by_length[-64:]).values()
    answers = [answer for example in longest for _, answer in example.turns] or [""]
    tokens = max(map(len, encoder.tokenizer(answers, verbose=False)["input_ids"]))
    is_json = any(example.schema for example in longest)
    spare = tokens if is_json else tokens // 4
    return max(SHORTEST_LIMIT, tokens + spare + 2)


def usual_questions(examples: Examples, sample: dict[int, Example]) -> tuple[list[str], str]:
    """The questions that at least half of the images get, and a system prompt that all have.

    A question about one page may quote it, so those are not kept.
    """
    asked_of: dict[str, set[int]] = {}
    for index, example in sample.items():
        asked_of.setdefault(example.question, set()).add(examples.groups[index])
    images = len(set().union(*asked_of.values()))
    usual = [
        text for text, groups in asked_of.items() if text and len(groups) >= max(2, images / 2)
    ]
    usual.sort(key=lambda text: -len(asked_of[text]))
    systems = {example.system for example in sample.values()}
    return usual, systems.pop() if len(systems) == 1 else ""
