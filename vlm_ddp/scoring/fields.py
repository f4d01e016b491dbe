"""Compare two records value by value. A value counts only if it is exactly right."""

from collections import Counter
from itertools import zip_longest
from typing import Any

from vlm_ddp.dataset.rows.cells import as_list
from vlm_ddp.scoring import boxes
from vlm_ddp.scoring.metrics import normalise

# By (field, outcome). A field inside another is named as in "items.price".
type Counts = Counter[tuple[str, str]]
# "invented": the document has no such value. "missed": it has. "absent": rightly left empty.
OUTCOMES = ("right", "wrong", "invented", "missed", "absent")
MISTAKES = ("wrong", "invented", "missed")
UNREADABLE = object()  # an answer that had to be JSON and isn't. It equals no value, and is one


def compare(predicted: Any, expected: Any, field: str = "") -> Counts:
    if is_single(predicted, field) and is_single(expected, field):
        return Counter([(field, outcome(predicted, expected))])
    if any(isinstance(one, list) and not is_single(one, field) for one in (predicted, expected)):
        return compare_lists(items(predicted, field), items(expected, field), field)
    if predicted is UNREADABLE:  # it misses every value, and where there is none it invents one
        missed = compare(None, expected, field)
        return missed if f1(missed) < 1 else Counter([(field, "invented")])
    if not isinstance(predicted, dict | None) or not isinstance(expected, dict | None):
        return compare(predicted, None, field) + compare(None, expected, field)
    predicted, expected = predicted or {}, expected or {}
    counts: Counts = Counter()
    for key in expected | predicted:
        inner = f"{field}.{key}" if field else key
        counts.update(compare(predicted.get(key), expected.get(key), inner))
    return counts


def is_single(value: Any, field: str) -> bool:
    return not isinstance(value, dict | list) or boxes.is_box(value, field)


def items(value: Any, field: str) -> list[Any]:
    return [value] if boxes.is_box(value, field) else as_list(value)


def outcome(predicted: Any, expected: Any) -> str:
    if predicted in (None, ""):
        return "absent" if expected in (None, "") else "missed"
    if expected in (None, ""):
        return "invented"
    return "right" if is_same(predicted, expected) else "wrong"


def is_same(predicted: Any, expected: Any) -> bool:
    if isinstance(predicted, str) and isinstance(expected, str):
        return normalise(predicted) == normalise(expected)
    if isinstance(predicted, list) and isinstance(expected, list):
        return boxes.iou(predicted, expected) >= boxes.MIN_IOU
    return predicted == expected and isinstance(predicted, bool) == isinstance(expected, bool)


def compare_lists(predicted: list[Any], expected: list[Any], field: str) -> Counts:
    """Items are paired by likeness. So one missed line doesn't make all later ones wrong, and a
    price counts only beside its own item."""
    compared = {
        (p, e): compare_items(ours, theirs, field)
        for p, ours in enumerate(predicted)
        for e, theirs in enumerate(expected)
    }
    pairs = boxes.best_pairs({pair: f1(counts) for pair, counts in compared.items()})
    counts: Counts = Counter()
    for p, ours in enumerate(predicted):
        counts.update(compared[p, pairs[p]] if p in pairs else compare(ours, None, field))
    for e in sorted(set(range(len(expected))) - set(pairs.values())):
        counts.update(compare(None, expected[e], field))
    return counts


def compare_items(predicted: Any, expected: Any, field: str) -> Counts:
    """A list within a list is a table's row, in which a value's place says what it is."""
    if not all(
        isinstance(one, list) and not is_single(one, field) for one in (predicted, expected)
    ):
        return compare(predicted, expected, field)
    counts: Counts = Counter()
    for ours, theirs in zip_longest(predicted, expected):
        counts.update(compare_items(ours, theirs, field))
    return counts


def f1(counts: Counts) -> float:
    totals: Counter[str] = Counter()
    for (_, name), count in counts.items():
        totals[name] += count
    right, possible = ratios(totals)["field_f1"]
    return right / possible if possible else 1.0


def ratios(totals: Counter[str]) -> dict[str, tuple[float, float]]:
    """(numerator, denominator) of each metric, from the counts by outcome."""
    right = totals["right"]
    predicted = right + totals["wrong"] + totals["invented"]
    expected = right + totals["wrong"] + totals["missed"]
    return {
        "field_f1": (2 * right, predicted + expected),
        "field_precision": (right, predicted),
        "field_recall": (right, expected),
    }
