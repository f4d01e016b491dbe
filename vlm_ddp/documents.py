"""Asking a list of questions of unlabelled documents, and writing the answers as a sheet."""

import csv
import io
import json
import os
import re
from pathlib import Path
from typing import Any

import pyarrow as pa

from vlm_ddp import files, formats, images, storage, video
from vlm_ddp.errors import UserError
from vlm_ddp.index import Examples, Source


def ask(path: Path, cells: dict[str, Any], parse: Any = None) -> Examples:
    """A row with `cells` for each page of a document, or for a clip, or for all of them in a folder and below it."""
    if not path.exists():
        raise UserError(f"{path} doesn't exist")
    root, suffixes = path if path.is_dir() else path.parent, {*images.SUFFIXES, *video.SUFFIXES}
    visible = (f for f in path.rglob("*") if not any(part.startswith(".") for part in f.relative_to(root).parts))
    found = sorted(f for f in visible if f.suffix.lower() in suffixes) if path.is_dir() else [path]
    if not found:
        raise UserError(f"{path} holds no image, PDF or video")
    rows = [
        json.dumps({"image": str(file.relative_to(root)), "page": page, **cells})
        for file in found
        for page in ([""] if file.suffix.lower() in video.SUFFIXES else range(1, images.Picture(str(file)).pages() + 1))
    ]
    table = files.Rows(pa.table({"json": rows}), json_lines=True)
    source = Source(str(path), table, formats.Reading(os.path.abspath(root), parse=parse))
    return Examples([source], source.index())


def inert(text: str) -> str:
    """A spreadsheet runs a cell that starts with = + - or @. An apostrophe keeps it text; a plain number is safe."""
    formula = text.lstrip().startswith(tuple("=+-@\uff1d\uff0b\uff0d\uff20")) or text.startswith(("\t", "\r"))
    return f"'{text}" if formula and not re.fullmatch(r"[+-]\d[\d.,]*", text) else text


def write_sheet(path: Path, examples: Examples, table: list[dict[str, Any]]) -> None:
    """A row for each page and a column for each question, which `--dataset` reads back once it is corrected."""
    rows: dict[int, dict[str, str]] = {}
    for line in table:
        source, row = examples.source(line["index"]), int(examples.index["row"][line["index"]])
        cells = rows.setdefault(row, {key: source.rows[row][key] for key in ("image", "page")})
        for column, value in (line.get("scores") or {line["question"]: line["prediction"]}).items():
            cells[column + " " * (column in ("image", "page"))] = str(value)
    header = list(dict.fromkeys(key for cells in rows.values() for key in cells))
    sheet = io.StringIO()
    writer = csv.writer(sheet, quoting=csv.QUOTE_ALL)  # also for programs that split at semicolons
    writer.writerows([map(inert, header), *([inert(cells.get(key, "")) for key in header] for cells in rows.values())])
    storage.write_text(path, "\ufeff" + sheet.getvalue())  # Excel needs the mark to read UTF-8
