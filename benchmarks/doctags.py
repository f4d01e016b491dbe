"""Fine-tune granite-docling on DocTags: is the first loss that of plain `transformers`, and does
the model still write valid DocTags?

python -m benchmarks.doctags
"""

import json
import random
import re
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.scripts import WORK, read_lines, run_script

MODEL, QUESTION = "ibm-granite/granite-docling-258M", "Convert this page to docling."
SENTENCES = ("Delivery is due on {}.", "The shop is closed on {}.", "Please pay by {}.")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")
VALID = re.compile(r"<doctag>(<(\w+)>(<loc_\d+>){4}[^<]+</\2>\n)+</doctag>")


def draw_page(path: Path, rng: random.Random) -> dict[str, str]:
    page = Image.new("RGB", (500, 500), "white")
    font = ImageFont.load_default(24)
    tags = ""
    pen = ImageDraw.Draw(page)  # DocTags count from 0 to 500, so a pixel is one step
    for top in (60, 260):
        text = rng.choice(SENTENCES).format(rng.choice(DAYS))
        place = (rng.randint(20, 90), top + rng.randint(0, 90))
        pen.text(place, text, "black", font)
        box = "".join(f"<loc_{round(edge)}>" for edge in pen.textbbox(place, text, font))
        tags += f"<text>{box}{text}</text>\n"
    page.save(path)
    return {"image": str(path), "question": QUESTION, "answer": f"<doctag>{tags}</doctag>"}


@torch.no_grad()
def plain_loss(rows: list[dict[str, Any]]) -> float:
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(MODEL, size={"longest_edge": 512})
    total, count = 0.0, 0
    for row in rows:
        user = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
        reply = {"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]}
        texts = [
            processor.apply_chat_template([user], add_generation_prompt=True),
            processor.apply_chat_template([user, reply]).rstrip("\n"),
        ]
        images = [Image.open(row["image"])]
        prompt, inputs = (processor(text=t, images=images, return_tensors="pt") for t in texts)
        labels = inputs.input_ids.clone()
        labels[:, : prompt.input_ids.shape[1]] = -100
        tokens = int((labels != -100).sum())
        total += model(**inputs, labels=labels).loss.item() * tokens
        count += tokens
    return total / count


def main() -> None:
    work, rng = WORK / "doctags", random.Random(0)
    (work / "data").mkdir(parents=True, exist_ok=True)
    for split, count in {"train": 16, "validation": 6}.items():
        rows = [draw_page(work / "data" / f"{split}-{n}.png", rng) for n in range(count)]
        (work / "data" / f"{split}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
    run_script(
        "train_ddp.py",
        *("--dataset", work / "data", "--model", MODEL, "--use-lora", "--image-size", 512),
        *("--batch-size", 2, "--max-steps", 32, "--precision", "fp32"),
        *("--output-dir", work, "--run-name", "run", "--report-to", "none"),
    )
    metrics = read_lines(work / "run" / "metrics.jsonl")
    answers = read_lines(work / "run" / "predictions" / "data.latest.jsonl")
    valid = [bool(VALID.fullmatch(line["prediction"])) for line in answers]
    result = {
        "first loss": metrics[0]["data_val_loss"],
        "plain loss": plain_loss(read_lines(work / "data" / "validation.jsonl")),
        "last loss": metrics[-1]["data_val_loss"],
        "valid DocTags": f"{sum(valid)} of {len(valid)}",
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
