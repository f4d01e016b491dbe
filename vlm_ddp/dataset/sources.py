"""Find and index the splits of a file, a folder or a Hub repository."""

import dataclasses
import os
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlm_ddp.dataset import hub
from vlm_ddp.dataset.index import Examples, Source
from vlm_ddp.dataset.ledger import Ledger
from vlm_ddp.dataset.readers import files, folders
from vlm_ddp.dataset.readers.folders import SPLIT_NAMES
from vlm_ddp.dataset.rows import records
from vlm_ddp.dataset.rows.columns import ROLES, Parser, Reading
from vlm_ddp.dataset.schemas import Schema
from vlm_ddp.flags import DEFAULT_RECORD_FORMAT
from vlm_ddp.util import checkpoint_format
from vlm_ddp.util.checkpoint_info import Info
from vlm_ddp.util.errors import UserError


@dataclass
class Options:
    """The flags that say how to read a dataset. A mixture may set them for each source."""

    columns: dict[str, str] = field(default_factory=dict)
    fields: tuple[str, ...] = ()
    ignore_columns: tuple[str, ...] = ()
    skip_empty_cells: bool = False
    image_root: str | None = None
    prompts_file: str | None = None
    max_rows: int | None = None
    split_ratios: tuple[float, ...] | None = None
    split_by: str | None = None
    data_dir: str | None = None

    # The rest are not flags.
    parse: Parser | None = None  # a task's own row format
    migrated: bool = False  # the run began in checkpoint format 1: see migration.py
    ledger: Ledger = field(default_factory=Ledger)  # a split that we draw agrees with it
    record_format: str = DEFAULT_RECORD_FORMAT  # a flag, but the same for all sources
    # Of the records that were read before, so that validation is asked for the fields of training.
    schemas: dict[str, Schema] = field(default_factory=dict)

    @classmethod
    def of(cls, args: Namespace, checkpoint: Path | None = None, **others: Any) -> "Options":
        """Without the flag, records are asked for as the `checkpoint` has learnt them."""
        given = {name: getattr(args, name) for name in FLAGS if hasattr(args, name)}
        pairs = [pair.partition("=") for pair in args.columns]
        given["columns"] = {role.strip().lower(): column for role, _, column in pairs}
        info = checkpoint_format.read_info(checkpoint) if checkpoint else Info()
        trained_format = info.record_format or DEFAULT_RECORD_FORMAT
        given["record_format"] = getattr(args, "record_format", None) or trained_format
        return cls(**given, **others)

    @property
    def unit(self) -> str:
        """What stays on one side of a split. --split-by may part the pages of one large PDF."""
        return "image" if self.split_by else "document"

    def repository(self, repo: str) -> str:
        if not self.data_dir:
            return repo
        _, _, name = repo.partition("/")
        copy = Path(self.data_dir, name)
        if not copy.is_dir():
            raise UserError(f"--data-dir {self.data_dir} has no folder {copy.name}")
        return str(copy.resolve())

    def reading(self, folder: Path, sheet: bool = False) -> Reading:
        unknown = self.columns.keys() - ROLES.keys()
        if unknown:
            raise UserError(f"--columns: {unknown.pop()!r} is not one of {', '.join(ROLES)}")
        return Reading(
            root=os.path.abspath(self.image_root or folder),
            root_is_given=bool(self.image_root),
            columns=self.columns,
            fields=tuple(self.fields),
            prompts=read_lines(self.prompts_file) if self.prompts_file else (),
            sheet=sheet,
            parse=self.parse,
            ignored=tuple(self.ignore_columns),
            skip_empty_cells=self.skip_empty_cells,
            record_format=self.record_format,
        )


FLAGS = {option.name for option in dataclasses.fields(Options)}
FLAGS -= {"parse", "migrated", "ledger", "record_format", "schemas"}


