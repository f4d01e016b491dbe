"""Group relative policy optimization: sample answers, and make the better rewarded ones likelier.

python train_ddp.py --task grpo --model model_checkpoints/NAME --use-lora --dataset DATA
python train_ddp.py --task grpo ... --reward my_rewards.py:is_a_date --candidates 16

A question's candidates are sampled from one copy of its image's keys and values, and then train as
branches of it. A candidate's advantage is how much better it did than the others of its group.
"""

import statistics
from argparse import Namespace
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import data
import tasks
from models import VLM
from vlm_ddp import flags
from vlm_ddp.dataset import Example, Examples
from vlm_ddp.inputs import Encoded, ImageInput, MicroBatch, micro_batch
from vlm_ddp.nets import generation
from vlm_ddp.parallel import Ranks
from vlm_ddp.run import Run
from vlm_ddp.scoring import Line, metrics
from vlm_ddp.tasklib import candidates, reference, rewards
from vlm_ddp.util.errors import BadRow, UserError
from vlm_ddp.util.parsing import bounded


class Collator(data.Collator):
    """For training. A micro-batch only carries its questions, until `rollout` answers them."""

    def encode(self, index: int, example: Example, images: list[ImageInput]) -> Encoded:
        if not example.answers and not rewards.is_own(self.args.reward):
            raise BadRow("there is no answer")
        encoded = micro_batch.encode(self.encoder, index, example, images, False, self.generate)
        return replace(encoded, fits_at_all=not encoded.shortened)

    def fits(self, chunk: list[Encoded]) -> bool:
        return super().fits(chunk * self.args.candidates)

    def collate(self, chunk: list[Encoded]) -> MicroBatch:
        if not chunk:
            return super().collate(chunk)
        return MicroBatch([encoded.index for encoded in chunk], extra=tuple(chunk))


def with_advantages(group: candidates.Group) -> candidates.Group:
    values = [candidate.reward for candidate in group]
    mean, deviation = statistics.mean(values), statistics.stdev(values)
    return [replace(one, advantage=(one.reward - mean) / (deviation + 1e-4)) for one in group]


