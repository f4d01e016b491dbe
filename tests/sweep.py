"""Train, resume and export a tiny model of each image-text-to-text type of `transformers`.

    PYTHONPATH=. python tests/sweep.py [MODEL_TYPE ...]

Without a type it runs all of them, and writes the table of docs/model_types.md.
"""

import argparse
import io
import json
import math
import os
import re
import shutil
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import tiny_types
import torch
import transformers as hf
from PIL import Image

import evaluate
import train_ddp
from vlm_ddp import export
from vlm_ddp.nets import families
from vlm_ddp.util import checkpoint_format

PAGE = Path(__file__).parents[1] / "docs" / "model_types.md"
HEADER = "| type | level | reason |\n| --- | --- | --- |\n"


class Outcome(NamedTuple):
    level: str  # or "refused", "failed" or "not tried"
    reason: str = ""


class Stopped(Exception):
    """A command ended with an error. The arguments are its status and what it printed."""


def command(main: object, *words: object) -> str:
    """Runs one in this process. Returns what it printed."""
    assert callable(main)
    printed = io.StringIO()
    with redirect_stdout(printed), redirect_stderr(printed):
        try:
            status = main([str(word) for word in words])
        except SystemExit as end:
            status = end.code
    if status:
        raise Stopped(status, printed.getvalue())
    return printed.getvalue()


def validation_loss(run: Path, line: int) -> float:
    row = json.loads((run / "metrics.jsonl").read_text().splitlines()[line])
    return next(value for name, value in row.items() if name.endswith("_val_loss"))


def answers_differ(model: Path, dataset: Path, work: Path) -> bool:
    """Between a packed row and the library's own `generate`."""
    words: list[object] = ["--model", model, "--dataset", dataset, "--precision", "fp32"]
    words += ["--nproc", 1, "--max-new-tokens", 10]
    found = []
    for level in ("prefix", "none"):
        command(evaluate.main, *words, "--sharing", level, "--output", work / level)
        lines = (work / level / "predictions.jsonl").read_bytes().splitlines()
        found.append(list(map(json.loads, lines)))
    for ours, plain in zip(*found, strict=True):
        is_close = math.isclose(ours["logprob"], plain["logprob"], rel_tol=1e-3)
        if ours["prediction"] != plain["prediction"] or not is_close:
            return True
    return False


def try_type(model: Path, dataset: Path, work: Path) -> Outcome:
    """One step of LoRA, a resume for another, and an export, which must give the same loss."""
    common: list[object] = ["--dataset", dataset, "--output-dir", work, "--report-to", "none"]
    common += ["--precision", "fp32", "--nproc", 1, "--batch-size", 4, "--max-new-tokens", 3]
    common += ["--eval-batch-size", 1]  # in a tiny sparse attention, padding would break ties
    lora = [*common, "--model", model, "--run-name", "lora", "--use-lora", "--lr", 0.01]
    try:
        printed = command(train_ddp.main, *lora, "--max-steps", 1)
        command(train_ddp.main, *lora, "--max-steps", 2)
        newest = checkpoint_format.newest(work / "lora")
        command(export.main, newest, "--output", work / "merged")
        again = ["--model", work / "merged", "--run-name", "full", "--max-steps", 1]
        again += ["--lr", 1e-30]
        command(train_ddp.main, *common, *again, "--val-metrics", "loss")
        level = re.findall(r"Sharing: (\w+),", printed)[0]
        if level == "prefix" and answers_differ(work / "merged", dataset, work):
            return Outcome("failed", "a packed row gives other answers")
    except Stopped as stop:
        status, printed = stop.args
        message = printed.rpartition("error: ")[2].strip().partition("\n")[0]
        return Outcome("refused" if status == 2 else "failed", message.replace(str(model), "it"))
    if abs(validation_loss(work / "lora", -1) - validation_loss(work / "full", 0)) > 1e-3:
        return Outcome("failed", "the exported model has another loss")

    faults = re.findall(r"Sharing: \w+ is not exact for this model: (.*)\.", printed)
    faults = [re.sub(r"^it raises (\w+).*", r"a higher level raises \1", fault) for fault in faults]
    for why_whole in re.findall(r"The model runs whole, since (.*)\.", printed):
        faults.append(re.sub(r"(it raises \w+).*", r"\1", why_whole))
    known = families.of(hf.AutoConfig.from_pretrained(model)).why_no_higher
    return Outcome(level, "; ".join(dict.fromkeys(filter(None, [known, *faults]))))


def write_dataset(folder: Path) -> Path:
    """Two questions on each of four images of unequal sizes."""
    folder.mkdir()
    generator = torch.Generator().manual_seed(0)
    for split, sizes in {"train": [(64, 48), (40, 90)], "validation": [(48, 64), (80, 80)]}.items():
        rows = []
        for width, height in sizes:
            pixels = torch.randint(256, (height, width, 3), generator=generator, dtype=torch.uint8)
            name = f"{width}.png"
            Image.fromarray(pixels.numpy()).save(folder / name)
            rows.append({"image": name, "question": "What is the total?", "answer": f"{width}.00"})
            rows.append({"image": name, "question": "Who sent it?", "answer": "Amber Works"})
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--models", type=Path, help="a folder to keep the tiny models in")
    args = parser.parse_args()

    lines = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VLM_DDP_CACHE"] = f"{folder}/cache"
        dataset, work = write_dataset(Path(folder, "data")), Path(folder, "work")
        for model_type in args.types or tiny_types.TYPES:
            model = (args.models or Path(folder)) / model_type
            try:
                if not (model / "config.json").exists():
                    tiny_types.write(model_type, model)
                outcome = try_type(model, dataset, work)
            except tiny_types.NotBuilt as error:
                outcome = Outcome("not tried", str(error))
            shutil.rmtree(work, ignore_errors=True)
            reason = outcome.reason.replace("|", "\\|")
            lines.append(f"| `{model_type}` | {outcome.level} | {reason} |\n")
            print(lines[-1], end="", flush=True)
    if not args.types:
        PAGE.write_text(PAGE.read_text().partition(HEADER)[0] + HEADER + "".join(lines))


if __name__ == "__main__":
    main()
