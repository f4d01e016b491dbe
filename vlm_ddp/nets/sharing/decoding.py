"""Generation at the `prefix` level. All questions read one copy of their image's keys.

Each step is a row with one token for each open answer. The keys and values stay in blocks, as the
prompts had them, so on a CPU a token's work doesn't grow with the other images of the batch. After
a block's keys, each of its answers has free places, so that a step copies nothing:

    keys    [ image q1 q2 | a1 a1 . . | a2 a2 . . ] [ image q3 | a3 a3 . . ]

When those are full, the keys are laid out anew, without the ones that no open answer reads.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vlm_ddp.inputs import packing
from vlm_ddp.inputs.packing import Packed
from vlm_ddp.nets.sharing.attention import Block, Rule
from vlm_ddp.nets.sharing.prefix import Keeping, Keys
from vlm_ddp.nets.sharing.recurrent import Forward
from vlm_ddp.util.errors import UserError

ROOM = 8  # free places for each answer
FEWEST_ANSWERS = 8  # of a block on a CPU. With fewer, a call of attention costs more than its work


class Decoding:
    """It is also the `row` that tells the attention and the recurrent layers about a step."""

    runs = None  # copying the keys would cost more than these few queries do

    def __init__(
        self, language_model: Callable[..., Any], prompts: Packed, arguments: dict[str, Any]
    ) -> None:
        """Reads the prompts, with the language model's `arguments` for them."""
        self.language_model = language_model
        self.device = prompts.ids.device
        row = Keeping(prompts, states={})
        output = language_model(**arguments | {"row": row}, use_cache=False)
        self.calls = row.calls
        self.keys_to_come: Iterator[Keys] = iter(())

        # For each open answer, in the order of the row.
        last_places = np.array([path[-1] for path in prompts.paths])
        self.first_order = np.argsort(last_places, kind="stable")  # their prompts' numbers
        order = self.on_device(self.first_order)
        lasts = prompts.lasts[order]
        self.hidden: Tensor = output.last_hidden_state[0, lasts]  # it predicts the next token
        self.position_ids = arguments["position_ids"][..., lasts]
        self.depths = prompts.depths[lasts]
        self.states = {mixer: state.select(order) for mixer, state in (row.states or {}).items()}
        self.block_of = prompts.block_of(last_places[self.first_order])
        self.sees = packing.sees(lasts, prompts.ends)  # [open answers, keys]
        self.places = lasts  # of its newest key

        self.key_depths = prompts.depths  # [keys]
        self.lengths = prompts.blocks  # in keys
        self.room = 0

    def on_device(self, numbers: np.ndarray | list[int]) -> Tensor:
        return torch.tensor(numbers).to(self.device, non_blocking=True)

    def step(self, open_rows: list[int], tokens: Tensor) -> None:
        """Go on with these rows of `hidden`. `tokens` has the one that was chosen for every row."""
        kept = self.on_device(open_rows)
        self.block_of = self.block_of[open_rows]
        self.sees = self.sees[kept]
        self.states = {mixer: state.select(kept) for mixer, state in self.states.items()}
        self.position_ids = self.position_ids[..., kept] + 1
        self.depths = self.depths[kept] + 1
        self.places = self.places[kept] + 1
        if not self.room:
            self.lay_out()
        self.room -= 1
        self.sees.scatter_(1, self.places[:, None], True)
        self.key_depths.index_copy_(0, self.places, self.depths)

        self.keys_to_come = iter(self.calls)
        output = self.language_model(
            input_ids=tokens[kept][None],
            position_ids=self.position_ids,
            attention_mask=torch.ones_like(self.key_depths[None]),  # the rule covers so many places
            use_cache=False,
            row=self,
        )
        self.hidden = output.last_hidden_state[0]

    def lay_out(self) -> None:
        is_read = self.sees.any(0).cpu().numpy()
        read_keys = np.flatnonzero(is_read)
        key_blocks = np.repeat(np.arange(len(self.lengths)), self.lengths)[read_keys]
        new_numbers = self.joined_blocks()
        key_blocks, self.block_of = new_numbers[key_blocks], new_numbers[self.block_of]

        sources: list[int] = []  # for each new place the old one, or -1 if it is free
        places = []
        self.lengths = []
        for block, answers in enumerate(np.bincount(self.block_of)):
            start = len(sources)
            sources += read_keys[key_blocks == block].tolist()
            for _ in range(answers):
                places.append(len(sources))
                sources += [-1] * ROOM
            self.lengths.append(len(sources) - start)
        self.places = self.on_device(places)
        self.room = ROOM

        is_used = self.on_device(sources) >= 0
        old_places = self.on_device(np.maximum(sources, 0))  # a free one gets any key, unseen
        self.sees = self.sees[:, old_places] & is_used
        self.key_depths = self.key_depths[old_places]
        for keys in set(self.calls):
            keys.key = keys.key.index_select(2, old_places).to(keys.value.dtype)
            keys.value = keys.value.index_select(2, old_places)

    def joined_blocks(self) -> np.ndarray:
        """Each block's new number. A GPU gets one block, since there the calls cost the most."""
        fewest = FEWEST_ANSWERS if self.device.type == "cpu" else len(self.block_of)
        numbers = []
        number = answers = 0
        for count in np.bincount(self.block_of, minlength=len(self.lengths)).tolist():
            if count and answers >= fewest:
                number += 1
                answers = 0
            answers += count
            numbers.append(number)
        return np.array(numbers)

    # What the layers ask of a row.

    def blocks(self, rule: Rule, is_causal: bool, window: int | None = None) -> list[Block]:
        sees = self.sees
        if not is_causal:
            sees = sees & rule(self.depths[:, None], self.key_depths)
        answers = np.bincount(self.block_of, minlength=len(self.lengths)).tolist()
        by_block = enumerate(sees.split(answers))
        return [Block(0, rows.split(self.lengths, dim=1)[n]) for n, rows in by_block]

    def keys_for(self, module: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys = next(self.keys_to_come, None)
        if keys is None or module not in keys.readers:
            raise UserError(
                "this model calls other attention layers for a new token than for its prompt. "
                "Pass --sharing features"
            )
        keys.key.index_copy_(2, self.places, key.to(keys.key.dtype))
        keys.value.index_copy_(2, self.places, value)
        return keys.key, keys.value

    def mix(self, mixer: nn.Module, forward: Forward, hidden: Tensor) -> Tensor:
        return forward(hidden.transpose(0, 1), cache=self.states[mixer]).transpose(0, 1)
