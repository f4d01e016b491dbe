"""Score a model on a dataset, or ask it about documents.

    python evaluate.py --model model_checkpoints/NAME/epoch_3 --dataset docvqa --split validation --output results
    python evaluate.py --model model_checkpoints/NAME --image scan.png --question "What is the total?"
    python evaluate.py --model model_checkpoints/NAME --image scans/ --questions-file questions.txt --output results

`train_ddp.py` validates with the same `score`.
"""

import dataclasses
import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from rapidfuzz.distance import Levenshtein
from tqdm import tqdm

import data
import models
from vlm_ddp import (
    check,
    console,
    documents,
    flags,
    launch,
    mixture,
    report,
    sharding,
    sources,
    splits,
    stopping,
    storage,
    weights,
)
from vlm_ddp.console import log
from vlm_ddp.errors import EXIT_STOPPED, UserError, one_line_errors
from vlm_ddp.example import Example
from vlm_ddp.index import Examples
from vlm_ddp.prompts import Prompter
from vlm_ddp.ranks import Ranks


def normalise(text: str) -> str:
    return " ".join(text.lower().split())


def anls(prediction: str, answers: Sequence[str]) -> float:
    """The DocVQA challenge's score: 1 - edit distance / longer length against the best answer, and 0 if under 0.5."""
    best = max(Levenshtein.normalized_similarity(normalise(prediction), normalise(answer)) for answer in answers)
    return best if best >= 0.5 else 0.0


def exact_match(prediction: str, answers: Sequence[str]) -> float:
    return float(normalise(prediction) in map(normalise, answers))


@dataclasses.dataclass
class Scores:
    """Sums and counts, which add up over ranks where means would not."""

    count: int = 0
    summed_loss: float = 0.0
    answer_tokens: int = 0
    shortened: int = 0
    skipped: int = 0
    predictions: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def metrics(self) -> dict[str, float]:
        labelled = [line for line in self.predictions if line["answers"]]
        metrics = {"loss": self.summed_loss / self.answer_tokens} if self.answer_tokens else {}
        return metrics | (report.means(labelled) if labelled else {}) | {"count": self.count}

    def mishaps(self) -> dict[str, int]:
        """What didn't go through whole."""
        cut_off = sum(line["cut_off"] for line in self.predictions)
        return {"cut_off": cut_off, "shortened": self.shortened, "skipped": self.skipped}

    def describe(self) -> str:
        words = {"loss": "loss", "anls": "ANLS", "exact_match": "exact match"}
        parts = [f"{words[key]} {value:.3f}" for key, value in self.metrics().items() if key in words]
        notes = {"cut_off": "answers cut off", "shortened": "prompts shortened", "skipped": "bad rows skipped"}
        parts += [f"{self.count:,} questions", *(f"{n:,} {notes[key]}" for key, n in self.mishaps().items() if n)]
        return ", ".join(parts)


