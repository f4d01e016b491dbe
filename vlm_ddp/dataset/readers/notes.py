"""What a reader returns, and its notes on what it left out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

NAMED = 10  # a longer list is cut, so that it doesn't fill the screen


class Contents(NamedTuple):
    table: pa.Table
    numbers: np.ndarray | None  # of each row, as an editor shows it
    notes: list[str]
    losses: Sequence[str] = ()  # where the file has data that the table lacks, and the way out


def listed(names: Sequence[object]) -> str:
    more = f" and {len(names) - NAMED:,} more" if len(names) > NAMED else ""
    return ", ".join(map(str, names[:NAMED])) + more


def left_out(place: object, noun: str, reason: str, names: Sequence[object]) -> list[str]:
    """One sentence for `Rows.notes`, or none if there are no names."""
    if not names:
        return []
    nouns = noun if len(names) == 1 else f"{noun}s"
    return [f"{place}: leaving out {len(names):,} {nouns} {reason}: {listed(names)}."]
