"""Score a model on a dataset, or ask it about documents.

    python evaluate.py --model model_checkpoints/NAME/epoch_3 --dataset docvqa --split validation --output results
    python evaluate.py --model model_checkpoints/NAME --image scan.png --question "What is the total?"
    python evaluate.py --model model_checkpoints/NAME --image scans/ --questions-file questions.txt --output results

`train_ddp.py` validates with the same `score`. `Task` is all that it knows about what it trains for.
"""

import dataclasses
import importlib
import json
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from rapidfuzz.distance import Levenshtein
from torch import nn
from tqdm import tqdm

import data
import models
from vlm_ddp import flags
from vlm_ddp.dataset import documents, mixture, sources, splits
from vlm_ddp.dataset.example import Example
from vlm_ddp.dataset.index import Examples
from vlm_ddp.dataset.ledger import Ledger
from vlm_ddp.inputs import check, remembered
from vlm_ddp.inputs.micro_batch import MicroBatch
from vlm_ddp.nets import model_files
from vlm_ddp.nets.sampling import Sampling
from vlm_ddp.parallel import launch, sharding, stopping
from vlm_ddp.parallel.ranks import Ranks
from vlm_ddp.scoring import interrupting, preview, report, results
from vlm_ddp.scoring.report import Table
from vlm_ddp.util import console, storage
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import EXIT_STOPPED, UserError, one_line_errors


def normalise(text: str) -> str:
    return " ".join(text.lower().split())


def anls(prediction: str, answers: Sequence[str]) -> float:
    """The DocVQA challenge's score: 1 - edit distance / longer length against the best answer, and 0 if under 0.5."""
    best = max(
        Levenshtein.normalized_similarity(normalise(prediction), normalise(answer))
        for answer in answers
    )
    return best if best >= 0.5 else 0.0


def exact_match(prediction: str, answers: Sequence[str]) -> float:
    return float(normalise(prediction) in map(normalise, answers))


Predicted = tuple[
    dict[str, torch.Tensor], Table
]  # summed losses by name, and a line for each example


