"""Does a model learn that a value is missing? Half of the receipts get a stamp with a due date.

python -m benchmarks.stamps --data RECEIPTS
"""

import argparse
import csv
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from benchmarks.scripts import WORK, last_checkpoint, read_lines, run_script

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def stamp(page: Image.Image, rng: random.Random) -> str:
    """Draws on the page, and returns the date."""
    date = f"{rng.randint(1, 28):02}/{rng.randint(1, 12):02}/{rng.randint(2018, 2020)}"
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(min(page.width // 11, 44))
    place = (rng.uniform(0.04, 0.2) * page.width, rng.uniform(0.3, 0.9) * page.height)
    left, top, right, bottom = pen.textbbox(place, f"DUE {date}", font)
    pen.rectangle((left - 8, top - 8, right + 8, bottom + 8), "white", "red", width=3)
    pen.text(place, f"DUE {date}", "red", font)
    return date


def write_sheets(receipts: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "validation", "test"):
        rng, rows = random.Random(split), [["file", "Date", "Due date"]]
        for number, record in enumerate(read_lines(receipts / "records" / f"{split}.jsonl")):
            page = Image.open(receipts / "records" / record["image"]).convert("RGB")
            due = stamp(page, rng) if number % 2 else ""
            page.save(folder / f"{split}-{number}.jpg", quality=90)
            rows.append([f"{split}-{number}.jpg", record["answer"]["date"], due])
        with (folder / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    work = WORK / "stamps"
    write_sheets(parser.parse_args().data, work / "data")
    run_script(
        "train_ddp.py",
        *("--dataset", work / "data", "--model", MODEL, "--use-lora", "--image-size", 512),
        *("--epochs", 2, "--output-dir", work, "--run-name", "run", "--report-to", "none"),
    )
    scoring = ("--dataset", work / "data", "--split", "test", "--output", work / "test")
    run_script("evaluate.py", "--model", last_checkpoint(work / "run"), *scoring)
    lines = read_lines(work / "test" / "predictions.jsonl")
    due = [line for line in lines if line["field"] == "Due date"]
    plain = [line["prediction"] == "" for line in due if line["answers"] == [""]]
    stamped = [line["exact_match"] for line in due if line["answers"] != [""]]
    result = {
        "empty without a stamp": f"{sum(plain)} of {len(plain)}",
        "exact with a stamp": f"{sum(stamped):.0f} of {len(stamped)}",
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
