"""What one cell holds: text, a list, pictures or clips."""

import base64
import binascii
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from decimal import Decimal
from typing import Any

from vlm_ddp.dataset.example import IMAGE, Media
from vlm_ddp.dataset.media import video
from vlm_ddp.dataset.media.images import Picture
from vlm_ddp.dataset.media.video import Clip
from vlm_ddp.dataset.readers.json_rows import AS_TYPED
from vlm_ddp.dataset.rows.columns import Reading, plain
from vlm_ddp.util.errors import BadRow

ALL_PAGES = "all"
MAX_PAGES = 64  # they are all in memory at once
MAX_CHARACTERS = 1_000_000  # in one question or answer: far more than these models can read


def is_empty(value: Any) -> bool:
    return value is None or value in ("", [], {})


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def text(value: Any) -> str:
    """As typed, without the white space at either end."""
    return spaced_text(value).strip()


def spaced_text(value: Any) -> str:
    if type(value) is not str:
        if isinstance(value, dict | list | bytes):
            raise BadRow(f"expected text, found {str(value)[:60]}")
        if isinstance(value, bool):
            return "true" if value else "false"
        if isinstance(value, float) and "e" in repr(value):  # of a Parquet file: 0.00005, not 5e-05
            return f"{Decimal(repr(value)):f}"
        value = "" if value is None else str(value)
    if len(value) > MAX_CHARACTERS:
        raise BadRow(f"a text has {len(value):,} characters, over the limit of {MAX_CHARACTERS:,}")
    if IMAGE in value:
        raise BadRow("a text holds U+FFFC, the sign that a pasted picture leaves; remove it")
    return value.replace("\r\n", "\n")


def truth(value: Any) -> bool | None:
    """A flag as JSON, Parquet or a sheet writes it. None if the value is something else."""
    words = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
    return words.get(str(value).strip().lower())


def from_sheet(role: str, column: str, value: str, reading: Reading) -> Any:
    """A sheet has no lists, so they come as JSON. A single 'answer' is always text."""
    if not value.startswith("["):
        return value
    list_role = role in ("image", "page", "video", "messages", "texts", "history")
    list_column = plain(column) in ("answers", "captions")
    if list_role or list_column or re.match(r'\[\s*\{\s*"(role|content)"', value):
        try:
            return AS_TYPED.decode(value)
        except ValueError:
            if role not in ("image", "video"):  # a file's name may start with a bracket
                raise BadRow(
                    f'{column!r} starts like a list but is not JSON; write ["a", "b"]'
                ) from None
    return value


def clips(cell: Any, reading: Reading) -> tuple[Clip, ...]:
    """A video file, a list of frames, or a list of either."""
    if isinstance(cell, list) and any(isinstance(item, list) for item in cell):
        return tuple(clip for item in cell for clip in clips(item, reading))
    files = tuple(picture(item, None, reading) for item in as_list(cell))
    if not files:
        raise BadRow("a clip has no frames")
    all_videos = all(file.path.lower().endswith((*video.SUFFIXES, ".gif")) for file in files)
    if all_videos or not isinstance(cell, list):
        return tuple(Clip((file,), encoded=True) for file in files)
    return (Clip(files),)


def pictures(cell: Any, page: Any, reading: Reading) -> tuple[Media, ...]:
    images = as_list(cell)
    if page is None:
        return tuple([picture_or_clip(picture(image, None, reading)) for image in images])
    if str(page).strip().lower() == ALL_PAGES:
        return as_one_document([picture(image, None, reading) for image in images])
    pages = [text(number).removesuffix(".0") for number in as_list(page)]
    if not all(number.isdecimal() and int(number) > 0 for number in pages):
        raise BadRow(f"page {page!r} is not a whole number from 1, or {ALL_PAGES!r}")
    if len(images) == 1:
        images = images * len(pages)
    if images and len(images) != len(pages):
        raise BadRow(f"there are {len(images)} images but {len(pages)} page numbers")
    pairs = zip(images, pages, strict=False)
    return tuple(picture(image, int(number), reading) for image, number in pairs)


def as_one_document(files: Iterable[Media]) -> tuple[Media, ...]:
    pages = all_pages(files)
    if len(pages) > MAX_PAGES:
        raise BadRow(
            f"{pages[0].path} has {len(pages):,} pages, over the limit of {MAX_PAGES} for one "
            "example; name some in a 'page' column, or evaluate with --by-page"
        )
    return pages


def all_pages(files: Iterable[Media]) -> tuple[Media, ...]:
    """A file of several pages, none of which is chosen, stands for all of them."""
    found: list[Media] = []
    for file in files:
        if isinstance(file, Picture) and file.page is None and (count := file.pages()) > 1:
            found += [replace(file, page=page) for page in range(1, count + 1)]
        else:
            found.append(file)
    return tuple(found)


def picture_or_clip(file: Picture) -> Media:
    return Clip((file,), encoded=True) if file.path.lower().endswith(video.SUFFIXES) else file


def picture(image: Any, page: int | None, reading: Reading) -> Picture:
    if isinstance(image, dict):  # how `datasets` stores an image
        if image.get("bytes"):
            return Picture(image.get("path") or "", image["bytes"], page)
        image = image.get("path") or image.get("url")
    if isinstance(image, bytes):
        return Picture(data=image, page=page)
    if not isinstance(image, str) or not image.strip():
        raise BadRow(f"{image!r} is not the path of an image")
    if image.startswith("data:"):
        try:
            return Picture(data=base64.b64decode(image.partition(",")[2]), page=page)
        except binascii.Error:
            raise BadRow("the image's data: URL is not base64") from None
    if image.startswith(("http://", "https://")):
        raise BadRow(f"the image {image} is a URL; download it and give its path")
    name = image.strip().removeprefix("file://").replace("\\", "/")
    path = os.path.normpath(os.path.join(reading.root, name))
    if reading.confined and not path.startswith(reading.confined):
        raise BadRow(
            f"the image {image} lies outside the download; pass its folder as --image-root"
        )
    return Picture(path, page=page)
