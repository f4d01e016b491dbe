"""Read a workbook's cells as the text that Excel shows. Only this file knows openpyxl."""

import datetime
import re
import warnings
import zipfile
import zlib
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

import openpyxl
from openpyxl.cell.text import Text
from openpyxl.utils import range_boundaries
from openpyxl.utils.datetime import from_excel
from openpyxl.utils.escape import unescape

from vlm_ddp.dataset.readers import cell_formats
from vlm_ddp.util.errors import UserError, first_line

ASIAN_DATES = {*range(27, 37), *range(50, 59), *range(71, 82)}  # built in, but unknown to openpyxl
# Control characters but tabs and line feeds, and an underscore that looks like an escape's start.
NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
NO_RESULT = "its formula has no saved result; recalculate and save it in Excel or LibreOffice"


@dataclass
class Sheet:
    """A fault is only recorded, since it doesn't matter in a title or in a sheet of notes."""

    name: str
    rows: list[list[str]] = field(default_factory=list)  # none if it is hidden
    hidden: bool = False
    faults: list[tuple[int, str]] = field(default_factory=list)  # (row number, message)
    uncalculated: list[tuple[int, str]] = field(default_factory=list)  # formulas, likewise
    iso_dates: list[str] = field(default_factory=list)  # the cells, such as B4
    merged: list[tuple[int, int, int, int]] = field(default_factory=list)  # from 1: x0, y0, x1, y1


def read(path: Path) -> list[Sheet]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and drawings that it leaves out
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
            with closing(book):
                texts = shared_texts(book)
                return [read_sheet(worksheet, texts) for worksheet in book.worksheets]
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, SyntaxError) as error:
        raise UserError(
            f"{path} is not an xlsx workbook: {first_line(error)}; save it as one, with no password"
        ) from None


def shared_texts(book: Any) -> list[str]:
    """openpyxl's own copy has lost the escapes that tell a typed _x000D_ from a line break."""
    texts = []
    for name in book._archive.namelist():
        if name.lower().endswith("sharedstrings.xml"):
            for _, element in iterparse(book._archive.open(name)):
                if element.tag.endswith("}si"):
                    texts.append(Text.from_tree(element).content)
                    element.clear()
    return texts


def escaped(text: str) -> str:
    """As Excel stores what XML can't hold. `unescape` is the inverse."""
    return NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def read_sheet(worksheet: Any, texts: list[str]) -> Sheet:
    sheet = Sheet(worksheet.title, hidden=worksheet.sheet_state != "visible")
    if sheet.hidden:
        return sheet
    if texts:
        worksheet._shared_strings = texts
    worksheet.reset_dimensions()  # some programs state them wrongly, which would hide rows
    sheet.rows = [[shown(cell, sheet) for cell in row] for row in worksheet.iter_rows()]
    find_formulas_and_merges(worksheet, sheet)
    return sheet


def find_formulas_and_merges(worksheet: Any, sheet: Sheet) -> None:
    """openpyxl's fast reader gives both as empty cells, so they are looked up in the XML."""
    # XlsxWriter saves 0 for every formula, and asks Excel to calculate them on opening.
    archive = worksheet.parent._archive
    books = [name for name in archive.namelist() if name.endswith("workbook.xml")]
    uncalculated = any(b'fullCalcOnLoad="1"' in archive.read(name) for name in books)
    row = 0
    with worksheet._get_source() as xml:
        for _, element in iterparse(xml):
            if element.tag.endswith("}mergeCell"):
                sheet.merged.append(range_boundaries(element.get("ref")))
            elif element.tag.endswith("}row"):
                row = int(element.get("r", row + 1))
                for cell in element.iterfind("*[{*}f]"):
                    result = cell.findtext("{*}v")
                    is_text = cell.get("t") in ("str", "inlineStr")  # which may well be empty
                    if (not result and not is_text) or (uncalculated and result == "0"):
                        sheet.uncalculated.append((row, f"cell {cell.get('r')}: {NO_RESULT}"))
                element.clear()


def shown(cell: Any, sheet: Sheet) -> str:
    value = cell.value
    if cell.data_type == "e":
        fault = f"its formula failed with {value}; fix or clear it"
    elif value is None:
        return ""
    elif isinstance(value, str):
        # An escape is a unit of UTF-16, so an emoji may come as two.
        return unescape(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    elif isinstance(value, bool):
        return str(value).upper()
    else:
        text = formatted(cell, sheet)
        if text is not None:
            return text
        fault = (
            f"the file doesn't say how {value} was typed (its format is {cell.number_format!r}); "
            "give the column a format such as 0.00 or Text, or save the sheet as CSV"
        )
    sheet.faults.append((cell.row, f"cell {cell.coordinate}: {fault}"))
    return str(value)


def formatted(cell: Any, sheet: Sheet) -> str | None:
    value, form = cell.value, cell.number_format
    if isinstance(value, datetime.timedelta):
        return None
    if isinstance(value, int | float):
        if cell.style_array.numFmtId not in ASIAN_DATES or not 0 <= value < 2_958_466:  # year 9999
            return cell_formats.number(value, form)
        value = from_excel(value, cell.parent.parent.epoch)
    elif not cell_formats.depends_on_country(form):
        return cell_formats.date(value, form)
    sheet.iso_dates.append(cell.coordinate)
    return cell_formats.iso_date(value)
