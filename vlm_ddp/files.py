"""Read a data file into numbered rows, with every value as it was typed. What rows mean is in formats.py."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from vlm_ddp.errors import BadRow, UserError, first_line
from vlm_ddp.formats import KNOWN_COLUMNS, plain

MAX_ROW_BYTES = 64 * 2**20  # room for a few scans embedded as base64
HEADER_WITHIN = 50  # rows
SHEETS = (".csv", ".tsv", ".xlsx")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", *SHEETS)
AS_TYPED = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)  # 9.00 must not become 9.0


@dataclass
class Rows:
    """Rows in an Arrow table, which loader workers share without copying it."""

    table: Any  # a `pyarrow.Table`, or the memory-mapped table of a `datasets.Dataset`
    numbers: np.ndarray | None = None  # of each row, as an editor shows it
    json_lines: bool = False  # one column of JSON texts, which may differ in their keys and types
    notes: list[str] = field(default_factory=list)  # sentences on how the file was read, shown at the start

    @property
    def arrow(self) -> pa.Table:
        """`datasets` wraps it in order to pickle it as a list of files, but slicing the wrapper is slow."""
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
        return part.column(0).to_pylist() if self.json_lines else part.to_pylist()

    def decode(self, raw: Any) -> Any:
        if not self.json_lines:
            return raw
        if len(raw) > MAX_ROW_BYTES:
            raise BadRow(f"the row is over the limit of {MAX_ROW_BYTES >> 20} MB")
        try:
            return AS_TYPED.decode(raw)
        except json.JSONDecodeError as error:
            raise BadRow(f"not valid JSON: {error.msg} at character {error.pos + 1}") from None
        except RecursionError:
            raise BadRow("the JSON is nested too deeply") from None

    def number(self, row: int) -> int:
        return row + 1 if self.numbers is None else int(self.numbers[row])

    @cached_property
    def image_column(self) -> str | None:
        """The column that holds image bytes, if any."""
        return next((column.name for column in self.table.schema if "binary" in str(column.type)), None)


def read(path: Path, columns: Sequence[str] = ()) -> Rows:
    """`columns` are names that the user gave; they help to find a sheet's header."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UserError(f"{path}: can't read {suffix or 'such'} files; use one of {', '.join(SUFFIXES)}")
    if suffix == ".parquet":
        return read_parquet([path])
    known = KNOWN_COLUMNS | set(map(plain, columns))
    try:
        if suffix == ".xlsx":
            return read_xlsx(path, known)
        return read_csv(path, known) if suffix in SHEETS else read_json(path)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror or first_line(error)}") from None


def read_parquet(paths: Sequence[Path]) -> Rows:
    import datasets

    datasets.disable_progress_bars()
    try:
        table = datasets.Dataset.from_parquet([str(path) for path in paths]).data
    except (pa.ArrowException, ValueError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"{paths[0]}: can't read it as Parquet: {first_line(error.__cause__ or error)}") from None
    return Rows(table)


def read_json(path: Path) -> Rows:
    """JSON Lines, or one JSON array; people give either to files of both suffixes."""
    with path.open(encoding="utf-8-sig") as file:
        opening = file.read(4096).lstrip()
        file.seek(0)
        if opening.startswith("["):
            return json_array(path, file.read())
        if re.match(r"\{\s*\n", opening):
            raise UserError(f"{path}: expected a JSON array or one object on each line, found an object over several")
        chunks, numbers, start = [], [], 1
        while lines := file.readlines(2**24):
            filled = [n for n, line in enumerate(lines) if not line.isspace()]
            chunks.append(pa.array([lines[n] for n in filled], pa.large_string()))
            numbers.append(np.array(filled, np.int64) + start)
            start += len(lines)
    table = pa.table({"json": pa.chunked_array(chunks, pa.large_string())})
    return Rows(table, np.concatenate(numbers) if numbers else None, json_lines=True)


def json_array(path: Path, content: str) -> Rows:
    """Keep each item's own text, so that a million rows never exist as Python objects at once."""
    gap, items = re.compile(r"\s*,?\s*"), []
    position = content.index("[") + 1
    try:
        while not content.startswith("]", position := gap.match(content, position).end()):  # type: ignore[union-attr]
            end = AS_TYPED.raw_decode(content, position)[1]
            items.append(content[position:end])
            position = end
        if content[position + 1 :].strip():
            raise json.JSONDecodeError("More data after the array", content, position + 1)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    return Rows(pa.table({"json": pa.array(items, pa.large_string())}), json_lines=True)


