"""What the loader hands to the loop."""

import dataclasses
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
import torch

from vlm_ddp.inputs.packing import Padded, Row
from vlm_ddp.inputs.prompts import ImageInput


@dataclass
class Request:
    """What one rank loads for one step."""

    numbers: np.ndarray  # of the examples in the dataset
    again: np.ndarray  # for each, whether its images will be seen again
    epoch: int = 0

    def only(self, numbers: list[int]) -> "Request":
        return Request(np.array(numbers, np.int64), np.zeros(len(numbers), bool), self.epoch)


@dataclass
class MicroBatch:
    """One forward pass."""

    numbers: list[int]  # of its examples in the dataset; none in a pass of weight zero
    pages: list[ImageInput]  # each distinct image once
    inputs: Row | Padded | None  # for the loss
    prompts: Row | Padded | None  # for generation
    labels: Any = None  # a task's own tensor
    room: list[int] = field(
        default_factory=list
    )  # the most tokens that each prompt's answer may have

    def to(self, device: torch.device) -> "MicroBatch":
        """The pixels stay behind. They only move if the feature cache doesn't have their features."""
        text = dataclasses.replace(self, pages=[])
        moved = with_tensors(text, lambda tensor: tensor.to(device, non_blocking=True))
        return dataclasses.replace(moved, pages=self.pages)


@dataclass
class Share:
    """One rank's part of one optimizer step."""

    request: Request
    batches: list[MicroBatch] = field(default_factory=list)
    targets: int = 0  # what the loss is a mean over: answer tokens, unless the task says otherwise
    tokens: int = 0  # as if each question ran alone, so that rates compare with other trainers'
    shortened: int = 0
    by_stream: list[int] = field(default_factory=list)  # examples from each source of a mixture
    bad_rows: list[str] = field(default_factory=list)  # messages; these examples are in no batch
    fatal: bool = False  # a bad row that may not be skipped

    @property
    def questions(self) -> int:
        return sum(len(batch.numbers) for batch in self.batches)

    def positions(self) -> tuple[int, int]:
        """(real, all) token positions that the language model runs over. The difference is padding."""
        inputs = [batch.inputs for batch in self.batches if batch.inputs is not None]
        padded = [own for own in inputs if isinstance(own, Padded)]
        padding = sum(
            int((~own.real).sum()) + own.labels.numel() - len(own.targets) for own in padded
        )
        total = sum(own.ids.numel() for own in inputs) + sum(own.labels.numel() for own in padded)
        return total - padding, total

    def pin_memory(self) -> "Share":  # `DataLoader` calls this
        return with_tensors(self, torch.Tensor.pin_memory)

    def __reduce__(self) -> tuple[Any, ...]:
        """How a loader worker hands this over: in a file without a name, which lives in memory.

        Tensors would go through /dev/shm, which in a Docker container has 64 MB: less than one batch.
        """
        in_memory = sys.platform == "linux"
        with (
            open(os.memfd_create("batch"), "wb") if in_memory else tempfile.TemporaryFile() as file
        ):
            pickle.dump(vars(self), file, pickle.HIGHEST_PROTOCOL)
            file.flush()
            return receive, (DupFd(file.fileno()),)


def receive(descriptor: Any) -> Share:
    with open(descriptor.detach(), "rb") as file:
        file.seek(0)
        return Share(**pickle.load(file))


def with_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, list) and value and dataclasses.is_dataclass(value[0]):
        return [with_tensors(item, change) for item in value]
    if dataclasses.is_dataclass(value):
        kind: Any = type(value)
        return kind(**{name: with_tensors(item, change) for name, item in vars(value).items()})
    return value
