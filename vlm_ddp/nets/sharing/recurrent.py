"""Layers that carry a state from token to token, in a packed row: Qwen3.5's and LFM2's.

No mask reaches them, so in one row a question would read the answers before it. Here such a layer
runs over the trunk that an image's sequences share, and then over the rest of each sequence, which
starts from the state that its trunk left. Pieces of a like length run as one batch.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlm_ddp.inputs.packing import Packed, common_length

MIXERS = ("linear_attn", "conv")  # their names within a layer
TRUNK_STEP = 16  # tokens. Trunks end at a multiple of it, so that more of them are equally long
REST_STEP = 64  # rests whose lengths differ by less are padded to one length
LONG_CHUNK = 256  # tokens
type Forward = Callable[..., Tensor]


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
            return torch.cat(parts) if parts and parts[0] is not None else None

        return State(joined([s.conv for s in states]), joined([s.recurrent for s in states]))


class Schedule:
    """Which pieces of a packed row run together. It is made once, for all layers."""

    def __init__(self, packed: Packed, needs_states: bool) -> None:
        """Padding spoils the state at a sequence's end, so with `needs_states` there is none."""
        self.device, self.needs_states = packed.ids.device, needs_states
        paths = packed.paths
        trees = grouped([int(path[0]) for path in paths])
        trunks = [trunk_of([paths[n] for n in members]) for members in trees]
        self.source = np.zeros(len(packed.ids), np.int64)  # of each token, among all outputs
        self.outputs = 0

        self.trunks = []  # for each batch, the places and a sequence of each trunk
        starts = np.zeros(len(paths), np.int64)  # of each sequence's rest
        trunk_rows = np.zeros(len(paths), np.int64)  # each sequence's trunk, among all their states
        rows = itertools.count()
        for batch in grouped([len(trunk) for trunk in trunks]):
            if len(trunks[batch[0]]):
                members = self.on_device(np.array([trees[tree][0] for tree in batch]))
                self.trunks.append((self.add([trunks[tree] for tree in batch]), members))
                for tree in batch:
                    starts[trees[tree]] = len(trunks[tree])
                    trunk_rows[trees[tree]] = next(rows)

        rests = [path[start:] for path, start in zip(paths, starts, strict=True)]
        step = 1 if needs_states else REST_STEP
        kinds = [(start > 0, len(rest) // step) for start, rest in zip(starts, rests, strict=True)]
        self.rests = []  # for each batch, the places, the sequences, and the rows of their trunks
        for batch in grouped(kinds):
            parents = self.on_device(trunk_rows[batch]) if starts[batch[0]] else None
            members = self.on_device(np.array(batch))
            self.rests.append((self.add([rests[n] for n in batch]), members, parents))
        self.in_row_order = self.on_device(self.source)
        self.in_sequence_order = self.on_device(np.argsort(np.concatenate(grouped(kinds))))

    def add(self, pieces: list[np.ndarray]) -> Tensor:
        """[pieces, the longest]: their places in the row. Padding comes last, so it is not seen."""
        places = np.zeros((len(pieces), max(map(len, pieces))), np.int64)
        for row, piece in zip(places, pieces, strict=True):
            row[: len(piece)] = piece
            self.source[piece] = self.outputs + np.arange(len(piece))
            self.outputs += len(row)
        return self.on_device(places)

    def on_device(self, numbers: np.ndarray) -> Tensor:
        return torch.from_numpy(numbers).to(self.device, non_blocking=True)

    def run(
        self, forward: Forward, hidden: Tensor, start: State | None = None
    ) -> tuple[Tensor, State]:
        """The row's output, and with `needs_states` the state at the end of each sequence.

        `start` has the state at the beginning of each sequence, if something came before it.
        """
        start = start or State()
        outputs = []

        def run_batch(places: Tensor, state: State) -> State:
            batch = hidden.squeeze(0).index_select(0, places.flatten()).unflatten(0, places.shape)
            outputs.append(forward(batch, cache=state).flatten(0, 1))
            return state

        after_trunks = State.stack(
            [run_batch(places, start.select(members)) for places, members in self.trunks]
        )
        ends = []
        for places, members, parents in self.rests:
            state = start.select(members) if parents is None else after_trunks.select(parents)
            ends.append(run_batch(places, state))
        states = State.stack(ends).select(self.in_sequence_order) if self.needs_states else State()
        return torch.cat(outputs).index_select(0, self.in_row_order)[None], states


def in_long_chunks(forward: Forward, hidden: Tensor, cache: State) -> Tensor:
    """PyTorch's delta rule loops over chunks of 64 tokens, and launches 35 kernels for each."""
    if hidden.shape[1] < LONG_CHUNK:
        return forward(hidden, cache=cache)
    return forward(hidden, cache=cache, chunk_size=LONG_CHUNK)


@cache
def loops_in_python(kind: type) -> bool:
    """With flash-linear-attention installed, `transformers` has a kernel for it."""
    return kind.__name__.endswith("GatedDeltaNet") and not find_spec("fla")


def grouped(kinds: Sequence[Hashable]) -> list[list[int]]:
    """The numbers of the items of each kind."""
    groups: dict[Hashable, list[int]] = {}
    for number, kind in enumerate(kinds):
        groups.setdefault(kind, []).append(number)
    return list(groups.values())


def trunk_of(paths: list[np.ndarray]) -> np.ndarray:
    """Places that all of a tree's sequences begin with.

    Each keeps two tokens for its rest. For a single one, `transformers` would take the kernel for
    decoding, which in flash-linear-attention has no backward pass.
    """
    if len(paths) == 1:
        return paths[0][:0]
    shared = min(common_length(paths[0], path[:-2]) for path in paths)
    return paths[0][: shared - shared % TRUNK_STEP]


class Row(Protocol):
    def mix(self, mixer: nn.Module, forward: Forward, hidden: Tensor) -> Tensor: ...


ROW_OF_THIS_LAYER: ContextVar[Row | None] = ContextVar("row", default=None)  # for each thread


def mixers(layer: nn.Module) -> list[nn.Module]:
    return [module for name, module in layer.named_children() if name in MIXERS]


def fork_states(layers: list[nn.Module]) -> None:
    """From now on, when a layer is given a `row`, that runs its mixer."""
    for layer in layers:
        for mixer in mixers(layer):
            if not hasattr(mixer, "takes_rows"):
                mixer.takes_rows = True  # type: ignore[assignment]
                layer.forward = partial(with_row, layer.forward)
            if getattr(mixer.forward, "func", None) is not mix:
                mixer.forward = partial(mix, mixer, mixer.forward)


def with_row(forward: Forward, *args: Any, **kwargs: Any) -> Tensor:
    """Not every layer passes its arguments on to its mixer."""
    earlier = ROW_OF_THIS_LAYER.set(kwargs.get("row"))
    try:
        return forward(*args, **kwargs)
    finally:
        ROW_OF_THIS_LAYER.reset(earlier)


def mix(mixer: Any, forward: Forward, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    row = ROW_OF_THIS_LAYER.get()
    if row is None:
        return forward(hidden_states, *args, **kwargs)
    if hidden_states.is_cuda and loops_in_python(type(mixer)):  # type: ignore[arg-type]
        forward = partial(in_long_chunks, forward)
    return row.mix(mixer, forward, hidden_states)
