"""The `demo` dataset: small delivery notes drawn with Pillow. Every answer has to be read from the page."""

import io
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from vlm_ddp.synthetic import shapes
from vlm_ddp.util import storage
from vlm_ddp.util.errors import UserError

COUNTS = {"train": 48, "validation": 12, "test": 12}
WORDS = "Amber Birch Cedar Delta Ember Falcon Granite Harbor Indigo Juniper Maple Nova Orchid Pine Quartz River"
TRADES = "Bakery Books Cycles Foods Garden Motors Paper Supply Tools Works"
CITIES = "Austin Bergen Cairo Dublin Geneva Kyoto Lagos Lima Madrid Oslo Perth Quito Riga Seoul Turin Vienna"


def document(
    rng: random.Random, size: tuple[int, int] = (512, 512)
) -> tuple[Image.Image, dict[str, str]]:
    """A page, and the answer to each question. The questions don't use the page's own labels: that is to be learnt."""
    sender, receiver = (
        f"{rng.choice(WORDS.split())} {rng.choice(TRADES.split())}" for _ in range(2)
    )
    origin, destination = rng.sample(CITIES.split(), 2)
    number, total = str(rng.randrange(1000, 10000)), f"{rng.randrange(100, 50000) / 100:.2f}"
    lines = [
        f"From: {sender}, {origin}",
        f"To: {receiver}, {destination}",
        f"Note no. {number}",
        f"Account {rng.randrange(1000, 10000)}",
        f"Paid {rng.randrange(100, 50000) / 100:.2f}",
        f"Open {total}",
    ]
    rng.shuffle(lines)
    page = Image.new("RGB", size, tuple(rng.randrange(235, 256) for _ in range(3)))
    pen, scale = ImageDraw.Draw(page), min(size) / 512
    for row, line in enumerate(["DELIVERY NOTE", *lines]):
        place = (rng.randrange(20, 44) * scale, (30 + 64 * row) * size[1] / 512)
        pen.text(
            place, line, fill="black", font=ImageFont.load_default((26 if row else 36) * scale)
        )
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
        rng, rows = random.Random(split), io.StringIO()
        for n in range(count):
            page, answers = document(rng, sizes[n % len(sizes)])
            page.save(folder / f"images/{split}-{n}.png", compress_level=1)
            for question, answer in answers.items():
                print(
                    json.dumps(
                        {"image": f"images/{split}-{n}.png", "question": question, "answer": answer}
                    ),
                    file=rows,
                )
        (folder / f"{split}.jsonl").write_text(rows.getvalue())
    return folder


def folder(name: str = "") -> Path:
    """`demo`, or `demo:NAME` from shapes.py. Drawn on first use, and again when its file changes."""
    if not name:
        return storage.cached_folder(
            "demo", Path(__file__).read_bytes(), lambda draft: write(draft, COUNTS)
        )
    if name not in shapes.DATASETS:
        raise UserError(f"there is no demo:{name}, only {', '.join(shapes.DATASETS)}")
    return storage.cached_folder(
        "demo", name.encode() + Path(shapes.__file__).read_bytes(), shapes.DATASETS[name]
    )
