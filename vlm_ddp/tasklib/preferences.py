"""Read preference rows: a prompt in any known format, with a chosen and a rejected answer."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np

from vlm_ddp.dataset import Example, Examples, Options
from vlm_ddp.dataset.rows import cells, conversations, formats
from vlm_ddp.dataset.rows.columns import Reading, plain
from vlm_ddp.dataset.rows.formats import Row
from vlm_ddp.inputs import PromptEncoder
from vlm_ddp.util.errors import BadRow

SIDES = ("chosen", "rejected")
ENDINGS = ("", "response", "messages")  # of the names of a side's column
NO_PAIR = "it has no rejected answer"


def with_parser(options: Options) -> Options:
    """`--columns` may name the two sides too."""
    named = {role: name for role, name in options.columns.items() if role in SIDES}
    others = {role: name for role, name in options.columns.items() if role not in SIDES}
    return dataclasses.replace(options, columns=others, parse=partial(parse, named))


def has_pairs(examples: Examples) -> bool:
    return any(examples.example(index).rejected is not None for index in range(len(examples)))


def bad_pairs(examples: Examples, encoder: PromptEncoder, trains: bool) -> dict[int, str]:
    """The rows' usual check sees only the chosen answer."""
    faults = {}
    index = examples.index.copy()  # as it would be with the rejected answers
    for number, example in examples.readable(np.arange(len(examples))).items():
        if example.rejected is not None:
            index["answer_bytes"][number] += len(example.rejected.encode())
        elif trains:
            faults[number] = NO_PAIR
    doubtful = np.flatnonzero(encoder.may_not_fit(index, examples.has_clips))
    for number, example in examples.readable(doubtful).items():
        try:
            encoder.turns_that_fit(example.answered(example.rejected or ""))
        except BadRow as error:
            faults[number] = f"on its rejected side, {error}"
    return faults


def parse(named: dict[str, str], row: Any, reading: Reading) -> list[Example]:
    """A row without a preference is read as usual, so that any dataset can be scored."""
    reading = dataclasses.replace(reading, parse=None)
    if not isinstance(row, dict):
        return formats.parse(row, reading)
    rest = dict(row)
    chosen = take_side("chosen", named, rest, reading)
    rejected = take_side("rejected", named, rest, reading)
    if chosen is None and rejected is None:
        return formats.parse(rest, reading)
    if rejected is None:
        raise BadRow("it has no rejected answer; name that column with --columns rejected=NAME")
    set_aside_details(rest, reading)

    # In ms-swift's rows, the chosen answer is the row's own.
    ordinary = rest if chosen is None else answered(rest, chosen, reading)
    reading.unread.update(name for name in rest if rest[name] and rest[name] != ordinary.get(name))
    examples = formats.parse(ordinary, reading)
    if not all(example.answers for example in examples):
        raise BadRow("it has no chosen answer; name that column with --columns chosen=NAME")
    if isinstance(chosen, str) and any(example.turns[-1][1] != chosen for example in examples):
        raise BadRow("it has a chosen answer, and its conversation ends with another; keep one")

    if isinstance(rejected, str):
        if len(examples) > 1:
            raise BadRow(f"it asks {len(examples)} questions, and has one rejected answer")
        return [paired(example, rejected, reading) for example in examples]
    rivals = formats.parse(answered(rest, rejected, reading), reading)
    if list(map(prompt_of, examples)) != list(map(prompt_of, rivals)):
        raise BadRow("its chosen and rejected sides may differ only in their last answer")
    pairs = zip(examples, rivals, strict=True)
    return [paired(example, rival.turns[-1][1], reading) for example, rival in pairs]


def take_side(side: str, named: dict[str, str], row: Row, reading: Reading) -> Any:
    """Takes a side out of the row, as a text, a record or a whole conversation. None if absent."""
    wanted = [plain(named[side])] if side in named else [side + ending for ending in ENDINGS]
    columns = [name for name in row if plain(name) in wanted and not reading.ignores(name)]
    values = {name: row.pop(name) for name in columns}
    filled = [name for name in columns if not cells.is_empty(values[name])]
    if not filled:
        return None
    if len(filled) > 1:
        raise BadRow(f"both {filled[0]!r} and {filled[1]!r} could be the {side} answer; keep one")

    value = values[filled[0]]
    if reading.sheet:
        value = cells.from_sheet("answer", filled[0], value, reading)
    first, *others = cells.as_list(value)
    speaker = formats.speaker_of(first)
    if speaker in ("system", "user"):
        return cells.as_list(value)
    if others:
        raise BadRow(f"its {filled[0]!r} lists {len(others) + 1} answers; give each pair a row")
    if speaker:
        return conversations.read_message(first, [], reading).text or None
    return first if isinstance(first, dict) else cells.text(first) or None


def set_aside_details(row: Row, reading: Reading) -> None:
    """Columns such as `chosen_rating` only describe a side. `rejected_images` could change it."""
    for name in [name for name in row if plain(name).startswith(SIDES)]:
        value = row.pop(name)
        if cells.is_empty(value):
            continue
        kind = plain(name).removeprefix("chosen").removeprefix("rejected")
        is_prompt = kind.startswith(("image", "video", "audio", "tool"))
        same = any(plain(other) == kind and row[other] == value for other in row)
        if is_prompt and not same and not reading.ignores(name):
            raise BadRow(f"its {name!r} gives one side another prompt, and both must have the same")
        reading.unread.add(name)


def answered(row: Row, side: Any, reading: Reading) -> Row:
    """An ordinary row, with this side in the place of any answer or conversation that it had."""
    layout = reading.layout(tuple(row | {"answer": ""}))
    replaced = [name for name in layout.get("answer", ()) if name in row]
    if isinstance(side, list):
        replaced += [*layout.get("question", ()), *layout.get("messages", ())]
    kept = {name: value for name, value in row.items() if name not in replaced}
    return kept | {"messages" if isinstance(side, list) else "answer": side}


def prompt_of(example: Example) -> tuple[Any, ...]:
    return example.images, example.system, example.turns[:-1], example.turns[-1][0]


def paired(example: Example, rejected: str, reading: Reading) -> Example:
    """The earlier answers of a conversation are a part of the prompt."""
    if rejected == example.turns[-1][1]:
        reading.notes["pairs have the same answer on both sides, and don't train"] += 1
    earlier_turns = tuple(range(len(example.turns) - 1))
    return dataclasses.replace(example, rejected=rejected, untrained=earlier_turns)
