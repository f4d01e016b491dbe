"""Find the header of a CSV file or a workbook, and make a table of text from the rows below it."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vlm_ddp.dataset.media import images, video
from vlm_ddp.dataset.readers.notes import Contents, left_out
from vlm_ddp.dataset.rows.columns import plain
from vlm_ddp.util.errors import UserError

HEADER_WITHIN = 50  # rows
MEDIA = (*images.SUFFIXES, *video.SUFFIXES)
ANSWER_SHEET = ["image", "page"]  # the first columns of the answers.csv that evaluate.py writes
type Row = Sequence[str]


class Header(NamedTuple):
    known_names: int  # how many of its cells are column names that we know
    position: int  # among the rows, from 0


def header_row(rows: Sequence[Row], known: set[str]) -> Header:
    """The first row with the most known names. Titles may be above it."""
    best = Header(known_names=0, position=0)
    for position, row in enumerate(rows):
        filled = [cell for cell in row if cell]
        known_names = len({plain(cell) for cell in row} & known)
        if len(filled) > 1 and known_names > best.known_names:
            best = Header(known_names, position)
    return best


def no_header(path: Path) -> UserError:
    return UserError(
        f"{path}: found no header with a column such as 'image' or 'question' in the first "
        f"{HEADER_WITHIN} rows; add one, or name yours with --columns image=NAME"
    )


def read_csv(path: Path, known: set[str], max_bytes: int) -> Contents:
    csv.field_size_limit(max_bytes)
    with path.open(encoding="utf-8-sig", newline="") as file:
        top = [file.readline() for _ in range(HEADER_WITHIN)]
        # The separator is the one that splits the header into known names, whatever the values.
        cut = {separator: [rough_cells(line, separator) for line in top] for separator in ",\t;|"}
        separator = max(cut, key=lambda separator: header_row(cut[separator], known).known_names)
        names, skipped = header_row(cut[separator], known)
        if not names:
            raise no_header(path)
        spaced = all(cell.startswith(" ") for cell in top[skipped].split(separator)[1:])
        lines = itertools.chain(filter(None, top[skipped:]), file)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
        numbered = ((skipped + reader.line_num, row) for row in reader)
        try:
            return to_table(path, cut[separator][:skipped], numbered)
        except csv.Error as error:
            raise UserError(
                f"{path}, row {skipped + reader.line_num}: {error}; a value with a quote in it "
                "needs quotes around it and its own quotes doubled, and may be up to "
                f"{max_bytes >> 20} MB"
            ) from None


def rough_cells(line: str, separator: str) -> list[str]:
    return [cell.strip('" \r\n') for cell in line.split(separator)]


def read_xlsx(path: Path, known: set[str]) -> Contents:
    from vlm_ddp.dataset.readers import xlsx

    book = xlsx.read(path)
    chosen, start = data_sheet(path, {sheet.name: sheet.rows for sheet in book}, known)
    sheet = next(sheet for sheet in book if sheet.name == chosen)
    for row, fault in sorted(sheet.faults):
        if row > start:
            raise UserError(f"{path}, sheet {sheet.name!r}, {fault}")
    fill_merged(sheet.rows, sheet.merged, start)
    numbered = enumerate(sheet.rows[start:], start + 1)
    table, numbers, notes, losses = to_table(path, sheet.rows[:start], numbered)
    uncalculated = [fault for row, fault in sorted(sheet.uncalculated) if row > start]
    losses = [*(f"{path}, sheet {sheet.name!r}, {fault}" for fault in uncalculated[:1]), *losses]

    others = [other for other in book if other is not sheet and (other.hidden or other.rows)]
    names = [repr(other.name) + (" (hidden)" if other.hidden else "") for other in others]
    notes += left_out(path, "sheet", f"other than {sheet.name!r}", names)
    if sheet.iso_dates:
        notes.append(
            f"{path}: dates whose look depends on the country are read as year-month-day, such as "
            f"2018-03-05 ({len(sheet.iso_dates):,} in all, from cell {sheet.iso_dates[0]}). "
            "For another form, give them a format such as d/m/yyyy."
        )
    return Contents(table, numbers, notes, losses)


def data_sheet(path: Path, book: dict[str, list[list[str]]], known: set[str]) -> tuple[str, int]:
    """The name of the one sheet that holds the data, and the index of its header."""
    starts = {}
    evidence = {}
    for name, rows in book.items():
        names, start = header_row(rows[:HEADER_WITHIN], known)
        if names:  # a sheet of notes may use a word such as "Image" too, but lists no files
            below = rows[start + 1 : start + HEADER_WITHIN]
            lists_files = any(kind(cell) == "file" for row in below for cell in row)
            starts[name] = start
            evidence[name] = (lists_files, lists_files or names > 1)
    if not starts:
        raise no_header(path)
    best = [name for name in starts if evidence[name] == max(evidence.values())]
    if len(best) > 1:
        way_out = "save the one to use as its own file"
        raise UserError(f"{path}: the sheets {', '.join(best)} all hold data; {way_out}")
    return best[0], starts[best[0]]


def fill_merged(rows: list[list[str]], merged: Iterable[Sequence[int]], header: int) -> None:
    """A merged cell's value belongs to every row and column that it covers."""
    for left, top, right, bottom in merged:
        if top <= header + 1 or top > len(rows) or left > len(rows[top - 1]):
            continue
        value = rows[top - 1][left - 1]
        right = min(right, len(rows[header]))
        for row in rows[top - 1 : bottom]:
            if any(row):  # or it only makes the row above it taller
                row += [""] * (right - len(row))
                row[left - 1 : right] = [value] * (right - left + 1)