def read_lines(path: str) -> tuple[str, ...]:
    """A file with one prompt or question on each line."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"can't read {path} as UTF-8 text: {error}") from None
    filled = tuple(line.strip() for line in lines if line.strip())
    if not filled:
        raise UserError(f"{path} is empty; write one question or prompt on each line")
    return filled


def looks_local(name: str) -> bool:
    """A mistyped path should not be sent to the Hub as a dataset's name."""
    return Path(name).suffix.lower() in files.SUFFIXES or Path(name).parent.is_dir()


def name_of(path: Path) -> str:
    """receipts/train.csv is named after its folder."""
    generic = path.is_file() and path.stem.lower() in (*SPLIT_NAMES, "val", "metadata")
    if generic:
        return path.resolve().parent.stem
    return path.resolve().stem


def split_files(path: Path, lone_file_wins: bool = False) -> dict[str, list[Path]]:
    """The data files of each split. Data that has no splits is under the key "all"."""
    return {"all": [path]} if path.is_file() else folders.splits(path, lone_file_wins)


def from_files(paths: list[Path], options: Options) -> Examples:
    sources = file_sources(paths, options)
    if isinstance(paths, folders.Chosen):
        sources[0].rows.notes += paths.notes
    return indexed(sources, options)


def file_sources(paths: list[Path], options: Options) -> list[Source]:
    first = paths[0]
    if first.is_dir():
        rows = files.read_saved(first) if folders.is_saved(first) else folders.read_captions(first)
        return [Source(str(first), rows, options.reading(first))]
    if first.suffix.lower() == ".parquet":  # as one table: an image's questions may span shards
        name = str(first)
        if len(paths) > 1:
            name += f" and {len(paths) - 1} more"
        rows = files.read_parquet(paths)
        return [Source(name, rows, options.reading(first.parent))]
    given = [*options.columns.values(), *options.fields]
    sheet = first.suffix.lower() in files.SHEETS
    sources = []
    for path in paths:
        rows = files.read(path, given, strict=not options.migrated)
        sources.append(Source(str(path), rows, options.reading(path.parent, sheet)))
    return sources


def hub_splits(repo: str, config: str | None) -> dict[str, str]:
    """The repository's name for each split, by our name."""
    ours = {alias: name for name, aliases in SPLIT_NAMES.items() for alias in aliases.split("|")}
    return {ours.get(theirs, theirs): theirs for theirs in hub.splits(repo, config)}


def from_hub(
    repo: str, configs: list[str | None], split: str, options: Options, lenient: bool = False
) -> Examples:
    for config in configs:
        available = hub_splits(repo, config)
        if split not in available:
            raise UserError(f"{repo} has no split {split!r}, only {', '.join(available)}")
    split = available[split]
    hub.announce(repo, configs, split, options.max_rows)
    sources = []
    for config in configs:
        paths = hub.text_files(repo, config, split)
        if paths:  # we read these ourselves, since `datasets` would read 007 as a number
            sources += file_sources(paths, options)
        else:
            rows = hub.read(repo, config, split, options.max_rows)
            name = f"{Path(repo).name}:{config}" if config else Path(repo).name
            reading = options.reading(hub.downloads()[0])
            sources.append(Source(f"{name} [{split}]", rows, reading, local=False, lenient=lenient))

    # A stranger's rows must not be able to name the user's own pictures.
    allowed = hub.downloads()
    if options.image_root:
        allowed.append(Path(options.image_root))
    for source in sources:
        source.reading.confined = tuple(os.path.abspath(folder) + os.sep for folder in allowed)
    return indexed(sources, options)


def indexed(sources: list[Source], options: Options) -> Examples:
    def read() -> list[Examples]:
        return [Examples([source], source.index(options.max_rows)) for source in sources]

    parts = read()
    readings = [source.reading for source in sources]
    if any(reading.schemas for reading in readings):  # they hold records
        records.settle(readings, options.schemas)
        parts = read()
    return Examples.join(parts)
