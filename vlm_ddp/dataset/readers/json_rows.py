"""Cut a JSON file into its rows' texts, so that they never all exist as Python objects at once."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import pyarrow as pa

from vlm_ddp.dataset.readers.notes import Contents
from vlm_ddp.dataset.rows.columns import plain
from vlm_ddp.util.errors import BadRow, UserError


class Number(str):
    """A JSON number as it was typed, so that 9.00 is written back as 9.00."""


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if value != found[key]:
                values = f"{str(value)[:40]!r} and {str(found[key])[:40]!r}"
                raise BadRow(f"the key {key!r} occurs twice, with {values}; keep one")
    return found


NUMBERS_AS_TEXT: dict[str, Any] = dict.fromkeys(
    ("parse_float", "parse_int", "parse_constant"), Number
)
AS_TYPED = json.JSONDecoder(object_pairs_hook=without_repeats, **NUMBERS_AS_TEXT)  # 9.00, not 9.0
LAST_KEY_WINS = json.JSONDecoder(**NUMBERS_AS_TEXT)
COMMA = re.compile(r"\s*,?\s*")
COLON = re.compile(r"\s*:?\s*")


class Member(NamedTuple):
    """One key of a JSON object."""

    key: str
    items: list[str]  # the text of each item, if the key holds a list


def table(texts: list[str]) -> pa.Table:
    return pa.table({"json": pa.array(texts, pa.large_string())})


def read(path: Path, known: set[str]) -> Contents:
    """The content decides the layout, since people use either suffix for any of them."""
    with path.open(encoding="utf-8-sig") as file:
        filled = (line.strip() for line in iter(file.readline, "") if not line.isspace())
        first = next(filled, "")
        second = next(filled, "")
        file.seek(0)
        indented = first.endswith(("{", "[")) or second.startswith('"')
        json_lines = not first.startswith("{") or (second and is_json(first))
        try:
            if first.startswith("["):
                return Contents(table(whole_array(file.read())), None, [])
            if not json_lines:
                try:
                    texts, notes = unwrapped(path, file.read(), known)
                    return Contents(table(texts), None, notes)
                except (json.JSONDecodeError, RecursionError):
                    if indented:  # else it is JSON Lines with a bad first row
                        raise
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
        except RecursionError:
            raise UserError(f"{path}: the JSON is nested too deeply") from None
        file.seek(0)
        return lines_of(file)


def is_json(text: str) -> bool:
    try:
        LAST_KEY_WINS.decode(text)
    except (json.JSONDecodeError, RecursionError):
        return False
    return True


def lines_of(file: TextIO) -> Contents:
    chunks = [table([])]
    numbers = [np.zeros(0, np.int64)]
    start = 1
    while lines := file.readlines(2**24):
        filled = [n for n, line in enumerate(lines) if not line.isspace()]
        chunks.append(table([lines[n] for n in filled]))
        numbers.append(np.array(filled, np.int64) + start)
        start += len(lines)
    return Contents(pa.concat_tables(chunks), np.concatenate(numbers), [])


def skip(gap: re.Pattern[str], content: str, position: int) -> int:
    return gap.match(content, position).end()  # type: ignore[union-attr]  # a gap may be empty


def array_at(content: str, start: int) -> tuple[list[str], int]:
    """The text of each item, and where the array ends."""
    items = []
    position = skip(COMMA, content, start + 1)
    while not content.startswith("]", position):
        _, end = LAST_KEY_WINS.raw_decode(content, position)
        items.append(content[position:end])
        position = skip(COMMA, content, end)
    return items, position + 1


def object_at(content: str, start: int) -> tuple[list[Member], int]:
    """The members, and where the object ends."""
    members = []
    position = skip(COMMA, content, start + 1)
    while not content.startswith("}", position):
        key, end = LAST_KEY_WINS.raw_decode(content, position)
        position = skip(COLON, content, end)
        if content.startswith("[", position):
            items, end = array_at(content, position)
        else:
            items = []
            _, end = LAST_KEY_WINS.raw_decode(content, position)
        members.append(Member(str(key), items))
        position = skip(COMMA, content, end)
    return members, position + 1


def refuse_more(content: str, end: int) -> None:
    rest = content[end:].lstrip()
    if rest:
        way_out = "More data after the end; write one array, or one object on each line"
        raise json.JSONDecodeError(way_out, content, len(content) - len(rest))


def whole_array(content: str) -> list[str]:
    items, end = array_at(content, content.index("["))
    refuse_more(content, end)
    return items


def unwrapped(path: Path, content: str, known: set[str]) -> tuple[list[str], list[str]]:
    """(rows, notes) of a file that is one object: the rows that it wraps, or else itself."""
    members, end = object_at(content, content.index("{"))
    refuse_more(content, end)

    def is_row(keys: Iterable[str]) -> bool:
        return any(plain(key) in known and plain(key) != "id" for key in keys)

    lists = [(key, items) for key, items in members if items and items[0].startswith("{")]
    if not lists or is_row(key for key, _ in members):
        return [content], []
    likely = [(key, items) for key, items in lists if is_row(LAST_KEY_WINS.decode(items[0]))]
    lists = likely or lists
    if len(lists) > 1:
        keys = ", ".join(repr(key) for key, _ in lists)
        raise UserError(f"{path}: the keys {keys} all hold rows; save each list as its own file")
    chosen, rows = lists[0]
    others = ", ".join(repr(key) for key, _ in members if key != chosen)
    if not others:
        return rows, []
    return rows, [f"{path}: the rows are under {chosen!r}. Not used: the keys {others}."]
