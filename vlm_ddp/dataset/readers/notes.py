"""Name what was left out, without filling the screen."""

from collections.abc import Sequence

NAMED = 10


def listed(names: Sequence[object]) -> str:
    more = f" and {len(names) - NAMED:,} more" if len(names) > NAMED else ""
    return ", ".join(map(str, names[:NAMED])) + more


def left_out(place: object, noun: str, reason: str, names: Sequence[object]) -> list[str]:
    """One sentence for `Rows.notes`, or none if there are no names."""
    if not names:
        return []
    nouns = noun if len(names) == 1 else f"{noun}s"
    return [f"{place}: leaving out {len(names):,} {nouns} {reason}: {listed(names)}."]
