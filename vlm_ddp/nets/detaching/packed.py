"""A packed row in two parts: its prefixes, and the rest, whose attention sees them too.

    row       [ image image ][ q1 a1 ][ q2 a2 ] [ image image ][ q3 a3 ]
    Reading   [ image image ]                   [ image image ]
    Rest                     [ q1 a1 ][ q2 a2 ]                [ q3 a3 ]

What `Reading` keeps of a prefix is an entry. Its tensors are named by their kind and the layers
that read them, as in "keys 3". In Gemma 4 several layers read the same ones: "keys 13 15 16".
"""

from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlm_ddp.inputs import ImageInput, micro_batch, packing
from vlm_ddp.inputs.packing import Packed, Runs
from vlm_ddp.inputs.tokens import Tokens
from vlm_ddp.nets.image_features import Features
from vlm_ddp.nets.sharing import attention
from vlm_ddp.nets.sharing.attention import Block, Rule
from vlm_ddp.nets.sharing.prefix import Keeping, Tree
from vlm_ddp.nets.sharing.recurrent import Forward, State


class Split:
    """A row's distinct `prefixes`, and a row of the `rest`, with a block for each prefix."""

    def __init__(self, row: Packed, images: list[ImageInput]) -> None:
        self.row = row
        self.prefixes: list[Tokens] = []
        self.prefix_of: list[int | None] = []  # for each sequence, the number of its prefix
        numbers: dict[Hashable, int] = {}
        rests = []
        for sequence in row.sequences:
            prefix, rest = sequence.split(sequence.before_question)
            rests.append(rest)
            if not prefix.images:
                self.prefix_of.append(None)
                continue
            identity = (prefix.ids.tobytes(), *(image.key for image in prefix.images))
            if identity not in numbers:
                numbers[identity] = len(self.prefixes)
                self.prefixes.append(prefix)
            self.prefix_of.append(numbers[identity])
        self.rest = row.rearrange(rests, images, pad_token=None, roots=self.prefix_of)

    def filler(self) -> Tokens:
        """For a row without any prefix: one token of text."""
        last = self.row.sequences[0]
        return Tokens(last.ids[-1:], np.zeros(1, np.int8), images=[])

    def length(self, prefix: int | None) -> int:
        return 0 if prefix is None else len(self.prefixes[prefix].ids)

    def places_in_row(self) -> Tensor:
        """[tokens of the rest]"""
        places = np.zeros(len(self.rest.ids), np.int64)
        for n, path in enumerate(self.rest.paths):
            places[path] = self.row.paths[n][self.length(self.prefix_of[n]) :]
        return torch.from_numpy(places)

    @cached_property
    def block_of(self) -> list[int]:
        """For each sequence."""
        return self.rest.block_of(np.array([path[0] for path in self.rest.paths])).tolist()

    @cached_property
    def prefix_of_blocks(self) -> list[int | None]:
        found: list[int | None] = [None] * len(self.rest.blocks)
        for block, prefix in zip(self.block_of, self.prefix_of, strict=True):
            found[block] = prefix
        return found

    def runs(self) -> Runs | None:
        """The queries are the rest's. Among the keys, each block's prefix stands before it."""
        lengths = [self.length(prefix) for prefix in self.prefix_of_blocks]
        shifts = np.cumsum(lengths)
        starts = np.cumsum([0, *self.rest.blocks])
        by_last_token = {int(path[-1]): n for n, path in enumerate(self.rest.paths)}
        key_paths = []
        for last in sorted(by_last_token):
            path = self.rest.paths[by_last_token[last]]
            block = self.block_of[by_last_token[last]]
            prefix_end = starts[block] + shifts[block]
            of_prefix = np.arange(prefix_end - lengths[block], prefix_end)
            key_paths.append(np.concatenate([of_prefix, path + shifts[block]]))
        runs = packing.runs_of(key_paths, len(self.rest.ids) + sum(lengths))
        if runs is None:
            return None
        query_starts = [0, *(last + 1 for last in sorted(by_last_token))]
        return runs._replace(query_starts=torch.tensor(query_starts, dtype=torch.int32))


class Reading(Keeping):
    """A row of prefixes."""

    def entries(self) -> list[Features]:
        assert self.states is not None
        entries = []
        for number, path in enumerate(self.packed.paths):
            tokens = slice(path[0], path[-1] + 1)
            entry: Features = {}
            for keys in dict.fromkeys(self.calls):
                layers = " ".join(str(reader.layer_idx) for reader in keys.readers)
                entry[f"keys {layers}"] = keys.key[:, :, tokens].to(keys.value.dtype)
                entry[f"values {layers}"] = keys.value[:, :, tokens]
            for mixer, state in self.states.items():
                for kind, tensor in vars(state).items():
                    if tensor is not None:
                        entry[f"{kind} {mixer.layer_idx}"] = tensor[number : number + 1]
            entries.append(entry)
        return entries


class Rest(Tree):
    """The row of all that follows the prefixes, which come as their `entries`."""

    def __init__(self, packed: Packed, split: Split, entries: list[Features]) -> None:
        super().__init__(packed)
        self.split = split
        self.constants: dict[tuple[str, int], list[Tensor]] = {}  # one for each prefix
        for entry in entries:
            for name, tensor in entry.items():
                kind, *layers = name.split()
                for layer in layers:
                    self.constants.setdefault((kind, int(layer)), []).append(tensor)

    @property
    def runs(self) -> Runs | None:
        return micro_batch.on_device(self.split.runs(), self.packed.ids.device)

    def blocks(self, rule: Rule, is_causal: bool, window: int | None = None) -> list[Block]:
        blocks = super().blocks(rule, is_causal, window)
        depths = self.packed.depths.split(self.packed.blocks)
        for n, prefix in enumerate(self.split.prefix_of_blocks):
            if prefix is None:
                continue
            # [tokens, the prefix's tokens]: how far apart they are in their own sequence
            length = self.split.length(prefix)
            distances = depths[n][:, None] + torch.arange(length, 0, -1, device=depths[n].device)
            sees_prefix = distances < (window or torch.inf)
            blocks[n] = Block(0, torch.cat([sees_prefix, attention.whole_mask(blocks[n])], dim=1))
        return blocks

    def keys_for(self, module: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if not self.constants:
            return key, value
        keys = self.after_prefixes(key.to(value.dtype), self.constants["keys", module.layer_idx])
        return keys, self.after_prefixes(value, self.constants["values", module.layer_idx])

    def after_prefixes(self, new: Tensor, of_prefixes: list[Tensor]) -> Tensor:
        pieces = []
        blocks = new.split(self.packed.blocks, dim=2)
        for prefix, block in zip(self.split.prefix_of_blocks, blocks, strict=True):
            if prefix is not None:
                pieces.append(of_prefixes[prefix])
            pieces.append(block)
        return torch.cat(pieces, dim=2)

    def mix(self, mixer: Any, forward: Forward, hidden: Tensor) -> Tensor:
        conv = self.of_sequences("conv", mixer.layer_idx)
        recurrent = self.of_sequences("recurrent", mixer.layer_idx)
        output, _ = self.schedule.run(forward, hidden, State(conv, recurrent))
        return output

    def of_sequences(self, kind: str, layer: int) -> Tensor | None:
        """[sequences, ...]: the state that each starts from. Without a prefix, that is zero."""
        states = self.constants.get((kind, layer))
        if not states:
            return None
        zero = torch.zeros_like(states[0])
        return torch.cat([zero if n is None else states[n] for n in self.split.prefix_of])
