"""Starting ranks, what they tell each other, signals, and sharding."""

from vlm_ddp.parallel.ranks import Ranks

__all__ = ["Ranks"]
