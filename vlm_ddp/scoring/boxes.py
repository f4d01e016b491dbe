"""Find the boxes in an answer, however its model spells them, and match them with the expected."""

import re
from itertools import batched
from typing import Any, NamedTuple

from vlm_ddp.dataset import schemas
from vlm_ddp.scoring.metrics import normalise

MIN_IOU = 0.5
NUMBER = r"\s*(-?\d+(?:\.\d+)?)\s*"
LOCATION = r"<loc_?(\d+)>"
SPELLINGS = (
    LOCATION * 8,  # Florence-2's four corners of a line of text, or else two boxes
    LOCATION * 4,  # Florence-2, DocTags, PaliGemma
    rf"\({NUMBER},{NUMBER}\)\s*,\s*\({NUMBER},{NUMBER}\)",  # Qwen-VL, Qwen2-VL
    rf"\[{NUMBER},{NUMBER},{NUMBER},{NUMBER}\]",  # LLaVA, InternVL
)
BOX = re.compile("|".join(SPELLINGS))
FRAMING = re.compile(r"</?(box|ref)>|<\|\w+\|>")
MARKED = re.compile(rf"{LOCATION}|<box>|box_start")
BOX_WORD = r"(?<![a-z])(b|bounding)?box(es)?(?![a-z])"
ASKS_FOR_A_PLACE = re.compile(
    rf"{BOX_WORD}|\b(coordinates?|locat(e|ion)|detect|ground(ing)?|region|where)\b", re.IGNORECASE
)


class Box(NamedTuple):
    label: str
    corners: list[float]  # left, top, right, bottom. Swapping the axes changes no IoU


def are_expected(question: str, answer: str) -> bool:
    """Four numbers may be anything. They are a box if markup, their key or the question says so."""
    if MARKED.search(answer) or in_json(as_json(answer)):
        return True
    return bool(ASKS_FOR_A_PLACE.search(question) and find(answer))


def as_json(text: str) -> Any:
    return schemas.parse(text.removeprefix("```json").removesuffix("```"))


def is_box(value: Any, key: str) -> bool:
    """In JSON: four numbers, under a key such as `bbox_2d`."""
    if not isinstance(value, list) or len(value) != 4 or not re.search(BOX_WORD, key.lower()):
        return False
    return all(type(number) in (int, float) and abs(number) < 1e9 for number in value)


def in_json(value: Any, key: str = "", label: str = "") -> list[Box]:
    """A box's label is the text beside it in its object."""
    if is_box(value, key):
        return [Box(label, value)]
    if isinstance(value, list):
        return [box for item in value for box in in_json(item, key, label)]
    if isinstance(value, dict):
        label = normalise(" ".join(value[k] for k in sorted(value) if isinstance(value[k], str)))
        return [box for key, item in value.items() for box in in_json(item, key, label)]
    return []


def find(text: str) -> list[Box]:
    value = as_json(text)
    if isinstance(value, dict | list):
        return in_json(value, "box")  # so that a list of boxes needs no key
    matches = list(BOX.finditer(text))
    starts = [0, *(match.end() for match in matches)]
    ends = [*(match.start() for match in matches), len(text)]
    between = [FRAMING.sub(" ", text[start:end]) for start, end in zip(starts, ends, strict=True)]
    labels_follow = not words(between[0])  # as PaliGemma writes them
    found: list[Box] = []
    for match, before, after in zip(matches, between, between[1:], strict=False):
        label = words(after) if labels_follow else label_of(before, after)
        if not label and found:  # one label may have several boxes
            label = found[-1].label
        numbers = [float(number) for number in match.groups() if number]
        found += [Box(label, corners) for corners in rectangles(numbers)]
    return found


def words(text: str) -> str:
    return normalise(text.strip(" \n:;,.[]"))


def label_of(before: str, after: str) -> str:
    """In DocTags it is the tag that opens the element, and the text within it."""
    tag = re.search(r"<(\w+)>$", before)
    if not tag:
        return words(before)
    content, _, _ = after.partition(f"</{tag[1]}>")
    return normalise(f"{tag[1]} {content}")


def rectangles(numbers: list[float]) -> list[list[float]]:
    """Four corners go round, so that as two boxes, one would end before it starts."""
    found = [list(four) for four in batched(numbers, 4)]
    if len(found) == 1 or all(
        left <= right and top <= bottom for left, top, right, bottom in found
    ):
        return found
    xs, ys = numbers[0::2], numbers[1::2]
    return [[min(xs), min(ys), max(xs), max(ys)]]


def other_words(text: str) -> set[str]:
    """What an answer says beside its boxes."""
    rest = FRAMING.sub(" ", BOX.sub(" ", text.removeprefix("```json")))
    return set(re.findall(r"\w+", normalise(rest)))


def iou(a: list[float], b: list[float]) -> float:
    def area(left: float, top: float, right: float, bottom: float) -> float:
        return max(0, right - left) * max(0, bottom - top)

    shared = area(max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3]))
    union = area(*a) + area(*b) - shared
    return shared / union if union else float(a == b)


def count_right(predicted: list[Box], expected: list[Box]) -> int:
    overlaps = {
        (p, e): iou(ours.corners, theirs.corners)
        for p, ours in enumerate(predicted)
        for e, theirs in enumerate(expected)
        if ours.label == theirs.label
    }
    return len(best_pairs({pair: value for pair, value in overlaps.items() if value >= MIN_IOU}))


def best_pairs(likeness: dict[tuple[int, int], float]) -> dict[int, int]:
    """Pair (predicted, expected) items, the most alike first, and each only once."""
    pairs: dict[int, int] = {}
    taken = set()
    for predicted, expected in sorted(likeness, key=lambda pair: -likeness[pair]):
        if predicted not in pairs and expected not in taken:
            pairs[predicted] = expected
            taken.add(expected)
    return pairs
