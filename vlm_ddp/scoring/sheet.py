"""The answers about unlabelled documents as a sheet, which trains as it is once it is corrected."""

import csv
import io
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from vlm_ddp.dataset import Examples, schemas
from vlm_ddp.dataset.readers.json_rows import LAST_KEY_WINS
from vlm_ddp.dataset.readers.sheets import ANSWER_SHEET, inert
from vlm_ddp.dataset.rows import records
from vlm_ddp.dataset.rows.columns import (
    CUT_OFF,
    IMAGE_FOLDER,
    NOT_ANSWERED,
    RESERVED,
    TO_CHECK,
    plain,
)
from vlm_ddp.scoring import answers
from vlm_ddp.scoring.confidence import Cell
from vlm_ddp.scoring.metrics import Line
from vlm_ddp.scoring.scores import Scores
from vlm_ddp.util import storage

COLOURS = {"doubtful": "FFE28A", CUT_OFF: "F4B6B0"}
CELL_CHARACTERS = 32_767  # a workbook holds no more in a cell. The CSV file has them all


@dataclass
class Row:
    texts: dict[str, str]  # by header
    marks: dict[str, str] = field(default_factory=dict)  # of the cells that a person should check
    note: str = ""  # why it has no answers

    def add(self, header: str, text: str, cell: Cell, min_confidence: float) -> None:
        self.texts[header] = text
        if cell["cut_off"] or len(text) > CELL_CHARACTERS:
            self.marks[header] = CUT_OFF
        elif cell["confidence"] < min_confidence:
            self.marks[header] = "doubtful"


def write(folder: Path, scores: Scores, min_confidence: float, by_question: bool) -> list[str]:
    """Returns the names of the files. With `by_question`, a field is headed by its question."""
    examples, lines = scores.examples, scores.predictions
    if by_question:
        lines = [line | {"field": ""} for line in lines]
    (source,) = examples.sources
    by_document = as_rows(examples, of_whole_documents(examples, lines), min_confidence)
    for number in unanswered(scores, set(by_document)):
        why = scores.faults.get(source.where(number), "its turn has not come yet")
        by_document[number] = [Row(place_of(source.rows[number]), note=f"{NOT_ANSWERED}: {why}")]
    rows = [row for number in sorted(by_document) for row in by_document[number]]

    headers = list(dict.fromkeys(header for row in rows for header in row.texts))
    if any("confidence" in line for line in lines) or any(row.note for row in rows):
        headers += [TO_CHECK, IMAGE_FOLDER]
    table = [headers]
    for row in rows:
        marks = "; ".join(f"{records.field_name(name)}: {why}" for name, why in row.marks.items())
        texts = row.texts | {TO_CHECK: row.note or marks, IMAGE_FOLDER: source.reading.root}
        table.append([texts.get(header, "") for header in headers])
    table = [list(map(inert, texts)) for texts in table]

    write_csv(folder / "answers.csv", table)
    marked = [[row.marks.get(header) for header in headers] for row in [Row({}), *rows]]
    write_workbook(folder / "answers.xlsx", table, marked)
    return ["answers.csv", "answers.xlsx"]


def of_whole_documents(examples: Examples, lines: list[Line]) -> list[Line]:
    """A document with only some of its answers would seem to have no value for the others."""
    numbers = examples.index["row"]
    lacking = set(np.delete(numbers, [line["index"] for line in lines]).tolist())
    return [line for line in lines if numbers[line["index"]] not in lacking]


def unanswered(scores: Scores, answered: set[int]) -> list[int]:
    """The numbers of the documents that are bad, or still to come."""
    (source,) = scores.examples.sources
    bad = {number for number in range(len(source.rows)) if source.where(number) in source.faults}
    return sorted((bad | set(scores.examples.index["row"].tolist())) - answered)


def place_of(asked: dict[str, Any]) -> dict[str, str]:
    return {"image": file_cell(asked["image"]), "page": str(asked["page"])}


