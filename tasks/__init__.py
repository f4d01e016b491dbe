"""What the loop trains for. `Task` is question answering, and each other task lies here.

`--task NAME` imports NAME.py or NAME/, and uses its `Task`, a subclass that overrides what differs.
"""

import importlib
import pkgutil
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from vlm_ddp.util.lazy import __lazy_modules__  # so that --help needn't wait for torch

from torch import Tensor

import data
import models
from models import VLM
from vlm_ddp import flags
from vlm_ddp.dataset import (
    Examples,
    Options,
    Splits,
    asking,
    catalog,
    documents,
    ledger,
    migration,
    sources,
    splits,
)
from vlm_ddp.dataset.rows import records
from vlm_ddp.inputs import MicroBatch, PromptEncoder, check, remembered
from vlm_ddp.nets import ModelFiles, generation
from vlm_ddp.nets.check import Check
from vlm_ddp.nets.check.sample import Sample
from vlm_ddp.nets.loading import model_files, pretrained
from vlm_ddp.parallel import Ranks, stopping
from vlm_ddp.run import Run
from vlm_ddp.scoring import (
    Line,
    Scores,
    answers,
    confidence,
    judging,
    metrics,
    preview,
    results,
    sheet,
    totals,
)
from vlm_ddp.util import checkpoint_format, lazy
from vlm_ddp.util.checkpoint_info import Info, Verdict
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import UserError


