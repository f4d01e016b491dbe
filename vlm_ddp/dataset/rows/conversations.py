"""Turn a list of messages into an example, with each image in the place where it was written."""

import re
from dataclasses import dataclass
from typing import Any

from vlm_ddp.dataset.example import IMAGE, Example, Media
from vlm_ddp.dataset.media.images import Picture
from vlm_ddp.dataset.rows import cells
from vlm_ddp.dataset.rows.columns import Reading, why_unsupported
from vlm_ddp.util.errors import BadRow

SPEAKERS = {
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "system": "system",
    "developer": "system",
}
LOSS_FLAGS = ("loss", "weight", "train", "training")  # of ms-swift, OpenAI and Axolotl
IMAGE_KEYS = ("image", "path", "url", "image_url")
IMAGE_TAG = re.compile(r"<(img|video)>\s*([^<>\n]+\.\w{2,5}|https?://[^<>\s]+)\s*</\1>")  # Qwen-VL
NUMBERED_MARKER = re.compile(r"<\|?image[ _-]?\d+\|?>")


@dataclass
class Message:
    speaker: str
    text: str  # with an IMAGE mark in the place of each image
    trains: bool = True


def parse(
    images: tuple[Media, ...], raw_messages: list[Any], system: str, reading: Reading
) -> list[Example]:
    """One example, or none if the row says that no answer of it trains."""
    inline: list[Media] = []
    messages = merged([read_message(raw, inline, reading) for raw in raw_messages])
    check_image_numbers(raw_messages)
    images = one_source(images, tuple(inline))
    if messages and messages[0].speaker == "system":
        if system and system != messages[0].text:
            raise BadRow("its 'system' column and its system message differ; keep one")
        system = messages.pop(0).text
    speakers = [message.speaker for message in messages]
    if not speakers or not alternate(speakers):
        found = ", ".join(speakers) or "be empty"
        raise BadRow(f"turns must alternate from user to assistant, not {found}")
    if speakers[-1] == "user":  # unlabelled
        messages.append(Message("assistant", ""))

    questions = place_images([message.text for message in messages[::2]], images)
    if len(images) == 1 and "from" in raw_messages[0]:
        questions = [llava_order(question, reading) for question in questions]
    replies = messages[1::2]
    if IMAGE in system or any(IMAGE in reply.text for reply in replies):
        raise BadRow("only the user's turns may hold images")
    if not all(reply.text for reply in replies[:-1]):
        raise BadRow("a turn is empty")

    untrained = tuple(turn for turn, reply in enumerate(replies) if not reply.trains)
    if untrained:
        reading.notes["answers are marked as not to be trained on"] += len(untrained)
    if len(untrained) == len(replies):
        return []
    turns = tuple(zip(questions, [reply.text for reply in replies], strict=True))
    example = Example(images, turns, answers=(), system=system, untrained=untrained)
    # What follows the last answer that trains has no effect on it, and is no reference to score by.
    last = max(set(range(len(turns))) - set(untrained))
    return [example.until(last)]


def alternate(speakers: list[str]) -> bool:
    return set(speakers[::2]) <= {"user"} and set(speakers[1::2]) <= {"assistant"}


def merged(messages: list[Message]) -> list[Message]:
    """Messages of the user, or of the system, that follow each other are one turn."""
    turns: list[Message] = []
    for message in messages:
        same_speaker = turns and turns[-1].speaker == message.speaker
        if same_speaker and message.speaker != "assistant":
            beside_image = turns[-1].text.endswith(IMAGE) or message.text.startswith(IMAGE)
            turns[-1].text += message.text if beside_image else "\n" + message.text
        else:
            turns.append(message)
    return turns


def one_source(listed: tuple[Media, ...], inline: tuple[Media, ...]) -> tuple[Media, ...]:
    """A row's images are in a column or in its messages. If in both, they must be the same."""
    if not listed or not inline:
        return listed or inline
    embedded = all(media.data for media in listed)  # then the messages hold only their old names
    if len(listed) != len(inline) or not (embedded or listed == inline):
        raise BadRow("its messages name other images than its image column; keep one of them")
    return listed


def marker(images: tuple[Media, ...], text: str) -> str:
    """What formats without typed content write in the place of an image or a clip."""
    only_clips = not any(isinstance(media, Picture) for media in images)
    return "<video>" if only_clips and "<video>" in text else "<image>"


def place_images(questions: list[str], images: tuple[Media, ...]) -> list[str]:
    """Give each image its IMAGE mark: at its marker, or else in front of the first question."""
    whole = "".join(questions)
    if IMAGE not in whole:
        mark = marker(images, whole)
        if images:
            questions = [question.replace(mark, IMAGE) for question in questions]
        elif any(question.startswith(mark) or question.endswith(mark) for question in questions):
            raise BadRow(f"the text has an {mark} marker, but the row has no {mark[1:-1]}")
    marks = sum(question.count(IMAGE) for question in questions)
    if marks == 0:
        numbered = NUMBERED_MARKER.search(whole)
        if images and numbered:
            raise BadRow(f"the marker {numbered[0]} is not read; write <image> for each, in order")
        return [IMAGE * len(images) + questions[0], *questions[1:]]
    if marks != len(images):
        raise BadRow(f"the text has {marks} image markers, but the row has {len(images)} images")
    return [without_gap(question) for question in questions]


