"""`report.html`: the curves, the scores by field, and the answers beside their images, worst first."""

import json
import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from vlm_ddp.dataset.index import Examples
from vlm_ddp.scoring import html
from vlm_ddp.util import storage
from vlm_ddp.util.errors import BadRow

Table = list[dict[str, Any]]
IMAGES_SHOWN, FIELDS_SHOWN = 30, 40
COLOURS = ("#2456c9", "#d1600f", "#14713d", "#8b3fc4", "#b3261e", "#5b6575")


def title(metric: str) -> str:
    return (
        metric.replace("anls", "ANLS")
        .replace("spearman", "Spearman")
        .replace("held_out", "held-out")
        .replace("_", " ")
    )


def save_predictions(path: Path, table: Table) -> None:
    storage.write_text(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in table))


def keep_predictions(run: Path, step: int, tables: dict[str, Table]) -> None:
    """A run keeps the answers from before training, and the latest."""
    for name, table in tables.items():
        save_predictions(
            run / "predictions" / f"{name}.{'latest' if step else 'before'}.jsonl", table
        )


def kept_predictions(run: Path, name: str, when: str, examples: Examples) -> Table:
    """A resume may have changed the validation set, so only the lines that still belong to it."""
    if not (path := run / "predictions" / f"{name}.{when}.jsonl").exists():
        return []
    with path.open(encoding="utf-8") as file:
        lines = [line for line in map(json.loads, file) if line["index"] < len(examples)]
    return [line for line in lines if examples.example(line["index"]).question == line["question"]]


def write_for_run(run: Path, metrics: Table, sets: dict[str, Examples]) -> None:
    sections = []
    for name, examples in sets.items():
        before, latest = (
            kept_predictions(run, name, when, examples) for when in ("before", "latest")
        )
        if latest or before:
            sections.append(section(name, examples, latest or before, before if latest else []))
    charts = [
        chart(metrics, "Loss", "train_loss|.*_val_.*loss"),
        chart(metrics, "Scores", ".*_val_(?!count$|.*loss$).*"),
    ]
    html.write(
        run / "report.html",
        "report.html",
        title=run.name,
        charts=[c for c in charts if c["lines"]],
        sets=sections,
    )


def write_for_evaluation(
    path: Path, title: str, name: str, examples: Examples, table: Table
) -> None:
    html.write(
        path, "report.html", title=title, charts=[], sets=[section(name, examples, table, [])]
    )


def means(table: Table) -> dict[str, float]:
    return {key: fmean(line[key] for line in table) for key in ("anls", "exact_match")}


def by_field(table: Table) -> dict[str, Table]:
    """A field is a sheet's column, or else a question that is asked of many images."""
    fields = defaultdict(list)
    for line in table:
        if line.get("anls") is not None:
            fields[line["field"] or line["question"]].append(line)
    repeated = [
        (name, lines) for name, lines in fields.items() if len(lines) > 1 or lines[0]["field"]
    ]
    return dict(sorted(repeated, key=lambda pair: -len(pair[1]))[:FIELDS_SHOWN])


def section(name: str, examples: Examples, table: Table, before: Table) -> dict[str, Any]:
    earlier = {(line["questionId"], line["question"]): line for line in before}
    # Another task's lines have no ANLS. They may have an `error` to sort by, and a `picture` that the model made.
    blank = {"anls": None, "cut_off": False, "error": 0, "picture": None}
    table = [
        blank | line | {"before": earlier.get((line["questionId"], line["question"]))}
        for line in table
    ]
    labelled = [line for line in table if line["anls"] is not None]
    scores = []
    seen = set(examples.trained_on.tolist())
    held_out = [line for line in labelled if line["index"] not in seen]
    parts = {"all, without training images": held_out} if seen and held_out else {}
    parts["all, with training images" if seen else "all"] = labelled
    for field, lines in (parts | by_field(table)).items() if labelled else ():
        old = [line["before"] for line in lines]
        scores.append((field, len(lines), means(lines), means(old) if all(old) else None))
    groups: dict[int, Table] = defaultdict(list)
    for line in sorted(table, key=quality):
        groups[examples.groups[line["index"]]].append(
            line | {"where": Path(examples.where(line["index"])).name}
        )
    worst = sorted(groups.values(), key=lambda lines: fmean(map(quality, lines)))[:IMAGES_SHOWN]
    images = [(thumbnails(examples, lines[0]), lines[:50]) for lines in worst]
    shape = {
        "total": len(groups),
        "compared": bool(before),
        "labelled": any(line["answers"] for line in table),
    }
    return {"name": name, "scores": scores, "images": images, **shape}


def quality(line: dict[str, Any]) -> float:
    return (line["anls"] or 0) - line["error"]


def thumbnails(examples: Examples, line: dict[str, Any]) -> list[str]:
    if line["picture"]:
        return [line["picture"]]
    try:
        return [
            html.embedded(picture.open()) for picture in examples.example(line["index"]).images[:4]
        ]
    except BadRow:  # it has been damaged since it was scored; the answers are still worth showing
        return []


def chart(metrics: Table, title: str, keys: str) -> dict[str, Any]:
    series = defaultdict(list)
    for row in metrics:
        for key, value in row.items():
            if re.fullmatch(keys, key) and value is not None:
                series[key].append((row["step"], value))
    steps = max([1, *(row["step"] for row in metrics)])
    top = max(
        [
            1.0 if title == "Scores" else 1e-9,
            *(value for points in series.values() for _, value in points),
        ]
    )
    lines = [
        {
            "name": name,
            "colour": COLOURS[n % len(COLOURS)],
            "points": [
                (round(50 + 450 * x / steps, 1), round(220 - 190 * max(y, 0) / top, 1))
                for x, y in points[:: len(points) // 1000 + 1]
            ],
        }
        for n, (name, points) in enumerate(series.items())
    ]
    return {
        "title": title,
        "steps": steps,
        "lines": lines,
        "ticks": [(220 - 47.5 * n, f"{top * n / 4:.3g}") for n in range(5)],
    }
