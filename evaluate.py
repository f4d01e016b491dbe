"""Score a model on a dataset, or ask it about documents.

    python evaluate.py --model model_checkpoints/NAME --dataset docvqa --output results
    python evaluate.py --model model_checkpoints/NAME --image scan.png --question "Who signed it?"
    python evaluate.py --model model_checkpoints/NAME --image scans/ --output results

`train_ddp.py` validates with the same `score`.
"""

from __future__ import annotations

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from vlm_ddp.util.lazy import __lazy_modules__  # so that --help needn't wait for torch

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import data
import tasks
from models import VLM
from tasks import Task
from vlm_ddp import flags
from vlm_ddp.dataset import Examples
from vlm_ddp.inputs import MicroBatch, check
from vlm_ddp.nets import ModelFiles, edits, speed
from vlm_ddp.nets.loading import model_files
from vlm_ddp.nets.sharing import towers
from vlm_ddp.parallel import Ranks, launch, sharding, stopping
from vlm_ddp.scoring import Line, Scores, results
from vlm_ddp.scoring.journal import Scored
from vlm_ddp.scoring.unfinished import Unfinished, journal_folder
from vlm_ddp.util import console
from vlm_ddp.util.errors import UserError, one_line_errors

USE_ITS_SCRIPTS = "These scripts lack that edit in the methods of `VLM`, such as `edit_layers`"


def score(
    task: Task,
    model: VLM,
    collator: data.Collator,
    ranks: Ranks,
    show_bar: bool = False,
    unfinished: Unfinished | None = None,  # keeps the work, in case the command is stopped
) -> Scores | None:
    """All ranks call this, and all get the result, or None if one was asked to stop.

    Each example is scored by exactly one rank.
    """
    examples = collator.examples

    def work(model: VLM, batch: MicroBatch) -> Scored:
        scored = Scored(batch.indices, [], Counter(batch.stats), batch.faults)
        with model.remembering({}):  # the loss and the answers need the same images
            if collator.loss:
                scored.counts["loss terms"] = batch.count
                for name, value in task.loss(model, batch).items():
                    scored.counts[f"summed {name}"] = value.item()  # type: ignore[assignment]
            if collator.generate:
                predicted = task.predict(model, batch, examples, ranks)
                for index, line in zip(batch.indices, predicted, strict=False):
                    line = examples.example(index).as_line() | line | {"index": index}
                    scored.lines.append(line)
        return scored

    earlier = unfinished.earlier if unfinished else []
    done = [index for scored in earlier for index in scored.indices]
    of_this_rank: list[Scored] = []
    was_training = model.training
    model.eval()
    try:
        for batch in data.each_batch(collator, ranks, "Scoring" if show_bar else None, done):
            with torch.no_grad(), ranks.autocast():
                of_this_rank.append(model(batch.to(ranks.device), work))
            if unfinished and not stopping.requested.is_set():  # a stop cuts answers short
                unfinished.add(of_this_rank[-1])
    finally:
        sharding.release(model)
        model.train(was_training)
    if ranks.any(stopping.requested.is_set()):
        return None
    of_all_ranks = chain.from_iterable(ranks.gather(of_this_rank))  # all_gather_object
    return added_up(task, examples, [*earlier, *of_all_ranks])


def added_up(task: Task, examples: Examples, batches: list[Scored]) -> Scores:
    """Sums and counts add up over micro-batches and ranks, as means don't."""
    totals: Counter[str] = Counter()
    predictions: list[Line] = []
    faults: dict[str, str] = {}
    for scored in batches:
        totals.update(scored.counts)
        predictions += scored.lines
        faults |= scored.faults
    predictions.sort(key=lambda line: line["index"])

    metrics = held_out_metrics(task, examples, predictions)
    for name, total in totals.items():
        if name.startswith("summed ") and totals["loss terms"]:
            metrics[name.removeprefix("summed ")] = total / totals["loss terms"]
    metrics |= task.metrics(predictions)
    main_metric, higher_is_better = task.main_metric, task.higher_is_better  # pick the best model
    return Scores(metrics, main_metric, higher_is_better, predictions, totals, examples, faults)


