"""What an answer is worth: a metric against the row's answers, or the user's own function."""

import json
import math
import numbers
import runpy
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlm_ddp.dataset import Example, Examples
from vlm_ddp.parallel import Ranks, stopping
from vlm_ddp.scoring import judging, metrics
from vlm_ddp.tasklib.candidates import Group
from vlm_ddp.util.errors import BadRow, UserError, first_line

METRICS: dict[str, Callable[[str, Example], float]] = {
    "anls": lambda text, example: metrics.anls(text, example.answers),
    "exact_match": lambda text, example: metrics.exact_match(text, example.answers),
    "field_f1": judging.field_f1,
}
HELP = (
    f"{', '.join(METRICS)}, or FILE.py:FUNCTION of (prediction, row) "
    "(default: field_f1 for records, else anls)"
)


def checked(name: str) -> str:
    """The `type` of --reward: a mistake in the name or the file shows before anything loads."""
    Reward(name)
    return name


def is_own(name: str | None) -> bool:
    return name is not None and name not in METRICS


class Reward:
    """This runs the user's file, so `name` must come from the flag and never from a checkpoint."""

    def __init__(self, name: str | None, skip_bad_rows: bool = False) -> None:
        self.name = name
        self.skip_bad_rows = skip_bad_rows
        self.function = load(name) if name and is_own(name) else None
        self.faults: dict[str, str] = {}  # of the last step: where, and why

    def __call__(self, prediction: str, examples: Examples, index: int) -> float | None:
        """None if the user's function fails. The run then saves and stops, as for any bad row."""
        try:
            return self.compute(prediction, examples, index)
        except BadRow as fault:
            self.faults[examples.where(index)] = str(fault)
            if not self.skip_bad_rows:
                stopping.request(f"{examples.where(index)}: {fault}")
            return None

    def of_groups(self, groups: list[Group], examples: Examples, ranks: Ranks) -> list[Group]:
        """Gives each candidate its reward. Returns the groups in which all have one."""
        self.faults = {}
        values = [[self(one.text, examples, one.index) for one in group] for group in groups]
        if ranks.tensor_parallel > 1:  # these ranks must train alike, whatever the function does
            values = ranks.gather(values)[ranks.data_rank]
        rewarded = []
        for group, of_group in zip(groups, values, strict=True):
            given = [value for value in of_group if value is not None]
            if len(given) == len(group):
                pairs = zip(group, given, strict=True)
                rewarded.append([replace(one, reward=value) for one, value in pairs])
        return rewarded

    def compute(self, prediction: str, examples: Examples, index: int) -> float:
        example = examples.example(index)
        if self.function is None:
            default = "field_f1" if judging.is_record(example) else "anls"
            return METRICS[self.name or default](prediction, example)
        row = row_of(examples, index)
        try:
            value = self.function(prediction, row)
        except (Exception, SystemExit) as error:
            *_, (frame, line) = traceback.walk_tb(error.__traceback__)
            raise BadRow(
                f"for the answer {prediction[:60]!r}, the reward {self.name} raised "
                f"{type(error).__name__}: {first_line(error)} "
                f"({Path(frame.f_code.co_filename).name}, line {line})"
            ) from None
        if getattr(value, "ndim", None) == 0:  # a scalar of NumPy or PyTorch
            value = value.item()
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise BadRow(
                f"for the answer {prediction[:60]!r}, the reward {self.name} returned "
                f"{repr(value)[:60]}, which is not a finite number"
            )
        return float(value)


def load(name: str) -> Callable[[str, dict[str, Any]], Any]:
    file, _, function = name.rpartition(":")
    if not file.endswith(".py"):
        raise UserError(f"--reward {name} is not {', '.join(METRICS)} or FILE.py:FUNCTION")
    if not Path(file).is_file():
        raise UserError(f"--reward {name}: there is no file {file}")
    folder = str(Path(file).resolve().parent)
    if folder not in sys.path:
        sys.path.append(folder)  # it may import the files beside it
    try:
        defined = runpy.run_path(file)
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise UserError(f"--reward {name}: running {file} raised {cause}") from None
    if not callable(defined.get(function)):
        raise UserError(f"--reward {name}: {file} has no function {function!r}")
    return defined[function]


def row_of(examples: Examples, index: int) -> dict[str, Any]:
    """The row's own columns. It may have any format and several questions, so it also gets the
    one that was asked, under the names that it doesn't use itself."""
    example = examples.example(index)
    asked = {
        "question": example.question,
        "answer": example.answers[0] if example.answers else None,
        "answers": list(example.answers),
        "field": example.field,
    }
    rows = examples.source(index).rows
    (row,) = rows.raw(rows.arrow.slice(int(examples.index["row"][index]), 1))
    return asked | (json.loads(row) if rows.json_lines else row)  # with numbers as numbers
