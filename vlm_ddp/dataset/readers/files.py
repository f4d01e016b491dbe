"""Read a file into numbered rows, with every value as typed. Their meaning is in formats.py."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from vlm_ddp.dataset.readers import json_rows, sheets
from vlm_ddp.dataset.rows.columns import KNOWN_COLUMNS, plain
from vlm_ddp.util.errors import BadRow, UserError, first_line

MAX_ROW_BYTES = 64 * 2**20  # room for a few scans embedded as base64
SHEETS = (".csv", ".tsv", ".xlsx")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", *SHEETS)


@dataclass
class Rows:
    """Rows in an Arrow table, which loader workers share without copying it."""

    table: Any  # a `pyarrow.Table`, or the memory-mapped table of a `datasets.Dataset`
    numbers: np.ndarray | None = None  # of each row, as an editor shows it
    json_lines: bool = False  # one column of JSON texts, which may differ in their keys and types
    notes: list[str] = field(default_factory=list)  # sentences on how the file was read
    labels: dict[str, list[str]] = field(default_factory=dict)  # of the columns of class numbers
    strict: bool = True  # False lets the last of two equal JSON keys win

    @property
    def arrow(self) -> pa.Table:
        """The table without the wrapper of `datasets`, which pickles well but slices slowly."""
        return getattr(self.table, "table", self.table)

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def __getitem__(self, row: int) -> Any:
        return self.decode(self.raw(self.arrow.slice(row, 1))[0])

    def __iter__(self) -> Iterator[Any]:
        """Rows for `decode`, which is apart so that one bad row doesn't end the iteration."""
        step = 64 if self.image_column else 8192
        for start in range(0, len(self), step):
            yield from self.raw(self.arrow.slice(start, step))

    def raw(self, part: pa.Table) -> list[Any]:
        if self.json_lines:
            return part.column(0).to_pylist()
        rows = part.to_pylist()
        for column, names in self.labels.items():
            for row in rows:
                row[column] = class_name(row[column], names)
        return rows

    def decode(self, raw: Any) -> Any:
        if not self.json_lines:
            return raw
        if len(raw) > MAX_ROW_BYTES:
            raise BadRow(f"the row is over the limit of {MAX_ROW_BYTES >> 20} MB")
        decoder = json_rows.AS_TYPED if self.strict else json_rows.LAST_KEY_WINS
        try:
            return decoder.decode(raw)
        except json.JSONDecodeError as error:
            raise BadRow(f"not valid JSON: {error.msg} at character {error.pos + 1}") from None
        except RecursionError:
            raise BadRow("the JSON is nested too deeply") from None

    def number(self, row: int) -> int:
        return row + 1 if self.numbers is None else int(self.numbers[row])

    @cached_property
    def image_column(self) -> str | None:
        """The column that holds image bytes, if any."""
        for column in self.table.schema:
            if "binary" in str(column.type):
                return column.name
        return None


def class_name(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [class_name(item, names) for item in value]
    return names[value] if value in range(len(names)) else None  # -1 means that it has no label


def read(path: Path, columns: Sequence[str] = (), strict: bool = True) -> Rows:
    """`columns` are names that the user gave; they help to find a header or a list of rows.

    Data that would be left out, such as a column without a header, is refused if `strict`.
    """
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        usable = ", ".join(SUFFIXES)
        raise UserError(f"{path}: can't read {suffix or 'such'} files; use one of {usable}")
    if suffix == ".parquet":
        return read_parquet([path])
    known = KNOWN_COLUMNS | set(map(plain, columns))
    try:
        if suffix == ".xlsx":
            contents = sheets.read_xlsx(path, known)
        elif suffix in SHEETS:
            contents = sheets.read_csv(path, known, MAX_ROW_BYTES)
        else:
            contents = json_rows.read(path, known)
    except UnicodeDecodeError as error:
        raise not_utf8(path, error) from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror or first_line(error)}") from None
    if contents.losses and strict:
        raise UserError(contents.losses[0])
    notes = [*contents.notes, *(f"{loss}." for loss in contents.losses)]
    json_lines = suffix not in SHEETS
    return Rows(contents.table, contents.numbers, json_lines, notes, strict=strict)


def not_utf8(path: Path, error: UnicodeDecodeError) -> UserError:
    return UserError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8")


def from_objects(rows: Iterable[dict[str, Any]], notes: list[str]) -> Rows:
    """JSON's escapes can hold a file name that is not UTF-8, which an Arrow string can't."""
    return Rows(json_rows.table([json.dumps(row) for row in rows]), json_lines=True, notes=notes)


def from_dataset(dataset: Any) -> Rows:
    """The rows of a `datasets.Dataset`, with each `ClassLabel` as its name."""
    rows = Rows(dataset.data)
    for column, feature in dataset.features.items():
        item = getattr(feature, "feature", feature)  # of a list
        if hasattr(item, "int2str"):
            rows.labels[column] = item.names
    return rows


def read_parquet(paths: Sequence[Path]) -> Rows:
    import datasets

    datasets.disable_progress_bars()
    try:
        dataset = datasets.Dataset.from_parquet([str(path) for path in paths])
    except (pa.ArrowException, ValueError, datasets.exceptions.DatasetsError) as error:
        cause = first_line(error.__cause__ or error)
        raise UserError(f"{paths[0]}: can't read it as Parquet: {cause}") from None
    return from_dataset(dataset)


def read_saved(folder: Path) -> Rows:
    """A folder that `Dataset.save_to_disk` wrote. Only its Arrow files and their list are read."""
    import datasets

    try:
        shards = json.loads((folder / "state.json").read_bytes())["_data_files"]
        parts = [datasets.Dataset.from_file(str(folder / shard["filename"])) for shard in shards]
        return from_dataset(datasets.concatenate_datasets(parts))
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        cause = first_line(error)
        raise UserError(f"{folder}: can't read the saved dataset: {cause}; save it again") from None
