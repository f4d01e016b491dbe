"""The metrics of short answers, and means over lines of predictions."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

type Line = dict[str, Any]  # one example's prediction, as a line of predictions.jsonl
FIELDS_SHOWN = 40
SPELLINGS = {
    "anls": "ANLS",
    "cer": "character error rate",
    "f1": "F1",
    "spearman": "Spearman",
    "held out": "held-out",
}


def collapsed(text: str) -> str:
    """With single spaces, and one spelling of ü, which Unicode can also write as u and two dots."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def normalise(text: str) -> str:
    return collapsed(text.lower())


def anls(prediction: str, answers: Sequence[str]) -> float:
    """The DocVQA challenge's score against the best answer: 1 - edit distance / longer length."""
    text = normalise(prediction)
    best = max(Levenshtein.normalized_similarity(text, normalise(answer)) for answer in answers)
    return best if best >= 0.5 else 0.0


def exact_match(prediction: str, answers: Sequence[str]) -> float:
    return float(normalise(prediction) in map(normalise, answers))


def spearman(a: np.ndarray, b: np.ndarray) -> float:
    """The correlation of the ranks, where ties share their mean rank. 0 if a side is constant."""

    def ranks(values: np.ndarray) -> np.ndarray:
        _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
        return (np.cumsum(counts) - counts / 2)[places]

    if len(set(a)) < 2 or len(set(b)) < 2:
        return 0.0
    return float(np.corrcoef(ranks(a), ranks(b))[0, 1])


def title(metric: str) -> str:
    words = metric.replace("_", " ")
    for name, spelling in SPELLINGS.items():
        words = re.sub(rf"\b{name}\b", spelling, words)
    return words


def scored(lines: list[Line], names: Sequence[str]) -> list[Line]:
    """The lines that have these scores. An unlabelled example's has none."""
    return [line for line in lines if names and line.get(names[0]) is not None]


def means(lines: list[Line], names: Sequence[str]) -> dict[str, float]:
    lines = scored(lines, names)
    return {name: fmean(line[name] for line in lines) for name in names} if lines else {}


def by_field(lines: list[Line], names: Sequence[str]) -> dict[str, list[Line]]:
    """A field is a sheet's column, or else a question that is asked of several images."""
    fields = defaultdict(list)
    for line in scored(lines, names):
        if line.get("field") or "counts" not in line:  # a whole record has fields of its own
            fields[line.get("field") or line["question"]].append(line)
    kept = [name for name, group in fields.items() if len(group) > 1 or group[0].get("field")]
    kept.sort(key=lambda name: -len(fields[name]))
    return {name: fields[name] for name in kept[:FIELDS_SHOWN]}
