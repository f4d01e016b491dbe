"""Judge one answer by what suits it: as a record, as boxes, as a long text or as a short one."""

from typing import Any

from rapidfuzz.distance import Levenshtein

from vlm_ddp.dataset import Example, schemas
from vlm_ddp.dataset.rows.formats import CAPTION_PROMPT
from vlm_ddp.scoring import boxes, fields, metrics
from vlm_ddp.scoring.metrics import Line

LONG_TEXT = 100  # characters


def judge(line: Line, example: Example) -> None:
    """Add the scores to a line of predictions, and the counts that totals.py adds up."""
    line["anls"] = line["exact_match"] = None
    if not example.answers:
        return
    text = line["prediction"]
    line["anls"] = metrics.anls(text, example.answers)
    line["exact_match"] = metrics.exact_match(text, example.answers)
    line["suited_metric"] = "anls"
    line["correct"] = bool(line["exact_match"])

    reference = max(example.answers, key=lambda one: Levenshtein.normalized_similarity(text, one))
    has_boxes = boxes.are_expected(example.question, reference)
    # Where a page has nothing to find, a box that the model draws counts against it.
    if has_boxes or boxes.are_expected(example.question, text):
        judge_boxes(line, reference if has_boxes else "")
    if is_record(example):
        judge_record(line, example)
    elif is_long_text(reference, has_boxes) and example.question != CAPTION_PROMPT:
        line["suited_metric"] = "cer"  # but a caption has many right answers
        ours, theirs = metrics.collapsed(text), metrics.collapsed(reference)
        line["characters"] = {"edits": Levenshtein.distance(ours, theirs), "expected": len(theirs)}


def judge_boxes(line: Line, reference: str) -> None:
    text = line["prediction"]
    predicted, expected = boxes.find(text), boxes.find(reference)
    right = boxes.count_right(predicted, expected)
    line["boxes"] = {"right": right, "predicted": len(predicted), "expected": len(expected)}
    if expected:
        line["suited_metric"] = "box_f1"
        says_the_same = boxes.other_words(text) == boxes.other_words(reference)
        line["correct"] = says_the_same and right == len(predicted) == len(expected)


def is_long_text(text: str, has_boxes: bool) -> bool:
    """Boxes with their labels are no long text, but boxes with their paragraphs are."""
    count = len(boxes.find(text)) if has_boxes else 1
    return len(text) >= LONG_TEXT * max(count, 1)


def is_record(example: Example) -> bool:
    """An answer that is JSON as text is one too. A mere list of boxes is not."""
    if example.field:
        return True
    value = schemas.parse(example.answers[0])
    if isinstance(value, list):
        return any(isinstance(item, dict) for item in value) and not boxes.in_json(value)
    return isinstance(value, dict)


def as_record(text: str, example: Example, unreadable: Any) -> Any:
    """A field's answer is a record of that one field. There an empty answer is a missing value."""
    if example.field and not (example.schema and text):
        return {example.field: text}
    value = schemas.parse(text)
    if value is None and text != "null":
        value = unreadable
    return {example.field: value} if example.field else value


def compare(text: str, example: Example) -> fields.Counts:
    """With the best of the accepted answers."""
    predicted = as_record(text, example, fields.UNREADABLE)
    # A label such as "n/a" in a column of numbers stays the text that it is.
    accepted = [as_record(one, example, one) for one in example.answers]
    return max((fields.compare(predicted, one) for one in accepted), key=fields.f1)


def field_f1(text: str, example: Example) -> float:
    """Of one answer, from 0 to 1. An answer that is no record counts as one field."""
    if is_record(example):
        return fields.f1(compare(text, example))
    return metrics.exact_match(text, example.answers)


def judge_record(line: Line, example: Example) -> None:
    counts = compare(line["prediction"], example)
    if line["cut_off"] and example.schema and fields.f1(counts) == 1:
        # What was dropped to close its brackets was the start of a value that isn't there.
        counts[example.field, "invented"] += 1
        del counts[example.field, "absent"]
        line["anls"] = line["exact_match"] = 0.0
    line["suited_metric"] = "field_f1"
    line["field_f1"] = fields.f1(counts)
    line["correct"] = line["field_f1"] == 1
    line["counts"] = {}
    for (field, outcome), count in counts.items():
        line["counts"].setdefault(field, {})[outcome] = count

    expected = schemas.parse(example.answers[0])
    for name, cell in line.get("fields", {}).items():  # of one JSON answer
        value = expected.get(name) if isinstance(expected, dict) else None
        is_same = fields.f1(fields.compare(cell["value"], value, name)) == 1
        cell["correct"] = is_same and not cell["cut_off"]
