"""Metrics, and the pages and files that show results."""

from vlm_ddp.scoring.metrics import Line, Scores

__all__ = ["Line", "Scores"]
