"""`report.html`: the curves, the scores, the confidence, and the answers beside their images."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rapidfuzz.distance import Levenshtein

from vlm_ddp.dataset import Examples, schemas
from vlm_ddp.scoring import confidence, html, metrics, totals
from vlm_ddp.scoring.metrics import Line
from vlm_ddp.scoring.scores import Scores
from vlm_ddp.util import storage
from vlm_ddp.util.errors import BadRow

type Pieces = list[tuple[str, bool]]  # of a text, each with whether it differs from the other text
IMAGES_SHOWN = 30
ANSWERS_SHOWN = 50  # of one image
COLOURS = ("#2456c9", "#d1600f", "#14713d", "#8b3fc4", "#b3261e", "#5b6575")


def save_predictions(path: Path, lines: list[Line]) -> None:
    storage.write_text(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))


def keep_predictions(run: Path, step: int, by_set: dict[str, list[Line]]) -> None:
    """A run keeps the answers from before training, and the latest."""
    when = "latest" if step else "before"
    for name, lines in by_set.items():
        save_predictions(run / "predictions" / f"{name}.{when}.jsonl", lines)


def kept_predictions(run: Path, name: str, when: str, examples: Examples) -> list[Line]:
    """A resume may have changed the validation set, so only the lines that still belong to it."""
    path = run / "predictions" / f"{name}.{when}.jsonl"
    if not path.exists():
        return []
    with path.open(encoding="utf-8") as file:
        lines = [line for line in map(json.loads, file) if line["index"] < len(examples)]
    return [line for line in lines if examples.example(line["index"]).question == line["question"]]


def kept_candidates(run: Path) -> list[Line]:
    """GRPO's groups of its last step."""
    path = run / "predictions" / "candidates.jsonl"
    if not path.exists():
        return []
    with path.open(encoding="utf-8") as file:
        return list(map(json.loads, file))[:IMAGES_SHOWN]


def write_for_run(
    run: Path, rows: list[dict[str, Any]], sets: dict[str, Examples], score_names: Sequence[str]
) -> None:
    sections = []
    for name, examples in sets.items():
        before = kept_predictions(run, name, "before", examples)
        latest = kept_predictions(run, name, "latest", examples)
        if latest:
            sections.append(section(name, examples, latest, before, score_names))
        elif before:
            sections.append(section(name, examples, before, [], score_names))
    losses = chart(rows, "Loss", "train_loss|.*_val_.*loss", least_top=1e-9)
    scores = chart(
        rows, "Scores", ".*_val_(?!count$|.*loss$|.*_precision$|.*_recall$).*", least_top=1.0
    )
    rewards = chart(rows, "Reward", "reward|reward_std", least_top=1e-9)
    charts = [one for one in (losses, scores, rewards) if one["lines"]]
    values = {"charts": charts, "sets": sections, "groups": kept_candidates(run)}
    html.write(run / "report.html", "report.html", title=run.name, **values)


def write_for_evaluation(
    path: Path, title: str, name: str, scores: Scores, score_names: Sequence[str]
) -> None:
    sections = [section(name, scores.examples, scores.predictions, [], score_names)]
    html.write(path, "report.html", title=title, charts=[], sets=sections, faults=scores.faults)


def section(
    name: str, examples: Examples, lines: list[Line], before: list[Line], score_names: Sequence[str]
) -> dict[str, Any]:
    earlier = {(line["questionId"], line["question"]): line for line in before}
    # A task without scores may give an `error` to sort by, and a `picture` that the model made.
    defaults = {"cut_off": False, "error": 0, "picture": None}
    lines = [defaults | line for line in lines]
    for line in lines:
        line["before"] = earlier.get((line["questionId"], line["question"]))
        line["score"] = score_of(line, score_names)

    by_image: dict[int, list[Line]] = defaultdict(list)
    for line in lines:
        by_image[examples.groups[line["index"]]].append(line)
    worst_first = sorted(by_image.values(), key=lambda group: fmean(map(quality, group)))
    images = []
    for group in worst_first[:IMAGES_SHOWN]:
        worst_lines = sorted(group, key=quality)[:ANSWERS_SHOWN]
        rows = [row for line in worst_lines for row in answer_rows(line)]
        where = Path(examples.where(group[0]["index"])).name
        images.append((thumbnails(examples, group[0]), where, rows))

    seen = set(examples.trained_on.tolist())
    held_out = [line for line in lines if line["index"] not in seen]
    parts = {"all": lines}
    if seen:
        parts = {"all, without training images": held_out, "all, with training images": lines}
    return {
        "name": name,
        "summaries": {part: summary(group) for part, group in parts.items()},
        "fields": totals.by_field(lines),
        "titles": {name: metrics.title(name) for name in score_names},
        "scores": score_table(parts | metrics.by_field(lines, score_names), score_names),
        "acceptance": acceptance(held_out),
        "images": images,
        "total": len(by_image),
        "compared": bool(before),
        "labelled": any(line["answers"] for line in lines),
    }


def score_of(line: Line, score_names: Sequence[str]) -> float | None:
    """From 0 to 1, by the metric that suits the answer."""
    if "counts" in line or "characters" in line or "boxes" in line:
        top, bottom = totals.ratios([line])[line["suited_metric"]]
        value = top / bottom if bottom else 1.0
        return max(0, 1 - value) if line["suited_metric"] in totals.LOWER_IS_BETTER else value
    values = [line[name] for name in score_names if line.get(name) is not None]
    return values[0] if values else None


def quality(line: Line) -> float:
    """Without an expected answer, the confidence says what is worth a look."""
    score = line.get("confidence", 0) if line["score"] is None else line["score"]
    return score - line["error"]


