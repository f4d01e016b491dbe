"""An object as the answer: a record, which is asked for field by field, or as one JSON answer.

How a record is written depends on the keys and types of all the others. So a source with records
is read twice: first for its schemas, and then for its examples.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from vlm_ddp.dataset import schemas
from vlm_ddp.dataset.example import IMAGE, Example, Media
from vlm_ddp.dataset.readers.json_rows import AS_TYPED, Number
from vlm_ddp.dataset.rows import cells
from vlm_ddp.dataset.rows.columns import Reading
from vlm_ddp.dataset.schemas import Schema
from vlm_ddp.util.checkpoint_info import Info
from vlm_ddp.util.errors import BadRow, UserError

RECORD_PROMPT = "Extract the fields of this document as JSON."
NO_PROMPT = ""  # names the schema of the rows that have no question of their own
MAX_FIELDS = 500
MAX_DEPTH = 16
# Endings of a sheet's header: its cells are JSON, or it is a field despite a name such as "id".
JSON_COLUMN = " (JSON)"
FIELD_COLUMN = " (field)"


@dataclass(frozen=True)
class Question:
    text: str
    field: str = ""  # the key that the answer belongs under
    schema: Schema | None = None  # if the answer is JSON

    def about(self, images: tuple[Media, ...], system: str) -> Example:
        turn = (IMAGE * len(images) + self.text, "")
        return Example(images, (turn,), (), system, field=self.field, schema=self.schema)


def field_name(column: str) -> str:
    return re.sub(r"(?i)(?<=\S) \((json|field)\)$", "", column)


def holds_json(column: str) -> bool:
    return column.lower().endswith(JSON_COLUMN.lower())


def field_question(name: str) -> str:
    return name if name.endswith("?") else f"What is the {name.replace('_', ' ').lower()}?"


def questions(prompt: str, schema: Schema, record_format: str) -> list[Question]:
    """What is asked to get one record. A field of text is answered as it is, without quotes."""
    if prompt or record_format == "json":
        return [Question(prompt or RECORD_PROMPT, schema=schemas.with_every_field(schema))]
    asked = []
    for name, kind in schema["properties"].items():
        asked.append(Question(field_question(name), name, None if schemas.is_text(kind) else kind))
    return asked


def trained_questions(info: Info) -> list[Question]:
    """What a checkpoint asks of a document by itself: its fields, and its usual questions."""
    asked: dict[str, Question] = {}
    for prompt, schema in info.schemas.items():
        assert info.record_format
        asked |= {one.text: one for one in questions(prompt, schema, info.record_format)}
    for text in info.questions:
        asked.setdefault(text, Question(text))
    return list(asked.values())


def as_questions(texts: Iterable[str], info: Info) -> list[Question]:
    """A question that has trained keeps its field and its type."""
    trained = {question.text: question for question in trained_questions(info)}
    return [trained.get(text, Question(text)) for text in map(cells.text, texts)]


def is_record(answer: Any) -> bool:
    """An object, or a list of them. A list of messages is a completion."""
    items = cells.as_list(answer)
    if isinstance(answer, list) and not all(isinstance(item, dict) for item in items):
        return False
    return any(isinstance(item, dict) and item.keys() != {"role", "content"} for item in items)


def cleaned(value: Any, depth: int = 0) -> Any:
    """With JSON's types alone, whatever the file was. An empty text is a missing value."""
    if depth > MAX_DEPTH:
        raise BadRow(f"the record is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        if not all(map(cells.text, value)):
            raise BadRow("the record has a key without a name")
        return {key: cleaned(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [cleaned(item, depth + 1) for item in value]
    if value is None or isinstance(value, bool):
        return value
    text = cells.text(value)
    if isinstance(value, Number | int | float | Decimal):
        if not re.match(r"-?\d", text):
            raise BadRow(
                f"the record holds {text}, which is no number; write null if there is none"
            )
        return Number(text)
    return text or None


def of_columns(row: dict[str, Any], columns: list[str]) -> dict[str, Any]:
    record = {}
    for column in columns:
        value = row[column]
        if holds_json(column) and isinstance(value, str) and value.strip():
            value = json_cell(column, value.strip())
        record[field_name(column)] = value
    return record


def json_cell(column: str, text: str) -> Any:
    if text in ("TRUE", "FALSE"):  # as a spreadsheet respells them
        text = text.lower()
    try:
        return AS_TYPED.decode(text)
    except (ValueError, RecursionError):
        raise BadRow(
            f'{text[:40]!r} under {column!r} is not JSON, such as 1234.50, true, "text" or [1, 2]'
        ) from None


def parse(
    answer: Any, images: tuple[Media, ...], system: str, prompt: str, reading: Reading
) -> list[Example]:
    """No examples yet while the source is read for its schemas."""
    record = cleaned(answer)
    if isinstance(record, list) and not prompt:
        raise BadRow('a list needs a question, or a name: write {"items": [...]}')
    if not reading.knows_schemas:
        learn(record, prompt, reading)
        return []

    examples = []
    for question in questions(prompt, reading.schemas[prompt], reading.record_format):
        value = record.get(question.field) if question.field else record
        if value is None:
            note_missing(question.field, reading)
            if reading.skip_empty_cells:
                continue
        text = schemas.as_text(value)
        if question.schema and value is not None:
            text = cells.text(schemas.as_json(schemas.as_trained(value, question.schema)))
        examples.append(question.about(images, system).answered(text))
    return examples


def note_missing(name: str, reading: Reading) -> None:
    if reading.skip_empty_cells:
        reading.notes["empty cells ask no question"] += 1
        return
    note = (
        f"empty cells under {name!r} mean that the document has none "
        "(if they are unlabelled, pass --skip-empty-cells)"
    )
    reading.notes[note] += 1


def learn(record: Any, prompt: str, reading: Reading) -> None:
    if reading.skip_empty_cells and (prompt or reading.record_format == "json"):
        raise UserError(
            "one JSON answer can't leave out an unlabelled field; drop --skip-empty-cells, or "
            "use --record-format questions on rows without a question"
        )
    schema = schemas.merged(reading.schemas.get(prompt, {}), schemas.of(record))
    if count_fields(schema) > MAX_FIELDS:
        raise UserError(
            f"the records have over {MAX_FIELDS} different keys. If their keys are data, such as "
            'the names of items, write a list instead: [{"name": ..., "price": ...}]'
        )
    reading.schemas[prompt] = schema


def count_fields(schema: Schema) -> int:
    count = sum(1 + count_fields(kind) for kind in schema.get("properties", {}).values())
    return count + (count_fields(schema["items"]) if "items" in schema else 0)


def found_in(readings: Iterable[Reading]) -> dict[str, Schema]:
    found: dict[str, Schema] = {}
    for reading in readings:
        for prompt, schema in reading.schemas.items():
            found[prompt] = schemas.merged(found.get(prompt, {}), schema)
    return found


def settle(readings: list[Reading], known: dict[str, Schema]) -> None:
    """After the first reading of a split. `known` has the schemas of training, and gains these."""
    for prompt, schema in found_in(readings).items():
        known[prompt] = schemas.extended(known.get(prompt, {}), schema)
    if NO_PROMPT in known:
        check_fields(list(known[NO_PROMPT]["properties"]))
    for reading in readings:
        reading.schemas = dict(known)
        reading.knows_schemas = True


def check_fields(names: list[str]) -> None:
    if not names:
        raise UserError("all the records are empty; give them fields")
    asked: dict[str, str] = {}
    for name in names:
        other = asked.setdefault(field_question(name), name)
        if other != name:
            raise UserError(f"the records have the keys {other!r} and {name!r}; spell them alike")
