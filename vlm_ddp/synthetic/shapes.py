"""Drawn data for the small recipes: coloured shapes, still and moving. Each function fills a dataset's folder."""

import json
import random
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont

COLOURS = {
    "red": "#e02020",
    "green": "#18a030",
    "blue": "#2040e0",
    "yellow": "#f0d010",
    "black": "#101010",
}
SHAPES = ("square", "disc", "triangle")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
CORNERS = {"top left": (0, 0), "top right": (1, 0), "bottom left": (0, 1), "bottom right": (1, 1)}
WORDS = ("OPEN", "PAID", "EXIT", "SALE", "FREE", "STOP")
Rows = list[dict[str, Any]]


def draw(image: Image.Image, shape: str, colour: str, x: float, y: float, size: float) -> None:
    pen, right, bottom = ImageDraw.Draw(image), x + size - 1, y + size - 1
    if shape == "triangle":
        pen.polygon([(x, bottom), (right, bottom), (x + size / 2, y)], COLOURS[colour])
    else:
        (pen.rectangle if shape == "square" else pen.ellipse)(
            (x, y, right, bottom), COLOURS[colour]
        )


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_splits(
    folder: Path, counts: tuple[int, int], rows: Callable[[random.Random, Path], Rows]
) -> None:
    """`rows` draws one picture or clip, saves it under the name that it is given, and returns its rows."""
    for split, count in zip(("train", "validation", "test"), (*counts, counts[1]), strict=True):
        rng = random.Random(f"{rows.__qualname__} {split}")
        write_rows(
            folder / f"{split}.jsonl",
            (row for n in range(count) for row in rows(rng, folder / f"{split}-{n}")),
        )


def scene(
    rng: random.Random, name: Path, size: tuple[int, int], sign: bool = False
) -> dict[str, Any]:
    """One shape near a corner, and perhaps a word in the other half."""
    colour, shape, corner = rng.choice([*COLOURS]), rng.choice(SHAPES), rng.choice([*CORNERS])
    image = Image.new("RGB", size, tuple(rng.randrange(215, 256) for _ in range(3)))
    side = rng.uniform(0.34, 0.46) * min(size)
    x, y = (
        half * edge / 2 + rng.uniform(0, edge / 2 - side)
        for half, edge in zip(CORNERS[corner], size, strict=True)
    )
    draw(image, shape, colour, x, y, side)
    word = rng.choice(WORDS)
    if sign:
        place = (size[0] * rng.uniform(0.1, 0.2), size[1] * (0.6 - 0.5 * CORNERS[corner][1]))
        ImageDraw.Draw(image).text(place, word, "black", ImageFont.load_default(size[1] / 4))
    image.save(file := name.with_suffix(".png"), compress_level=1)
    box = (x / size[0], y / size[1], (x + side) / size[0], (y + side) / size[1])
    facts = {"colour": colour, "shape": shape, "corner": corner, "word": word, "box": box}
    return facts | {"image": file.name, "caption": f"A {colour} {shape} in the {corner} corner."}


def florence(folder: Path) -> None:
    """Florence-2's task prompts. A box is four of its 1,000 location tokens; these use every 100th."""

    def rows(rng: random.Random, name: Path) -> Rows:
        seen = scene(rng, name, (128, 128), sign=True)
        box = "".join(f"<loc_{min(round(edge * 10) * 100, 999)}>" for edge in seen["box"])
        answers = {"<CAPTION>": seen["caption"], "<OCR>": seen["word"], "<OD>": seen["shape"] + box}
        answers["What colour is the shape?"] = seen["colour"]
        return [
            {"image": seen["image"], "question": question, "answer": text}
            for question, text in answers.items()
        ]

    write_splits(folder, (400, 40), rows)


def captions(folder: Path) -> None:
    def rows(rng: random.Random, name: Path) -> Rows:
        seen = scene(rng, name, (160, 160))
        return [{"image": seen["image"], "caption": seen["caption"]}]

    write_splits(folder, (320, 48), rows)


