"""Turn a row of any known format into examples. This is the only place that knows the formats."""

import base64
import binascii
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vlm_ddp.errors import BadRow
from vlm_ddp.example import IMAGE, Example, Media
from vlm_ddp.images import Picture
from vlm_ddp.video import SUFFIXES as VIDEO_SUFFIXES
from vlm_ddp.video import Clip

Row = dict[str, Any]

# A role, and the column names that have it, the likeliest first.
ROLES = {
    "image": (
        "image",
        "images",
        "imagepath",
        "filename",
        "imagefile",
        "imagename",
        "filepath",
        "file",
        "path",
        "imgname",
    ),
    "video": ("video", "videos", "videopath", "frames"),
    "question": ("question", "query", "prompt", "instruction"),
    "answer": ("answers", "answer", "completion", "response", "output"),
    "caption": ("caption", "captions", "text"),
    "messages": ("messages", "conversations", "conversation"),
    "texts": ("texts",),
    "system": ("system", "systemprompt"),
    "page": ("page", "pages"),
    "id": ("questionid", "id"),
}
KNOWN_COLUMNS = {name for names in ROLES.values() for name in names}
SPEAKERS = {"user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant", "system": "system"}
MAX_CHARACTERS = 1_000_000  # in one question or answer: far more than any of these models can read
DEFAULT_PROMPTS = ("Describe this image.",)


def plain(name: str) -> str:
    """Column names match whatever their case, spaces and underscores."""
    return re.sub(r"[\s_-]", "", name).casefold()


@dataclass
class Reading:
    """How to read the rows of one source."""

    root: str = ""  # image paths are relative to this folder
    columns: dict[str, str] = field(default_factory=dict)  # role -> column, where the names are unusual
    fields: tuple[str, ...] = ()  # columns that each hold the answer to one question
    prompts: tuple[str, ...] = ()  # for captions, which come without a question
    sheet: bool = False  # cells hold text only, and unknown columns are fields
    confined: tuple[str, ...] = ()  # if any, image paths may not leave these folders
    parse: Callable[[Any, "Reading"], list[Example]] | None = None  # a task's own format, in place of `parse` below
    notes: Counter[str] = field(default_factory=Counter)
    layouts: dict[tuple[str, ...], dict[str, Any]] = field(default_factory=dict)

    def layout(self, names: tuple[str, ...]) -> dict[str, Any]:
        """Which columns have which role. Rows mostly share their names, so this is worked out once."""
        if names not in self.layouts:
            by_plain = {plain(name): name for name in names}
            taken = {plain(name) for name in (*self.columns.values(), *self.fields)}
            for name in (*self.columns.values(), *self.fields):
                if plain(name) not in by_plain:
                    raise BadRow(f"there is no column {name!r}; the columns are {', '.join(names)}")
            found = {
                role: [by_plain[name] for name in usual if name in by_plain and name not in taken]
                for role, usual in ROLES.items()
            } | {role: [by_plain[plain(name)]] for role, name in self.columns.items()}
            if len(chosen := self.columns.keys() & {"image", "video"}) == 1:
                found["video" if "image" in chosen else "image"] = []
            found["fields"] = [by_plain[plain(name)] for name in self.fields]
            speaks = any(found[role] for role in ("question", "answer", "caption", "messages", "texts", "fields"))
            if self.sheet and (found["image"] or found["video"]) and not speaks:
                used = {*found["image"][:1], *found["video"][:1], *found["page"], *found["id"], *found["system"]}
                found["fields"] = [name for name in names if name not in used]
            found["unused"] = [name for name in names if self.sheet and not any(name in own for own in found.values())]
            self.layouts[names] = {role: columns for role, columns in found.items() if columns}
        return self.layouts[names]


def by_role(row: Any, reading: Reading) -> tuple[Row, tuple[Media, ...]]:
    """The filled cells of a row by their roles, and its images or clips."""
    if not isinstance(row, dict):
        raise BadRow(f"a row must be an object with named values, not {str(row)[:40]!r}")
    layout = reading.layout(tuple(row))
    cells: Row = {}
    for role, columns in layout.items():
        for column in columns:
            if (value := row[column]) is not None and value != "":
                cells[role] = value
                break
    if reading.sheet:
        cells = {role: from_cell(role, layout[role][0], value) for role, value in cells.items()}
        if (shown := layout.get("image") or layout.get("video")) and not cells.keys() & {"image", "video"}:
            raise BadRow(f"the {shown[0]!r} cell is empty; for a row of text alone, write [] there")
    if cells.get("video") and cells.get("image"):
        image, video = layout["image"][0], layout["video"][0]
        raise BadRow(f"it has an image and a clip; choose with --columns image={image} or --columns video={video}")
    if cells.get("video"):
        return cells, clips(cells["video"], reading)
    return cells, pictures(cells.get("image"), cells.get("page"), reading)


