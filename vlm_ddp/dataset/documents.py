"""Asking a list of questions of unlabelled documents, and writing the answers as a sheet."""

import csv
import io
import json
import os
from pathlib import Path
from typing import Any

from vlm_ddp.dataset.index import Examples, Source
from vlm_ddp.dataset.media import images, video
from vlm_ddp.dataset.readers import files, folders
from vlm_ddp.dataset.readers.notes import left_out, listed
from vlm_ddp.dataset.readers.sheets import ANSWER_SHEET, MEDIA, inert
from vlm_ddp.dataset.rows import formats
from vlm_ddp.dataset.rows.columns import Parser, Reading, plain
from vlm_ddp.util import storage
from vlm_ddp.util.errors import UserError


def ask(path: Path, cells: dict[str, Any], parse: Parser | None = None) -> Examples:
    """A row with `cells` for each page or clip of a file, or of all files in and below a folder."""
    if not path.exists():
        raise UserError(f"{path} doesn't exist")
    root = path.parent
    found = [Path(path.name)]
    others = []
    if path.is_dir():
        root = path
        everything = sorted(folders.walk(path))
        found = [file for file in everything if file.suffix.lower() in MEDIA]
        others = [file for file in everything if file.suffix.lower() not in MEDIA]
    if not found:
        only = f", only {listed(others)}" if others else ""
        raise UserError(f"{path} holds no image, PDF or video{only}")
    rows = []
    for file in found:
        if file.suffix.lower() in video.SUFFIXES:
            rows.append({"image": str(file), "page": "", **cells})
        else:
            pages = range(1, images.Picture(str(root / file)).pages() + 1)
            rows += [{"image": str(file), "page": page, **cells} for page in pages]
    notes = left_out(path, "file", "not named as an image, a PDF or a video", others)
    reading = Reading(os.path.abspath(root), parse=parse)
    source = Source(str(path), files.from_objects(rows, notes), reading)
    return Examples([source], source.index())


def write_sheet(path: Path, examples: Examples, table: list[dict[str, Any]]) -> None:
    """The answers as a sheet, which `--dataset` reads back once it is corrected.

    It has a row for each page and a column for each question. If a header would be read back as
    another question, as "Total" would, it has a row for each question instead.
    """
    questions = {line["question"] for line in table if not line.get("scores")}
    distinct = len(set(map(plain, questions))) == len(questions)
    as_columns = distinct and all(formats.field_question(asked) == asked for asked in questions)
    rows: dict[int, dict[str, str]] = {}
    for line in table:
        index = line["index"]
        row = int(examples.index["row"][index])
        asked = examples.source(index).rows[row]
        place = {"image": file_cell(asked["image"]), "page": asked["page"]}
        if as_columns:
            cells = rows.setdefault(row, place)
            answers = line.get("scores") or {line["question"]: line["prediction"]}
            for column, value in answers.items():
                cells[f"{column} score" if column in ANSWER_SHEET else column] = str(value)
        else:
            rows[index] = place | {"question": line["question"], "answer": line["prediction"]}
    header = list(dict.fromkeys(key for cells in rows.values() for key in cells))
    sheet = io.StringIO()
    writer = csv.writer(sheet, quoting=csv.QUOTE_ALL)  # also for programs that split at semicolons
    writer.writerow(map(inert, header))
    writer.writerows([inert(cells.get(key, "")) for key in header] for cells in rows.values())
    storage.write_text(path, "\ufeff" + sheet.getvalue())  # Excel needs the mark to read UTF-8


def file_cell(name: str) -> str:
    """A name that isn't UTF-8 is written as a JSON list, whose escapes read back as its bytes."""
    try:
        name.encode()
    except UnicodeEncodeError:
        return json.dumps([name])
    return name
