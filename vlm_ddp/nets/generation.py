"""Generating answers, token by token. This needs no process group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast

from vlm_ddp.inputs import MicroBatch
from vlm_ddp.inputs.packing import Packed
from vlm_ddp.nets import placing, views
from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.loading import model_files
from vlm_ddp.nets.sharing import attention
from vlm_ddp.nets.sharing.decoding import Decoding

READ_EVERY = 8  # tokens. Reading them from a GPU waits for it
type Seed = tuple[int, ...]
# (an answer's number in the batch, its ids so far) -> [vocabulary], true for what may come next
type Allowed = Callable[[int, list[int]], Tensor | None]


@dataclass
class Answer:
    ids: list[int] = field(default_factory=list)  # with the stop token, if it came
    logprobs: list[float] = field(default_factory=list)  # the model's own, of each of them


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0

    def choose(self, logits: Tensor, seeds: Sequence[Seed]) -> Tensor:
        """A token for each row. A draw depends on the row's seed alone, and so not on the batch
        or on the number of ranks."""
        if not self.temperature:
            return logits.argmax(-1)
        probabilities = (logits.float() / self.temperature).softmax(-1)
        probabilities, tokens = probabilities.sort(descending=True, stable=True)
        cumulative = probabilities.cumsum(-1)
        in_nucleus = cumulative - probabilities < self.top_p
        nucleus_mass = (probabilities * in_nucleus).sum(-1, keepdim=True)
        uniform = torch.tensor([[np.random.default_rng(seed).random()] for seed in seeds]).float()
        draws = uniform.to(logits.device, non_blocking=True) * nucleus_mass
        places = torch.searchsorted(cumulative, draws).clamp(max=logits.shape[-1] - 1)
        return tokens.gather(-1, places)[:, 0]


GREEDY = Sampling()


@dataclass
class Writing:
    """A batch's answers while they grow. New tokens stay on the device until `read`."""

    seeds: Sequence[Seed]
    room: list[int]
    stop: set[int]
    sampling: Sampling
    allowed: Allowed | None
    read_every: int
    is_interrupted: Callable[[], bool] = bool  # then every answer ends where it is

    def __post_init__(self) -> None:
        self.answers = [Answer() for _ in self.room]
        self.rows = list(range(len(self.room)))  # the answer in each row of the logits
        self.place = 0  # of the next token in its answer
        self.unread: list[Tensor] = []

    def is_open(self, n: int) -> bool:
        ids = self.answers[n].ids
        if not ids:
            return True
        return ids[-1] not in self.stop and len(ids) < self.room[n] and not self.is_interrupted()

    def choose(self, logits: Tensor) -> Tensor:
        logprobs = logits.float().log_softmax(-1)
        seeds = [(*self.seeds[n], self.place) for n in self.rows]
        tokens = self.sampling.choose(self.constrained(logits), seeds)
        chosen = logprobs.gather(-1, tokens[:, None])[:, 0]
        self.unread.append(torch.stack([tokens.float(), chosen]))  # ids are exact below 2**24
        self.place += 1
        # A row may go on past its end until the next read, but not past the model's positions.
        is_full = any(self.room[n] == self.place for n in self.rows)
        if len(self.unread) == self.read_every or is_full:
            self.read()
        return tokens

    def constrained(self, logits: Tensor) -> Tensor:
        if self.allowed is None:
            return logits
        keep = torch.ones(logits.shape, dtype=torch.bool)
        for row, n in enumerate(self.rows):
            mask = self.allowed(n, self.answers[n].ids) if self.is_open(n) else None
            if mask is not None:
                keep[row] = False
                keep[row, : len(mask)] = mask[: logits.shape[-1]]
        return logits.masked_fill(~keep.to(logits.device), -torch.inf)

    def read(self) -> None:
        for tokens, logprobs in torch.stack(self.unread).tolist():
            for n, token, logprob in zip(self.rows, tokens, logprobs, strict=True):
                if self.is_open(n):
                    self.answers[n].ids.append(int(token))
                    self.answers[n].logprobs.append(logprob)
        self.unread = []