class Task:
    """What the loop trains for: examples, their batches, a summed loss, and scores.

    This one is question answering. A file in tasks/ has a subclass named `Task`, which overrides what differs.
    """

    remembered: tuple[
        str, ...
    ] = ()  # those of its own flags that a checkpoint keeps, and a resume may not change
    try_out: tuple[str, ...] = ("--image", "PAGE.png", "--question", "What is the total?")
    main_metric = "anls"  # picks the best checkpoint; higher is better. Without it, the loss does
    family: models.Family | None = None  # by default the model's config decides
    collates = data.Collator
    encoder: Any = None
    processor: Any = None  # is saved with each checkpoint

    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.max_new_tokens = args.max_new_tokens or remembered.SHORTEST_LIMIT
        self.ledger = Ledger()
        self.of_the_data: dict[str, Any] = {}

    @staticmethod
    def add_flags(parser: flags.Parser) -> None:
        """Question answering has all its flags in vlm_ddp/flags.py."""

    def settings(self) -> dict[str, Any]:
        own = {name: getattr(self.args, name) for name in self.remembered}
        settings = self.encoder.settings() if self.encoder else {}
        return settings | self.of_the_data | ({"task_flags": own} if own else {})

    def remember(self, train_set: Examples) -> None:
        """Work out what a checkpoint keeps of its training data."""
        if self.encoder:
            self.max_new_tokens = self.args.max_new_tokens or remembered.answer_limit(
                train_set, self.encoder
            )
            usual = remembered.questions(train_set)
            self.of_the_data = usual | self.encoder.for_the_card(
                usual["questions"], usual["system"]
            )
            self.of_the_data |= {
                "max_new_tokens": self.max_new_tokens,
                "vocabulary": self.encoder.vocabulary,
            }

    # Examples. All of this runs once per machine, before the ranks meet.

    def splits(self, dataset: str, options: sources.Options) -> data.Splits:
        return data.Splits(dataset, options)

    def asked(self, stored: model_files.ModelFiles, questions: list[str]) -> Examples:
        """What `evaluate.py` is given on its command line."""
        questions = questions or stored.info.get("questions", [])
        if not self.args.image:
            raise UserError("--question and --questions-file need --image")
        if not questions:
            raise UserError(
                f"{self.args.model} has no questions of its own; pass --question or --questions-file"
            )
        cells = {
            "texts": [{"user": question} for question in questions],
            "system": stored.info.get("system"),
        }
        return documents.ask(Path(self.args.image), cells)

    def base_model(self) -> model_files.ModelFiles:
        return model_files.locate(self.args.model)

    def set_up(self, stored: model_files.ModelFiles, examples: Examples) -> None:
        self.encoder = models.load_encoder(stored, self.args)
        self.encoder.cuts_questions = any(source.reading.format_1 for source in examples.sources)
        self.processor = self.encoder.processor
        self.max_new_tokens = self.args.max_new_tokens or stored.info.get(
            "max_new_tokens", self.max_new_tokens
        )

    def usable(self, examples: Examples) -> Examples:
        return data.within_image_limit(examples, self.encoder)

    def check(self, sets: list[Examples], labelled: bool) -> None:
        check.check(sets, self.encoder, self.args.skip_bad_rows, labelled)

    def preview(self, path: Path, train_set: Examples, val_sets: dict[str, Examples]) -> None:
        preview.write(path, train_set, val_sets, self.encoder)

    # The model, its batches and its loss.

    def load_model(
        self, stored: model_files.ModelFiles, ranks: Ranks, training: bool
    ) -> models.VisionLanguageModel:
        if not training:
            return models.load_for_inference(
                stored, self.args, ranks.dtype, ranks.device, self.family
            )
        vocabulary = self.encoder.vocabulary if self.encoder else 0
        return models.load_for_training(
            stored, self.args, ranks.dtype, ranks.device, self.family, vocabulary
        )

    def collator(
        self,
        examples: Examples,
        model: Any,
        batch_size: int,
        generate: bool = False,
        **wanted: bool,
    ) -> data.Collator:
        limit = self.max_new_tokens if generate else 0
        return self.collates(
            examples,
            self.encoder,
            self.args,
            batch_size,
            model.needs_image,
            generate=limit,
            **wanted,
        )

    def loss(self, model: Any, batch: MicroBatch) -> torch.Tensor:
        """A sum. The collator counts its terms."""
        return model.answer_loss(batch)

    # Scores.

    def predict(
        self, model: Any, batch: MicroBatch, collator: data.Collator, ranks: Ranks
    ) -> Predicted:
        """The loss if the collator is for that, and the lines if it is for generating."""
        stop = self.encoder.stop
        sampling = Sampling(self.args.temperature or 0.0, self.args.top_p)
        loss, answers = model.answer(batch, stop, sampling, ranks.any if ranks.sharded else bool)
        return {} if loss is None else {"loss": loss}, [
            judge(collator.examples.example(number), self.encoder.decode(ids))
            | {"cut_off": ids[-1] not in stop}
            for number, ids in zip(batch.numbers, answers, strict=False)
        ]

    def metrics(self, predictions: Table) -> dict[str, float]:
        """Of the lines of all ranks. The main score comes first."""
        labelled = [line for line in predictions if line["answers"]]
        return report.means(labelled) if labelled else {}

    def write_extras(self, output: Path, examples: Examples, scores: "Scores") -> list[str]:
        """What `evaluate.py` writes beside its three usual files."""
        if self.args.image:
            documents.write_sheet(output / "answers.csv", examples, scores.predictions)
            return ["answers.csv"]
        if scores.measures:
            return []
        entries = [
            {"questionId": line["questionId"], "answer": line["prediction"]}
            for line in scores.predictions
        ]
        storage.write_text(
            output / "submission.json", json.dumps(entries)
        )  # what the DocVQA challenge takes
        return ["submission.json"]


def find_task(name: str | None) -> type[Task]:
    """A checkpoint names its task, so only the files that lie in tasks/ can be named."""
    known = sorted(file.stem for file in Path(__file__).with_name("tasks").glob("[!_]*.py"))
    if name and name not in known:
        raise UserError(f"there is no task {name!r}; tasks/ has {', '.join(known)}")
    return importlib.import_module(f"tasks.{name}").Task if name else Task


def judge(example: Example, prediction: str) -> dict[str, Any]:
    return {
        "prediction": prediction,
        "anls": anls(prediction, example.answers) if example.answers else None,
        "exact_match": exact_match(prediction, example.answers) if example.answers else None,
        "field": example.field,
    }