class Task:
    # Picks the best checkpoint. If empty, field F1, box F1, the character error rate or ANLS does,
    # whichever suits the data. Without generation, the loss does.
    main_metric = ""
    higher_is_better = True
    line_scores: tuple[str, ...] = ("anls", "exact_match")  # each prediction has these, from 0 to 1
    remembered: tuple[str, ...] = ()  # its own flags that a checkpoint keeps and a resume must too
    fixed: tuple[str, ...] = ()  # those that only a resume must keep
    try_out: tuple[str, ...] = ("--image", "PAGE.png", "--question", "What is the total?")
    # For the message that ends a run without any update.
    why_no_gradient = "the gradient is zero: the loss doesn't depend on any weight that trains"

    has_prompts = True  # False if the examples are token ids already
    shares_text = True  # False gives each example its own copy of all text after its images
    needs_answers = True  # False if it can train on questions alone
    full_lr = flags.FULL_LR  # the default of --lr
    lora_lr = flags.LORA_LR  # the same with adapters
    encoder: PromptEncoder  # from examples to token ids; set by `load_processor`

    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.processor: Any = None  # anything with `save_pretrained`; each checkpoint gets it
        self.info = Info()  # what a checkpoint remembers of its prompts and its data

    # The loss and the scores.

    def loss(self, model: VLM, batch: MicroBatch) -> dict[str, Tensor]:
        """Sums by name. "loss" trains. All are logged, divided by `batch.count` over all ranks."""
        return {"loss": -model.token_logprobs(batch).sum()}

    def predict(
        self, model: VLM, batch: MicroBatch, examples: Examples, ranks: Ranks
    ) -> list[Line]:
        """A line of predictions.jsonl for each example of the batch."""
        sampling = generation.Sampling(self.args.temperature or 0.0, self.args.top_p)
        any_rank = ranks.any if ranks.sharded else None
        asked = [examples.example(index) for index in batch.indices]
        calibration = self.info.calibration
        is_interrupted = stopping.requested.is_set  # a batch of long answers can take minutes
        lines = answers.predict(
            model, batch, asked, self.encoder, calibration, sampling, any_rank, is_interrupted
        )
        for line, example, index in zip(lines, asked, batch.indices, strict=True):
            line["document"] = int(examples.groups[index])
            judging.judge(line, example)
        return lines

    def metrics(self, predictions: list[Line]) -> dict[str, float]:
        """Of the lines of all ranks."""
        means = metrics.means(predictions, self.line_scores)
        return totals.metrics(predictions) | means | confidence.metrics(predictions)

    # For tasks that learn from the model's own answers, or compare it with its start.

    def rollout(
        self, model: VLM, batches: list[MicroBatch], ranks: Ranks
    ) -> tuple[list[MicroBatch], dict[str, float]]:
        """The micro-batches that a step trains on, and numbers to log. GRPO samples them here."""
        return batches, {}

    def starting_state(
        self, model: VLM, run: Run, sets: list[Examples], ranks: Ranks
    ) -> dict[str, Tensor]:
        """Tensors for every checkpoint to keep. A resume overwrites them with the saved ones.

        `sets` are the training set and then the validation sets.
        """
        return {}

    # Where the examples and the model come from. This runs once per machine, before the ranks meet.

    @staticmethod
    def add_flags(parser: flags.Parser) -> None:
        """Question answering has all its flags in vlm_ddp/flags.py."""

    def open_dataset(self, dataset: str, options: Options) -> Splits:
        return data.open_dataset(dataset, options)

    def from_command_line(self, files: ModelFiles, questions: list[str]) -> Examples:
        """What `evaluate.py` is asked without a dataset."""
        args, info = self.args, files.info
        asked = records.as_questions(questions, info) or records.trained_questions(info)
        if not args.image:
            raise UserError("--question and --questions-file need --image")
        if not asked:
            raise UserError(f"{args.model} has no questions of its own; pass --question")
        by_page = not info.several_pages if args.by_page is None else args.by_page
        parse = partial(documents.asking, asked, info.system)
        return documents.ask(Path(args.image), {}, parse, by_page)

    def base_model(self) -> ModelFiles:
        return model_files.locate(self.args.model)

    def load_processor(self, files: ModelFiles, examples: Examples) -> None:
        self.encoder = pretrained.load_encoder(files, pretrained.PromptOptions.of(vars(self.args)))
        self.processor = self.encoder.processor

    def usable(self, examples: Examples) -> Examples:
        """Those that this model can take."""
        return check.within_image_limit(examples, self.encoder)

    def bad_rows(self, examples: Examples, trains: bool) -> dict[int, str]:
        """What this task can't take in a set of a run: the cause, by the example's index."""
        return {}

    def load_model(self, files: ModelFiles, ranks: Ranks, training: bool) -> VLM:
        args, dtype, device = self.args, ranks.dtype, ranks.device
        if not training:
            return pretrained.load_model(files, dtype, device, args.attention, VLM)
        vocabulary = self.info.vocabulary
        return models.load_for_training(files, args, dtype, device, vocabulary)

    # What people are shown.

    def preview(self, path: Path, train_set: Examples, val_sets: dict[str, Examples]) -> None:
        preview.write(path, train_set, val_sets, self.encoder)

    def write_files(self, folder: Path, scores: Scores) -> list[str]:
        """What `evaluate.py` writes beside its three usual files. Returns their names."""
        args, lines = self.args, scores.predictions
        if args.image:
            by_question = bool(args.question or args.questions_file)
            return sheet.write(folder, scores, args.min_confidence, by_question)
        if not any(line["answers"] for line in lines):
            results.write_submission(folder / "submission.json", lines)
            return ["submission.json"]
        return []

    # The rest is the same for every task.

    @property
    def collator_class(self) -> type[data.Collator]:
        return data.Collator

    def collator(
        self,
        examples: Examples,
        model: VLM,
        training: bool = False,
        loss: bool = True,
        generate: bool = False,
        last_epoch: int = 0,
    ) -> data.Collator:
        args = self.args
        limit = args.max_new_tokens or self.info.max_new_tokens or remembered.SHORTEST_LIMIT
        batch_size = args.batch_size if training else args.eval_batch_size
        return self.collator_class(
            examples,
            self.encoder if self.has_prompts else self.processor,
            args,
            batch_size=1 if model.one_at_a_time else batch_size,
            level=model.level,
            training=training,
            loss=loss,
            generate=limit if generate else 0,
            needs_image=model.needs_image,
            last_epoch=last_epoch,
            shares_text=self.shares_text,
        )


def names() -> list[str]:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])  # files and folders
    return sorted(module.name for module in modules if not module.name.startswith("_"))


def for_checkpoint(files: ModelFiles) -> type[Task]:
    """A model from someone's own task can still answer questions, if it answers in text."""
    name = files.info.task
    if name and name not in names() and files.answers_in_text:
        log.info(f"These scripts lack the model's task, {name}, so it gets the usual scores.")
        return Task
    return find(name)


def find(name: str | None) -> type[Task]:
    """A checkpoint names its task, so only the files that lie in this folder can be named."""
    if not name:
        return Task
    if name not in names():
        raise UserError(f"there is no task {name!r}; tasks/ has {', '.join(names())}")
    lazy.import_all()  # a task needs torch even for its --help
    return importlib.import_module(f"tasks.{name}").Task