def header_row(rows: Sequence[Sequence[str]], known: set[str]) -> tuple[int, int]:
    """(known names, index) of the first row with the most known column names. Titles may stand above it."""
    counts = [len({plain(cell) for cell in row} & known) if sum(map(bool, row)) > 1 else 0 for row in rows]
    return (max(counts), counts.index(max(counts))) if counts else (0, 0)


def no_header(path: Path) -> UserError:
    return UserError(
        f"{path}: found no header with a column such as 'image' or 'question' in the first {HEADER_WITHIN} rows; "
        "add one, or name yours with --columns image=NAME"
    )


def read_csv(path: Path, known: set[str]) -> Rows:
    csv.field_size_limit(MAX_ROW_BYTES)
    with path.open(encoding="utf-8-sig", newline="") as file:
        top = [file.readline() for _ in range(HEADER_WITHIN)]
        # The separator is the one that splits the header into known names. Values can't mislead that.
        found = {
            separator: header_row([[cell.strip('" \r\n') for cell in line.split(separator)] for line in top], known)
            for separator in ",\t;|"
        }
        separator = max(found, key=lambda separator: found[separator][0])
        names, skipped = found[separator]
        if not names:
            raise no_header(path)
        spaced = all(cell.startswith(" ") for cell in top[skipped].split(separator)[1:])
        reader = csv.reader(
            itertools.chain(filter(None, top[skipped:]), file),
            delimiter=separator,
            skipinitialspace=spaced,
            strict=True,
        )
        try:
            return sheet_rows(path, ((skipped + reader.line_num, row) for row in reader))
        except csv.Error as error:
            raise UserError(
                f"{path}, row {skipped + reader.line_num}: {error}; a value with a quote in it needs quotes "
                f"around it and its own quotes doubled, and may be up to {MAX_ROW_BYTES >> 20} MB"
            ) from None


def read_xlsx(path: Path, known: set[str]) -> Rows:
    from vlm_ddp import xlsx

    sheets = {name: (rows, header_row(rows[:HEADER_WITHIN], known)) for name, rows in xlsx.read(path).items()}
    tables = {name: (rows, start) for name, (rows, (names, start)) in sheets.items() if names}
    if not tables:
        raise no_header(path)
    if len(tables) > 1:
        raise UserError(f"{path}: the sheets {', '.join(tables)} all hold data; save the one to use as its own file")
    ((rows, start),) = tables.values()
    return sheet_rows(path, enumerate(rows[start:], start + 1))


def sheet_rows(path: Path, numbered: Iterator[tuple[int, Sequence[str]]]) -> Rows:
    """A table of text from a header and the rows below it."""
    header = list(next(numbered)[1])
    names = [name.strip() for name in header]
    while names and not names[-1]:  # or a value that spills over a separator would be cut off in silence
        names.pop()
    width, named = len(names), [plain(name) for name in names if name]
    if twice := [name for name in named if named.count(name) > 1]:
        raise UserError(f"{path}: the header has the column {twice[0]!r} twice; rename one")
    numbers: list[int] = []
    cells: list[str] = []
    chunks = []
    for number, row in numbered:
        if not "".join(row).strip() or row == header:
            continue
        if len(row) != width:
            if "".join(row[width:]).strip():
                raise UserError(
                    f"{path}, row {number}: {len(row)} values under {width} column names; "
                    "put quotes around a value that holds the separator"
                )
            row = [*row, *[""] * width][:width]
        numbers.append(number)
        cells += row
        if len(cells) > 2**18:
            chunks.append(to_table(cells, names))
            cells = []
    return Rows(pa.concat_tables([*chunks, to_table(cells, names)]), np.array(numbers, np.int64))


def to_table(cells: list[str], names: list[str]) -> pa.Table:
    """A column without a name, such as the index that pandas writes, has no role."""
    return pa.table({name: pa.array(cells[n :: len(names)], pa.large_string()) for n, name in enumerate(names) if name})
