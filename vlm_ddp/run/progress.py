"""Where a run stands. With the weights and the optimizer's state, this is all that a resume needs."""

import math
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import torch

from vlm_ddp.inputs.micro_batch import Request, Share
from vlm_ddp.parallel.ranks import Totals
from vlm_ddp.run.non_finite import NotFinite


@dataclass
class Progress:
    global_batch: int
    step: int = 0  # optimizer steps done
    epoch: int = 0  # epochs done
    offset: int = 0  # examples done in the current epoch
    epoch_loss: float = 0.0  # summed over the epoch's...
    epoch_tokens: int = 0  # ...answer tokens so far
    skipped: int = 0
    shortened: int = 0
    real_positions: int = 0  # of the language model's...
    positions: int = 0  # ...token positions; the rest were padding
    by_stream: list[int] = field(
        default_factory=list
    )  # examples trained on from each source of a mixture
    row: dict[str, Any] | None = field(
        default_factory=lambda: {"step": 0}
    )  # metrics of this step, until written
    scores: dict[str, float] = field(default_factory=dict)  # this step's validation, if it had one
    merit: list[float] = field(
        default_factory=list
    )  # of those scores; the best checkpoint has the most
    scaler: dict[str, Any] = field(default_factory=dict)
    tracker_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    @property
    def ends_epoch(self) -> bool:
        return self.step > 0 and self.offset == 0

    def total_steps(self, epoch_size: int, epochs: int, max_steps: int | None) -> int:
        """Counted from here, since a resumed run may have another global batch."""
        this, whole = (
            math.ceil(size / self.global_batch) for size in (epoch_size - self.offset, epoch_size)
        )
        return max_steps or self.step + (
            this + whole * (epochs - self.epoch - 1) if self.epoch < epochs else 0
        )

    def advance(self, epoch_size: int, totals: Totals) -> None:
        self.skipped, self.shortened = (
            self.skipped + len(totals.bad_rows),
            self.shortened + totals.shortened,
        )
        self.real_positions += totals.real_positions
        self.positions += totals.positions
        self.by_stream = [
            sum(pair) for pair in zip_longest(self.by_stream, totals.by_stream, fillvalue=0)
        ]
        if self.offset == 0:
            self.epoch_loss, self.epoch_tokens = 0.0, 0
        self.step, self.offset, self.scores = self.step + 1, self.offset + self.global_batch, {}
        self.merit = []
        if self.offset >= epoch_size:
            self.epoch, self.offset = self.epoch + 1, 0

    def metrics(self, epoch_size: int) -> dict[str, float]:
        if self.ends_epoch:
            return {
                "epoch": self.epoch,
                "epoch_train_loss": self.epoch_loss / max(self.epoch_tokens, 1),
            }
        return {"epoch": self.epoch + self.offset / epoch_size}


class Losses:
    """Each step's loss and gradient norm stay on the device until they are needed: reading them waits for the GPU."""

    def __init__(self, progress: Progress, overflows_expected: bool) -> None:
        self.progress, self.overflows_expected = progress, overflows_expected
        self.unread: list[tuple[int, int, torch.Tensor, Request]] = []

    def add(
        self, summed_loss: torch.Tensor, norm: torch.Tensor, tokens: int, request: Request
    ) -> None:
        self.unread.append((self.progress.step, tokens, torch.stack([summed_loss, norm]), request))

    def is_sound(self, loss: float, norm: float) -> bool:
        return math.isfinite(loss) and (math.isfinite(norm) or self.overflows_expected)

    def read(self) -> dict[str, float | None]:
        """The newest step's values. This comes before every save, so a run that has gone wrong is never saved."""
        newest: dict[str, float | None] = {}
        for step, tokens, values, request in self.unread:
            loss, norm = values.tolist()
            if not self.is_sound(loss, norm):
                raise NotFinite(step, request)
            self.progress.epoch_loss += loss
            self.progress.epoch_tokens += tokens
            newest = {
                "train_loss": loss / max(tokens, 1),
                "grad_norm": norm if math.isfinite(norm) else None,
            }
        self.unread.clear()
        return newest


class Meter:
    """Rates of training alone: validation and saving are not on this clock."""

    def __init__(self) -> None:
        self.questions = self.tokens = self.steps = 0
        self.waiting = self.pauses = 0.0
        self.start, self.at_last_row = time.perf_counter(), (0, 0.0)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.start - self.pauses

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.pauses += time.perf_counter() - start

    def timed(self, loader: Iterable[Share]) -> Iterator[Share]:
        start = time.perf_counter()
        for share in loader:
            self.waiting += time.perf_counter() - start
            yield share
            start = time.perf_counter()

    def add(self, totals: Totals) -> None:
        self.questions += totals.questions
        self.tokens += totals.tokens
        self.steps += 1

    def recent_rate(self) -> float:
        (questions, seconds), self.at_last_row = self.at_last_row, (self.questions, self.seconds)
        return (self.questions - questions) / (self.at_last_row[1] - seconds)

    def summary(self) -> dict[str, float]:
        seconds = self.seconds
        return {
            "steps": self.steps,
            "seconds": seconds,
            "questions_per_second": self.questions / seconds,
            "tokens_per_second": self.tokens / seconds,
            "data_wait_seconds": self.waiting,
        }