def as_rows(examples: Examples, lines: list[Line], min_confidence: float) -> dict[int, list[Row]]:
    """By the document's number: a row, with a column for each field or question.

    If a header would be read back as another question, as "Total" would, each answer gets a row.
    """
    answered = [line for line in lines if "scores" not in line]
    questions = {
        line["question"] for line in answered if not line["field"] and "fields" not in line
    }
    distinct = len(set(map(plain, questions))) == len(questions)
    as_columns = distinct and all(records.field_question(asked) == asked for asked in questions)
    typed = typed_fields(examples, answered)

    rows: dict[int, list[Row]] = {}
    for line in lines:
        number = int(examples.index["row"][line["index"]])
        place = place_of(examples.row(line["index"]))
        if "scores" in line:
            (row,) = rows.setdefault(number, [Row(place)])
            for name, score in line["scores"].items():
                row.texts[f"{name} score" if name in ANSWER_SHEET else name] = str(score)
        elif as_columns:
            (row,) = rows.setdefault(number, [Row(place)])
            for name, cell in answers.as_cells(line, line["question"]).items():
                text = text_of(cell, line, name in typed)
                row.add(header_of(name, name in typed), text, cell, min_confidence)
        else:
            row = Row(place | {"question": line["question"]})
            row.add("answer", line["prediction"], line, min_confidence)
            rows.setdefault(number, []).append(row)
    return rows


def typed_fields(examples: Examples, lines: list[Line]) -> set[str]:
    """Those that aren't text, even if they are empty here: a person may fill them in."""
    typed = set()
    for line in {line["question"]: line for line in lines}.values():
        schema = examples.example(line["index"]).schema
        if schema and "fields" not in line:
            typed.add(line["field"] or line["question"])
        elif schema:
            kinds = schema.get("properties", {})
            typed |= {name for name, kind in kinds.items() if not schemas.is_text(kind)}
    for line in lines:  # JSON that was trained as text has no types to go by
        cells = line.get("fields", {})
        typed |= {name for name in cells if not isinstance(cells[name]["value"], str | None)}
    return typed


def header_of(name: str, typed: bool) -> str:
    if typed:
        return name + records.JSON_COLUMN
    return name + records.FIELD_COLUMN if plain(name) in RESERVED else name


def text_of(cell: Cell, line: Line, typed: bool) -> str:
    """A number is spelt as the model wrote it, so that 9.00 trains as 9.00 again."""
    if cell["value"] is None or not typed:
        return schemas.as_text(cell["value"])
    value = LAST_KEY_WINS.decode(line["prediction"])
    return schemas.as_json(value[cell["field"]] if "fields" in line else value)


def file_cell(name: str) -> str:
    """A name that isn't UTF-8 is written as a JSON list, whose escapes read back as its bytes."""
    try:
        name.encode()
    except UnicodeEncodeError:
        return json.dumps([name])
    return name


def write_csv(path: Path, table: list[list[str]]) -> None:
    sheet = io.StringIO()
    writer = csv.writer(sheet, quoting=csv.QUOTE_ALL)  # also for programs that split at semicolons
    writer.writerows(table)
    storage.write_text(path, "\ufeff" + sheet.getvalue())  # Excel needs the mark to read UTF-8


def write_workbook(path: Path, table: list[list[str]], marks: list[list[str | None]]) -> None:
    """Every cell is text. Opening the CSV file, a spreadsheet would respell 007 and 1/2/2018."""
    from openpyxl import Workbook
    from openpyxl.cell.cell import WriteOnlyCell
    from openpyxl.styles import PatternFill
    from openpyxl.utils import get_column_letter

    from vlm_ddp.dataset.readers import xlsx

    book = Workbook(write_only=True)
    sheet = book.create_sheet("answers")
    sheet.freeze_panes = "B2"
    for number, column in enumerate(zip(*table, strict=True), 1):
        width = min(max(map(len, column)), 50) + 2
        sheet.column_dimensions[get_column_letter(number)].width = width
    for texts, row_marks in zip(table, marks, strict=True):
        cells = []
        for text, mark in zip(texts, row_marks, strict=True):
            cell = WriteOnlyCell(sheet, xlsx.escaped(text))
            cell.data_type, cell.number_format = "s", "@"
            if mark:
                cell.fill = PatternFill("solid", COLOURS[mark])
            cells.append(cell)
        sheet.append(cells)
    book.save(path)