def parse(row: Any, reading: Reading) -> list[Example]:
    if reading.parse:
        return reading.parse(row, reading)
    cells, images = by_role(row, reading)
    layout = reading.layout(tuple(row))
    system = text(cells["system"]) if "system" in cells else ""
    name = cells.get("id", "")

    if "fields" in layout:
        filled = [column for column in layout["fields"] if text(row[column])]
        reading.notes["empty cells ask no question"] += len(layout["fields"]) - len(filled)
        return [single(images, field_question(column), row[column], system, "", column) for column in filled]
    if "texts" in cells:
        pairs = as_list(cells["texts"])
        if not all(isinstance(pair, dict) and "user" in pair for pair in pairs):
            raise BadRow("'texts' must be a list of objects with 'user' and 'assistant'")
        return [single(images, pair["user"], pair.get("assistant"), system) for pair in pairs]
    if "messages" in cells:
        return [conversation(images, as_list(cells["messages"]), system, name, reading)]
    if isinstance(cells.get("question"), list):  # TRL's prompt and completion, as lists of messages
        reply = cells.get("answer", [])
        reply = reply if isinstance(reply, list) else [{"role": "assistant", "content": reply}]
        return [conversation(images, cells["question"] + reply, system, name, reading)]
    if "question" in layout:
        if "image" not in layout and "video" not in layout:
            refuse_unclaimed_image(row)
        return [single(images, cells.get("question"), cells.get("answer", cells.get("caption")), system, name)]
    if "caption" in layout or "answer" in layout:
        if "caption" not in layout and not reading.prompts:
            raise BadRow("there is an answer but no question; pass --columns question=NAME, or --prompts-file")
        if not images:
            raise BadRow(f"a caption needs an image, but the row has only {', '.join(row)}")
        caption = cells.get("answer", cells.get("caption"))
        prompts = reading.prompts or DEFAULT_PROMPTS
        prompt = prompts[zlib.crc32(str(caption).encode(errors="replace")) % len(prompts)]
        return [single(images, prompt, caption, system, name)]
    raise BadRow(f"no known format has the columns {', '.join(row)}; name them with --columns or --fields")


def refuse_unclaimed_image(row: Row) -> None:
    """Text-only rows are allowed, so an image under an unusual name would be left out in silence."""
    for name, value in row.items():
        named = isinstance(value, str) and re.fullmatch(
            r"\S+\.(jpe?g|png|tiff?|webp|pdf|mp4|mov|webm)", value, re.IGNORECASE
        )
        if (named or (isinstance(value, dict) and "bytes" in value)) and plain(name) not in KNOWN_COLUMNS:
            raise BadRow(f"the column {name!r} seems to hold the image; pass --columns image={name}")


def from_cell(role: str, column: str, value: str) -> Any:
    """A sheet has no lists, so they come as JSON. A single 'answer' is always text."""
    listed = role in ("image", "video", "messages", "texts") or plain(column) in ("answers", "captions")
    if value.startswith("[") and (listed or re.match(r'\[\s*\{\s*"(role|content)"', value)):
        try:
            return json.loads(value, parse_float=str, parse_int=str)
        except ValueError:
            if role not in ("image", "video"):
                raise BadRow(f'{column!r} starts like a list but is not JSON; write ["a", "b"]') from None
    return value


def field_question(column: str) -> str:
    return column if column.endswith("?") else f"What is the {column.replace('_', ' ').lower()}?"


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def text(value: Any) -> str:
    if type(value) is not str:
        if isinstance(value, dict | list | bytes):
            raise BadRow(f"expected text, found {str(value)[:60]}")
        value = "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    if len(value) > MAX_CHARACTERS:
        raise BadRow(f"a text has {len(value):,} characters, over the limit of {MAX_CHARACTERS:,}")
    return value.replace(IMAGE, "").replace("\r\n", "\n").strip()


def clips(cell: Any, reading: Reading) -> tuple[Clip, ...]:
    """A video file, a list of frames, or a list of either."""
    if isinstance(cell, list) and any(isinstance(item, list) for item in cell):
        return tuple(clip for item in cell for clip in clips(item, reading))
    files = tuple(picture(item, None, reading) for item in as_list(cell))
    if not files:
        raise BadRow("a clip has no frames")
    if not isinstance(cell, list) or all(file.path.lower().endswith((*VIDEO_SUFFIXES, ".gif")) for file in files):
        return tuple(Clip((file,), encoded=True) for file in files)
    return (Clip(files),)