def to_table(path: Path, above: Sequence[Row], numbered: Iterator[tuple[int, Row]]) -> Contents:
    """`numbered` starts with the header."""
    header = list(next(numbered)[1])
    names = [name.strip() for name in header]
    while names and not names[-1]:  # so that a value which spills over a separator is noticed
        names.pop()
    named = [plain(name) for name in names if name]
    for name in named:
        if named.count(name) > 1:
            raise UserError(f"{path}: the header has the column {name!r} twice; rename one")
    columns, numbers = read_columns(path, header, len(names), numbered)

    names = [re.sub(r"^Unnamed: \d+$", "", name) for name in names]  # as pandas calls them
    losses = data_above_header(path, above, columns)
    titles = [" ".join(cell for cell in row if cell.strip()) for row in above]
    notes = left_out(path, "row", "above the header", [repr(one[:60]) for one in titles if one])
    for index, name in enumerate(names):
        if name:
            continue
        values = [value.strip() for value in columns[index].to_pylist()]
        filled = [row for row, value in enumerate(values) if value]
        if filled and counts_rows(values) and not any(names[:index]):
            notes.append(f"{path}: leaving out the first column, which only numbers the rows.")
        elif filled:
            losses.append(
                f"{path}, row {numbers[filled[0]]}: {no_name(index, values[filled[0]])}, "
                "or save with index=False if pandas wrote it"
            )
    if names[:2] == ANSWER_SHEET:
        notes += restore_formulas(path, names, columns)
    table = pa.table({name: column for name, column in zip(names, columns, strict=True) if name})
    return Contents(table, numbers, notes, losses)


def read_columns(
    path: Path, header: Row, width: int, numbered: Iterator[tuple[int, Row]]
) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """Rows become Arrow arrays a chunk at a time, which keeps the Python strings few."""
    numbers: list[int] = []
    cells: list[str] = []
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]

    def flush() -> None:
        for n, column in enumerate(chunks):
            column.append(pa.array(cells[n::width], pa.large_string()))
        cells.clear()

    for number, row in numbered:
        if not "".join(row).strip() or row == header:
            continue
        if len(row) != width:
            for n in range(width, len(row)):
                if row[n].strip():
                    raise UserError(
                        f"{path}, row {number}: {len(row)} values under {width} column names, so "
                        f"{no_name(n, row[n])}. Put quotes around a value that holds the "
                        "separator"
                    )
            padded = list(row) + [""] * width
            row = padded[:width]
        numbers.append(number)
        cells.extend(row)
        if len(cells) > 2**18:
            flush()
    flush()
    return [pa.chunked_array(column) for column in chunks], np.array(numbers, np.int64)


def no_name(index: int, value: str) -> str:
    from openpyxl.utils import get_column_letter

    column = get_column_letter(index + 1) if index < 2**14 else index + 1
    return f"column {column} holds {value[:40]!r} but has no header; name it or delete it"


def kind(cell: str) -> str | None:
    """What a row of data holds, and a title doesn't."""
    cell = cell.strip().lower()
    if cell.rstrip('"]').endswith(MEDIA):
        return "file"
    return "question" if cell.endswith("?") else None


def data_above_header(
    path: Path, above: Sequence[Row], columns: list[pa.ChunkedArray]
) -> list[str]:
    """Sorting a sheet together with its header moves rows of data above it."""
    below = [set(map(kind, column[:HEADER_WITHIN].to_pylist())) for column in columns]
    for number, row in enumerate(above, 1):
        filled = [cell for cell in row if cell.strip()]
        for cell, kinds in zip(row, below, strict=False):
            if len(filled) > 1 and kind(cell) and kind(cell) in kinds:
                return [
                    f"{path}, row {number}: it holds data ({cell[:40]!r}) but stands above the "
                    f"header in row {len(above) + 1}; move the header to the top"
                ]
    return []


def counts_rows(values: list[str]) -> bool:
    """Whether a column only numbers the rows, as pandas and R do."""
    first = 0 if "0" in values else 1
    return set(values) == set(map(str, range(first, first + len(values))))


def runs_as_formula(text: str) -> bool:
    """A spreadsheet runs a cell that starts with = + - or @. A plain number is safe."""
    text = text.lstrip("'")  # so that apostrophes of the text's own are told from ours
    signs = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
    formula = text.lstrip().startswith(signs) or text.startswith(("\t", "\r"))
    return formula and not re.fullmatch(r"[+-]\d[\d.,]*", text)


def inert(text: str) -> str:
    """An apostrophe keeps a formula text."""
    return f"'{text}" if runs_as_formula(text) else text


def restored(text: str) -> str:
    """The inverse of `inert`."""
    return text.removeprefix("'") if runs_as_formula(text) else text


def restore_formulas(path: Path, names: list[str], columns: list[pa.ChunkedArray]) -> list[str]:
    """Take the apostrophes of `inert` off again, in place."""
    changed = sum(name != restored(name) for name in names)
    names[:] = map(restored, names)
    for index, column in enumerate(columns):
        if pc.any(pc.starts_with(column, "'")).as_py():
            values = column.to_pylist()
            changed += sum(value != restored(value) for value in values)
            columns[index] = pa.chunked_array([list(map(restored, values))], pa.large_string())
    if not changed:
        return []
    return [
        f"{path}: dropping the apostrophe that answers.csv puts before = + - or @ "
        f"({changed:,} in all). Write two to keep one."
    ]
