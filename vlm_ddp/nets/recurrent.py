"""Layers that carry a state from token to token, in a packed row: Qwen3.5's and LFM2's.

No mask reaches them, so in one row a question would read the answers before it. Here such a layer
runs once for each segment of the tree, starting from the state that the segment's parent left.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MIXERS = ("linear_attn", "conv")  # their names within a layer
Forward = Callable[..., Tensor]


@dataclass
class State:
    """Stands in for a `Cache`. That one overwrites its tensors, which the backward pass needs."""

    conv: Tensor | None = None  # [sequences, channels, the last few tokens]
    recurrent: Tensor | None = None  # [sequences, ...]

    def update_conv_state(self, new: Tensor, *_: Any, conv_kernel_size: int, **__: Any) -> Tensor:
        inputs = new if self.conv is None else torch.cat([self.conv, new], dim=-1)
        last = inputs[..., -conv_kernel_size:]
        self.conv = F.pad(last, (conv_kernel_size - last.shape[-1], 0))
        return inputs

    def update_recurrent_state(self, new: Tensor, *_: Any, **__: Any) -> None:
        self.recurrent = new

    def get_recurrent_state(self, *_: Any, **__: Any) -> Tensor | None:
        return self.recurrent

    def get_conv_state(self, *_: Any, **__: Any) -> None:
        """None, so that the layer goes through `update_conv_state` instead of writing in place."""

    def get_recurrent_states_to_keep(self, *_: Any) -> int:
        return 0

    def select(self, rows: Tensor) -> "State":
        return State(
            *(None if part is None else part[rows] for part in (self.conv, self.recurrent))
        )

    @staticmethod
    def stack(states: list["State"]) -> "State":
        def joined(parts: list[Any]) -> Tensor | None:
            return None if parts[0] is None else torch.cat(parts)

        return State(joined([s.conv for s in states]), joined([s.recurrent for s in states]))


class Row(Protocol):
    def mix(self, mixer: nn.Module, forward: Forward, hidden: Tensor) -> Tensor: ...


def fork_states(layers: list[nn.Module]) -> None:
    """From now on, when a layer is given a `row`, that runs its mixer."""
    for layer in layers:
        for name in MIXERS:
            mixer = getattr(layer, name, None)
            if isinstance(mixer, nn.Module) and not hasattr(mixer, "rows"):
                mixer.rows = []  # type: ignore[assignment]
                mixer.forward = partial(mix, mixer, mixer.forward)
                layer.forward = partial(with_row, mixer, layer.forward)


def with_row(mixer: Any, forward: Forward, *args: Any, **kwargs: Any) -> Tensor:
    """Not every layer passes its arguments on to its mixer."""
    mixer.rows.append(kwargs.get("row"))
    try:
        return forward(*args, **kwargs)
    finally:
        mixer.rows.pop()


@torch.compiler.disable
def mix(mixer: Any, forward: Forward, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    row: Row | None = mixer.rows[-1]
    if row is None:
        return forward(hidden_states, *args, **kwargs)
    return row.mix(mixer, forward, hidden_states)
