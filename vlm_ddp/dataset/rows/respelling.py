"""An example as its model is asked, whichever file it came from.

A sheet, a file of records and a plain question may all ask for the same field. Here each gets that
field's name and type, and its answer is written as the model has to write it.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from vlm_ddp.dataset import schemas
from vlm_ddp.dataset.example import Example
from vlm_ddp.dataset.readers.json_rows import AS_TYPED
from vlm_ddp.dataset.rows.records import Question, field_question
from vlm_ddp.dataset.schemas import Schema


@dataclass
class Respelling:
    questions: dict[str, Question]  # the model's that have a field or a type, by their text
    system: str  # for an example without one

    def __call__(self, example: Example) -> Example:
        if self.system and not example.system:
            example = replace(example, system=self.system)
        question = self.questions.get(example.question)
        if question is None:
            return example
        respelt = replace(example, field=question.field, schema=question.schema)
        if example.schema == question.schema or not example.answers:
            return respelt
        answers = tuple(written(text, example, question) for text in example.answers)
        respelt = replace(respelt.answered(answers[0]), answers=answers)
        if example.rejected:
            respelt.rejected = written(example.rejected, example, question)
        return respelt


def written(text: str, example: Example, question: Question) -> str:
    is_json_as_text = not example.schema and not question.field  # such as Donut's. It stays
    if not text or is_json_as_text:
        return text
    value = value_of(text, example, question)
    if not question.schema:
        return schemas.as_text(value)
    if type(value) is str and "string" not in question.schema["type"]:
        return text  # the model can't write this, so it only counts as a mistake
    return schemas.as_json(schemas.as_trained(value, question.schema))


def value_of(text: str, example: Example, question: Question) -> Any:
    """An answer of the `example`, in the type of the model's `question` where it can be read so."""
    kind = question.schema or schemas.of("")
    is_cell_of_text = example.field and not example.schema
    value = text if is_cell_of_text else decoded(text)
    if question.field or not isinstance(value, dict):
        return fitted(value, kind)
    kinds = kind.get("properties", {})
    spelling = {field_question(name): name for name in kinds}  # "Total" is "total"
    record = {}
    for key, item in value.items():
        name = key if key in kinds else spelling.get(field_question(key), key)
        record[name] = fitted(item, kinds[name]) if name in kinds else item
    return record


def fitted(value: Any, kind: Schema) -> Any:
    """A field of text takes 12 as "12". A field of numbers takes "12" as 12, but not "007"."""
    if value is None:
        return None
    if schemas.is_text(kind):
        return schemas.as_text(value)
    if type(value) is str and "string" not in kind["type"]:
        return decoded(value)
    return value


def decoded(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return AS_TYPED.decode(text)
    return text
