"""What the loader hands to the loop."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from vlm_ddp.packing import Padded, Row
from vlm_ddp.prompts import Page


@dataclass
class Batch:
    """One forward pass."""

    numbers: list[int]  # of its examples in the dataset; none in a pass of weight zero
    pages: list[Page]  # each distinct image once
    inputs: Row | Padded | None  # for the loss
    prompts: Row | Padded | None  # for generation
    labels: Any = None  # a task's own tensor

    def to(self, device: torch.device) -> "Batch":
        return with_tensors(self, lambda tensor: tensor.to(device, non_blocking=True))


@dataclass
class Share:
    """One rank's part of one optimizer step."""

    batches: list[Batch] = field(default_factory=list)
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
        padding = sum(int((~own.real).sum()) + own.labels.numel() - len(own.targets) for own in padded)
        total = sum(own.ids.numel() for own in inputs) + sum(own.labels.numel() for own in padded)
        return total - padding, total

    def pin_memory(self) -> "Share":  # `DataLoader` calls this
        return with_tensors(self, torch.Tensor.pin_memory)


def with_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, list) and value and dataclasses.is_dataclass(value[0]):
        return [with_tensors(item, change) for item in value]
    if dataclasses.is_dataclass(value):
        kind: Any = type(value)
        return kind(**{name: with_tensors(item, change) for name, item in vars(value).items()})
    return value