class Task(tasks.Task):
    remembered = ("beta",)
    fixed = ("reward",)  # but not remembered: a checkpoint must never name code to run
    why_no_gradient = (
        "all candidates of each question got the same reward. Start from a model that is sometimes "
        "right, raise --temperature or --candidates, or use a --reward with partial credit"
    )
    full_lr = 1e-6
    lora_lr = 1e-5
    reward: rewards.Reward | None = None  # only a training run has one
    features: dict[str, Any] | None = None  # of this step's images

    def __init__(self, args: Namespace) -> None:
        super().__init__(args)
        self.needs_answers = not rewards.is_own(getattr(args, "reward", None))

    @staticmethod
    def add_flags(parser: flags.Parser) -> None:
        several = bounded(int, lambda n: n > 1, "a whole number from 2")
        add = parser.group("grpo")
        add("--candidates", type=several, default=8, metavar="N", help="for each question")
        add("--reward", type=rewards.checked, metavar="NAME", help=rewards.HELP)
        add("--beta", type=flags.AMOUNT, default=0.0, help="weighs the KL from the starting model")
        parser.set_defaults(dropout=0.0, lora_dropout=0.0)  # train the model that sampled

    def rollout(
        self, model: VLM, batches: list[MicroBatch], ranks: Ranks
    ) -> tuple[list[MicroBatch], dict[str, float]]:
        assert self.reward
        args = self.args
        asking = self.collator(self.train_set, model, training=True)
        if ranks.sharded:  # each forward pass gathers weights, so all must run equally many
            batches = asking.with_dummies(batches, ranks.max(len(batches)))
        model.eval()
        sampler = candidates.Sampler(model, self.encoder, ranks, args.candidates, self.sampling)
        seed = (args.seed, self.run.step)
        groups = []
        # If nothing that makes the images' features trains, training uses those of sampling.
        self.features = None if model.needs_image else {}
        with model.remembering(self.features):
            for batch in batches:
                groups += sampler.sample(batch.extra or (), asking.generate, seed)
        groups = self.reward.of_groups(groups, self.train_set, ranks)

        learners = []
        for group in groups:
            # Without the KL term, equal rewards give no gradient. But a NaN must reach the loss.
            rewards_differ = len({candidate.reward for candidate in group}) > 1
            if args.beta or rewards_differ or not all(candidate.finite for candidate in group):
                learners += with_advantages(group)
        plain = replace(data.Collator(**vars(asking)), generate=0)
        answered = sampler.micro_batches(learners, plain)
        candidates.carry_over(batches, answered, groups)
        answered[0].faults |= self.reward.faults

        if args.beta:
            with reference.using(model, self.reference), torch.no_grad(), ranks.autocast():
                for batch in answered:
                    batch.extra.reference = model(batch.to(ranks.device), self.logprobs)
        model.train()
        return answered, candidates.record(groups, self.train_set, self.run, ranks)

    def logprobs(self, model: VLM, batch: MicroBatch) -> Tensor:
        """[answer tokens], under the distribution that they were drawn from."""
        assert batch.inputs is not None
        with model.remembering(self.features):
            if self.sampling.temperature == 1:
                return model.token_logprobs(batch)
            logits = model.answer_logits(batch) / self.sampling.temperature
        return -F.cross_entropy(logits, batch.inputs.targets, reduction="none")

    def loss(self, model: VLM, batch: MicroBatch) -> dict[str, Tensor]:
        if batch.extra is None:  # validation gets the usual loss of the expected answers
            return super().loss(model, batch)
        logprobs = self.logprobs(model, batch)
        # The ratio to the model that sampled. That is this very model, so it is 1 and needs no
        # clipping. Its gradient is that of the log-probability.
        ratio = (logprobs - logprobs.detach()).exp() * batch.extra.sampled
        sums = {"loss": -(ratio * batch.extra.advantages).sum()}
        if self.args.beta:
            gap = batch.extra.reference - logprobs
            sums["kl"] = (ratio * (gap.exp() - gap - 1)).sum()
            sums["loss"] = sums["loss"] + self.args.beta * sums["kl"]
        return sums

    def predict(
        self, model: VLM, batch: MicroBatch, examples: Examples, ranks: Ranks
    ) -> list[Line]:
        lines = super().predict(model, batch, examples, ranks)
        if self.reward and self.reward.function:
            for index, line in zip(batch.indices, lines, strict=True):
                line["reward"] = self.reward(line["prediction"], examples, index)
        return lines

    def metrics(self, predictions: list[Line]) -> dict[str, float]:
        return super().metrics(predictions) | metrics.means(predictions, ["reward"])

    def collator(
        self,
        examples: Examples,
        model: VLM,
        training: bool = False,
        loss: bool = True,
        generate: bool = False,
        last_epoch: int = 0,
    ) -> data.Collator:
        if not training:
            labelled = self.needs_answers or bool(examples.index["answer_bytes"].all())
            return super().collator(examples, model, False, loss and labelled, generate, last_epoch)
        collator = super().collator(examples, model, True, generate=True, last_epoch=last_epoch)
        if not model.one_at_a_time:  # the flag counts questions, and a micro-batch their candidates
            collator.batch_size *= self.args.candidates
        return Collator(**vars(collator))

    def starting_state(
        self, model: VLM, run: Run, sets: list[Examples], ranks: Ranks
    ) -> dict[str, Tensor]:
        """For the KL term, the weights that the run started from."""
        args = self.args
        if args.temperature == 0:
            raise UserError("at --temperature 0 all candidates would be the same; leave it out")
        self.run = run
        self.train_set = sets[0]
        self.reward = rewards.Reward(args.reward, args.skip_bad_rows)
        if self.reward.function:
            self.main_metric = "reward"
        self.sampling = generation.Sampling(args.temperature or 1.0, args.top_p)
        self.args = Namespace(**vars(args) | {"temperature": None})  # validation stays greedy
        self.reference = reference.copy_of_weights(model) if args.beta else {}
        return self.reference