def summary(lines: list[Line]) -> list[dict[str, Any]]:
    """Each metric with its interval, and its value before training."""
    before = [line["before"] for line in lines]
    earlier = totals.metrics(before) if all(before) else {}
    intervals = totals.intervals(lines)
    figures = []
    for name, value in totals.metrics(lines).items():
        figure = {"title": metrics.title(name), "value": value, "before": earlier.get(name)}
        figures.append(figure | {"interval": intervals.get(name)})
    return figures


def score_table(groups: dict[str, list[Line]], names: Sequence[str]) -> list[Any]:
    """Rows of (field, questions, means, the means before training)."""
    table = []
    for field, lines in groups.items():
        labelled = metrics.scored(lines, names)
        if labelled:
            before = [line["before"] for line in labelled]
            earlier = metrics.means(before, names) if all(before) else None
            table.append((field, len(labelled), metrics.means(labelled, names), earlier))
    return table


def acceptance(lines: list[Line]) -> dict[str, Any] | None:
    """Accuracy against the share of answers accepted, in the coordinates of the template's SVG."""
    curve = confidence.curve(lines)
    if not curve:
        return None
    lowest = min(0.8, math.floor(5 * min(point["accuracy"] for point in curve)) / 5)

    def place(point: dict[str, float]) -> tuple[float, float]:
        height = (point["accuracy"] - lowest) / (1 - lowest)
        return round(50 + 450 * point["accepted"], 1), round(220 - 190 * height, 1)

    thresholds = confidence.thresholds(lines)
    return {
        "points": [place(point) for point in curve[::-1][:: len(curve) // 1000 + 1]],
        "ticks": [(220 - 47.5 * n, f"{lowest + (1 - lowest) * n / 4:.0%}") for n in range(5)],
        "thresholds": {f"{float(target):.0%}": point for target, point in thresholds.items()},
        "marks": [place(point) for point in thresholds.values() if point],
        "count": curve[-1]["count"],
    }


def answer_rows(line: Line) -> list[dict[str, Any]]:
    """One for each field of a JSON answer. Any other line is one row."""
    before = line["before"] or {}
    if not line.get("fields"):
        right = line.get("correct", None if line["score"] is None else line["score"] == 1)
        texts = ("\n".join(line["answers"]), before.get("prediction", ""), line["prediction"])
        name = line.get("field") or line["question"]
        return [answer_row(name, *texts, line | {"correct": right})]
    record = schemas.parse(line["answers"][0]) if line["answers"] else None
    rows = []
    for name, cell in line["fields"].items():
        expected = record.get(name) if isinstance(record, dict) else None
        earlier = before.get("fields", {}).get(name, {}).get("value")
        values = [schemas.as_trained(value, {}) for value in (expected, earlier, cell["value"])]
        expected, earlier, text = map(schemas.as_text, values)
        rows.append(answer_row(name, expected, earlier, text, cell))
    return rows


def answer_row(name: str, expected: str, before: str, text: str, cell: Line) -> dict[str, Any]:
    right = cell.get("correct")
    row = {"name": name, "before": before, "right": right, "cut_off": cell["cut_off"]}
    row["confidence"] = cell.get("confidence")
    row["expected"], row["answer"] = [(expected, False)], [(text, False)]
    if right is False and len(cell.get("answers", ())) < 2:
        row["expected"], row["answer"] = differences(expected, text)
    return row


def differences(expected: str, text: str) -> tuple[Pieces, Pieces]:
    """Both texts in pieces. As in the scores, upper and lower case are alike."""
    letters = [[character.lower() for character in one] for one in (expected, text)]
    if Levenshtein.normalized_similarity(*letters) < 0.3:  # what they share is chance
        return [(expected, True)], [(text, True)]
    of_expected, of_text = [], []
    for step in Levenshtein.opcodes(*letters):
        of_expected.append((expected[step.src_start : step.src_end], step.tag != "equal"))
        of_text.append((text[step.dest_start : step.dest_end], step.tag != "equal"))
    return of_expected, of_text


def thumbnails(examples: Examples, line: Line) -> list[str]:
    if line["picture"]:
        return [line["picture"]]
    try:
        images = examples.example(line["index"]).images[:4]
        return [html.embedded(media.open(html.EDGE)) for media in images]
    except BadRow:  # it has been damaged since it was scored; the answers are still worth showing
        return []


def chart(rows: list[dict[str, Any]], title: str, keys: str, least_top: float) -> dict[str, Any]:
    """Lines for the metrics whose names match `keys`, in the coordinates of the template's SVG."""
    series = defaultdict(list)
    for row in rows:
        for key, value in row.items():
            if re.fullmatch(keys, key) and value is not None:
                series[key].append((row["step"], value))
    steps = max([1, *(row["step"] for row in rows)])
    values = [value for points in series.values() for _, value in points]
    bottom = min([0, *values])  # a reward or a margin may be negative
    height = max([least_top, *values]) - bottom

    lines = []
    for number, (name, points) in enumerate(series.items()):
        thinned = points[:: len(points) // 1000 + 1]
        places = [
            (50 + 450 * step / steps, 220 - 190 * (y - bottom) / height) for step, y in thinned
        ]
        rounded = [(round(x, 1), round(y, 1)) for x, y in places]
        lines.append({"name": name, "colour": COLOURS[number % len(COLOURS)], "points": rounded})
    ticks = [(220 - 47.5 * n, f"{bottom + height * n / 4:.3g}") for n in range(5)]
    return {"title": title, "steps": steps, "lines": lines, "ticks": ticks}
