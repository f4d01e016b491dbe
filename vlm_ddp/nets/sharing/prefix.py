"""The `prefix` level: a packed row goes through the model's own `forward`. See packing.py."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from vlm_ddp.inputs import packing
from vlm_ddp.inputs.packing import Packed, Runs
from vlm_ddp.inputs.tokens import Tokens
from vlm_ddp.nets import image_features
from vlm_ddp.nets.sharing import recurrent
from vlm_ddp.nets.sharing.attention import Block, Rule
from vlm_ddp.nets.sharing.recurrent import Forward, State

# Yields the last hidden state of each open answer. Is sent (the rows that stay, their new tokens).
type Decoding = Generator[Tensor, tuple[Tensor, Tensor], None]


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
class NewTokens:
    """The same for one step of decoding, whose row has one token for each open answer."""

    ancestors: Tensor  # [open answers, keys]
    key_depths: Tensor  # [keys]
    depths: Tensor  # [open answers]
    states: dict[nn.Module, State] = field(default_factory=dict)
    runs = None  # copying the keys would cost more than these few queries do

    def blocks(self, rule: Rule, is_causal: bool, window: int | None = None) -> list[Block]:
        if is_causal:
            return [Block(0, self.ancestors)]
        return [Block(0, self.ancestors & rule(self.depths[:, None], self.key_depths))]

    def keys_for(self, module: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return key, value

    def mix(self, mixer: nn.Module, forward: Forward, hidden: Tensor) -> Tensor:
        return forward(hidden.transpose(0, 1), cache=self.states[mixer]).transpose(0, 1)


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


def new_cache(net: PreTrainedModel) -> Cache:
    """A window's layer must keep all keys: the last ones in the row are not the nearest."""
    cache = DynamicCache(config=net.config)
    for number, layer in enumerate(cache.layers):
        if getattr(layer, "is_sliding", False):
            cache.layers[number] = DynamicLayer()
    return cache


def decoding(
    language_model: Callable[..., Any], cache: Cache, prompts: Packed, given: dict[str, Any]
) -> Decoding:
    """New tokens join the same row, so all questions read one copy of their image's keys.

    `given` holds the language model's arguments for the prompts.
    """
    states: dict[nn.Module, State] = {}
    output = language_model(**given | {"row": Tree(prompts, states)}, cache=cache, use_cache=True)
    hidden = output.last_hidden_state[0, prompts.lasts]

    ancestors = packing.sees(prompts.lasts, prompts.ends)
    row = NewTokens(ancestors, prompts.depths, prompts.depths[prompts.lasts], states)
    position_ids = given["position_ids"][..., prompts.lasts]
    open_at_last_trim = len(hidden)
    while True:
        kept, tokens = yield hidden
        row.ancestors = row.ancestors[kept]
        row.states = {mixer: state.select(kept) for mixer, state in row.states.items()}
        if len(kept) <= open_at_last_trim // 2:
            open_at_last_trim = len(kept)
            drop_unread_keys(cache, row)
        row.depths = row.depths[kept] + 1
        row.key_depths = torch.cat([row.key_depths, row.depths])
        itself = torch.eye(len(kept), dtype=torch.bool, device=kept.device)
        row.ancestors = torch.cat([row.ancestors, itself], dim=1)
        position_ids = position_ids[..., kept] + 1
        output = language_model(
            input_ids=tokens[None],
            position_ids=position_ids,
            attention_mask=torch.ones_like(row.key_depths[None]),
            cache=cache,
            use_cache=True,
            row=row,
        )
        hidden = output.last_hidden_state[0]


def drop_unread_keys(cache: Cache, row: NewTokens) -> None:
    """A few long answers shouldn't keep reading past the images of all the others."""
    needed = row.ancestors.any(0).nonzero()[:, 0]
    row.ancestors = row.ancestors[:, needed]
    row.key_depths = row.key_depths[needed]
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            layer.keys = layer.keys[:, :, needed]
            layer.values = layer.values[:, :, needed]
