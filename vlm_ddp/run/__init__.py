"""A run's folder, its checkpoints, its logs, and publishing its model."""

from vlm_ddp.run.folder import Run
from vlm_ddp.run.logger import MetricsLogger

__all__ = ["MetricsLogger", "Run"]