def score(
    model: models.VisionLanguageModel, collator: data.Collator, ranks: Ranks, again: bool, bar: tqdm | None = None
) -> Scores:
    """All ranks call this, and all get the result. Each example is scored by exactly one of them.

    `again` says whether these images will be scored once more, and so are worth caching.
    """
    examples, prompter, args = collator.examples, collator.prompter, collator.args
    # Loader workers hold whole shares as pixels, so a share gets no more images than fit one pass.
    images = max(1, min(args.pack_images, args.pack_tokens // len(prompter.largest_page.tokens)))
    size = min(collator.batch_size, images * len(examples) // len(examples.firsts()))
    sampler = data.GroupedSampler(examples, size * ranks.data_ranks, size, ranks.data_ranks, ranks.data_rank)
    if not again:
        sampler.set_epoch(0, steps_left=len(sampler))
    limit = min(args.max_new_tokens, prompter.model_limit - 2)
    scores, predictions = Scores(), []
    summed_loss = torch.zeros((), dtype=torch.float64, device=ranks.device)
    was_training = model.training
    model.eval()
    try:
        for share in data.make_loader(collator, sampler, ranks.device):
            totals = ranks.agree(share)
            scores.count += totals.questions
            scores.answer_tokens += totals.answer_tokens
            scores.shortened += totals.shortened
            scores.skipped += len(totals.bad_rows)
            for batch in collator.padded(share, totals.passes if ranks.sharded else 0):
                with ranks.autocast():
                    loss, answers = model.answer(
                        batch.to(ranks.device), prompter.stop, limit, ranks.any if ranks.sharded else bool
                    )
                summed_loss += 0 if loss is None else loss
                for number, ids in zip(batch.numbers, answers, strict=False):
                    line = judge(examples.example(number), prompter.decode(ids))
                    predictions.append(line | {"cut_off": ids[-1] not in prompter.stop, "index": number})
            if bar is not None:
                bar.update(totals.questions)
    finally:
        sharding.release(model)
        model.train(was_training)
    gathered = ranks.gather((summed_loss.item(), predictions))
    scores.summed_loss = sum(loss for loss, _ in gathered)
    scores.predictions = sorted((line for _, lines in gathered for line in lines), key=lambda line: line["index"])
    return scores


def judge(example: Example, prediction: str) -> dict[str, Any]:
    name = example.id
    return {
        "questionId": int(name) if isinstance(name, str) and name.isdecimal() and name == str(int(name)) else name,
        "question": example.question,
        "answers": list(example.answers),
        "prediction": prediction,
        "anls": anls(prediction, example.answers) if example.answers else None,
        "exact_match": exact_match(prediction, example.answers) if example.answers else None,
        "field": example.field,
    }


@dataclasses.dataclass
class Job:
    args: Namespace
    stored: weights.Stored
    prompter: Prompter
    examples: Examples


def prepare(args: Namespace) -> Job:
    if args.image:
        listed = sources.read_lines(args.questions_file) if args.questions_file else ()
        examples = documents.ask(Path(args.image), [*args.question, *listed])
    elif mixture.is_mixture(args.dataset):
        raise UserError(f"{args.dataset} is a mixture; evaluate one of its datasets at a time")
    else:
        examples = data.Splits(args.dataset, sources.Options.of(args)).for_scoring(args.split)
    stored = weights.locate(args.model)
    prompter = models.load_prompter(stored, args)
    examples = data.within_image_limit(examples, prompter)
    examples = splits.subset(examples, args.limit) if args.limit else examples
    check.check([examples], prompter, args.skip_bad_rows, labelled=False)
    if not len(examples):
        raise UserError(
            f"{args.dataset or args.image} has no questions{f' in its {args.split} split' if args.split else ''}"
        )
    stored.download()
    return Job(args, stored, prompter, examples)


def evaluate(place: launch.Place, job: Job) -> int:
    args, examples = job.args, job.examples
    timeout = timedelta(minutes=args.timeout_minutes)
    dist.init_process_group(place.backend, rank=place.rank, world_size=place.world_size, timeout=timeout)
    ranks = Ranks(place, args)
    model = models.load_for_inference(job.stored, ranks.dtype, args.attention).place(place.device)
    if args.feature_cache:
        model.use_cache(job.prompter, args.cache_gb, place.local_size)  # what training has cached is read
    labelled = bool(examples.index["answer_bytes"].all())
    collator = data.Collator(
        examples, job.prompter, args, args.eval_batch_size, model.cache, loss=labelled and args.loss, generate=True
    )
    try:
        with console.progress(total=len(examples), unit="question", disable=not ranks.first) as bar:
            scores = score(model, collator, ranks, again=False, bar=bar)
    except stopping.Stop as stop:
        if stop.bad_rows:
            raise UserError(f"{stop.bad_rows[0]}. Fix it, or pass --skip-bad-rows") from None
        return EXIT_STOPPED
    if ranks.first:
        write_results(job, scores)
    return 0


def write_results(job: Job, scores: Scores) -> None:
    args, table = job.args, scores.predictions
    if args.image and not args.output and len(job.examples.firsts()) == 1:
        for line in table:
            print(line["prediction"] if len(table) == 1 else f"{line['question']} {line['prediction']}")
        if any(scores.mishaps().values()):
            print(scores.describe(), file=sys.stderr)
        return
    output = Path(args.output or "evaluation")
    fields = {name: report.means(lines) | {"count": len(lines)} for name, lines in report.by_field(table).items()}
    metrics = {"anls": None, "exact_match": None, **scores.metrics(), **scores.mishaps(), "fields": fields}
    storage.write_text(output / "metrics.json", json.dumps(metrics, indent=1, ensure_ascii=False))
    report.save_predictions(output / "predictions.jsonl", table)
    report.write_for_evaluation(output / "report.html", args.model, args.dataset or args.image, job.examples, table)
    written = ["metrics.json", "predictions.jsonl", "report.html"]
    if args.image:
        documents.write_sheet(output / "answers.csv", job.examples, table)
        written.append("answers.csv")
    elif metrics["anls"] is None:  # the file that the DocVQA challenge takes
        entries = [{"questionId": line["questionId"], "answer": line["prediction"]} for line in table]
        storage.write_text(output / "submission.json", json.dumps(entries))
        written.append("submission.json")
    log.info(f"{scores.describe()}\nIn {output}: {', '.join(written)}")


def main(argv: Sequence[str] | None = None) -> int:
    with one_line_errors():
        args = flags.parse_evaluate(argv, __doc__)
        console.setup(speaks=launch.is_first())
        with launch.prepared(prepare, args) as job:
            if not launch.spawns(args):
                return launch.as_rank(0, evaluate, job)
            return launch.watch(mp.spawn(launch.as_rank, (evaluate, job), job.world_size, join=False), job)


if __name__ == "__main__":
    launch.leave(main())
