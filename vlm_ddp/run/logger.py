"""What a run shows while it trains: the bar, and the rows of metrics.jsonl."""

import json
import logging
import math
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from vlm_ddp.inputs import MicroBatch
from vlm_ddp.parallel import Ranks
from vlm_ddp.run.folder import Run
from vlm_ddp.run.non_finite import NotFinite, NoUpdates
from vlm_ddp.run.trackers import Trackers
from vlm_ddp.scoring import Scores, report
from vlm_ddp.util import console, storage
from vlm_ddp.util.console import log

SCORE_LINES = 10  # about so many validations show on the terminal; train.log gets them all
# Steps without an update before a run gives up. In fp16, 16 of them take the loss scale down to 1.
PATIENCE = 20


@dataclass
class Step:
    """One step's numbers. They stay on the GPU until they are needed: reading them waits for it."""

    step: int
    epoch: int
    starts_epoch: bool
    indices: list[int]
    token_count: int
    sums: dict[str, Tensor]
    numbers: Mapping[str, Tensor | float]


class MetricsLogger:
    """Every rank has one and makes every call. Only the first rank's writes."""

    def __init__(
        self, run: Run, ranks: Ranks, score_names: Sequence[str], overflows_expected: bool
    ) -> None:
        self.run = run
        self.ranks = ranks
        self.overflows_expected = overflows_expected  # under fp16's loss scaling
        self.unread: list[Step] = []
        self.unread_stats: Counter[str] = Counter()
        self.unread_faults: dict[str, str] = {}
        self.first_fault = ""  # a row that was skipped
        self.overflows = 0  # in a row
        self.trackers = None
        if ranks.first:
            self.trackers = Trackers(
                run.args, run.folder, run.tracker_id, ranks.world_size, run.step, score_names
            )
        self.bar = console.progress(
            delay=0, total=run.total_steps, initial=run.step, unit="step", disable=not ranks.first
        )
        self.lines_shown = 0

        # Rates are of training alone, in this process: validation and saving are not on the clock.
        self.work: Counter[str] = Counter()
        self.started = time.perf_counter()
        self.paused_seconds = 0.0
        self.data_wait_seconds = 0.0
        self.at_last_row = (0, 0.0)  # examples, seconds

    def __enter__(self) -> "MetricsLogger":
        return self

    def __exit__(self, *_: object) -> None:
        self.trained_seconds = self.seconds()
        self.bar.close()
        if self.trackers:
            finished = self.run.step >= self.run.total_steps and not self.run.validation_due
            self.trackers.close(patience=120 if finished else 10)  # a stopped run has little time

    def seconds(self) -> float:
        return time.perf_counter() - self.started - self.paused_seconds

    def timed(self, steps: Iterable[list[MicroBatch]]) -> Iterator[list[MicroBatch]]:
        start = time.perf_counter()
        for batches in steps:
            self.data_wait_seconds += time.perf_counter() - start
            yield batches
            if len(self.unread) >= PATIENCE:  # whatever --log-steps is, a failure shows early
                self.read()
            start = time.perf_counter()

    @contextmanager
    def paused(self, status: str = "") -> Iterator[None]:
        """For validating and saving. It first raises if a step so far was not finite."""
        self.read()
        if status:
            self.bar.set_postfix_str(status, refresh=sys.stderr.isatty())
        start = time.perf_counter()
        yield
        self.paused_seconds += time.perf_counter() - start

    def is_finite(self, sums: dict[str, Tensor], grad_norm: Tensor | float) -> bool:
        """This waits for the GPU."""
        return math.isfinite(sums["loss"]) and (math.isfinite(grad_norm) or self.overflows_expected)

    def add(
        self,
        batches: list[MicroBatch],
        sums: dict[str, Tensor],
        token_count: int,
        numbers: Mapping[str, Tensor | float],
    ) -> None:
        """Each of `sums` is logged as train_NAME, divided by the count.

        `numbers` go as they are.
        """
        run = self.run
        indices = [index for batch in batches for index in batch.indices]
        step = Step(run.step + 1, run.epoch, run.offset == 0, indices, token_count, sums, numbers)
        self.unread.append(step)
        for batch in batches:
            self.unread_stats.update(batch.stats)
            self.unread_faults |= batch.faults
        self.bar.update()

    def read(self) -> None:
        """Bring the run's counts and its latest training metrics up to date."""
        if not self.unread:
            return
        run, copies = self.run, self.ranks.tensor_parallel  # so many ranks have the same tokens
        for stats, faults in self.ranks.gather((self.unread_stats, self.unread_faults)):
            run.stats.update(stats)
            self.work.update(stats)
            if faults and not self.first_fault:
                self.first_fault = ": ".join(next(iter(faults.items())))
                log.info(f"Skipped {self.first_fault}. From here on, skipped rows are counted.")
        for step in self.unread:
            if not self.is_finite(step.sums, step.numbers["grad_norm"]):
                raise NotFinite(step.step, step.epoch, step.indices)
            self.count_update(step)
            if step.starts_epoch:
                run.epoch_loss, run.epoch_tokens = 0.0, 0
            run.epoch_loss += step.sums["loss"].item() / copies
            run.epoch_tokens += step.token_count // copies
        self.work["steps"] += len(self.unread)

        last = self.unread[-1]
        count = max(last.token_count, 1)
        row = {f"train_{name}": value.item() / count for name, value in last.sums.items()}
        for name, number in last.numbers.items():
            row[name] = number.item() if isinstance(number, Tensor) else number
        row["epoch"] = run.epoch + run.offset / run.epoch_size
        if run.ends_epoch:
            row["epoch"] = run.epoch
            row["epoch_train_loss"] = run.epoch_loss / max(run.epoch_tokens, 1)
        if run.stats["skipped updates"]:
            row["skipped_updates"] = run.stats["skipped updates"]
        examples, seconds = self.at_last_row
        row["samples_per_second"] = (self.work["examples"] - examples) / (self.seconds() - seconds)
        run.row = row
        self.unread, self.unread_stats, self.unread_faults = [], Counter(), {}

    def count_update(self, step: Step) -> None:
        """A step whose gradient has overflowed, or is zero, teaches nothing."""
        run = self.run
        norm = float(step.numbers["grad_norm"])
        self.overflows = 0 if math.isfinite(norm) else self.overflows + 1
        if self.overflows or norm == 0:
            run.stats["skipped updates"] += 1
        if self.overflows >= PATIENCE:
            raise NoUpdates(self.overflows, overflowed=True, bad_row="")
        made_none = run.stats["skipped updates"] == step.step
        if made_none and step.step >= min(PATIENCE, run.total_steps):
            bad_row = "" if self.work["examples"] else self.first_fault
            raise NoUpdates(step.step, self.overflows > 0, bad_row)

    def write(self, scores: dict[str, Scores] | None = None) -> None:
        """A row for this step, with the scores of each validation set if it was validated."""
        self.read()
        run = self.run
        row = {"step": run.step} | run.row
        predictions = {}
        if scores:
            row |= run.scores
            predictions = {name: s.predictions for name, s in scores.items() if s.predictions}
            self.show(scores)
        if self.trackers:
            self.trackers.write(row, predictions)
            report.keep_predictions(run.folder, run.step, predictions)
        self.at_last_row = (self.work["examples"], self.seconds())
        latest = f"epoch {row['epoch']:.2f}, loss {row['train_loss']:.3f}" if run.step else ""
        if run.stats["skipped"]:
            latest += f", {run.stats['skipped']:,} rows skipped"
        if run.stats["skipped updates"]:
            latest += f", {run.stats['skipped updates']:,} updates skipped"
        self.bar.set_postfix_str(latest, refresh=sys.stderr.isatty())

    def show(self, scores: dict[str, Scores]) -> None:
        step, total = self.run.step, self.run.total_steps
        level = logging.DEBUG
        if step >= total or self.lines_shown <= SCORE_LINES * step / total:
            level = logging.INFO
            self.lines_shown = max(self.lines_shown, SCORE_LINES * step // total) + len(scores)
        for name, result in scores.items():
            log.log(level, f"step {step}, {name}: {result.describe()}")

    def write_benchmark(self, memory: dict[str, float]) -> None:
        """`--benchmark`. Each figure is the largest of any rank."""
        seconds = self.trained_seconds
        figures = {
            "steps": self.work["steps"],
            "seconds": seconds,
            "questions_per_second": self.work["examples"] / seconds,
            "tokens_per_second": self.work["tokens"] / seconds,
            "data_wait_seconds": self.data_wait_seconds,
            **memory,
        }
        by_rank = self.ranks.gather(figures)
        largest = {name: max(of_rank[name] for of_rank in by_rank) for name in figures}
        if self.ranks.first:
            storage.write_text(self.run.folder / "benchmark.json", json.dumps(largest, indent=1))
        words = [f"{name.replace('_', ' ')} {round(value, 2):,}" for name, value in largest.items()]
        log.info(", ".join(words))
