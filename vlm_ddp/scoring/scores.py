"""The scores of one set of examples."""

import math
from collections import Counter
from dataclasses import dataclass, field

from vlm_ddp.dataset import Examples
from vlm_ddp.scoring import confidence, totals
from vlm_ddp.scoring.metrics import Line, title

MISHAPS = {
    "cut_off": "answers cut off",
    "shortened": "prompts shortened",
    "skipped": "bad rows skipped",
    "trained_on": "on training images",
    "unlabelled": "without an answer to score by",
}


@dataclass
class Scores:
    """Of one set of examples, over all ranks."""

    metrics: dict[str, float]  # the mean losses, and what the task makes of the predictions
    main_metric: str  # if empty, the one that suits the data
    higher_is_better: bool
    predictions: list[Line]
    counts: Counter[str]  # the micro-batches' statistics
    examples: Examples
    faults: dict[str, str] = field(default_factory=dict)  # the rows left out: where, and why

    def __post_init__(self) -> None:
        for source in self.examples.sources:
            self.faults = source.faults | self.faults
        if not self.main_metric:
            self.main_metric = totals.suited_metric(self.predictions)
            self.higher_is_better = self.main_metric not in totals.LOWER_IS_BETTER

    def held_out(self) -> list[Line]:
        """The predictions about images that the model has not trained on."""
        seen = set(self.examples.trained_on.tolist())
        return [line for line in self.predictions if line["index"] not in seen]

    def calibrate(self, calibration: confidence.Calibration | None) -> None:
        """Replace the confidences, and the metrics that follow from them."""
        confidence.assign(self.predictions, calibration)
        for prefix, lines in (("", self.predictions), ("held_out_", self.held_out())):
            for name, value in confidence.metrics(lines).items():
                if prefix + name in self.metrics:
                    self.metrics[prefix + name] = value

    def intervals(self) -> dict[str, list[float]]:
        """The 95% interval of each metric that has one."""
        found = totals.intervals(self.predictions)
        if len(self.examples.trained_on):
            held_out = totals.intervals(self.held_out())
            found |= {f"held_out_{name}": interval for name, interval in held_out.items()}
        return {name: found[name] for name in self.metrics if name in found}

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
        interval = self.intervals().get(self.main())
        parts = []
        for name, value in self.metrics.items():
            parts.append(f"{title(name)} {value:.3f}")
            if interval and name == self.main():
                parts[-1] += f" ({interval[0]:.2f} to {interval[1]:.2f})"
        parts.append(f"{self.counts['examples']:,} examples")
        parts += [f"{count:,} {MISHAPS[name]}" for name, count in self.mishaps().items() if count]
        return ", ".join(parts)