def questions(folder: Path) -> None:
    """On wide pictures, which a centre crop would cut."""

    def rows(rng: random.Random, name: Path) -> Rows:
        seen = scene(rng, name, (240, 160))
        asked = {
            "What colour is it?": "colour",
            "Which shape is it?": "shape",
            "In which corner is it?": "corner",
        }
        return [
            {"image": seen["image"], "question": text, "answer": seen[fact]}
            for text, fact in asked.items()
        ]

    write_splits(folder, (80, 12), rows)


def text(folder: Path) -> None:
    def rows(rng: random.Random, name: Path) -> Rows:
        words = [rng.choice([*COLOURS, *SHAPES]) for _ in range(rng.randrange(3, 8))]
        return [{"question": f"What comes last: {', '.join(words)}?", "answer": words[-1]}]

    write_splits(folder, (200, 24), rows)


def save_frames(frames: list[Image.Image], name: Path) -> list[str]:
    files = [name.with_name(f"{name.name}-{n}.png") for n in range(len(frames))]
    for frame, file in zip(frames, files, strict=True):
        frame.save(file, compress_level=1)
    return [file.name for file in files]


def graded(folder: Path) -> None:
    """Clips with independent grades from 1 to 4. A shape leaves the middle, and every other frame is darker."""

    def rows(rng: random.Random, name: Path) -> Rows:
        grades = {aspect: rng.randrange(1, 5) for aspect in ("blur", "flicker", "motion")}
        colour, shape, (dx, dy) = (
            rng.choice([*COLOURS]),
            rng.choice(SHAPES),
            rng.choice([*DIRECTIONS.values()]),
        )
        paper, size = tuple(rng.randrange(200, 256) for _ in range(3)), rng.uniform(44, 60)
        (x, y), speed, frames = (
            (128 - size / 2 + rng.uniform(-8, 8) for _ in "xy"),
            11 * (grades["motion"] - 1),
            [],
        )
        for n in range(4):
            draw(
                frame := Image.new("RGB", (256, 256), paper),
                shape,
                colour,
                x + dx * speed * n,
                y + dy * speed * n,
                size,
            )
            frame = frame.filter(ImageFilter.GaussianBlur(2.5 * (grades["blur"] - 1)))
            frames.append(
                ImageEnhance.Brightness(frame).enhance(1 - 0.2 * (grades["flicker"] - 1) * (n % 2))
            )
        return [{"video": save_frames(frames, name), "prompt": f"a {colour} {shape}", **grades}]

    write_splits(folder, (192, 48), rows)


def moving(folder: Path) -> None:
    """Captioned clips of five frames, and then their tokens, made as a user's would be."""
    from vlm_ddp import tokenize_clips
    from vlm_ddp.tasklib.video_tokenizer import Layout

    (clips := folder / "clips").mkdir()
    for shape in SHAPES[:2]:
        rng, rows = random.Random(shape), []
        for number in range(1000):
            colour, (way, steps) = rng.choice([*COLOURS][:3]), rng.choice([*DIRECTIONS.items()])
            x, y = (
                8 * rng.randint(4 * (step < 0), 6 - 4 * (step > 0)) for step in steps
            )  # it stays in view
            frames = [Image.new("RGB", (64, 64), "white") for _ in range(5)]
            for n, frame in enumerate(frames):
                draw(frame, shape, colour, x + 8 * n * steps[0], y + 8 * n * steps[1], 16)
            rows.append(
                {
                    "video": save_frames(frames, clips / f"{shape}-{number}"),
                    "caption": f"a {colour} {shape} moves {way}",
                }
            )
        write_rows(clips / f"{shape}s.jsonl", rows)
    tokenize_clips.tokenize(
        sorted(clips.glob("*.jsonl")), folder, Layout(8, 72, 328), codes=64, patch=8
    )


DATASETS = {
    draws.__name__: draws for draws in (florence, captions, questions, text, graded, moving)
}
