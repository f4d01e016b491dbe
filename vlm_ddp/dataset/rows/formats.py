"""Turn a row of any known format into examples.

Whatever in a row changes the prompt, the media, the answer or what trains is honoured or refused.
Every other key that has a value is noted in `Reading.unread`, and listed when the run starts.
"""

import os
import re
import zlib
from dataclasses import replace
from typing import Any

from vlm_ddp.dataset.example import IMAGE, Example, Media
from vlm_ddp.dataset.rows import cells, conversations, donut, records
from vlm_ddp.dataset.rows.cells import as_list, text
from vlm_ddp.dataset.rows.columns import (
    CUT_OFF,
    KNOWN_COLUMNS,
    NOT_ANSWERED,
    Layout,
    Reading,
    plain,
    why_unsupported,
)
from vlm_ddp.util.errors import BadRow

type Row = dict[str, Any]

CAPTION_PROMPT = "Describe this image."
MEDIA_FILE = re.compile(r".+\.(jpe?g|jfif|png|tiff?|webp|bmp|gif|heic|pdf|mp4|mov|webm)", re.I)
# The formats that write <image> in these columns mean a marker by it, wherever it stands.
MARKED_QUESTIONS = ("instruction", "query", "input", "problem")


def parse(row: Any, reading: Reading) -> list[Example]:
    if reading.sheet and is_unanswered(row, reading.layout(tuple(row))):
        reading.notes[f"rows are marked as {NOT_ANSWERED} and are empty, so they don't train"] += 1
        return []
    values, images = by_role(row, reading)
    layout = reading.layout(tuple(row))
    check_unused(row, layout, reading)
    if any(f": {CUT_OFF}" in text(row[name]) for name in layout.get("marks", ())):
        reading.notes[f"rows have a cell marked as {CUT_OFF}, which trains as it stands"] += 1
    if not images:
        refuse_unclaimed_image(row, layout)
    if not is_desirable(values, layout, reading):
        reading.notes["rows are labelled false, and don't train"] += 1
        return []
    system = text(values.pop("system", None))
    name = values.pop("id", "")

    if "fields" in layout:
        examples = from_fields(row, layout["fields"], images, system, reading)
    elif "texts" in values:
        examples = from_pairs(values.pop("texts"), images, system, reading)
    elif "donut" in layout:
        pairs = donut.questions_and_answers(values.pop("donut", None), reading)
        examples = [single(images, question, answer, system) for question, answer in pairs]
    elif "messages" in values or "history" in values or isinstance(values.get("question"), list):
        examples = conversations.parse(images, as_messages(values), system, reading)
    elif records.is_record(values.get("answer")):
        examples = from_record(values, layout, images, system, reading)
    elif "question" in layout:
        examples = [from_question(values, layout, images, system, reading)]
        if "marks" in layout and "answer" in layout:  # the sheet of `evaluate.py`
            examples = with_empty_cell(examples[0], layout["answer"][0], reading)
    elif "caption" in layout or "answer" in layout:
        examples = [from_caption(row, values, images, system, reading)]
    else:
        raise BadRow(
            f"no known format has the columns {', '.join(row)}; "
            "name them with --columns or --fields"
        )

    for role in values.keys() - {"image", "video", "page"}:  # what the format didn't take
        reading.unread.update(layout[role])
    if len(examples) == 1:
        examples[0].id = name
    if examples and len(examples[0].answers) > 1:
        reading.notes["rows list several answers: the first trains, and all count in scores"] += 1
    return examples


def is_unanswered(row: Row, layout: Layout) -> bool:
    """In the sheet of `evaluate.py`. Its empty cells don't say that the document has no values."""
    is_marked = any(text(row[name]).startswith(NOT_ANSWERED) for name in layout.get("marks", ()))
    answers = [*layout.get("fields", ()), *layout.get("answer", ())]
    return is_marked and not any(text(row[name]) for name in answers)


def by_role(row: Any, reading: Reading) -> tuple[Row, tuple[Media, ...]]:
    """The filled cells of a row by their roles, and its images or clips."""
    if not isinstance(row, dict):
        raise BadRow(f"a row must be an object with named values, not {str(row)[:40]!r}")
    layout = reading.layout(tuple(row))
    values: Row = {}
    for role, columns in layout.items():
        if role in ("fields", "unused", "unsupported", "marks"):
            continue
        filled = {name: row[name] for name in columns if row[name] is not None and row[name] != ""}
        if reading.sheet:
            for name, value in filled.items():
                filled[name] = cells.from_sheet(role, name, value, reading)
        if len(filled) > 1:
            check_agreement(role, filled, reading)
        if filled:
            values[role] = next(iter(filled.values()))

    media_columns = layout.get("image") or layout.get("video")
    if reading.sheet and media_columns and not values.keys() & {"image", "video"}:
        raise BadRow(
            f"the {media_columns[0]!r} cell is empty; for a row of text alone, write [] there"
        )
    if values.get("video") and values.get("image"):
        raise BadRow(
            f"it has an image and a clip; choose with --columns image={layout['image'][0]} "
            f"or --columns video={layout['video'][0]}"
        )
    folder = values.pop("folder", None)
    if folder and not reading.root_is_given:
        reading = replace(reading, root=os.path.join(reading.root, folder))
    if values.get("video"):
        return values, cells.clips(values["video"], reading)
    return values, cells.pictures(values.get("image"), values.get("page"), reading)