@dataclasses.dataclass
class Scores:
    """Sums and counts, which add up over ranks where means would not."""

    count: int = 0
    sums: Counter[str] = dataclasses.field(default_factory=Counter)  # of the losses
    targets: int = 0
    shortened: int = 0
    skipped: int = 0
    predictions: Table = dataclasses.field(default_factory=list)
    measures: dict[str, float] = dataclasses.field(
        default_factory=dict
    )  # what the task makes of the predictions
    held_out: dict[str, float] = dataclasses.field(
        default_factory=dict
    )  # the same without training images, if any
    trained_on: int = 0  # examples whose images the model has trained on

    def metrics(self) -> dict[str, float]:
        losses = {name: value / self.targets for name, value in self.sums.items() if self.targets}
        held_out = {f"held_out_{name}": value for name, value in self.held_out.items()}
        return held_out | losses | self.measures | {"count": self.count}

    def merit(self, main_metric: str) -> list[float]:
        """What checkpoints are compared by: the main metric, and in a tie the loss. Higher is better."""
        measures = self.held_out or self.measures
        main = [measures[main_metric]] if main_metric in measures else []
        return [*main, -self.metrics().get("loss", 0.0)]

    def mishaps(self) -> dict[str, int]:
        """What didn't go through whole."""
        cut_off = sum(line.get("cut_off", 0) for line in self.predictions)
        counts = {"cut_off": cut_off, "shortened": self.shortened, "skipped": self.skipped}
        unlabelled = sum(not line["answers"] for line in self.predictions) if self.measures else 0
        return counts | {"trained_on": self.trained_on, "unlabelled": unlabelled}

    def describe(self) -> str:
        parts = [
            f"{report.title(key)} {value:.3f}"
            for key, value in self.metrics().items()
            if key != "count"
        ]
        notes = {
            "cut_off": "answers cut off",
            "shortened": "prompts shortened",
            "skipped": "bad rows skipped",
        }
        notes |= {"trained_on": "on training images", "unlabelled": "without an answer to score by"}
        parts += [
            f"{self.count:,} examples",
            *(f"{n:,} {notes[key]}" for key, n in self.mishaps().items() if n),
        ]
        return ", ".join(parts)


@torch.no_grad()
def score(
    task: Task,
    model: nn.Module,
    collator: data.Collator,
    ranks: Ranks,
    again: bool,
    bar: tqdm | None = None,
) -> Scores:
    """All ranks call this, and all get the result. Each example is scored by exactly one of them.

    `again` says whether these images will be scored once more, and so are worth caching.
    """
    examples, size = collator.examples, collator.one_pass()
    sampler = data.GroupedSampler(
        examples, size * ranks.data_ranks, size, ranks.data_ranks, ranks.data_rank
    )
    if not again:
        sampler.set_epoch(0, steps_left=len(sampler))
    scores, predictions, sums = Scores(), [], dict[str, torch.Tensor]()
    was_training = model.training
    model.eval()

    def predict(model: Any, batch: MicroBatch) -> Predicted | None:
        try:
            with interrupting.between_layers(model.towers(), ranks):
                return task.predict(model, batch, collator, ranks)
        except interrupting.Interrupted:  # caught in here, so that FSDP ends its forward pass
            return None

    try:
        for share in data.make_loader(collator, sampler, ranks.device):
            totals = ranks.agree(share)
            scores.count += totals.questions
            scores.targets += totals.targets
            scores.shortened += totals.shortened
            scores.skipped += len(totals.bad_rows)
            for batch in collator.padded(share, totals.passes if ranks.sharded else 0):
                with ranks.autocast():
                    predicted = model(batch.to(ranks.device), predict)
                if predicted is None:
                    break
                losses, lines = predicted
                sums |= {name: sums.get(name, 0) + loss.double() for name, loss in losses.items()}
                for number, line in zip(batch.numbers, lines, strict=False):
                    predictions.append(
                        examples.example(number).as_line() | line | {"index": number}
                    )
            if bar is not None:
                bar.update(totals.questions)
        if ranks.any(stopping.requested.is_set()):  # the last batch may be unfinished
            raise stopping.Stop
    finally:
        sharding.release(model)
        model.train(was_training)
    for own_sums, lines in ranks.gather(
        ({name: value.item() for name, value in sums.items()}, predictions)
    ):
        scores.sums.update(own_sums)
        scores.predictions += lines
    scores.predictions.sort(key=lambda line: line["index"])
    scores.measures = task.metrics(scores.predictions)
    scores.trained_on = len(examples.trained_on)
    if scores.trained_on:
        seen = set(examples.trained_on.tolist())
        scores.held_out = task.metrics(
            [line for line in scores.predictions if line["index"] not in seen]
        )
    return scores


@dataclasses.dataclass
class Job:
    task: Task
    stored: model_files.ModelFiles
    examples: Examples
    output: Path | None  # None if the answers are only printed


