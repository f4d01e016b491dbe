"""Read a workbook's cells as the text that Excel shows: it stores a typed 9.00 as 9 with a format."""

import datetime
import re
import zipfile
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from typing import Any

import openpyxl

from vlm_ddp.errors import UserError, first_line

LITERAL = r'"[^"]*"|\\.|\[[^\]]*\]|[_*].'
# Excel shows its built-in short date by the reader's country, so the file doesn't say how it was typed.
LOCAL_DATES = ("mm-dd-yy", "m/d/yy h:mm")


def read(path: Path) -> dict[str, list[list[str]]]:
    """The rows of each visible sheet."""
    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise UserError(f"{path} is not an xlsx workbook: {first_line(error)}") from None
    try:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for sheet in sheets:
            sheet.reset_dimensions()  # some programs state them wrongly, which would hide rows
        return {sheet.title: [[shown(path, cell) for cell in row] for row in sheet.iter_rows()] for sheet in sheets}
    finally:
        book.close()


def shown(path: Path, cell: Any) -> str:
    value = cell.value
    if cell.data_type == "e":
        raise UserError(f"{path}, cell {cell.coordinate}: its formula failed with {value}; fix or clear it")
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return str(value).upper()
    form = cell.number_format
    text = number(value, form) if isinstance(value, int | float) else date(value, form)
    if text is None:
        raise UserError(
            f"{path}, cell {cell.coordinate}: the file doesn't say how {value} was typed (its format is {form!r}); "
            "give the column a format such as d/m/yyyy or Text, or save the sheet as CSV"
        )
    return text


def literal(piece: str) -> str:
    if piece.startswith("["):
        return piece[2:-1].partition("-")[0] if piece.startswith("[$") else ""  # a currency, else a colour
    return piece[1:-1] if piece.startswith('"') else piece[1:] if piece.startswith("\\") else ""


def number(value: float, form: str) -> str | None:
    if form in ("General", "@"):
        return f"{value:.15g}"
    sections = form.split(";")
    chosen = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    pieces = re.findall(rf"{LITERAL}|[#0][#0,]*(?:\.[#0]+)?|.", sections[chosen])
    digits = [piece for piece in pieces if piece[0] in "#0"]
    if len(digits) != 1 or digits[0].endswith(",") or {"E", "e", "/", "?"} & set(pieces):
        return None
    whole, _, decimals = digits[0].partition(".")
    amount = Decimal(f"{abs(value):.15g}") * (100 if "%" in pieces else 1)
    amount = amount.quantize(Decimal(1).scaleb(-len(decimals)), ROUND_HALF_UP)
    before, _, after = f"{amount:{',' if ',' in whole else ''}f}".partition(".")
    after = after.rstrip("0").ljust(decimals.count("0"), "0")
    figure = before.lstrip("0").zfill(whole.count("0")) + (f".{after}" if decimals else "")
    text = "".join(figure if p in digits else literal(p) if len(p) > 1 else p for p in pieces)
    return ("-" if value < 0 and chosen == 0 else "") + text.strip()


def date(value: Any, form: str) -> str | None:
    if form in LOCAL_DATES or "F800" in form or "x-sys" in form or isinstance(value, datetime.timedelta):
        return None
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date(1900, 1, 1), value)
    pieces = re.findall(rf"{LITERAL}|AM/PM|y+|m+|d+|h+|s+|.", form.split(";")[0], re.IGNORECASE)
    codes = [piece.lower() for piece in pieces]
    hour = (value.hour % 12 or 12) if "am/pm" in codes else value.hour
    numbers = {"d": value.day, "m": value.month, "h": hour, "s": value.second}
    names = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}
    text = ""
    for n, (piece, code) in enumerate(zip(pieces, codes, strict=True)):
        if code in names:
            text += value.strftime(names[code])
        elif code[0] in numbers:
            around = "".join(codes[max(n - 2, 0) : n + 3])
            minutes = code[0] == "m" and re.search(r"h\W*m|m\W*s", around)
            text += str(value.minute if minutes else numbers[code[0]]).zfill(len(code))
        else:
            text += literal(piece) if len(piece) > 1 else piece
    return text