def check_agreement(role: str, filled: Row, reading: Reading) -> None:
    """Several columns could have one role. The first is taken only if that loses nothing."""
    (first, taken), *others = filled.items()
    for name, value in others:
        if role in ("image", "video"):  # often the bytes, and the name that they once had
            embedded = all(isinstance(item, dict | bytes) for item in as_list(taken))
            agrees = (embedded and bool(taken)) or file_names(taken) == file_names(value)
        else:
            agrees = role == "id" or all(item in as_list(taken) for item in as_list(value))
        if not agrees and not cells.is_empty(value):
            raise BadRow(
                f"both {first!r} and {name!r} could be the {role}, and they differ; "
                f"pass --columns {role}={first} or --columns {role}={name}"
            )
        reading.unread.add(name)


def file_names(cell: Any) -> list[str]:
    return [os.path.basename(str(path)) for path in as_list(cell)]


def check_unused(row: Row, layout: Layout, reading: Reading) -> None:
    for name in layout.get("unsupported", ()):
        if not cells.is_empty(row[name]) and row[name] not in ("[]", "{}"):
            reason = why_unsupported(name) or "belongs in the question"
            raise BadRow(f"the column {name!r} {reason}. --ignore-columns {name} drops it")
    for name in layout.get("unused", ()):
        if not cells.is_empty(row[name]):
            reading.unread.add(name)


def refuse_unclaimed_image(row: Row, layout: Layout) -> None:
    """Rows of text alone are allowed, so an image under an unusual name would be left out."""
    for name in layout.get("unused", ()):
        for value in as_list(row[name]):
            if looks_like_image(value) and plain(name) not in KNOWN_COLUMNS:
                raise BadRow(
                    f"the column {name!r} seems to hold the image; pass --columns image={name}, "
                    f"or --ignore-columns {name}"
                )


def looks_like_image(value: Any) -> bool:
    if isinstance(value, str):
        return bool(MEDIA_FILE.fullmatch(value)) or value.startswith("data:image/")
    if isinstance(value, dict):
        return "bytes" in value
    return isinstance(value, bytes)


def is_desirable(values: Row, layout: Layout, reading: Reading) -> bool:
    """KTO's rows mark a bad answer with false. Any other label says nothing about training."""
    label = str(values.get("desirable")).strip().lower()
    if label == "0":
        name = layout["desirable"][0]
        raise BadRow(
            f"its {name!r} is 0, which could be a class or mark a bad answer; write false for "
            f"that, or pass --columns answer={name} or --ignore-columns {name}"
        )
    if label in ("true", "false"):
        del values["desirable"]
    return label != "false"


def from_fields(
    row: Row, columns: list[str], images: tuple[Media, ...], system: str, reading: Reading
) -> list[Example]:
    """A question for each column. An empty cell means that the document has no such value."""
    images = whole_document(images)
    if has_typed_fields(columns, reading):
        record = records.of_columns(row, columns)
        return records.parse(record, images, system, records.NO_PROMPT, reading)
    examples = []
    for column in columns:
        name = records.field_name(column)
        example = single(images, records.field_question(name), row[column], system)
        example.field = name
        examples += with_empty_cell(example, name, reading)
    return examples


def with_empty_cell(example: Example, column: str, reading: Reading) -> list[Example]:
    """The example, whose answer is empty if its cell is. None under --skip-empty-cells."""
    if example.answers:
        return [example]
    records.note_missing(column, reading)
    return [] if reading.skip_empty_cells else [replace(example, answers=("",))]


def has_typed_fields(columns: list[str], reading: Reading) -> bool:
    """Columns of text need no schema, which saves reading a sheet twice."""
    return reading.record_format == "json" or any(map(records.holds_json, columns))


def whole_document(images: tuple[Media, ...]) -> tuple[Media, ...]:
    """A record is about all pages of a file, unless its row names some."""
    if any(media.path.lower().endswith((".pdf", ".tif", ".tiff")) for media in images):
        return cells.as_one_document(images)
    return images


def from_record(
    values: Row, layout: Layout, images: tuple[Media, ...], system: str, reading: Reading
) -> list[Example]:
    """A question of the row's own is kept, and gets the record as one JSON answer."""
    record = values.pop("answer")
    if isinstance(record, list) and plain(layout["answer"][0]) == "answers":
        if len(record) > 1:
            raise BadRow(
                "'answers' lists several records; give one object, or one list as 'answer'"
            )
        (record,) = record
    images = whole_document(images)
    if "question" not in values:
        if not images:
            raise BadRow("a record needs an image or a question")
        prompt = reading.prompts[0] if reading.prompts else records.NO_PROMPT
        return records.parse(record, images, system, prompt, reading)
    asked = from_question(values, layout, images, system, reading)  # with its images in place
    examples = records.parse(record, asked.images, system, asked.question, reading)
    return [replace(asked.answered(one.answers[0]), schema=one.schema) for one in examples]


