"""Excel's number formats: it stores a typed 9.00 as 9, with the format `0.00`."""

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal

GENERAL = ("General", "@")
LITERAL = r'"[^"]*"|\\.|\[[^\]]*\]|[_*].'
SHORT_DATES = ("mm-dd-yy", "m/d/yy h:mm")  # built in, and shown in the way of the reader's country
ENGLISH = r"en(-\w+)?|(0?101|0*1)?[0-9a-f]?[048c]09"  # a language tag, or a Windows locale id


def literal(piece: str) -> str:
    if piece.startswith("["):
        is_currency = piece.startswith("[$")  # or else a colour
        return piece[2:-1].partition("-")[0] if is_currency else ""
    if piece.startswith('"'):
        return piece[1:-1]
    if piece.startswith("\\"):
        return piece[1:]
    return ""  # padding


def number(value: float, form: str) -> str | None:
    """The number as Excel shows it. None for a format that we don't read, such as a fraction."""
    if form in GENERAL:
        if isinstance(value, int):
            return str(value)
        return format(Decimal(f"{value:.15g}"), "f")

    sections = form.split(";")  # for positive numbers, for negative ones, and for zero
    if value < 0 and len(sections) > 1:
        section = sections[1]
    elif value == 0 and len(sections) > 2:
        section = sections[2]
    else:
        section = sections[0]
    pieces = re.findall(rf"{LITERAL}|[#0][#0,]*(?:\.[#0]+)?|.", section)
    digits = [piece for piece in pieces if piece[0] in "#0"]
    if value == 0 and '"-"' in pieces and not digits:  # the Accounting format
        return "-"
    if len(digits) != 1 or digits[0].endswith(",") or {"E", "e", "/", "?"} & set(pieces):
        return None

    amount = Decimal(f"{abs(value):.15g}")
    if "%" in pieces:
        amount *= 100
    text = ""
    for piece in pieces:
        if piece in digits:
            text += figure(amount, piece)
        elif len(piece) > 1:
            text += literal(piece)
        else:
            text += piece
    if value < 0 and len(sections) == 1:  # a section for negative numbers has its own sign
        return "-" + text.strip()
    return text.strip()


def figure(amount: Decimal, pattern: str) -> str:
    """In a pattern such as #,##0.00, a 0 always shows a digit, and a # only one that matters."""
    whole, _, decimals = pattern.partition(".")
    last_place = Decimal(1).scaleb(-len(decimals))
    rounded = amount.quantize(last_place, ROUND_HALF_UP, Context(prec=400))
    written = format(rounded, ",f" if "," in whole else "f")
    before, _, after = written.partition(".")
    before = before.lstrip("0").zfill(whole.count("0"))
    after = after.rstrip("0").ljust(decimals.count("0"), "0")
    return f"{before}.{after}" if decimals else before


def depends_on_country(form: str) -> bool:
    """Whether the file leaves a date's look to the reader's settings, or to another language."""
    form = form.split(";")[0].lower()
    codes = re.sub(rf"{LITERAL}|am/pm", "", form)
    if form in SHORT_DATES or re.search("[geb]|aaa", codes):  # eras, other calendars, weekdays
        return True
    locale = re.search(r"\[\$-([^\]]*)\]", form)
    if locale:
        return not re.fullmatch(ENGLISH, locale[1])
    has_names = "mmm" in codes or "ddd" in codes
    not_english = re.search(r'd\\?\.|"\W*\w|\\\w|[^\x00-\x7f]', form)  # "5. März", "5 de marzo"
    return has_names and bool(not_english)


def iso_date(value: datetime.date | datetime.time) -> str:
    """2018-03-05, 2018-03-05 14:05, or 14:05:30."""
    text = str(value).partition(".")[0].removesuffix(" 00:00:00")
    return text.removesuffix(":00")


def means_minutes(codes: list[str], position: int) -> bool:
    """An m is the month, except after hours or before seconds."""
    around = "".join(codes[max(position - 2, 0) : position + 3])
    # Words may stand between hours and minutes, as in h"h"mm.
    around = re.sub(rf"{LITERAL}|[^\x00-\x7f]", " ", around)
    return bool(re.search(r"h\W*m|m\W*s", around))


def date(value: datetime.date | datetime.time, form: str) -> str:
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date(1900, 1, 1), value)
    elif not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    pieces = re.findall(rf"{LITERAL}|AM/PM|y+|m+|d+|h+|s+|.", form.split(";")[0], re.IGNORECASE)
    codes = [piece.lower() for piece in pieces]
    hour = (value.hour % 12 or 12) if "am/pm" in codes else value.hour
    numbers = {"d": value.day, "m": value.month, "h": hour, "s": value.second}
    names = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A"}
    names["am/pm"] = "%p"
    text = ""
    for position, (piece, code) in enumerate(zip(pieces, codes, strict=True)):
        if code in names:
            text += value.strftime(names[code])
        elif code[0] == "m" and means_minutes(codes, position):
            text += str(value.minute).zfill(len(code))
        elif code[0] in numbers:
            text += str(numbers[code[0]]).zfill(len(code))
        elif len(piece) > 1:
            text += literal(piece)
        else:
            text += piece
    return text
