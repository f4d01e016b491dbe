"""The `demo` dataset: delivery notes drawn with Pillow. Every answer must be read from the page."""

import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from vlm_ddp.synthetic import shapes
from vlm_ddp.util import storage
from vlm_ddp.util.errors import UserError

COUNTS = {"train": 48, "validation": 12, "test": 12}
WORDS = (
    "Amber Birch Cedar Delta Ember Falcon Granite Harbor Indigo "
    "Juniper Maple Nova Orchid Pine Quartz River"
)
TRADES = "Bakery Books Cycles Foods Garden Motors Paper Supply Tools Works"
CITIES = (
    "Austin Bergen Cairo Dublin Geneva Kyoto Lagos Lima Madrid "
    "Oslo Perth Quito Riga Seoul Turin Vienna"
)


def company(rng: random.Random) -> str:
    return f"{rng.choice(WORDS.split())} {rng.choice(TRADES.split())}"


def document(
    rng: random.Random, size: tuple[int, int] = (512, 512)
) -> tuple[Image.Image, dict[str, str]]:
    """A page, and the answer to each question.

    The questions avoid the page's labels, so a model has to learn which line each one means.
    """
    sender = company(rng)
    receiver = company(rng)
    origin, destination = rng.sample(CITIES.split(), 2)
    number = str(rng.randrange(1000, 10000))
    total = f"{rng.randrange(100, 50000) / 100:.2f}"
    lines = [
        f"From: {sender}, {origin}",
        f"To: {receiver}, {destination}",
        f"Note no. {number}",
        f"Account {rng.randrange(1000, 10000)}",
        f"Paid {rng.randrange(100, 50000) / 100:.2f}",
        f"Open {total}",
    ]
    rng.shuffle(lines)
    page = Image.new("RGB", size, shapes.pale_colour(rng, darkest=235))
    pen = ImageDraw.Draw(page)
    scale = min(size) / 512
    for row, line in enumerate(["DELIVERY NOTE", *lines]):
        left = rng.randrange(20, 44) * scale
        top = (30 + 64 * row) * size[1] / 512
        font_size = 36 if row == 0 else 26
        pen.text((left, top), line, fill="black", font=ImageFont.load_default(font_size * scale))
    return page, {
        "Who is the customer?": receiver,
        "Where do the goods start?": origin,
        "What is the reference?": number,
        "How much is still owed?": total,
    }


def write(
    folder: Path, counts: dict[str, int], sizes: tuple[tuple[int, int], ...] = ((512, 512),)
) -> Path:
    (folder / "images").mkdir(parents=True)
    for split, count in counts.items():
        rng = random.Random(split)
        rows = []
        for n in range(count):
            page, answers = document(rng, sizes[n % len(sizes)])
            image = f"images/{split}-{n}.png"
            page.save(folder / image, compress_level=1)
            for question, answer in answers.items():
                rows.append({"image": image, "question": question, "answer": answer})
        shapes.write_rows(folder / f"{split}.jsonl", rows)
    return folder


def folder(name: str = "") -> Path:
    """`demo`, or `demo:NAME` from shapes.py. Drawn on first use, and when the code changes."""
    code = Path(__file__).read_bytes() + Path(shapes.__file__).read_bytes()
    if not name:
        return storage.cached_folder("demo", code, lambda draft: write(draft, COUNTS))
    if name not in shapes.DATASETS:
        raise UserError(f"there is no demo:{name}, only {', '.join(shapes.DATASETS)}")
    return storage.cached_folder("demo", name.encode() + code, shapes.DATASETS[name])
