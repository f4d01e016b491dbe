"""From what `--dataset` names to its splits, and to a run's training and validation sets."""

import dataclasses
import re
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from vlm_ddp.dataset import mixture, sources, splits
from vlm_ddp.dataset.index import Examples
from vlm_ddp.dataset.ledger import TEST, TRAIN, UNKNOWN, VALIDATION, Ledger
from vlm_ddp.dataset.sources import Options
from vlm_ddp.synthetic import demo
from vlm_ddp.util import checkpoint_format, storage
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import UserError

DEFAULT_RATIOS = (95, 5, 0)
HUB_RATIOS = (95, 2.5, 2.5)
ONE_TABLE = ("cauldron", "vqainstruct")  # named datasets that come without splits


@dataclass
class Splits:
    """The splits of one dataset. Each is read when it is asked for."""

    name: str
    available: list[str]  # data that came without splits has the one named "all"
    read: Callable[[str], Examples]
    options: Options
    named: bool = False  # one of data.py's
    local: bool = False  # in the user's files
    drawn: dict[str, Examples] = field(default_factory=dict)

    def get(self, split: str, hold_out: bool = True) -> Examples:
        """Data without a validation split gives up some of its documents for one, if `hold_out`."""
        self.check_options()
        whole = "all" if "all" in self.available else "train"
        wants_split = hold_out or self.options.split_ratios or self.options.split_by
        draws = wants_split and "validation" not in self.available and whole in self.available
        if draws and split in splits.NAMES and (split == "train" or split not in self.available):
            if not self.drawn:
                self.drawn = splits.make(self.read(whole), self.options, DEFAULT_RATIOS)
            return self.drawn[split]
        if split == "train":
            split = whole
        if split not in self.available:
            raise UserError(f"{self.name} has no {split} split, only {', '.join(self.available)}")
        return self.read(split)

    def check_options(self) -> None:
        ratios = self.options.split_ratios
        if "validation" in self.available:
            takes_ratios = self.named and self.name in ONE_TABLE
            if (ratios or self.options.split_by) and not takes_ratios:
                raise UserError(
                    f"{self.name} has its own validation split; drop --split-ratios and --split-by"
                )
        elif "test" in self.available and ratios and ratios[2]:
            raise UserError(
                f"{self.name} has its own test split; give --split-ratios two shares, such as 95,5"
            )

    def for_scoring(self, split: str | None = None) -> Examples:
        """The named split; else the validation split; else the only one there is."""
        if split or len(self.available) > 1:
            return self.get(split or "validation")
        return self.get(self.available[0], hold_out=False)


type Opener = Callable[[str, Options], Splits]


def open_unnamed(dataset: str, options: Options, known: list[str]) -> Splits:
    """The drawn data, a file, a folder, or OWNER/NAME[:CONFIG,...] on the Hub."""
    name, _, suffix = dataset.partition(":")
    if name == "demo":
        return of_files(suffix or "demo", demo.folder(suffix), options)
    if Path(dataset).exists():
        return of_files(sources.name_of(Path(dataset)), Path(dataset), options)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not sources.looks_local(name):
        configs: list[str | None] = [*suffix.split(",")] if suffix else [None]
        read = partial(sources.from_hub, name, configs, options=options)
        available = list(sources.hub_splits(name, configs[0]))
        return Splits(name.rpartition("/")[2], available, read, options)
    raise UserError(
        f"the dataset {dataset} is not a file, a folder, a Hub id, or {', '.join(known)} or demo"
    )


def of_files(name: str, path: Path, options: Options) -> Splits:
    files = sources.split_files(path, lone_file_wins=options.migrated)

    def read(split: str) -> Examples:
        return sources.from_files(files[split], options)

    return Splits(name, list(files), read, options, local=True)


def fixed_split(repo: str, configs: list[str], split: str, options: Options) -> Examples:
    """Of a huge table. Finding the copies of its held-out images is slow, so it is done once."""
    if split not in splits.NAMES:
        raise UserError(f"there is no split {split!r}, only {', '.join(splits.NAMES)}")
    whole = sources.from_hub(repo, list(configs), "train", options, lenient=True)
    ratios = options.split_ratios or HUB_RATIOS

    def assign(folder: Path) -> None:
        starts = np.searchsorted(whole.index["source"], range(1, len(configs)))
        rows_by_config = zip(np.split(whole.index["row"], starts), configs, strict=True)
        drawn = np.concatenate(
            [splits.by_chance(rows, ratios, name) for rows, name in rows_by_config]
        )
        np.save(folder / "split.npy", splits.keep_apart(whole, drawn, whole.groups))

    key = repr((configs, ratios, whole.fingerprint())).encode()
    assigned = np.load(storage.cached_folder("splits", key, assign) / "split.npy")
    return whole.select(assigned == splits.NAMES.index(split))


