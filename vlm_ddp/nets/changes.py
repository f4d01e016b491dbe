"""Changes to a model that can be taken back, so that the check can run it with and without them.

They are made while a model is set up, and never while it serves a call.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


class Change:
    """One attribute of one object, such as a layer's `__class__`."""

    def __init__(self, target: Any, name: str, value: Any) -> None:
        self.target = target
        self.name = name
        self.before = getattr(target, name)
        self.after = value

    def turn(self, on: bool) -> None:
        old, new = (self.before, self.after) if on else (self.after, self.before)
        if getattr(self.target, self.name) == old:  # or someone has set it since, and that stays
            setattr(self.target, self.name, new)


@contextmanager
def made(changes: Iterable[Change]) -> Iterator[None]:
    changes = list(changes)
    for change in changes:
        change.turn(True)
    try:
        yield
    finally:
        for change in reversed(changes):
            change.turn(False)


@dataclass
class SpeedUp:
    """A faster way to compute the same. It is on once it has been made."""

    name: str
    changes: list[Change]
    spared: list[str] = field(default_factory=list)  # why it has stepped aside, for each layer
    is_on: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.turn(True)

    def turn(self, on: bool) -> None:
        self.is_on = on
        for change in self.changes:
            change.turn(on)