def held_out_metrics(task: Task, examples: Examples, predictions: list[Line]) -> dict[str, float]:
    """If the model has trained on some of these images, the metrics of the others."""
    if not len(examples.trained_on):
        return {}
    seen = set(examples.trained_on.tolist())
    unseen = [line for line in predictions if line["index"] not in seen]
    return {f"held_out_{name}": value for name, value in task.metrics(unseen).items()}


class Evaluation(NamedTuple):
    """What `prepare` makes, and every rank is handed."""

    task: Task
    weights: ModelFiles
    examples: Examples
    output: Path | None  # None if the answers are only printed


def main(argv: Sequence[str] | None = None) -> int:
    with one_line_errors():
        args = flags.parse_evaluate(argv, __doc__)
        console.setup(speaks=launch.is_first())
        world_size = launch.world_size(args.nproc)
        with launch.once_per_machine(prepare, args) as job:
            if world_size == 1 or launch.under_torchrun():
                return evaluate(launch.local_rank(), world_size, job)
            return launch.watch(mp.spawn(evaluate, (world_size, job), world_size, join=False))


def prepare(args: Namespace) -> Evaluation:
    weights = model_files.locate(args.model)
    task_class = tasks.for_checkpoint(weights)
    task = task_class(Namespace(**weights.info.task_flags | vars(args)))
    examples = tasks.load_for_scoring(task, weights)
    one_document = args.image and len(examples.sources[0].rows) == 1
    output = None if one_document and not args.output else results.folder(args.output)
    weights.download()
    if Path(args.model).is_dir() and Path(args.model).resolve() != weights.folder:
        print(f"Using {weights.folder.name}, the best checkpoint of {args.model}.", file=sys.stderr)
    return Evaluation(task, weights, examples, output)


@launch.rank_process
def evaluate(local_rank: int, world_size: int, job: Evaluation) -> int:
    task, args, examples = job.task, job.task.args, job.examples
    ranks = Ranks(local_rank, world_size, job.weights.precision(args.precision))
    timeout = timedelta(minutes=args.timeout_minutes)
    # Only Python objects are exchanged here, so gloo is enough, also on GPUs.
    dist.init_process_group("gloo", rank=ranks.rank, world_size=world_size, timeout=timeout)
    model = task.load_model(job.weights, ranks, training=False)
    edits.require(model, job.weights.info, USE_ITS_SCRIPTS)
    if args.speed_ups:
        speed.speed_up(model, args.attention)
    if args.feature_cache and args.dataset and task.has_prompts:  # training may have filled it
        towers.use_cache(model, task.encoder.test_image, args.cache_gb, ranks.local_size)
    verdict = tasks.check_model(task, model, examples, ranks, job.weights.info.sharing)
    model.use(verdict)
    if verdict.is_notable and ranks.first:
        print(*verdict.report, sep="\n", file=sys.stderr)

    labelled = bool(examples.index["answer_bytes"].all())
    collator = task.collator(examples, model, loss=labelled and args.loss, generate=True)
    unfinished = None
    if job.output:
        folder = journal_folder(job.output, job.weights, args)
        unfinished = Unfinished(folder, examples, ranks, task.write_files if args.image else None)
    scores = score(task, model, collator, ranks, ranks.first, unfinished)
    if scores is None:
        errors = ranks.gather(stopping.errors)
        if unfinished and ranks.first:
            unfinished.say_stopped()
        return stopping.status(errors, "pass")
    if not scores.predictions:
        raise UserError(f"nothing could be answered. {check.listing_of(scores.faults)}")

    if ranks.first and unfinished:
        source = args.dataset or args.image or "prompts"
        with results.writing(unfinished.output, unfinished.own_files()) as draft:
            names = results.write(draft, args.model, source, scores, task.line_scores)
            names += task.write_files(draft, scores)
        if not scores.faults:  # or, once they are repaired, the same command does only those
            unfinished.journal.discard()
        console.log.info(f"{scores.describe()}\nIn {job.output}: {', '.join(names)}")
    elif ranks.first:
        results.show(scores)
    return 0


if __name__ == "__main__":
    launch.leave(main())