def load(
    args: Namespace, open_dataset: Opener, options: Options
) -> tuple[Examples, dict[str, Examples]]:
    """The training set, and the validation sets by name."""
    if mixture.is_mixture(args.dataset):
        plan = mixture.read(Path(args.dataset), options)
    else:
        plan = mixture.Mixture([mixture.Entry(args.dataset, options)], {}, None)
    given = list(plan.validation.items())
    if args.val_dataset:
        given = [validation_entry(text, options) for text in args.val_dataset]
    given_sets = [(name, open_dataset(entry.dataset, entry.options)) for name, entry in given]
    datasets = [open_dataset(entry.dataset, entry.options) for entry in plan.sources]
    hold_out = args.validation and not given
    train_set = plan.mix([free_to_train(dataset, hold_out) for dataset in datasets])

    sets = []
    if hold_out:
        sets = own_validation_sets(datasets)
        adds_docvqa = any(dataset.named and dataset.name in ONE_TABLE for dataset in datasets)
        if adds_docvqa and "docvqa" not in dict(sets):
            sets.append(("docvqa", open_dataset("docvqa", options).read("validation")))
    elif args.validation:
        sets = [(name or dataset.name, dataset.for_scoring()) for name, dataset in given_sets]

    for _, examples in sets:
        options.ledger.record(examples, VALIDATION)
    for dataset in datasets:
        record_unused(dataset, TEST)
        if not hold_out:
            record_unused(dataset, VALIDATION)
    return train_set, with_unique_names(sets)


def record_unused(dataset: Splits, side: int) -> None:
    """A split that this run doesn't score is held out from later rounds all the same."""
    split = splits.NAMES[side]
    if dataset.local and split in dataset.available:
        with suppress(UserError):  # whoever scores it is told
            dataset.options.ledger.record(dataset.read(split), side)


def free_to_train(dataset: Splits, hold_out: bool) -> Examples:
    """Its training split, without the documents that the model has been held out from."""
    examples = dataset.get("train", hold_out)
    ledger = dataset.options.ledger
    if not (ledger.stored["split"] != TRAIN).any():
        return examples
    is_held_out = Ledger(ledger.stored).held_out(examples) != UNKNOWN
    way_out = "To train on them, and so lose them for scoring, pass --train-on-held-out"
    has_faults = any(source.faults for source in examples.sources)
    if is_held_out.all() and (len(examples) or dataset.drawn) and not has_faults:
        raise UserError(f"all documents of {dataset.name} are held out from this model. {way_out}")
    if is_held_out.any():
        count = len(np.unique(examples.groups[is_held_out]))
        first = examples.where(int(is_held_out.argmax()))
        log.info(
            f"{count:,} documents of {dataset.name} are held out from this model and don't train, "
            f"such as that of {first}. {way_out}."
        )
    return examples.select(~is_held_out)


def own_validation_sets(datasets: list[Splits]) -> list[tuple[str, Examples]]:
    """A source has none if the model has trained on all its documents before."""
    sets = []
    for dataset in datasets:
        examples = dataset.get("validation")
        all_have_trained = (
            not len(examples) and dataset.drawn and len(dataset.options.ledger.stored)
        )
        if not all_have_trained:
            sets.append((dataset.name, examples))
    if not sets:
        raise UserError(
            f"nothing of {datasets[0].name} is left to validate on, since the model has trained on "
            "its documents before. Pass other rows as --val-dataset, or pass --no-validation"
        )
    return sets


def validation_entry(text: str, options: Options) -> tuple[str, mixture.Entry]:
    """[NAME=]SOURCE. It is taken whole."""
    name, source = "", text
    if "=" in text and not Path(text).exists():
        name, source = text.split("=", 1)
    whole = dataclasses.replace(options, split_ratios=None, split_by=None, max_rows=None)
    return name, mixture.Entry(source, whole)


def with_unique_names(sets: list[tuple[str, Examples]]) -> dict[str, Examples]:
    """Names that can start a metric's name and a file's. A second "docs" becomes "docs2"."""
    by_name: dict[str, Examples] = {}
    for name, examples in sets:
        name = unique = re.sub(r"[^\w.-]", "_", name)
        number = 1
        while unique in by_name:
            number += 1
            unique = f"{name}{number}"
        by_name[unique] = examples
    return by_name


def for_scoring(
    args: Namespace, checkpoint: Path, open_dataset: Opener, ledger: Ledger | None
) -> tuple[Examples, Options]:
    """The examples of `evaluate.py`, and the options that read them.

    The `ledger` is the checkpoint's, or None if it has trained on unknown images.
    """
    if mixture.is_mixture(args.dataset):
        raise UserError(f"{args.dataset} is a mixture; evaluate one of its datasets at a time")
    info = checkpoint_format.read_info(checkpoint)
    options = Options.of(args, checkpoint, ledger=ledger or Ledger(), schemas=info.schemas)
    dataset = open_dataset(args.dataset, options)
    examples = dataset.for_scoring(args.split)
    its_own_data = info.dataset == Path(args.dataset).name
    if ledger is None and dataset.drawn and its_own_data:
        raise UserError(
            f"{args.model} has format 1 and doesn't know its training images, so no split can be "
            "drawn for it. Score its checkpoint on the data as it was in training, or pass a file "
            "of held-out rows"
        )
    return examples, options
