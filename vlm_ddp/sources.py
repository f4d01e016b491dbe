"""Find and index the splits of a file, a folder or a Hub repository."""

import dataclasses
import os
import re
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlm_ddp import files, hub
from vlm_ddp.columns import ROLES, Reading
from vlm_ddp.errors import UserError
from vlm_ddp.index import Examples, Source
from vlm_ddp.ledger import Ledger

SPLIT_NAMES = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing"}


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
    parse: Any = None  # not a flag: a task's own row format
    format_1: bool = False  # not a flag: a run of checkpoint format 1 goes on with the examples that it had
    ledger: Ledger = field(default_factory=Ledger)  # not a flag: a split that we draw follows it

    @classmethod
    def of(cls, args: Namespace, **others: Any) -> "Options":
        given = {name: getattr(args, name) for name in FLAGS if hasattr(args, name)}
        pairs = [pair.partition("=") for pair in args.columns]
        given["columns"] = {role.strip().lower(): column for role, _, column in pairs}
        return cls(**given, **others)

    @property
    def unit(self) -> str:
        """What stays on one side of a split. --split-by may part the pages of one large PDF."""
        return "image" if self.split_by else "document"

    def repository(self, repo: str) -> str:
        if not self.data_dir:
            return repo
        if not (copy := Path(self.data_dir, repo.partition("/")[2])).is_dir():
            raise UserError(f"--data-dir {self.data_dir} has no folder {copy.name}")
        return str(copy.resolve())

    def reading(self, folder: Path, sheet: bool = False) -> Reading:
        if unknown := self.columns.keys() - ROLES.keys():
            raise UserError(f"--columns: {unknown.pop()!r} is not one of {', '.join(ROLES)}")
        return Reading(
            root=os.path.abspath(self.image_root or folder),
            columns=self.columns,
            fields=tuple(self.fields),
            prompts=read_lines(self.prompts_file) if self.prompts_file else (),
            sheet=sheet,
            parse=self.parse,
            ignored=tuple(self.ignore_columns),
            skip_empty_cells=self.skip_empty_cells,
            format_1=self.format_1,
        )


FLAGS = {option.name for option in dataclasses.fields(Options)} - {"parse", "format_1", "ledger"}


def read_lines(path: str) -> tuple[str, ...]:
    """A file with one prompt or question on each line."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"can't read {path} as UTF-8 text: {error}") from None
    if not (filled := tuple(line.strip() for line in lines if line.strip())):
        raise UserError(f"{path} is empty; write one question or prompt on each line")
    return filled


def looks_local(name: str) -> bool:
    """A mistyped path should not be sent to the Hub as a dataset's name."""
    return Path(name).suffix.lower() in files.SUFFIXES or Path(name).parent.is_dir()


def name_of(path: Path) -> str:
    """receipts/train.csv is named after its folder."""
    generic = path.is_file() and path.stem.lower() in (*SPLIT_NAMES, "val", "metadata")
    return (path.resolve().parent if generic else path.resolve()).stem


def split_files(path: Path) -> dict[str, list[Path]]:
    """The data files of each split. Data that has no splits is under the key "all"."""
    if path.is_file():
        return {"all": [path]}
    near = [*path.glob("*"), *path.glob("data/*"), *path.glob("*/metadata.*")]
    tables = sorted({file for file in near if file.suffix.lower() in files.SUFFIXES and file.name[0] not in ".~"})
    found = {}
    for split, names in SPLIT_NAMES.items():
        pattern = re.compile(rf"({names})([-_]\d+(-of-\d+.*)?)?", re.IGNORECASE)
        if own := [f for f in tables if pattern.fullmatch(f.parent.name if f.stem == "metadata" else f.stem)]:
            found[split] = own
    if not found:
        metadata = [file for file in tables if file.stem.lower() == "metadata"]
        if not metadata and len(tables) != 1:
            listed = ", ".join(file.name for file in tables[:5]) or "no data file"
            raise UserError(f"{path} has no train, validation, test or metadata file (it has {listed}); pass one file")
        found["all"] = metadata or tables
    for own in found.values():
        if len({file.suffix.lower() for file in own}) > 1:
            raise UserError(f"{path} holds one split in several formats ({own[0].name}, {own[-1].name}); pass one file")
    return found


def from_files(paths: list[Path], options: Options) -> Examples:
    return indexed(file_sources(paths, options), options)


def file_sources(paths: list[Path], options: Options) -> list[Source]:
    given = [*options.columns.values(), *options.fields]
    if paths[0].suffix.lower() == ".parquet":  # as one table, since an image's questions may span shards
        name = str(paths[0]) + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
        return [Source(name, files.read_parquet(paths), options.reading(paths[0].parent))]
    sheet = paths[0].suffix.lower() in files.SHEETS
    return [Source(str(path), files.read(path, given), options.reading(path.parent, sheet)) for path in paths]


def hub_splits(repo: str, config: str | None) -> dict[str, str]:
    """The repository's name for each split, by our name."""
    ours = {alias: name for name, aliases in SPLIT_NAMES.items() for alias in aliases.split("|")}
    return {ours.get(theirs, theirs): theirs for theirs in hub.splits(repo, config)}


def from_hub(repo: str, configs: list[str | None], split: str, options: Options, lenient: bool = False) -> Examples:
    for config in configs:
        if split not in (has := hub_splits(repo, config)):
            raise UserError(f"{repo} has no split {split!r}, only {', '.join(has)}")
    split = has[split]
    hub.announce(repo, configs, split, options.max_rows)
    sources = []
    for config in configs:
        if paths := hub.text_files(repo, config, split):  # `datasets` would read 007 as a number
            sources += file_sources(paths, options)
        else:
            rows = hub.read(repo, config, split, options.max_rows)
            name = f"{Path(repo).name}{f':{config}' if config else ''} [{split}]"
            sources.append(Source(name, rows, options.reading(hub.downloads()[0]), local=False, lenient=lenient))
    for source in sources:  # a stranger's rows must not be able to name the user's own pictures
        allowed = [*hub.downloads(), *([Path(options.image_root)] if options.image_root else [])]
        source.reading.confined = tuple(os.path.abspath(folder) + os.sep for folder in allowed)
    return indexed(sources, options)


def indexed(sources: list[Source], options: Options) -> Examples:
    return Examples.join([Examples([source], source.index(options.max_rows)) for source in sources])
