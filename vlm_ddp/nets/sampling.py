"""Choosing the next token: the likeliest, or a draw that doesn't depend on the batch or the number of ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0

    def choose(self, logits: Tensor, seeds: Sequence[tuple[int, int]]) -> Tensor:
        """A token for each row of `logits`. A row's seed is its example's number and the place in the answer."""
        if not self.temperature:
            return logits.argmax(-1)
        chances, tokens = (
            (logits.float() / self.temperature).softmax(-1).sort(descending=True, stable=True)
        )
        reached = chances.cumsum(-1)
        kept = (chances * (reached - chances < self.top_p)).sum(-1, keepdim=True)
        draws = torch.tensor(
            [[np.random.default_rng(seed).random()] for seed in seeds], device=logits.device
        )
        places = torch.searchsorted(reached, draws.float() * kept).clamp(max=logits.shape[-1] - 1)
        return tokens.gather(-1, places)[:, 0]


GREEDY = Sampling()
