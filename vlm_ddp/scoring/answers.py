"""From a micro-batch to a line for each answer: its text, its value and its confidence.

Validation, `evaluate.py` and the Python API all answer through `predict`.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream

from vlm_ddp.dataset import Example, schemas
from vlm_ddp.dataset.readers.json_rows import COLON, COMMA, LAST_KEY_WINS, skip
from vlm_ddp.inputs import MicroBatch, PromptEncoder
from vlm_ddp.nets import Backbone, generation
from vlm_ddp.scoring import confidence, grammar
from vlm_ddp.scoring.confidence import Calibration, Cell
from vlm_ddp.scoring.metrics import Line


def predict(
    model: Backbone,
    batch: MicroBatch,
    examples: list[Example],
    encoder: PromptEncoder,
    calibration: Calibration | None,
    sampling: generation.Sampling = generation.GREEDY,
    any_rank: Callable[[bool], bool] | None = None,
    is_interrupted: Callable[[], bool] = bool,
) -> list[Line]:
    has_json = any(example.schema for example in examples)
    allowed = grammar.Grammars(encoder, examples) if has_json else None
    answers = generation.generate(
        model, batch, encoder.stop, sampling, any_rank, allowed, is_interrupted=is_interrupted
    )
    lines = [as_line(*pair, encoder) for pair in zip(answers, examples, strict=True)]
    confidence.assign(lines, calibration)
    return lines


def as_line(answer: generation.Answer, example: Example, encoder: PromptEncoder) -> Line:
    text = encoder.decode(answer.ids)
    cut_off = answer.ids[-1] not in encoder.stop
    line: Line = {"prediction": text, "field": example.field, "cut_off": cut_off}
    line["logprob"] = total(answer.logprobs)
    if not example.schema:
        return line

    if cut_off:
        line["prediction"] = repaired(text, example)
    value = schemas.completed(schemas.parse(line["prediction"]), example.schema)
    if isinstance(value, dict) and not example.field:
        line["fields"] = by_field(value, answer, encoder)
    else:
        line["value"] = value
    return line


def total(logprobs: Any) -> float:
    """To four digits. The others depend on the batch."""
    return float(f"{np.nan_to_num(sum(logprobs), nan=-1e6, neginf=-1e6):.4g}")


def repaired(text: str, example: Example) -> str:
    """JSON that was cut off, without its unfinished text and with its brackets closed."""
    from pydantic_core import from_json

    assert example.schema
    with suppress(ValueError):
        value = from_json(text, allow_partial=True)
        return schemas.as_json(schemas.as_trained(value, example.schema))
    return "" if example.field else "{}" if "object" in example.schema["type"] else "[]"


def by_field(
    record: dict[str, Any], answer: generation.Answer, encoder: PromptEncoder
) -> dict[str, Cell]:
    """In a JSON answer, a field has the probability of the tokens that spell and end its value."""
    stream = DecodeStream(skip_special_tokens=False)
    pieces = [stream.step(encoder.tokenizer.backend_tokenizer, token) or "" for token in answer.ids]
    ends = np.cumsum([len(piece) for piece in pieces])
    starts = np.append(0, ends[:-1])
    spans = value_spans("".join(pieces))
    cells = {}
    for name, value in record.items():
        start, end = spans.get(name, (0, 0))
        logprobs = np.array(answer.logprobs)[(ends > start) & (starts <= end)]
        cut_off = name not in spans
        cells[name] = {
            "field": name,
            "value": value,
            "cut_off": cut_off,
            "logprob": total(logprobs),
        }
    return cells


def value_spans(text: str) -> dict[str, tuple[int, int]]:
    """Where the value of each key starts and ends, for those that are finished."""
    spans = {}
    position = text.find("{") + 1
    with suppress(ValueError):  # at the closing brace, or where the text was cut off
        while True:
            key, key_end = LAST_KEY_WINS.raw_decode(text, position)
            _, end = LAST_KEY_WINS.raw_decode(text, skip(COLON, text, key_end))
            if not text.startswith((",", "}"), end):  # a number might have gone on
                break
            spans[key] = (key_end + len(":"), end)
            position = skip(COMMA, text, end)
    return spans


def as_cells(line: Line, question: str) -> dict[str, Cell]:
    """The values of a line by their names. An empty answer means that there is no such value."""
    if "fields" in line:
        return dict(line["fields"])
    value = line["value"] if "value" in line else line["prediction"] or None
    return {line["field"] or question: line | {"value": value}}
