"""What `evaluate.py` prints and writes. Nothing in its folder is ever overwritten."""

import datetime
import json
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vlm_ddp.scoring import confidence, metrics, report, totals
from vlm_ddp.scoring.metrics import Line
from vlm_ddp.scoring.scores import Scores
from vlm_ddp.util import storage
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import UserError


def folder(output: str | None) -> Path:
    """Checked before the work. A run's folder has a report already, so results go below it."""
    path = Path(output or "evaluation")
    if (path / "starts.jsonl").exists():
        path = path / "evaluation"
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UserError(f"can't write to --output {path}: {error.strerror}") from None
    return path


def show(scores: Scores) -> None:
    """The answers about one document."""
    lines = scores.predictions
    for line in lines:
        print(line["prediction"] if len(lines) == 1 else f"{line['question']} {line['prediction']}")
    if any(scores.mishaps().values()):
        print(scores.describe(), file=sys.stderr)


def write(
    folder: Path, model: str, source: str, scores: Scores, score_names: Sequence[str]
) -> list[str]:
    """Returns the names of the files."""
    numbers = json.dumps(summary(scores, score_names), indent=1, ensure_ascii=False)
    storage.write_text(folder / "metrics.json", numbers)
    report.save_predictions(folder / "predictions.jsonl", scores.predictions)
    report.write_for_evaluation(folder / "report.html", model, source, scores, score_names)
    return ["metrics.json", "predictions.jsonl", "report.html"]


def summary(scores: Scores, score_names: Sequence[str]) -> dict[str, Any]:
    """The content of metrics.json."""
    lines = scores.predictions
    found: dict[str, Any] = scores.numbers() | totals.mistakes(lines) | scores.mishaps()
    for name in score_names:
        found.setdefault(name, None)
    found["main_metric"] = scores.main() if scores.metrics else None
    found["bad_rows"] = scores.faults
    found["intervals"] = scores.intervals()
    found["thresholds"] = confidence.thresholds(scores.held_out())
    found["calibration_error"] = confidence.calibration_error(scores.held_out())
    found["fields"] = totals.by_field(lines)
    for field, group in metrics.by_field(lines, score_names).items():
        means = metrics.means(group, score_names) | {"count": len(group)}
        found["fields"].setdefault(field, {}).update(means)
    return found


def write_submission(path: Path, lines: list[Line]) -> None:
    """What the DocVQA challenge takes."""
    entries = [{"questionId": line["questionId"], "answer": line["prediction"]} for line in lines]
    storage.write_text(path, json.dumps(entries))


@contextmanager
def writing(output: Path, replaceable: Collection[str] = ()) -> Iterator[Path]:
    """Yield a place to write files. They then move into `output`, and their namesakes aside."""
    draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=output))
    try:
        yield draft
        names = sorted(file.name for file in draft.iterdir())
        taken = [name for name in names if (output / name).exists() and name not in replaceable]
        if taken:
            aside = output / f"earlier-{datetime.datetime.now():%Y%m%d-%H%M%S-%f}"
            aside.mkdir()
            for name in taken:
                (output / name).rename(aside / name)
            log.info(f"Moved the earlier {', '.join(taken)} to {aside}.")
        for name in names:
            (draft / name).replace(output / name)
    finally:
        storage.discard(draft)
