"""What a run keeps of its validations: which was the best, and how to calibrate the confidence."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlm_ddp.dataset import Examples
from vlm_ddp.run.progress import Progress
from vlm_ddp.scoring import Scores, confidence
from vlm_ddp.util import checkpoint_format


@dataclass
class Validations:
    earlier: list[tuple[Path, dict[str, Any]]] = field(default_factory=list)  # with their progress
    calibration: confidence.Calibration | None = None  # from the last one

    def record(
        self, progress: Progress, folder: Path, scores: dict[str, Scores], sets: dict[str, Examples]
    ) -> None:
        """The first set decides which checkpoint is the best, and calibrates the confidence."""
        progress.validated_step = progress.step
        progress.scores = {}
        progress.merit = []
        if not scores:
            return
        first_name, first = next(iter(scores.items()))
        self.calibration = confidence.fit(first.held_out())
        for name, result in scores.items():
            result.calibrate(self.calibration)
            for key, value in result.numbers().items():
                progress.scores[f"{name}_val_{key}"] = value
        if progress.step == 0:
            return
        progress.merit = first.merit()
        progress.validation = f"{first.main()} on {sets[first_name].identity()}"
        entry = {"step": progress.step, "merit": progress.merit, "validation": progress.validation}
        self.earlier.append((folder, entry))

    def best_step(self, validation: str | None) -> int:
        """Among those that measured the same as `validation`. It is 0 before the first."""
        best = checkpoint_format.best_on(validation, self.earlier)
        return best[1]["step"] if best else 0