def check_model(
    task: Task, model: VLM, examples: Examples, ranks: Ranks, stored: Verdict | None
) -> Verdict:
    """Find how much an image's questions may share, and which speed-ups are exact on this device.

    A `stored` verdict spares that, if it is for the same code and libraries.
    """
    args = task.args
    checker = Check(model, args.sharing, ranks.any)
    if stored and checker.holds(stored):
        return stored
    if not task.has_prompts:
        batches = task.collator(examples, model, training=True)[0, [0]]
        return checker.on_batches(batches, lambda *pair: task.loss(*pair)["loss"])

    sample = Sample(model, task.encoder, examples)
    if model.training:
        sample.limits = (args.batch_size, args.pack_tokens, args.pack_images)
        sample.buckets = args.compile
        sample.will_recur = not args.augment
    else:
        sample.limits = (args.eval_batch_size, args.pack_tokens, args.pack_images)
        if model.family.tested:  # a small image is enough, and a page may take seconds
            sample.examples = None
    return checker.on_prompts(sample)


def load_data(task: Task, run: Run) -> tuple[ModelFiles, Examples, dict[str, Examples]]:
    """Index and check the data of a run. This needs the model's processor, but not its weights."""
    args = task.args
    start = run.checkpoint
    if not start and args.model and Path(args.model).is_dir():
        start = model_files.locate(args.model).folder
    train_set, val_sets, options = read_sets(task, run, start)
    files = run.own_weights or task.base_model()
    if not start and files.info.format:  # one of our checkpoints, which has come from the Hub
        start = files.folder
        train_set, val_sets, options = read_sets(task, run, start)
    inherited = checkpoint_format.read_info(start) if start else Info()

    task.load_processor(files, train_set)
    train_set = task.usable(train_set)
    for name, examples in val_sets.items():
        val_sets[name] = splits.subset(task.usable(examples), args.max_val_item_count)
    if task.has_prompts:
        sets = [train_set, *val_sets.values()]
        task.info = asking.of_run(train_set, inherited)
        asking.apply(task.info, sets)
        check.check(
            sets,
            task.encoder,
            args.skip_bad_rows,
            task.needs_answers,
            lambda examples: task.bad_rows(examples, trains=examples is train_set),
        )
    check.check_sets(args.dataset, train_set, val_sets)
    if task.has_prompts:
        limit = max(remembered.answer_limit(train_set, task.encoder), inherited.max_new_tokens or 0)
        task.info = remembered.with_prompts(task.info, task.encoder, args.max_new_tokens or limit)
    task.info.task_flags = {name: getattr(args, name) for name in task.remembered}

    run.ledger.record(train_set, ledger.TRAIN)
    for name, examples in val_sets.items():
        check.mark_trained(f"the validation set {name}", examples, run.ledger, options.unit)
    return files, train_set, val_sets


def read_sets(
    task: Task, run: Run, start: Path | None
) -> tuple[Examples, dict[str, Examples], Options]:
    """What the checkpoint `start` has trained on is never held out, and the other way round."""
    args = task.args
    if not run.checkpoint:
        earlier = migration.ledger_of(start, args.dataset, task.open_dataset) if start else None
        run.ledger = earlier or ledger.Ledger()
        if args.train_on_held_out:
            run.ledger = run.ledger.trained_only()
    if run.needs_migration:
        run.migrate(task.open_dataset)
    options = Options.of(args, start, migrated=run.migrated_flags is not None, ledger=run.ledger)
    train_set, val_sets = catalog.load(args, task.open_dataset, options)
    return train_set, val_sets, options


def load_for_scoring(task: Task, files: ModelFiles) -> Examples:
    """Index and check what `evaluate.py` is given."""
    args = task.args
    task.info = files.info
    options = Options.of(args)
    if args.dataset:
        known = migration.ledger_of(files.folder, args.dataset, task.open_dataset)
        examples, options = catalog.for_scoring(args, files.folder, task.open_dataset, known)
    else:
        listed = sources.read_lines(args.questions_file) if args.questions_file else ()
        questions = list(dict.fromkeys([*args.question, *listed]))
        examples = task.from_command_line(files, questions)

    task.load_processor(files, examples)
    examples = splits.subset(task.usable(examples), args.limit)
    if task.has_prompts:
        asking.apply(task.info, [examples])
        check.check([examples], task.encoder, args.skip_bad_rows, labelled=False)
    if not len(examples):
        split = f" in its {args.split} split" if args.split else ""
        raise UserError(f"{args.dataset or args.image} has no questions{split}")
    if task.has_prompts and not task.info.max_new_tokens:  # a model that we haven't trained
        task.info.max_new_tokens = remembered.answer_limit(examples, task.encoder)
    check.mark_trained(args.dataset, examples, options.ledger, options.unit)
    return examples
