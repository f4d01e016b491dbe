"""Sample several answers to each question, as sequences to train on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from statistics import fmean, stdev
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from vlm_ddp.dataset import Examples
from vlm_ddp.inputs import Encoded, MicroBatch, PromptEncoder, micro_batch
from vlm_ddp.inputs.micro_batch import chunked
from vlm_ddp.inputs.tokens import ANSWER
from vlm_ddp.nets import Backbone, generation
from vlm_ddp.nets.loading import model_files
from vlm_ddp.parallel import Ranks
from vlm_ddp.run import Run
from vlm_ddp.scoring import Line, report


class Collator(Protocol):
    def fits(self, chunk: list[Encoded]) -> bool: ...

    def collate(self, chunk: list[Encoded]) -> MicroBatch: ...


@dataclass
class Candidate:
    index: int  # of its question
    text: str
    encoded: Encoded  # one sequence: the prompt and this answer
    sampled: list[bool]  # for each answer token; false for one that the model must start with
    finite: bool  # its log-probability
    reward: float = 0.0
    advantage: float = 0.0


type Group = list[Candidate]  # the answers to one question


@dataclass
class Credit:
    """The `extra` of a micro-batch of candidates."""

    advantages: Tensor  # [answer tokens]
    sampled: Tensor  # [answer tokens]
    reference: Tensor | None = None  # [answer tokens], the starting model's log-probabilities


@dataclass(frozen=True)
class SamplingWithout(generation.Sampling):
    banned: Tensor | None = None  # ids

    def choose(self, logits: Tensor, seeds: Sequence[generation.Seed]) -> Tensor:
        assert self.banned is not None
        return super().choose(logits.index_fill(-1, self.banned, -torch.inf), seeds)


@dataclass
class Sampler:
    model: Backbone
    encoder: PromptEncoder
    ranks: Ranks
    count: int  # candidates for each question
    sampling: generation.Sampling

    def __post_init__(self) -> None:
        # A sampled <image> would ask the training pass for features that don't exist.
        config = self.model.net.config
        marks = {getattr(config, f"{kind}_token_id", None) for kind in ("video", "audio")}
        vocabulary = range(config.get_text_config(decoder=True).vocab_size)
        banned = (self.encoder.control | marks) - self.encoder.stop
        ids = [token for token in banned if token is not None and token in vocabulary]
        on_device = torch.tensor(ids, dtype=torch.long, device=self.ranks.device)
        self.sampling = SamplingWithout(self.sampling.temperature, self.sampling.top_p, on_device)
        start = model_files.greedy_decoding(self.model.net, 1).forced_bos_token_id
        self.opening = [] if start is None else [start]  # Florence-2's answers have one

    def sample(
        self, questions: Sequence[Encoded], limit: int, seed: generation.Seed
    ) -> list[Group]:
        """A group for each question. At the level `prefix`, all read one copy of their image."""
        model, ranks = self.model, self.ranks
        repeated = [question for question in questions for _ in range(self.count)]
        # Without the candidate's number, a group would be the same answer `count` times.
        seeds = [(*seed, one.index, number) for one in questions for number in range(self.count)]

        def write(model: Backbone, batch: MicroBatch) -> list[generation.Answer]:
            any_rank = ranks.any if ranks.sharded else None
            stop = self.encoder.stop
            return generation.generate(model, batch, stop, self.sampling, any_rank, seeds=seeds)

        batch = micro_batch.assemble(self.encoder, model.level, repeated, False, limit)
        with torch.no_grad(), ranks.autocast():
            answers = model(batch.to(ranks.device), write)
        made = list(map(self.candidate, repeated, answers))
        return [list(group) for group in batched(made, self.count)]

    def candidate(self, question: Encoded, answer: generation.Answer) -> Candidate:
        """It keeps the very ids that were drawn. Its text could be tokenized into other ones."""
        prompt = question.prompt
        assert prompt is not None
        answer_ids = self.opening + answer.ids
        ids = np.append(prompt.ids, answer_ids)
        kinds = np.append(prompt.kinds, np.full(len(answer_ids), ANSWER, prompt.kinds.dtype))
        encoded = Encoded(question.index, [replace(prompt, ids=ids, kinds=kinds)])
        sampled = [False] * len(self.opening) + [True] * len(answer.ids)
        finite = math.isfinite(sum(answer.logprobs))
        return Candidate(question.index, self.encoder.decode(answer.ids), encoded, sampled, finite)

    def micro_batches(self, learners: list[Candidate], collator: Collator) -> list[MicroBatch]:
        """To train on. Without candidates that is one dummy, or DDP would wait for this rank."""

        def fits(chunk: list[Candidate]) -> bool:
            return collator.fits([one.encoded for one in chunk])

        chunks = chunked(learners, fits) or [[]]
        if self.ranks.sharded:
            chunks += [[]] * (self.ranks.max(len(chunks)) - len(chunks))
        return [self.micro_batch(chunk, collator) for chunk in chunks]

    def micro_batch(self, chunk: list[Candidate], collator: Collator) -> MicroBatch:
        batch = collator.collate([one.encoded for one in chunk])
        advantages = [one.advantage for one in chunk for _ in one.sampled]
        sampled = [was_drawn for one in chunk for was_drawn in one.sampled]
        batch.extra = Credit(torch.tensor(advantages), torch.tensor(sampled))
        return batch


def carry_over(
    questions: list[MicroBatch], answered: list[MicroBatch], groups: list[Group]
) -> None:
    """The first micro-batch stands for all of the step's questions, also those that don't train."""
    for batch in answered:
        batch.indices = []
        batch.count = 0
        del batch.stats["examples"]
    first = answered[0]
    first.indices = [group[0].index for group in groups]
    first.count = sum(sum(one.sampled) for group in groups for one in group)
    first.epoch = questions[0].epoch
    first.error = questions[0].error
    first.stats["examples"] = len(groups)
    first.stats["skipped"] = sum(len(batch.indices) for batch in questions) - len(groups)
    for batch in questions:
        first.stats.update(batch.stats)
        first.faults |= batch.faults


def record(groups: list[Group], examples: Examples, run: Run, ranks: Ranks) -> dict[str, float]:
    """The step's numbers over all ranks. Its groups are kept for the report."""
    of_rank = [as_line(group, examples, run.step + 1) for group in groups]
    lines = [line for some in ranks.gather(of_rank) for line in some]
    if not lines:
        return {}
    if ranks.first:
        report.save_predictions(run.folder / "predictions" / "candidates.jsonl", lines)
    rewards = [[one["reward"] for one in line["candidates"]] for line in lines]
    return {
        "reward": fmean(map(fmean, rewards)),
        "reward_std": fmean(map(stdev, rewards)),
        "equal_groups": fmean(min(values) == max(values) for values in rewards),
        "answer_length": fmean(one["tokens"] for line in lines for one in line["candidates"]),
    }


def as_line(group: Group, examples: Examples, step: int) -> Line:
    index = group[0].index
    shown = [
        {"prediction": one.text, "reward": one.reward, "tokens": sum(one.sampled)} for one in group
    ]
    where = Path(examples.where(index)).name
    return examples.example(index).as_line() | {"step": step, "where": where, "candidates": shown}
