"""Where a run stands.

With the weights and the optimizer's state, this is all that a resume needs.
"""

import uuid
from collections import Counter
from typing import Any

from vlm_ddp.util import checkpoint_format


class Progress:
    def __init__(self) -> None:
        self.global_batch = 0
        self.step = 0  # optimizer steps done
        self.epoch = 0  # epochs done
        self.offset = 0  # examples done in the current epoch
        self.validation_due = True  # this step's validation has yet to happen

        self.row: dict[str, Any] = {}  # the last step's training metrics
        self.epoch_loss = 0.0  # summed over the epoch's answer tokens so far
        self.epoch_tokens = 0
        self.stats: Counter[str] = Counter()  # of all micro-batches so far
        self.tracker_id = uuid.uuid4().hex[:12]  # wandb's name for the run
        self.scaler: dict[str, Any] = {}

        # The last validation.
        self.validated_step = -1
        self.scores: dict[str, float] = {}
        self.merit: list[float] = []  # the best checkpoint has the highest
        self.validation: str | None = None  # names what was measured, so that like is compared

    @property
    def ends_epoch(self) -> bool:
        return self.step > 0 and self.offset == 0

    def by_source(self, sources: int) -> list[int]:
        """Examples trained on from each source of a mixture."""
        return [self.stats[f"source {number}"] for number in range(sources)]

    def to_json(self) -> dict[str, Any]:
        """These keys are part of the checkpoint format."""
        validated = self.validated_step == self.step
        sources = [int(name.split()[1]) for name in self.stats if name.startswith("source ")]
        return {
            "global_batch": self.global_batch,
            "step": self.step,
            "epoch": self.epoch,
            "offset": self.offset,
            "epoch_loss": self.epoch_loss,
            "epoch_tokens": self.epoch_tokens,
            "skipped": self.stats["skipped"],
            "shortened": self.stats["shortened"],
            "skipped_updates": self.stats["skipped updates"],
            "real_positions": self.stats["real positions"],
            "positions": self.stats["positions"],
            "by_stream": self.by_source(max(sources, default=-1) + 1),
            "row": {"step": self.step} | self.row if self.validation_due else None,
            "scores": self.scores if validated else {},
            "merit": self.merit if validated else [],
            "validation": self.validation,
            "scaler": self.scaler,
            "tracker_id": self.tracker_id,
        }

    def load_json(self, saved: dict[str, Any]) -> None:
        self.global_batch = saved["global_batch"]
        self.step = saved["step"]
        self.epoch = saved["epoch"]
        self.offset = saved["offset"]
        self.validation_due = saved["row"] is not None
        self.row = saved["row"] or {}
        self.epoch_loss = saved["epoch_loss"]
        self.epoch_tokens = saved["epoch_tokens"]
        self.stats = Counter(skipped=saved["skipped"], shortened=saved["shortened"])
        self.stats["skipped updates"] = saved.get("skipped_updates", 0)  # since format 3
        self.stats["real positions"] = saved.get("real_positions", 0)
        self.stats["positions"] = saved.get("positions", 0)
        for number, count in enumerate(saved.get("by_stream", [])):
            self.stats[f"source {number}"] = count
        self.tracker_id = saved["tracker_id"]
        self.scaler = saved["scaler"]
        self.validated_step = self.step
        self.scores = saved["scores"]
        self.merit = checkpoint_format.merit(saved)
        self.validation = saved.get("validation")
