"""The names in a checkpoint, and finding one in a run's folder.

docs/checkpoints.md has the format.
"""

import json
import math
import os
import re
from itertools import takewhile
from pathlib import Path
from typing import Any

from vlm_ddp.util.checkpoint_info import Info
from vlm_ddp.util.errors import UserError, first_line

FORMAT = 3
INFO = "vlm_ddp.json"  # for whoever loads the model: the format, the prompt, the base model
STATE = "training.json"  # for a resume: the progress and the flags
OPTIMIZER = "optimizer"
KEPT_BASE = "base"  # in a run's folder: the checkpoint of another run that its adapters are for


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(f"can't read {path}: {first_line(error)}") from None


def read_info(folder: Path) -> Info:
    if not os.path.exists(folder / INFO):
        return Info()
    info = read_json(folder / INFO)
    if info.get("format", FORMAT) > FORMAT:
        raise UserError(
            f"{folder} has format {info['format']}, and this version reads up to {FORMAT}; "
            "upgrade vlm-ddp"
        )
    return Info.from_json(info)


def read_state(folder: Path) -> dict[str, Any]:
    read_info(folder)  # refuses a later format
    state: dict[str, Any] = read_json(folder / STATE)
    state["settings"].setdefault("prefix", "trained")  # formats 1 and 2 have no such flag
    return state


def listed(run: Path) -> list[tuple[Path, dict[str, Any]]]:
    """A run's checkpoints with their progress, oldest first."""
    found = []
    for path in run.glob(f"*/{STATE}"):
        if re.fullmatch(r"(step|epoch)_\d+", path.parent.name):
            found.append((path.parent, read_state(path.parent)["progress"]))

    def age(entry: tuple[Path, dict[str, Any]]) -> tuple[int, bool, bool]:
        folder, progress = entry
        validated = progress["row"] is None
        return progress["step"], validated, folder.name.startswith("epoch")

    return sorted(found, key=age)


def newest(run: Path) -> Path | None:
    found = listed(run)
    return found[-1][0] if found else None


def merit(progress: dict[str, Any]) -> list[float]:
    """How good a checkpoint's validation was; higher is better. Empty if it had none."""
    values = progress.get("merit")
    if values is None:
        # Format 1 has only the scores: the first set's losses, its main metric, and so on.
        scores = progress["scores"]
        names = list(takewhile(lambda name: not name.endswith("_val_count"), scores))
        values = [scores[name] for name in names if not name.endswith("loss")][:1]
        values += [-scores[name] for name in names if name.endswith("_val_loss")]
    return [-math.inf if math.isnan(value) else value for value in values]


def validated(run: Path) -> list[tuple[Path, dict[str, Any]]]:
    return [(folder, progress) for folder, progress in listed(run) if merit(progress)]


def best_on(
    validation: str | None, checkpoints: list[tuple[Path, dict[str, Any]]]
) -> tuple[Path, dict[str, Any]] | None:
    """Among those that were scored on the same examples by the same metric.

    The later wins a tie.
    """
    alike = [entry for entry in checkpoints if entry[1].get("validation") in (validation, None)]
    return max(reversed(alike), key=lambda entry: merit(entry[1]), default=None)


def best(run: Path) -> Path | None:
    """By the task's main metric on the first validation set. Without validation, the newest."""
    checkpoints = validated(run)
    winner = best_on(checkpoints[-1][1].get("validation"), checkpoints) if checkpoints else None
    return winner[0] if winner else newest(run)
