"""Generating answers, token by token. This needs no process group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vlm_ddp.inputs import MicroBatch
from vlm_ddp.nets.backbone import Backbone


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0

    def choose(self, logits: Tensor, seeds: Sequence[tuple[int, int]]) -> Tensor:
        """A token for each row. Its seed is (the example's index, the place in the answer), so a
        draw doesn't depend on the batch or on the number of ranks."""
        if not self.temperature:
            return logits.argmax(-1)
        probabilities = (logits.float() / self.temperature).softmax(-1)
        probabilities, tokens = probabilities.sort(descending=True, stable=True)
        cumulative = probabilities.cumsum(-1)
        in_nucleus = cumulative - probabilities < self.top_p
        nucleus_mass = (probabilities * in_nucleus).sum(-1, keepdim=True)
        uniform = [[np.random.default_rng(seed).random()] for seed in seeds]
        draws = torch.tensor(uniform, device=logits.device).float() * nucleus_mass
        places = torch.searchsorted(cumulative, draws).clamp(max=logits.shape[-1] - 1)
        return tokens.gather(-1, places)[:, 0]


GREEDY = Sampling()


@torch.no_grad()
def generate(
    model: Backbone,
    batch: MicroBatch,
    stop: set[int],
    sampling: Sampling = GREEDY,
    any_rank: Callable[[bool], bool] | None = None,
) -> list[list[int]]:
    """The ids of an answer for each prompt. An answer leaves the batch when it ends.

    A sharded model must be called equally often on all ranks. So with `any_rank`, a rank that is
    done goes on decoding one row, and discards it, for as long as any rank has an open answer.
    """
    decoding = model.family.decoding(batch.prompts, model.encode_images(batch))
    logits = next(decoding)
    answers: list[list[int]] = [[] for _ in batch.indices]
    open_answers = list(range(len(answers)))  # the answer in each row of the logits
    while True:
        seeds = [(batch.indices[n], len(answers[n])) for n in open_answers]
        tokens = sampling.choose(logits, seeds or [(0, 0)])
        open_rows = []
        for row, (n, token) in enumerate(zip(open_answers, tokens.tolist(), strict=False)):
            answers[n].append(token)
            if token not in stop and len(answers[n]) < batch.room[n]:
                open_rows.append(row)
        open_answers = [open_answers[row] for row in open_rows]

        goes_on = any_rank(bool(open_rows)) if any_rank else bool(open_rows)
        if not goes_on:
            return answers
        kept = torch.tensor(open_rows or [0], device=tokens.device)
        logits = decoding.send((kept, tokens[kept]))