def without_gap(question: str) -> str:
    """Drop the white space after images that open a turn: the model's template adds its own."""
    words = question.lstrip(IMAGE + " \n\t")
    if IMAGE in words:
        return question
    return IMAGE * question.count(IMAGE) + words


def llava_order(question: str, reading: Reading) -> str:
    """LLaVA's data has the marker on the first line or on the last, and means the front by both."""
    if not question.endswith("\n" + IMAGE):
        return question
    reading.notes["images on a question's last line go first, as LLaVA's format has it"] += 1
    return IMAGE + question.removesuffix(IMAGE).strip()


def expand_tags(text: str, inline: list[Media], reading: Reading) -> str:
    """Replace each <img>PATH</img> by a mark, and add its image to `inline`."""
    for _, path in IMAGE_TAG.findall(text):
        inline += cells.pictures(path, None, reading)
    return IMAGE_TAG.sub(IMAGE, text)


def read_message(raw: Any, inline: list[Media], reading: Reading) -> Message:
    """Images that the message itself holds are added to `inline`."""
    if not isinstance(raw, dict):
        raise BadRow(f"a message must be an object, not {str(raw)[:40]!r}")
    role = str(raw.get("role") or raw.get("from")).strip().lower()
    if role not in SPEAKERS:
        raise BadRow(f"the role {role!r} is not one of {', '.join(SPEAKERS)}")
    speaker = SPEAKERS[role]
    check_keys(raw, ("role", "from", "content", "value", *LOSS_FLAGS), "a message", reading)
    content = raw.get("content", raw.get("value"))
    if isinstance(content, list):
        text = "".join([read_part(part, inline, reading) for part in content]).strip()
    else:
        text = cells.text(content)
        if speaker == "user":
            text = expand_tags(text, inline, reading)
    if speaker == "user" and not text:
        raise BadRow("a turn of the user is empty")
    return Message(speaker, text, trains(raw, speaker, reading))


def trains(raw: dict[str, Any], speaker: str, reading: Reading) -> bool:
    for key in LOSS_FLAGS:
        if raw.get(key) is None or reading.ignores(key):
            continue
        flag = cells.truth(raw[key])
        if flag is None:
            raise BadRow(f"a message has the {key} {raw[key]}, but it can only train or not")
        if flag and speaker != "assistant":
            raise BadRow(f"a {speaker} message has {key!r} set, but only answers can train")
        if not flag:
            return False
    return True


def read_part(part: Any, inline: list[Media], reading: Reading) -> str:
    """One part of typed content, as text or as a mark."""
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("text", "input_text", "output_text"):
        check_keys(part, ("type", "text"), "a text part", reading)
        if part.get("text") is None:
            raise BadRow("a text part has no text")
        return cells.spaced_text(part["text"])
    if kind in ("image", "image_url", "input_image"):
        check_keys(part, ("type", "index", *IMAGE_KEYS), "an image part", reading)
        if isinstance(part.get("image_url"), dict):
            check_keys(part["image_url"], ("url",), "an image part", reading)
        held = [part[key] for key in IMAGE_KEYS if part.get(key)]
        if held:
            inline.append(cells.picture(held[0], None, reading))
        return IMAGE
    if kind == "video":
        check_keys(part, ("type", "video", "path", "url"), "a video part", reading)
        video = part.get("video") or part.get("path") or part.get("url")
        if video:
            inline += cells.clips(video, reading)
        return IMAGE
    raise BadRow(f"content of type {kind!r} is not supported; use 'text', 'image' or 'video'")


def check_keys(item: dict[str, Any], read: tuple[str, ...], owner: str, reading: Reading) -> None:
    """Refuse the keys that would change what trains, and note the other unread ones."""
    for key, value in item.items():
        if key in read or cells.is_empty(value) or reading.ignores(key):
            continue
        reason = why_unsupported(key)
        if reason:
            raise BadRow(f"the key {key!r} of {owner} {reason}. --ignore-columns {key} drops it")
        reading.unread.add(f"{key} (in {owner})")


def check_image_numbers(raw_messages: list[Any]) -> None:
    """Some TRL datasets number their image parts. We take a row's images in their order."""
    contents = [message.get("content") for message in raw_messages]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    images = [part for part in parts if part["type"] == "image"]
    for number, part in enumerate(images):
        if part.get("index") is not None and str(part["index"]) != str(number):
            raise BadRow(
                f"image part {number} has the index {part['index']}; "
                "list the row's images in the order in which they appear"
            )