@torch.no_grad()
def generate(
    model: Backbone,
    batch: MicroBatch,
    stop: set[int],
    sampling: Sampling = GREEDY,
    any_rank: Callable[[bool], bool] | None = None,
    allowed: Allowed | None = None,
    seeds: Sequence[Seed] | None = None,
    is_interrupted: Callable[[], bool] = bool,
) -> list[Answer]:
    """An answer for each prompt. `seeds` has one for each, by default its example's index.

    A sharded model must be called equally often on all ranks. So with `any_rank`, a rank that is
    done goes on decoding one row, and discards it, for as long as any rank has an open answer.
    """
    assert batch.prompts is not None
    seeds = seeds or [(index,) for index in batch.indices]
    needs_each_token = allowed is not None or any_rank is not None
    read_every = READ_EVERY if model.device.type == "cuda" and not needs_each_token else 1
    if batch.indices:
        writing = Writing(seeds, batch.room, stop, sampling, allowed, read_every, is_interrupted)
    else:  # a dummy has one row
        writing = Writing([(0,)], [1], stop, sampling, None, read_every)

    with sdpa_kernel(attention.WITHOUT_CUDNN):
        features = model.image_features(batch)
        prompts, arguments = placing.in_place(model, batch, batch.prompts, features)
        if isinstance(prompts, Packed):
            generate_packed(model, prompts, arguments, writing, any_rank or bool)
        else:
            generate_padded(model, arguments, writing, synced=any_rank is not None)
    return writing.answers[: len(batch.indices)]


def generate_packed(
    model: Backbone,
    prompts: Packed,
    arguments: dict[str, Any],
    writing: Writing,
    any_rank: Callable[[bool], bool],
) -> None:
    """An answer leaves the batch when it is seen to have ended."""
    with placing.only_for(model, prompts.lasts):
        decoding = Decoding(model.language_model, prompts, arguments)
    writing.rows = decoding.first_order.tolist()
    while True:
        tokens = writing.choose(model.head(decoding.hidden))
        open_rows = [row for row, n in enumerate(writing.rows) if writing.is_open(n)]
        if not any_rank(bool(open_rows)):
            return
        open_rows = open_rows or [0]
        writing.rows = [writing.rows[row] for row in open_rows]
        decoding.step(open_rows, tokens)


def encoded_prompts(model: Backbone, arguments: dict[str, Any], synced: bool) -> dict[str, Any]:
    """An encoder-decoder's `generate` starts from its encoder's output, which the loss may have."""
    mask = arguments["attention_mask"]
    embeddings, encoded = (model.memory or {}).get("encoder", (None, None))
    # All ranks must run a sharded encoder, so none may skip it.
    if synced or embeddings is None or not embeddings.equal(arguments["inputs_embeds"]):
        any_token = torch.zeros_like(mask[:, :1])
        output = model.language_model(**arguments, decoder_input_ids=any_token, use_cache=False)
        encoded = output.encoder_last_hidden_state
    return {"encoder_outputs": BaseModelOutput(encoded), "attention_mask": mask}


def in_steps(model: Backbone) -> PreTrainedModel:
    """A view of the library's model whose `forward` takes our steps, for its `generate` to call."""
    net = views.without_hooks(model.net)  # the head calls those

    @wraps(net.forward)
    def forward(**arguments: Any) -> CausalLMOutputWithPast:
        arguments.pop("logits_to_keep", None)
        output = model.language_model(**arguments)
        logits = model.head(output.last_hidden_state[:, -1])
        return CausalLMOutputWithPast(logits=logits[:, None], cache=output.cache)

    net.forward = forward
    net.generate = partial(GenerationMixin.generate, net)  # a model's own may skip `forward`
    return net


def generate_padded(
    model: Backbone, arguments: dict[str, Any], writing: Writing, synced: bool
) -> None:
    """The model's own `generate`. We choose each token, and say when each answer has ended."""
    longest = max(writing.room)
    has_encoder = model.net.config.is_encoder_decoder and model.level != "whole"
    # A dummy has no image, and so no embeddings. It must run the same sharded layers all the same.
    if has_encoder and ("inputs_embeds" in arguments or synced):
        arguments = encoded_prompts(model, arguments, synced)
    settings = model_files.greedy_decoding(model.net, longest).to_diff_dict()
    start = settings.pop("forced_bos_token_id", None)  # Florence-2's answers open with it
    if start is not None:
        opening = [[settings["decoder_start_token_id"], start]] * len(writing.rows)
        arguments["decoder_input_ids"] = torch.tensor(opening, device=model.device)
    writing.read_every = 1  # `generate` waits for the GPU at every token anyway

    def choose(ids: Tensor, logits: Tensor) -> Tensor:
        if start is not None:  # the model can loop on it
            logits[:, start].masked_fill_(ids[:, -1] == start, -torch.inf)
        tokens = writing.choose(logits)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

    def ended(ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        return torch.tensor([not writing.is_open(n) for n in writing.rows], device=ids.device)

    names = ("bos_token_id", "pad_token_id", "decoder_start_token_id")
    kept = {name: settings.get(name) for name in names}
    net = views.of(model.net) if model.level == "whole" else in_steps(model)
    # The beams and bans of its own settings would fill in for ours.
    net.generation_config = GenerationConfig(**kept, max_new_tokens=longest + 1)
    net.generate(
        **arguments, logits_processor=[choose], stopping_criteria=[ended], synced_gpus=synced
    )
