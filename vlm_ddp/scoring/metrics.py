"""Metrics, and the scores of one set of examples."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from vlm_ddp.dataset import Examples

Line = dict[str, Any]  # one example's prediction, as a line of predictions.jsonl
FIELDS_SHOWN = 40
SPELLINGS = {"anls": "ANLS", "spearman": "Spearman", "held_out": "held-out", "_": " "}
MISHAPS = {
    "cut_off": "answers cut off",
    "shortened": "prompts shortened",
    "skipped": "bad rows skipped",
    "trained_on": "on training images",
    "unlabelled": "without an answer to score by",
}


def normalise(text: str) -> str:
    return " ".join(text.lower().split())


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
    for name, spelling in SPELLINGS.items():
        metric = metric.replace(name, spelling)
    return metric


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
        fields[line.get("field") or line["question"]].append(line)
    kept = [name for name, group in fields.items() if len(group) > 1 or group[0].get("field")]
    kept.sort(key=lambda name: -len(fields[name]))
    return {name: fields[name] for name in kept[:FIELDS_SHOWN]}


@dataclass
class Scores:
    """Of one set of examples, over all ranks."""

    metrics: dict[str, float]  # the mean losses, and what the task makes of the predictions
    main_metric: str
    higher_is_better: bool
    predictions: list[Line]
    counts: Counter[str]  # the micro-batches' statistics
    examples: Examples

    def numbers(self) -> dict[str, float]:
        return self.metrics | {"count": self.counts["examples"]}

    def main(self) -> str:
        """The metric that compares checkpoints: that on held-out images, if there is one."""
        for name in (f"held_out_{self.main_metric}", self.main_metric):
            if name in self.metrics:
                return name
        return "loss"

    def merit(self) -> list[float]:
        """Higher is better: the main metric, and for a tie the loss."""
        values = [-self.metrics.get("loss", 0.0)]
        if self.main() != "loss":
            value = self.metrics[self.main()]
            values.insert(0, value if self.higher_is_better else -value)
        return [-math.inf if math.isnan(value) else value for value in values]

    def mishaps(self) -> dict[str, int]:
        """What didn't go through whole."""
        unlabelled = sum(not line["answers"] for line in self.predictions)
        return {
            "cut_off": sum(line.get("cut_off", 0) for line in self.predictions),
            "shortened": self.counts["shortened"],
            "skipped": self.counts["skipped"],
            "trained_on": len(self.examples.trained_on),
            "unlabelled": unlabelled if unlabelled < len(self.predictions) else 0,
        }

    def describe(self) -> str:
        parts = [f"{title(name)} {value:.3f}" for name, value in self.metrics.items()]
        parts.append(f"{self.counts['examples']:,} examples")
        parts += [f"{count:,} {MISHAPS[name]}" for name, count in self.mishaps().items() if count]
        return ", ".join(parts)