def from_pairs(
    cell: Any, images: tuple[Media, ...], system: str, reading: Reading
) -> list[Example]:
    """The Cauldron's independent questions."""
    pairs = as_list(cell)
    if not pairs or not all(isinstance(pair, dict) and "user" in pair for pair in pairs):
        raise BadRow("'texts' must be a list of objects with 'user' and 'assistant'")
    for pair in pairs:
        conversations.check_keys(pair, ("user", "assistant"), "'texts'", reading)
    return [single(images, pair["user"], pair.get("assistant"), system) for pair in pairs]


def take_question(values: Row) -> str:
    """Alpaca's prompt is the instruction, a newline and the input."""
    parts = [text(values.pop("question", None)), text(values.pop("input", None))]
    return "\n".join(part for part in parts if part)


def take_answer(values: Row) -> Any:
    if "answer" in values:
        return values.pop("answer")
    return values.pop("caption", None)


def as_messages(values: Row) -> list[Any]:
    """The formats that hold a conversation, as one list of messages. Takes what it uses."""
    if "messages" in values:
        messages = list(as_list(values.pop("messages")))
        if not messages or speaker_of(messages[-1]) != "user":
            return messages
    elif isinstance(values.get("question"), list):  # TRL: only the completion trains
        messages = []
        for message in values.pop("question"):
            if speaker_of(message) == "assistant":
                message = message | {"loss": False}
            messages.append(message)
    else:
        messages = []
        for pair in as_list(values.pop("history")):
            if not isinstance(pair, list) or len(pair) != 2:
                raise BadRow("'history' must be a list of [question, answer] pairs")
            messages.append({"role": "user", "content": pair[0]})
            messages.append({"role": "assistant", "content": pair[1]})
        messages.append({"role": "user", "content": take_question(values)})
    reply = values.pop("answer", [])
    if isinstance(reply, list):
        return messages + reply
    return [*messages, {"role": "assistant", "content": reply}]


def speaker_of(message: Any) -> str | None:
    if not isinstance(message, dict):
        return None
    return conversations.SPEAKERS.get(str(message.get("role") or message.get("from")).lower())


def from_question(
    values: Row, layout: Layout, images: tuple[Media, ...], system: str, reading: Reading
) -> Example:
    inline: list[Media] = []
    question = conversations.expand_tags(take_question(values), inline, reading)
    images = conversations.one_source(images, tuple(inline))
    answer = take_answer(values)
    marked = plain(layout["question"][0]) in MARKED_QUESTIONS
    return standing_alone(images, question, answer, system, marked)


def from_caption(
    row: Row, values: Row, images: tuple[Media, ...], system: str, reading: Reading
) -> Example:
    if "caption" not in reading.layout(tuple(row)) and not reading.prompts:
        raise BadRow(
            "there is an answer but no question; "
            "pass --columns question=NAME, --prompts-file or --fields"
        )
    if not images:
        raise BadRow(f"a caption needs an image, but the row has only {', '.join(row)}")
    caption = take_answer(values)
    return single(images, caption_prompt(caption, reading), caption, system)


def caption_prompt(caption: Any, reading: Reading) -> str:
    """Chosen by a hash of the caption, so that a row always gets the same prompt."""
    prompts = reading.prompts or (CAPTION_PROMPT,)
    caption_hash = zlib.crc32(str(caption).encode(errors="replace"))
    return prompts[caption_hash % len(prompts)]


def single(images: tuple[Media, ...], question: Any, answer: Any, system: str) -> Example:
    return standing_alone(images, text(question), answer, system, marked=False)


def standing_alone(
    images: tuple[Media, ...], question: str, answer: Any, system: str, marked: bool
) -> Example:
    """One question. Unless the format is `marked`, a lone <image> in a sentence is just text."""
    if not question:
        raise BadRow("the question is empty")
    mark = conversations.marker(images, question)
    if mark in question and not marked and is_just_text(mark, question, len(images)):
        question = IMAGE * len(images) + question
    else:
        (question,) = conversations.place_images([question], images)
    answers = tuple([reference for reference in map(text, as_list(answer)) if reference])
    turn = (question, answers[0] if answers else "")
    return Example(images, (turn,), answers, system)


def is_just_text(mark: str, question: str, image_count: int) -> bool:
    """Whether a question speaks of <image>, as of an HTML tag, and doesn't place an image by it."""
    if IMAGE in question or question.startswith(mark) or question.endswith(mark):
        return False
    one_for_each_image = image_count > 1 and question.count(mark) == image_count
    return not one_for_each_image
