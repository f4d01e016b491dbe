"""The `prefix` level: a packed row goes through the model's own `forward`. See packing.py."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlm_ddp.inputs import packing
from vlm_ddp.inputs.packing import Packed, Runs
from vlm_ddp.inputs.tokens import Tokens
from vlm_ddp.nets import image_features
from vlm_ddp.nets.sharing import recurrent
from vlm_ddp.nets.sharing.attention import Block, Rule
from vlm_ddp.nets.sharing.recurrent import Forward, State


@dataclass(eq=False)
class Tree:
    """Tells the attention and the recurrent layers about a packed row."""

    packed: Packed
    states: dict[nn.Module, State] | None = None  # for generation: where each prompt has ended

    @property
    def runs(self) -> Runs | None:
        return self.packed.runs

    def blocks(self, rule: Rule, is_causal: bool, window: int | None = None) -> list[Block]:
        packed, blocks, start = self.packed, [], 0
        for length, lead in zip(packed.blocks, packed.leads, strict=True):
            ends = packed.ends[start : start + length] - start
            depths = packed.depths[start : start + length]
            places = torch.arange(length, device=ends.device)
            if is_causal:
                blocks.append(Block(lead, packing.sees(places[lead:], ends)))
            else:
                ancestors = packing.sees(places, ends)
                # Ask the rule about two tokens as far apart as they would be in their own sequence.
                queries = (start + places)[:, None]
                keys = (queries - depths[:, None] + depths).clamp(max=len(packed.ids) - 1)
                blocks.append(Block(0, (ancestors | ancestors.T) & rule(queries, keys)))
            start += length
        return blocks

    def keys_for(self, module: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return key, value

    def token_counts(self) -> Tensor:
        """[1, tokens]: how many sequences each token is in."""
        places = torch.cat([torch.from_numpy(path) for path in self.packed.paths])
        return places.bincount(minlength=len(self.packed.ids))[None].to(self.packed.ids.device)

    @cached_property
    def schedule(self) -> recurrent.Schedule:
        return recurrent.Schedule(self.packed, needs_states=self.states is not None)

    def mix(self, mixer: nn.Module, forward: Forward, hidden: Tensor) -> Tensor:
        output, states = self.schedule.run(forward, hidden)
        if self.states is not None:
            self.states[mixer] = states
        return output


@dataclass(eq=False)
class Keys:
    key: Tensor  # [1, heads, tokens, width]
    value: Tensor
    readers: list[nn.Module]  # in Gemma 4, several layers read the same ones


@dataclass(eq=False)
class Keeping(Tree):
    """A row that keeps its keys and values, as a `Tree` keeps its `states`."""

    calls: list[Keys] = field(default_factory=list)  # for each call of attention, in their order

    def keys_for(self, module: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys = Keys(key, value, readers=[])
        for earlier in self.calls:
            if earlier.key is key and earlier.value is value:
                keys = earlier
        keys.readers.append(module)
        self.calls.append(keys)
        return key, value


def positions(net: PreTrainedModel, packed: Packed) -> Tensor:
    """[1, tokens], or [axes, 1, tokens] from the model's own function for each sequence."""
    if not hasattr(net.base_model, "get_rope_index"):
        return packed.depths[None]
    # Text counts on in the same way whatever it says. So of the sequences that are alike up to
    # their last image, the longest gives the positions of all.
    kinds = []
    for sequence in packed.sequences:
        images = tuple(image.key for image in sequence.images)
        kinds.append((sequence.ids[: sequence.prefix_length].tobytes(), images))

    row = None
    for members in recurrent.grouped(kinds):
        longest = max((packed.sequences[n] for n in members), key=lambda s: len(s.ids))
        alone = positions_alone(net, longest)
        if row is None:
            row = alone.new_zeros(*alone.shape[:-1], len(packed.ids))
        for n in members:
            row[..., packed.paths[n]] = alone[..., : len(packed.paths[n])]
    assert row is not None
    return row.to(packed.ids.device, non_blocking=True)


def positions_alone(net: PreTrainedModel, sequence: Tokens) -> Tensor:
    sizes = image_features.for_positions(net, sequence.images)
    ids = torch.from_numpy(sequence.ids)[None]
    types = torch.from_numpy(sequence.types)[None]
    of_tokens = {"mm_token_type_ids": types, "attention_mask": torch.ones_like(ids)}
    of_tokens = image_features.taken_by(net.base_model.get_rope_index, of_tokens)
    return net.base_model.get_rope_index(ids, **of_tokens, **sizes)[0]


def arguments(row: Tree, positions: Tensor) -> dict[str, Any]:
    """What the language model needs for a packed row, beside its ids and image features."""
    return {
        "row": row,
        "position_ids": positions,
        # Without a mask, the model would take each restart of positions for a new sequence.
        "attention_mask": torch.ones_like(row.packed.ids[None]),
    }
