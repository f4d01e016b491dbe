"""Generating answers, token by token. This needs no process group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.modeling_outputs import BaseModelOutput

from vlm_ddp.inputs import MicroBatch
from vlm_ddp.inputs.packing import Packed
from vlm_ddp.nets import model_files, prefix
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
    assert batch.prompts is not None
    arguments = model.arguments(batch, batch.prompts, model.encode_images(batch))
    if not isinstance(batch.prompts, Packed):
        return generate_padded(model, batch, arguments, stop, sampling, synced=bool(any_rank))
    decoding = prefix.decoding(model.net, batch.prompts, arguments)
    hidden = next(decoding)
    answers: list[list[int]] = [[] for _ in batch.indices]
    open_answers = list(range(len(answers)))  # the answer in each row
    while True:
        seeds = [(batch.indices[n], len(answers[n])) for n in open_answers]
        tokens = sampling.choose(model.logits(hidden), seeds or [(0, 0)])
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
        hidden = decoding.send((kept, tokens[kept]))


def encoded_prompts(
    model: Backbone, batch: MicroBatch, arguments: dict[str, Any]
) -> dict[str, Any]:
    """An encoder-decoder's `generate` starts from its encoder's output, which the loss may have."""
    mask = arguments["attention_mask"]
    has_same_prompts = batch.inputs and batch.prompts and batch.inputs.ids.equal(batch.prompts.ids)
    if "encoded" in batch.computed and has_same_prompts:
        output = BaseModelOutput(batch.computed["encoded"])
    else:
        encoder = model.part("language").get_submodule("encoder")
        output = encoder(inputs_embeds=arguments["inputs_embeds"], attention_mask=mask)
    return {"encoder_outputs": output, "attention_mask": mask}


def generate_padded(
    model: Backbone,
    batch: MicroBatch,
    arguments: dict[str, Any],
    stop: set[int],
    sampling: Sampling,
    synced: bool,
) -> list[list[int]]:
    """The model's own `generate`. We choose each token, and say when each answer has ended."""
    indices, room = batch.indices or [0], batch.room or [1]  # a dummy has one row
    answers: list[list[int]] = [[] for _ in indices]
    if "inputs_embeds" in arguments and model.net.config.is_encoder_decoder:
        if synced:  # all ranks must run a sharded encoder, so none may skip it
            batch.computed.pop("encoded", None)
        arguments = encoded_prompts(model, batch, arguments)
    settings = model_files.greedy_decoding(model.net, max(room)).to_diff_dict()
    start = settings.pop("forced_bos_token_id", None)  # Florence-2's answers open with it
    if start is not None:
        opening = [settings["decoder_start_token_id"], start]
        arguments["decoder_input_ids"] = torch.tensor([opening] * len(indices), device=model.device)

    def is_open(n: int) -> bool:
        return not answers[n] or (answers[n][-1] not in stop and len(answers[n]) < room[n])

    def choose(ids: Tensor, logits: Tensor) -> Tensor:
        if start is not None:
            logits[ids[:, -1] == start, start] = -torch.inf  # the model can loop on it
        tokens = sampling.choose(
            logits, [(i, len(a)) for i, a in zip(indices, answers, strict=True)]
        )
        for n, token in enumerate(tokens.tolist()):
            if is_open(n):
                answers[n].append(token)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

    def ended(ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        return torch.tensor([not is_open(n) for n in range(len(answers))], device=ids.device)

    names = ("bos_token_id", "pad_token_id", "decoder_start_token_id")
    kept = {name: settings.get(name) for name in names}
    own_settings = model.net.generation_config  # whose beams and bans would fill in for ours
    model.net.generation_config = GenerationConfig(**kept, max_new_tokens=max(room) + 1)
    try:
        model.net.generate(
            **arguments, logits_processor=[choose], stopping_criteria=[ended], synced_gpus=synced
        )
    finally:
        model.net.generation_config = own_settings
    return answers[: len(batch.indices)]
