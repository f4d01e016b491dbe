"""Starting ranks, what they tell each other, signals, and sharding."""

from vlm_ddp.util.lazy import __lazy_modules__  # so that --help needn't wait for torch

from vlm_ddp.parallel.ranks import Ranks

__all__ = ["Ranks"]
