"""The metrics of a set of judged answers, and how far each can be trusted.

Each metric is a ratio of two sums over documents. So an interval only needs those sums again, over
documents that are drawn with replacement. A document's answers are drawn together, since a bad
scan spoils them all.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from vlm_ddp.scoring import fields
from vlm_ddp.scoring.metrics import Line

type Ratios = dict[str, tuple[float, float]]  # (numerator, denominator) by name
RESAMPLES = 1000
LOWER_IS_BETTER = ("cer",)


def documents(lines: list[Line]) -> list[list[Line]]:
    """The judged lines of each."""
    by_document = defaultdict(list)
    for line in lines:
        if "suited_metric" in line:
            by_document[line["document"]].append(line)
    return list(by_document.values())


def suited_metric(lines: list[Line]) -> str:
    """The one that suits the most answers."""
    votes = Counter(line["suited_metric"] for line in lines if "suited_metric" in line)
    return max(votes, key=votes.__getitem__, default="anls")


def added_up(counts: Iterable[dict[str, int]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for one in counts:
        total.update(one)
    return total


def outcomes(lines: list[Line]) -> dict[str, Counter[str]]:
    """By field."""
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for line in lines:
        for field, counts in line.get("counts", {}).items():
            found[field].update(counts)
    return found


def ratios(document: list[Line]) -> Ratios:
    found: Ratios = {}
    records = [line for line in document if "counts" in line]
    if records:
        found |= fields.ratios(added_up(outcomes(records).values()))
        found["documents_right"] = (all(line["correct"] for line in records), 1)
    boxes = added_up(line.get("boxes", {}) for line in document)
    if boxes:
        found["box_f1"] = (2 * boxes["right"], boxes["predicted"] + boxes["expected"])
    characters = added_up(line.get("characters", {}) for line in document)
    if characters:
        found["cer"] = (characters["edits"], characters["expected"])
    for name in ("anls", "exact_match"):
        found[name] = (sum(line[name] for line in document), len(document))
    return found


def divided(sums: Ratios) -> dict[str, float]:
    """With nothing to find and nothing found, F1 is 1. Else a ratio of nothing is 0."""
    empty = float(sums.get("field_f1") == (0, 0))
    return {name: top / bottom if bottom else empty for name, (top, bottom) in sums.items()}


def as_array(rows: list[Ratios]) -> tuple[list[str], np.ndarray]:
    """The names, and [documents, names, 2]."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    values = [[row.get(name, (0, 0)) for name in names] for row in rows]
    return names, np.array(values, float).reshape(len(rows), len(names), 2)


def metrics(lines: list[Line]) -> dict[str, float]:
    """The one that suits the data comes first."""
    names, values = as_array([ratios(document) for document in documents(lines)])
    found = divided(dict(zip(names, map(tuple, values.sum(0).tolist()), strict=True)))
    if not any(line.get("boxes", {}).get("expected") for line in lines):
        found.pop("box_f1", None)  # an answer only happened to look like a box
    main = suited_metric(lines)
    return {name: found[name] for name in sorted(found, key=lambda name: name != main)}


def resampled(rows: list[Ratios]) -> dict[str, list[float]]:
    """The 95% interval of each ratio. One document gives none."""
    if len(rows) < 2:
        return {}
    names, values = as_array(rows)
    rng = np.random.default_rng(0)
    sums = np.empty((RESAMPLES, len(names), 2))
    for n in range(RESAMPLES):
        times_drawn = np.bincount(rng.integers(len(rows), size=len(rows)), minlength=len(rows))
        sums[n] = np.tensordot(times_drawn, values, 1)
    found = {}
    for n, name in enumerate(names):
        top, bottom = sums[sums[:, n, 1] > 0, n].T
        if len(top):
            found[name] = np.quantile(top / bottom, [0.025, 0.975]).tolist()
    return found


def intervals(lines: list[Line]) -> dict[str, list[float]]:
    return resampled([ratios(document) for document in documents(lines)])


def by_field(lines: list[Line]) -> dict[str, dict[str, Any]]:
    """The metrics of each field of the records, the interval of its F1, and its counts."""
    rows = []
    for document in documents(lines):
        counted = outcomes(document).items()
        rows.append({field: fields.ratios(counts)["field_f1"] for field, counts in counted})
    spread = resampled(rows)
    table = {}
    for field, counts in outcomes(lines).items():
        table[field] = {
            **divided(fields.ratios(counts)),
            "interval": spread.get(field),
            **{outcome: counts[outcome] for outcome in fields.OUTCOMES},
        }
    return table


def mistakes(lines: list[Line]) -> dict[str, int]:
    """Of all fields together. Empty unless there are records."""
    counts = added_up(outcomes(lines).values())
    return {name: counts[name] for name in fields.MISTAKES} if counts else {}