def prepare(args: Namespace) -> Job:
    if mixture.is_mixture(args.dataset or ""):
        raise UserError(f"{args.dataset} is a mixture; evaluate one of its datasets at a time")
    stored = model_files.locate(args.model)
    task = find_task(stored.info.get("task"))(
        Namespace(**stored.info.get("task_flags", {}) | vars(args))
    )
    ledger = data.ledger_of(stored.folder, args.dataset, task.splits) if args.dataset else None
    options = sources.Options.of(args, ledger=ledger or Ledger())
    if args.dataset:
        source = task.splits(args.dataset, options)
        examples = source.for_scoring(args.split)
        if ledger is None and source.made and stored.info.get("dataset") == Path(args.dataset).name:
            raise UserError(
                f"{args.model} has format 1 and doesn't know its training images, so no split can be drawn for it. "
                "Score its checkpoint on the data as it was in training, or pass a file of held-out rows"
            )
    else:
        listed = sources.read_lines(args.questions_file) if args.questions_file else ()
        examples = task.asked(stored, list(dict.fromkeys([*args.question, *listed])))
    task.set_up(stored, examples)
    examples = splits.subset(task.usable(examples), args.limit)
    task.check([examples], labelled=False)
    if not len(examples):
        split = f" in its {args.split} split" if args.split else ""
        raise UserError(f"{args.dataset or args.image} has no questions{split}")
    if ledger:
        check.mark_trained(args.dataset, examples, ledger, options.unit)
    printed = args.image and not args.output and len(examples.firsts()) == 1
    output = None if printed else results.folder(args.output)
    stored.download()
    if Path(args.model).is_dir() and Path(args.model).resolve() != stored.folder:
        print(f"Using {stored.folder.name}, the best checkpoint of {args.model}.", file=sys.stderr)
    return Job(task, stored, examples, output)


def evaluate(place: launch.Place, job: Job) -> int:
    task, args, examples = job.task, job.task.args, job.examples
    timeout = timedelta(minutes=args.timeout_minutes)
    dist.init_process_group(
        place.backend, rank=place.rank, world_size=place.world_size, timeout=timeout
    )
    ranks = Ranks(place, args)
    model = task.load_model(job.stored, ranks, training=False).place(place.device)
    if args.feature_cache and args.dataset:
        model.use_cache(
            task.encoder, args.cache_gb, place.local_size
        )  # what training has cached is read
    labelled = bool(examples.index["answer_bytes"].all())
    collator = task.collator(
        examples, model, args.eval_batch_size, loss=labelled and args.loss, generate=True
    )
    try:
        with console.progress(total=len(examples), unit="question", disable=not ranks.first) as bar:
            scores = score(task, model, collator, ranks, again=False, bar=bar)
    except stopping.Stop as stop:
        if stop.bad_rows:
            raise UserError(f"{stop.bad_rows[0]}. Fix it, or pass --skip-bad-rows") from None
        return EXIT_STOPPED
    if ranks.first:
        write_results(job, scores)
    return 0


def write_results(job: Job, scores: Scores) -> None:
    args, table = job.task.args, scores.predictions
    if job.output is None:
        for line in table:
            print(
                line["prediction"]
                if len(table) == 1
                else f"{line['question']} {line['prediction']}"
            )
        if any(scores.mishaps().values()):
            print(scores.describe(), file=sys.stderr)
        return
    fields = {
        name: report.means(lines) | {"count": len(lines)}
        for name, lines in report.by_field(table).items()
    }
    metrics: dict[str, Any] = scores.metrics() | scores.mishaps() | {"fields": fields}
    metrics |= {name: None for name in ("anls", "exact_match") if name not in metrics}
    source = args.dataset or args.image or "prompts"
    with results.writing(job.output) as draft:
        storage.write_text(
            draft / "metrics.json", json.dumps(metrics, indent=1, ensure_ascii=False)
        )
        report.save_predictions(draft / "predictions.jsonl", table)
        report.write_for_evaluation(draft / "report.html", args.model, source, job.examples, table)
        extras = job.task.write_extras(draft, job.examples, scores)
    written = ["metrics.json", "predictions.jsonl", "report.html", *extras]
    log.info(f"{scores.describe()}\nIn {job.output}: {', '.join(written)}")


def main(argv: Sequence[str] | None = None) -> int:
    with one_line_errors():
        args = flags.parse_evaluate(argv, __doc__)
        console.setup(speaks=launch.is_first())
        with launch.prepared(prepare, args) as job:
            if not launch.spawns(args):
                return launch.as_rank(0, evaluate, job)
            return launch.watch(
                mp.spawn(launch.as_rank, (evaluate, job), job.world_size, join=False), job
            )


if __name__ == "__main__":
    launch.leave(main())