def pictures(cell: Any, page: Any, reading: Reading) -> tuple[Media, ...]:
    images = as_list(cell)
    if page is None:
        files = [picture(image, None, reading) for image in images]
        return tuple([Clip((file,), True) if file.path.lower().endswith(VIDEO_SUFFIXES) else file for file in files])
    pages = [text(number).removesuffix(".0") for number in as_list(page)]
    if not all(number.isdecimal() and int(number) > 0 for number in pages):
        raise BadRow(f"page {page!r} is not a whole number from 1")
    if len(images) == 1:
        images = images * len(pages)
    if images and len(images) != len(pages):
        raise BadRow(f"there are {len(images)} images but {len(pages)} page numbers")
    return tuple(picture(image, int(number), reading) for image, number in zip(images, pages, strict=False))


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
    path = os.path.normpath(os.path.join(reading.root, image.strip().replace("\\", "/")))
    if reading.confined and not path.startswith(reading.confined):
        raise BadRow(f"the image {image} lies outside the download; pass its folder as --image-root")
    return Picture(path, page=page)


def marker(images: tuple[Media, ...], words: str) -> str:
    """What formats without typed content write in the place of an image or a clip."""
    return "<video>" if "<video>" in words and not any(isinstance(image, Picture) for image in images) else "<image>"


def single(
    images: tuple[Media, ...], question: Any, answer: Any, system: str, name: Any = "", column: str = ""
) -> Example:
    """One question that stands alone. The images come first, so that its neighbours can share them."""
    asked = text(question)
    if not asked:
        raise BadRow("the question is empty")
    mark = marker(images, asked)
    if images and (asked.startswith(mark) or asked.endswith(mark)) and asked.count(mark) == len(images):
        asked = asked.replace(mark, "").strip()
    answers = tuple([reference for value in as_list(answer) if (reference := text(value))])
    return Example(
        images, ((IMAGE * len(images) + asked, answers[0] if answers else ""),), answers, system, name, column
    )


def conversation(images: tuple[Media, ...], messages: list[Any], system: str, name: Any, reading: Reading) -> Example:
    inline: list[Media] = []
    said = [message_text(message, inline, reading) for message in messages]
    images = images or tuple(inline)
    if said and said[0][0] == "system":
        system = said.pop(0)[1]
    if not said or any(speaker != ("user", "assistant")[n % 2] for n, (speaker, _) in enumerate(said)):
        raise BadRow(f"turns must alternate from user to assistant, not {', '.join(s for s, _ in said) or 'be empty'}")
    questions, replies = [words for _, words in said[::2]], [words for _, words in said[1::2]]
    if any(IMAGE in words for words in (system, *replies)):
        raise BadRow("only the user's turns may hold images")
    if not any(IMAGE in question for question in questions):
        mark = marker(images, "".join(questions))
        if not images and any(question.startswith(mark) or question.endswith(mark) for question in questions):
            raise BadRow(f"the text has an {mark} marker, but the row has no {mark[1:-1]}")
        questions = [question.replace(mark, IMAGE) if images else question for question in questions]
    marks = sum(question.count(IMAGE) for question in questions)
    if marks == 0:
        questions[0] = IMAGE * len(images) + questions[0]
    elif marks != len(images):
        raise BadRow(f"the text has {marks} image markers, but the row has {len(images)} images")
    replies += [""] * (len(questions) - len(replies))
    if not all(replies[:-1]) or not all(questions):
        raise BadRow("a turn is empty")
    turns = tuple(zip(map(images_first, questions), replies, strict=True))
    return Example(images, turns, (replies[-1],) if replies[-1] else (), system, name)


def message_text(message: Any, inline: list[Media], reading: Reading) -> tuple[str, str]:
    """(speaker, text with IMAGE marks). Images that the message itself holds are added to `inline`."""
    if not isinstance(message, dict):
        raise BadRow(f"a message must be an object, not {str(message)[:40]!r}")
    speaker = str(message.get("role") or message.get("from")).strip().lower()
    if speaker not in SPEAKERS:
        raise BadRow(f"the role {speaker!r} is not one of {', '.join(SPEAKERS)}")
    content = message.get("content", message.get("value"))
    if not isinstance(content, list):
        return SPEAKERS[speaker], text(content)
    words = ""
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "text":
            words += ("\n" if words and not words.endswith(IMAGE) else "") + text(part.get("text"))
        elif kind in ("image", "image_url"):
            words += IMAGE
            if held := next(filter(None, map(part.get, ("image", "path", "url", "image_url"))), None):
                inline.append(picture(held, None, reading))
        elif kind == "video":
            words += IMAGE
            if held := next(filter(None, map(part.get, ("video", "path"))), None):
                inline += clips(held, reading)
        else:
            raise BadRow(f"content of type {kind!r} is not supported; use 'text', 'image' or 'video'")
    return SPEAKERS[speaker], words


def images_first(question: str) -> str:
    """Move images from either end to the front. Several images within a sentence keep their places."""
    marks, middle = question.count(IMAGE), question.strip(IMAGE + " \n\t")
    return question if marks > 1 and IMAGE in middle else IMAGE * marks + middle.replace(IMAGE, "")
