"""How likely an answer is right, and how many answers can be accepted unseen.

The model's own probability of an answer ranks well, but a fine-tuned model is too sure of itself.
So a logistic regression on validation maps it to the share of such answers that were right (Platt
scaling). Each field has an offset in it, since some are mislabelled or misread more often.
"""

import math
from typing import Any

import numpy as np

from vlm_ddp.scoring.metrics import Line

type Calibration = dict[str, Any]  # "slope", "intercept" and "offsets", as a checkpoint keeps them
# One value: "field", "logprob", "cut_off", "confidence", and maybe "correct".
type Cell = dict[str, Any]
TARGETS = (0.95, 0.99)
ONE_SIDED_95 = 1.645  # standard deviations


def cells(lines: list[Line]) -> list[Cell]:
    """One JSON answer has one for each field. Any other line is one itself."""
    found: list[Cell] = []
    for line in lines:
        if line.get("fields"):
            found += line["fields"].values()
        elif "logprob" in line:
            found.append(line)
    return found


def judged(lines: list[Line]) -> list[Cell]:
    """The most confident first."""
    found = [cell for cell in cells(lines) if "correct" in cell]
    return sorted(found, key=lambda cell: -cell["confidence"])


def sureness(logprob: float) -> float:
    """The logit for a probability near 1. It falls more slowly for the tiny ones of long texts."""
    return -math.log(min(max(-logprob, 1e-6), 1e6))


def sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def fit(lines: list[Line]) -> Calibration | None:
    whole = [cell for cell in cells(lines) if "correct" in cell and not cell["cut_off"]]
    if not whole:
        return None
    names = sorted({cell["field"] for cell in whole} - {""})
    inputs = np.zeros((len(whole), 2 + len(names)))
    for row, cell in zip(inputs, whole, strict=True):
        row[:2] = sureness(cell["logprob"]), 1
        if cell["field"]:
            row[2 + names.index(cell["field"])] = 1
    correct = np.array([cell["correct"] for cell in whole], float)

    # Few answers say little. So each weight has a normal prior, around the model's own probability.
    prior = np.array([1.0, 0.0] + [0.0] * len(names))
    precision = np.array([4.0, 0.25] + [1.0] * len(names))
    # A bound on the curvature. Unlike Newton's steps, steps by this one can't overshoot.
    step_size = np.linalg.inv(inputs.T @ inputs / 4 + np.diag(precision))
    weights = prior.copy()
    for _ in range(500):
        gradient = inputs.T @ (sigmoid(inputs @ weights) - correct) + precision * (weights - prior)
        weights -= step_size @ gradient
        weights[0] = max(weights[0], 0.05)  # a likelier answer is never the less confident
    slope, intercept, *offsets = weights.round(4).tolist()
    return {
        "slope": slope,
        "intercept": intercept,
        "offsets": dict(zip(names, offsets, strict=True)),
    }


def of_cell(cell: Cell, calibration: Calibration | None) -> float:
    if cell["cut_off"]:
        return 0.0
    if not calibration:
        return math.exp(cell["logprob"])
    offset = calibration["intercept"] + calibration["offsets"].get(cell["field"], 0)
    return float(sigmoid(calibration["slope"] * sureness(cell["logprob"]) + offset))


def assign(lines: list[Line], calibration: Calibration | None) -> None:
    """Without a calibration it is the model's own probability."""
    for cell in cells(lines):
        cell["confidence"] = of_cell(cell, calibration)
    for line in lines:
        if line.get("fields"):  # that all of them are right
            line["confidence"] = math.prod(cell["confidence"] for cell in line["fields"].values())


def metrics(lines: list[Line]) -> dict[str, float]:
    ranked = judged(lines)
    half = ranked[: math.ceil(len(ranked) / 2)]
    if not half:
        return {}
    return {"confident_half_accuracy": sum(cell["correct"] for cell in half) / len(half)}


def curve(lines: list[Line]) -> list[dict[str, float]]:
    """What accepting all answers from each threshold on would give, the highest first."""
    ranked = judged(lines)
    points = []
    right = 0
    for count, cell in enumerate(ranked, 1):
        right += cell["correct"]
        if count == len(ranked) or ranked[count]["confidence"] < cell["confidence"]:
            point = {"threshold": cell["confidence"], "accepted": count / len(ranked)}
            points.append(point | {"accuracy": right / count, "count": count})
    return points


def lower_bound(accuracy: float, count: float) -> float:
    """Wilson's: with 95% certainty the true accuracy is at least this."""
    z = ONE_SIDED_95
    spread = z * math.sqrt(accuracy * (1 - accuracy) / count + (z / count / 2) ** 2)
    return (accuracy + z * z / count / 2 - spread) / (1 + z * z / count)


def thresholds(lines: list[Line]) -> dict[str, dict[str, float] | None]:
    """The lowest for each target. Ten right answers out of ten don't support one."""
    points = curve(lines)
    found = {}
    for target in TARGETS:
        safe = [one for one in points if lower_bound(one["accuracy"], one["count"]) >= target]
        found[str(target)] = safe[-1] if safe else None
    return found


def calibration_error(lines: list[Line]) -> float | None:
    """The mean gap between confidence and accuracy, over ten bins of confidence."""
    ranked = judged(lines)
    gaps = np.zeros(10)
    for cell in ranked:
        gaps[min(int(10 * cell["confidence"]), 9)] += cell["confidence"] - cell["correct"]
    return float(np.abs(gaps).sum() / len(ranked)) if ranked else None
