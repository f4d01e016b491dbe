"""Drawn data for the small recipes: coloured shapes, still and moving."""

import json
import random
import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass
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
type Rows = list[dict[str, Any]]


def pale_colour(rng: random.Random, darkest: int) -> tuple[int, ...]:
    return tuple(rng.randrange(darkest, 256) for _ in range(3))


def draw(image: Image.Image, shape: str, colour: str, x: float, y: float, size: float) -> None:
    pen = ImageDraw.Draw(image)
    right = x + size - 1
    bottom = y + size - 1
    if shape == "triangle":
        pen.polygon([(x, bottom), (right, bottom), (x + size / 2, y)], COLOURS[colour])
    elif shape == "square":
        pen.rectangle((x, y, right, bottom), COLOURS[colour])
    else:
        pen.ellipse((x, y, right, bottom), COLOURS[colour])


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_splits(
    folder: Path, counts: tuple[int, int], rows: Callable[[random.Random, Path], Rows]
) -> None:
    """`rows` draws one image or clip, saves it under the name it is given, and returns its rows.

    Its qualified name seeds the drawing, so renaming it changes the data.
    """
    train_count, held_out_count = counts
    sizes = {"train": train_count, "validation": held_out_count, "test": held_out_count}
    for split, count in sizes.items():
        rng = random.Random(f"{rows.__qualname__} {split}")
        split_rows = []
        for n in range(count):
            split_rows += rows(rng, folder / f"{split}-{n}")
        write_rows(folder / f"{split}.jsonl", split_rows)


@dataclass
class Scene:
    image: str  # the file's name
    colour: str
    shape: str
    corner: str
    word: str
    box: tuple[float, float, float, float]  # left, top, right and bottom, from 0 to 1

    @property
    def caption(self) -> str:
        return f"A {self.colour} {self.shape} in the {self.corner} corner."

    def row(self, question: str, answer: str) -> dict[str, str]:
        return {"image": self.image, "question": question, "answer": answer}


def draw_scene(rng: random.Random, name: Path, size: tuple[int, int], sign: bool = False) -> Scene:
    """One shape near a corner. With `sign`, a word stands in the other half."""
    colour = rng.choice(list(COLOURS))
    shape = rng.choice(SHAPES)
    corner = rng.choice(list(CORNERS))
    image = Image.new("RGB", size, pale_colour(rng, darkest=215))

    width, height = size
    column, row = CORNERS[corner]
    side = rng.uniform(0.34, 0.46) * min(size)
    x = column * width / 2 + rng.uniform(0, width / 2 - side)
    y = row * height / 2 + rng.uniform(0, height / 2 - side)
    draw(image, shape, colour, x, y, side)

    word = rng.choice(WORDS)
    if sign:
        place = (width * rng.uniform(0.1, 0.2), height * (0.6 - 0.5 * row))
        ImageDraw.Draw(image).text(place, word, "black", ImageFont.load_default(height / 4))

    file = name.with_suffix(".png")
    image.save(file, compress_level=1)
    box = (x / width, y / height, (x + side) / width, (y + side) / height)
    return Scene(file.name, colour, shape, corner, word, box)


def florence(folder: Path) -> None:
    """Florence-2's task prompts. A box is four of its 1,000 location tokens; we use every 100th."""

    def rows(rng: random.Random, name: Path) -> Rows:
        scene = draw_scene(rng, name, (128, 128), sign=True)
        locations = [min(round(edge * 10) * 100, 999) for edge in scene.box]
        box = "".join(f"<loc_{location}>" for location in locations)
        return [
            scene.row("<CAPTION>", scene.caption),
            scene.row("<OCR>", scene.word),
            scene.row("<OD>", scene.shape + box),
            scene.row("What colour is the shape?", scene.colour),
        ]

    write_splits(folder, (400, 40), rows)


def captions(folder: Path) -> None:
    def rows(rng: random.Random, name: Path) -> Rows:
        scene = draw_scene(rng, name, (160, 160))
        return [{"image": scene.image, "caption": scene.caption}]

    write_splits(folder, (320, 48), rows)


def questions(folder: Path) -> None:
    """On wide images, which a centre crop would cut."""

    def rows(rng: random.Random, name: Path) -> Rows:
        scene = draw_scene(rng, name, (240, 160))
        return [
            scene.row("What colour is it?", scene.colour),
            scene.row("Which shape is it?", scene.shape),
            scene.row("In which corner is it?", scene.corner),
        ]

    write_splits(folder, (80, 12), rows)


