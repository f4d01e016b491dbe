"""Train with each value of --prefix, and compare the scores and the speed of a later epoch.

    python -m benchmarks.prefix --seeds 0 1 2 -- --config receipts --dataset RECORDS
    python -m benchmarks.prefix --seeds 0 1 2 --signs -- --model MODEL --use-lora --epochs 3
    python -m benchmarks.prefix --checkout ../old -- --config receipts --dataset RECORDS

After `--` come the flags of train_ddp.py. `--signs` draws a dataset of made-up signs, which a model
must learn to see. All runs share one cache, so only the first waits for the vision tower.
"""

import argparse
import random
import sys
from pathlib import Path
from statistics import mean, median
from typing import Any

from PIL import Image, ImageDraw

from benchmarks.compare import absolute
from benchmarks.scripts import (
    ROOT,
    WORK,
    emptied,
    hardware,
    print_header,
    print_row,
    read_lines,
    timed,
)
from vlm_ddp.synthetic import shapes

MODES = ("trained", "detached", "frozen")
SCORES = ("loss", "exact_match")
NAMES = ("Amber", "Birch", "Cedar", "Delta", "Ember", "Falcon")
SIGN_COUNTS = (48, 48)  # to train on, and for each other split
type Row = dict[str, Any]  # of metrics.jsonl


def sign(rng: random.Random, name: Path) -> shapes.Rows:
    """One of six scribbles, at any place and size, and with each corner a little out of place."""
    answer = rng.choice(NAMES)
    design = random.Random(answer)
    size = rng.uniform(160, 300)
    left, top = rng.uniform(20, 492 - size), rng.uniform(20, 492 - size)
    corners = []
    for _ in range(6):
        x = design.random() + rng.gauss(0, 0.04)
        y = design.random() + rng.gauss(0, 0.04)
        corners.append((left + size * x, top + size * y))
    image = Image.new("RGB", (512, 512), shapes.pale_colour(rng, 200))
    ImageDraw.Draw(image).line(corners, rng.choice(list(shapes.COLOURS.values())), 8, "curve")
    file = name.with_suffix(".png")
    image.save(file)
    return [{"image": file.name, "question": "Whose sign is this?", "answer": answer}]


def last_row(trainer: str, seed: int, args: argparse.Namespace) -> Row:
    """A run's only rows are at the ends of its epochs, so this one has the last epoch's speed."""
    output = emptied(args.work / f"{trainer}-{seed}")
    script = ROOT / "train_ddp.py"
    own_flags = ["--prefix", trainer]
    if trainer == "checkout":
        script, own_flags = args.checkout / "train_ddp.py", []
    words = [*args.flags, *own_flags, "--seed", seed, "--log-steps", 10**9, "--eval-steps", 10**9]
    words += ["--output-dir", output, "--run-name", "run", "--report-to", "none"]
    timed([sys.executable, script, *words], output / "log", args.work / "cache")
    return read_lines(output / "run" / "metrics.jsonl")[-1]


def spread(rows: list[Row], score: str) -> str:
    """On the first validation set: the mean of the seeds, and each of them."""
    name = next((name for name in rows[0] if name.endswith(f"_val_{score}")), None)
    if name is None:
        return ""
    values = [row[name] for row in rows]
    return f"{mean(values):.3f} ({', '.join(f'{value:.3f}' for value in values)})"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("flags", nargs="+", help="of train_ddp.py")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--signs", action="store_true", help="in place of --dataset")
    parser.add_argument(
        "--checkout", type=absolute, help="another copy of this project, to run too"
    )
    parser.add_argument("--work", type=absolute, default=WORK / "prefix")
    args = parser.parse_args()
    if args.signs:
        folder = emptied(args.work / "signs")
        shapes.write_splits(folder, SIGN_COUNTS, sign)
        args.flags += ["--dataset", folder]

    trainers = ["checkout", *MODES] if args.checkout else MODES
    rows: dict[str, list[Row]] = {trainer: [] for trainer in trainers}
    for seed in args.seeds:
        for trainer in trainers:
            rows[trainer].append(last_row(trainer, seed, args))

    print(f"On {hardware()}:\n")
    print_header("", *SCORES, "questions a second, last epoch", "ratio")
    rates = {name: median(row["samples_per_second"] for row in rows[name]) for name in trainers}
    for trainer, rate in rates.items():
        scores = [spread(rows[trainer], score) for score in SCORES]
        print_row(trainer, *scores, f"{rate:.2f}", f"{rate / rates[trainers[0]]:.2f}x")


if __name__ == "__main__":
    main()
