"""Direct preference optimization: make a chosen answer likelier than a rejected one.

python train_ddp.py --task dpo --model model_checkpoints/NAME --use-lora --dataset pairs.jsonl

Both answers are branches after one image and one prompt. The reference is the model that the run
starts from. It scores every pair before the first step, so no second model is ever held.
"""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import data
import tasks
from models import VLM
from vlm_ddp import flags
from vlm_ddp.dataset import Example, Examples, Options, Splits
from vlm_ddp.inputs import Encoded, ImageInput, MicroBatch
from vlm_ddp.nets import detaching
from vlm_ddp.parallel import Ranks, sharding, stopping
from vlm_ddp.run import Run
from vlm_ddp.tasklib import preferences, reference
from vlm_ddp.util.errors import BadRow, UserError
from vlm_ddp.util.parsing import bounded

TIE = 1e-4  # a smaller margin is rounding, and no preference


@dataclass
class Pairs:
    """A micro-batch's `extra`. Its sequences are chosen, rejected, chosen, rejected, ..."""

    indices: list[int]  # of the examples that have a pair
    sequence_of: Tensor  # [answer tokens], the sequence that each is in
    reference: Tensor  # [pairs], the reference's log p(chosen) - log p(rejected)
    second_pass: MicroBatch | None  # the rejected answer, if the model takes only one at a time


class Collator(data.Collator):
    reference: Tensor  # [examples], as in `Pairs`
    one_at_a_time: bool

    def encode(self, index: int, example: Example, images: list[ImageInput]) -> Encoded:
        if example.rejected is None and self.training:
            raise BadRow(preferences.NO_PAIR)
        encoded = super().encode(index, example, images)
        if example.rejected is None or example.rejected == example.turns[-1][1]:  # no preference
            return replace(encoded, sequences=[], fits_at_all=False)
        encoded.sequences += self.encoder.encode(example.answered(example.rejected), images)
        if len(encoded.sequences) < 2:  # one of them is over the length limit
            return replace(encoded, sequences=[], fits_at_all=False, shortened=True)
        if not self.reference[index].isfinite():
            raise BadRow("the starting model gave it no finite log-probability")
        return encoded

    def collate(self, chunk: list[Encoded]) -> MicroBatch:
        indices = [encoded.index for encoded in chunk if encoded.sequences]
        lengths = [answer.trains.sum() for encoded in chunk for answer in encoded.sequences]
        sequence_of = torch.repeat_interleave(torch.tensor(lengths, dtype=torch.long))
        second_pass = None
        if self.one_at_a_time:
            second_pass = super().collate([replace(e, sequences=e.sequences[1:]) for e in chunk])
            chunk = [replace(encoded, sequences=encoded.sequences[:1]) for encoded in chunk]
        batch = super().collate(chunk)
        batch.extra = Pairs(indices, sequence_of, self.reference[indices], second_pass)
        batch.count = len(indices)  # the loss is a mean over pairs
        return batch


def answer_logprobs(model: VLM, batch: MicroBatch) -> Tensor:
    """[pairs, 2]: the log-probabilities of the whole chosen and the whole rejected answer."""
    pairs: Pairs = batch.extra
    logprobs = model.token_logprobs(batch)
    if pairs.second_pass:
        logprobs = torch.cat([logprobs, model.token_logprobs(pairs.second_pass)])
    sums = logprobs.new_zeros(2 * len(pairs.indices)).index_add(0, pairs.sequence_of, logprobs)
    return sums.view(-1, 2)


class Task(tasks.Task):
    remembered = ("beta",)
    full_lr = 1e-6
    lora_lr = 1e-5
    why_no_gradient = "no pair has trained: its two sides are equal, or over the length limit"
    references: tuple[tuple[Examples, Tensor], ...] = ()  # of the run's sets that have pairs

    @staticmethod
    def add_flags(parser: flags.Parser) -> None:
        beta = bounded(flags.AMOUNT, bool, "a number over 0")
        add = parser.group("dpo")
        add("--beta", type=beta, default=0.1, help="higher keeps the model nearer to its start")
        parser.set_defaults(dropout=0.0, lora_dropout=0.0)  # the reference is scored without

    def loss(self, model: VLM, batch: MicroBatch) -> dict[str, Tensor]:
        if batch.extra is None:  # a set without pairs gets the usual loss of its answers
            return super().loss(model, batch)
        chosen, rejected = answer_logprobs(model, batch).unbind(1)
        margin = self.args.beta * (chosen - rejected - batch.extra.reference)
        return {
            "loss": -F.logsigmoid(margin).sum(),
            "margin": margin.sum(),
            "accuracy": (margin > TIE).sum(),
            "chosen_loss": -chosen.sum(),  # the margin can grow while both answers get unlikelier
        }

    def open_dataset(self, dataset: str, options: Options) -> Splits:
        return super().open_dataset(dataset, preferences.with_parser(options))

    def bad_rows(self, examples: Examples, trains: bool) -> dict[int, str]:
        if trains and self.args.augment:
            raise UserError("DPO's reference sees each image once, so it takes no --augment")
        if trains and len(examples) and not preferences.has_pairs(examples):
            raise UserError(f"--task dpo needs chosen and rejected answers in {self.args.dataset}")
        return preferences.bad_pairs(examples, self.encoder, trains)

    def collator(self, examples: Examples, model: VLM, *args: Any, **options: Any) -> data.Collator:
        collator = super().collator(examples, model, *args, **options)
        for scored, log_ratios in self.references:
            if scored is examples:
                collator = Collator(**vars(collator))
                collator.reference = log_ratios
                collator.one_at_a_time = model.one_at_a_time
        return collator

    def starting_state(
        self, model: VLM, run: Run, sets: list[Examples], ranks: Ranks
    ) -> dict[str, Tensor]:
        """The reference's scores. A resume reads them back, as its model is no longer that one."""
        with_pairs = list(filter(preferences.has_pairs, sets))
        names = reference.score_names(with_pairs, run)
        state: dict[str, Tensor] = {}
        for name, examples in zip(names, with_pairs, strict=True):
            log_ratios = state.setdefault(name, torch.zeros(len(examples)))
            self.references += ((examples, log_ratios),)
        if not run.checkpoint:
            model.eval()
            for examples, log_ratios in self.references:
                log_ratios.copy_(self.score_pairs(model, examples, examples is sets[0], ranks))
            sharding.release(model)
            model.train()
        return state

    @torch.no_grad()
    def score_pairs(self, model: VLM, examples: Examples, trains: bool, ranks: Ranks) -> Tensor:
        """[examples]: log p(chosen) - log p(rejected). Each rank scores some, and all get all."""
        collator = self.collator(examples, model, last_epoch=1)  # so the features are cached
        collator.training = trains
        found: dict[int, float] = {}
        for batch in data.each_batch(collator, ranks, bar="Reference" if ranks.first else None):
            # As in training, a frozen prefix goes into the cache. Validation would never read it.
            with ranks.autocast(), detaching.as_in_training(model) if trains else nullcontext():
                chosen, rejected = model(batch.to(ranks.device), answer_logprobs).unbind(1)
            found.update(zip(batch.extra.indices, (chosen - rejected).tolist(), strict=True))
        if ranks.any(stopping.requested.is_set()):
            return torch.zeros(len(examples))  # the loop stops before its first step

        log_ratios = torch.full((len(examples),), torch.nan)
        for of_rank in ranks.gather(found):
            log_ratios[list(of_rank)] = torch.tensor(list(of_rank.values()))
        return log_ratios