def preferences(folder: Path) -> None:
    """A rejected answer is another colour or corner, or random letters."""

    def rows(rng: random.Random, name: Path) -> Rows:
        scene = draw_scene(rng, name, (240, 160))
        asked = [
            ("What colour is it?", scene.colour, list(COLOURS)),
            ("In which corner is it?", scene.corner, list(CORNERS)),
        ]
        pairs = []
        for question, chosen, choices in asked:
            wrong = rng.choice([choice for choice in choices if choice != chosen])
            letters = "".join(rng.choices(string.ascii_letters, k=rng.randint(1, 3)))
            for rejected in (wrong, letters):
                row = {"image": scene.image, "question": question}
                pairs.append(row | {"chosen": chosen, "rejected": rejected})
        return pairs

    write_splits(folder, (120, 24), rows)


def colours(folder: Path) -> None:
    """Answers of one word, which a model with random weights can hit by chance."""

    def rows(rng: random.Random, name: Path) -> Rows:
        scene = draw_scene(rng, name, (240, 160))
        return [scene.row("What colour is it?", scene.colour)]

    write_splits(folder, (160, 60), rows)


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
    """Clips with independent grades from 1 to 4 for blur, flicker and motion."""

    def rows(rng: random.Random, name: Path) -> Rows:
        grades = {aspect: rng.randrange(1, 5) for aspect in ("blur", "flicker", "motion")}
        blur_radius = 2.5 * (grades["blur"] - 1)
        dimming = 0.2 * (grades["flicker"] - 1)  # of every other frame
        speed = 11 * (grades["motion"] - 1)

        colour = rng.choice(list(COLOURS))
        shape = rng.choice(SHAPES)
        dx, dy = rng.choice(list(DIRECTIONS.values()))
        background = pale_colour(rng, darkest=200)
        size = rng.uniform(44, 60)
        x = 128 - size / 2 + rng.uniform(-8, 8)  # it starts near the middle
        y = 128 - size / 2 + rng.uniform(-8, 8)

        frames = []
        for n in range(4):
            frame = Image.new("RGB", (256, 256), background)
            draw(frame, shape, colour, x + dx * speed * n, y + dy * speed * n, size)
            frame = frame.filter(ImageFilter.GaussianBlur(blur_radius))
            brightness = 1 - dimming if n % 2 else 1.0
            frames.append(ImageEnhance.Brightness(frame).enhance(brightness))
        return [{"video": save_frames(frames, name), "prompt": f"a {colour} {shape}", **grades}]

    write_splits(folder, (192, 48), rows)


def starting_place(rng: random.Random, step: int) -> int:
    """A multiple of 8 pixels along one axis, from which four steps keep the shape in view."""
    lowest = 4 if step < 0 else 0
    highest = 2 if step > 0 else 6
    return 8 * rng.randint(lowest, highest)


def moving_clips(folder: Path) -> list[Path]:
    """Captioned clips of five frames. Returns the files of rows: one of squares, one of discs."""
    folder.mkdir()
    for shape in ("square", "disc"):
        rng = random.Random(shape)
        rows = []
        for number in range(1000):
            colour = rng.choice(["red", "green", "blue"])
            direction = rng.choice(list(DIRECTIONS))
            dx, dy = DIRECTIONS[direction]
            x = starting_place(rng, dx)
            y = starting_place(rng, dy)
            frames = [Image.new("RGB", (64, 64), "white") for _ in range(5)]
            for n, frame in enumerate(frames):
                draw(frame, shape, colour, x + 8 * n * dx, y + 8 * n * dy, 16)
            video = save_frames(frames, folder / f"{shape}-{number}")
            rows.append({"video": video, "caption": f"a {colour} {shape} moves {direction}"})
        write_rows(folder / f"{shape}s.jsonl", rows)
    return sorted(folder.glob("*.jsonl"))


# `--dataset demo:NAME`. Each function fills the dataset's folder.
DATASETS = {
    "florence": florence,
    "captions": captions,
    "questions": questions,
    "preferences": preferences,
    "colours": colours,
    "text": text,
    "graded": graded,
}
