"""The gradient of `--prefix`, as its definition says it, with nothing packed or cached.

Both calls read whole sequences. In the second, each layer's keys and values at the prefix are
exchanged for those of the first. A recurrent layer goes on from the first call's state.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vlm_ddp.inputs.padding import Padded
from vlm_ddp.nets.sharing.recurrent import Forward, State


class Exchange:
    def __init__(self, inputs: Padded) -> None:
        self.real = inputs.real
        self.lengths = [sequence.before_question for sequence in inputs.sequences]
        places = torch.arange(inputs.ids.shape[1])
        is_prefix = places < torch.tensor(self.lengths)[:, None]  # the padding comes last
        self.is_prefix = is_prefix.to(inputs.ids.device, non_blocking=True)
        self.is_first_call = True
        self.kept: dict[nn.Module, Any] = {}

    def token_counts(self) -> Tensor:
        return (self.real & ~self.is_prefix).long()

    def keys_for(self, module: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if self.is_first_call:
            self.kept[module] = (key, value)
            return key, value
        first_key, first_value = self.kept[module]
        is_prefix = self.is_prefix[:, None, :, None]
        return torch.where(is_prefix, first_key, key), torch.where(is_prefix, first_value, value)

    def mix(self, mixer: nn.Module, forward: Forward, hidden: Tensor) -> Tensor:
        """Each call computes its own part of a sequence. Nothing reads the other, which is zero."""
        if self.is_first_call:
            self.kept[mixer] = [State() for _ in self.lengths]
        output = torch.zeros_like(hidden)
        for n, length in enumerate(self.lengths):
            state = self.kept[mixer][n]
            if not self.is_first_call:
                output[n, length:] = forward(hidden[n : n + 1, length:], cache=replace(state))[0]
            elif length:
                output[n, :length] = forward(hidden[n : n + 1, :length], cache=state)[0]
        return output
