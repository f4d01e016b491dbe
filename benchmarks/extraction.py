"""Time `extract` beside a loop of plain `generate`, and at two sizes with the command and report.

python -m benchmarks.extraction ratio model_checkpoints/receipts scans/ --count 16
python -m benchmarks.extraction sizes                    # a tiny model, so that our own work shows
python -m benchmarks.extraction sizes --model model_checkpoints/receipts --counts 20 200
"""

import argparse
import json
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import vlm_ddp
from benchmarks.scripts import (
    ROOT,
    WORK,
    emptied,
    hardware,
    print_header,
    print_row,
    read_lines,
    run_script,
    timed,
)
from vlm_ddp import export
from vlm_ddp.dataset import Options, documents, sources
from vlm_ddp.scoring import Scores, report
from vlm_ddp.synthetic import demo
from vlm_ddp.util.checkpoint_info import Info

FOLDER = WORK / "extraction"
EXTRACT = "import sys, vlm_ddp; vlm_ddp.load(sys.argv[1]).extract(sys.argv[2])"


def clocked(work: Callable[[], Any]) -> tuple[Any, float, float]:
    """(the result, seconds, seconds of all cores together)."""
    started, cpu_started = time.perf_counter(), time.process_time()
    result = work()
    return result, time.perf_counter() - started, time.process_time() - cpu_started


@torch.no_grad()
def plain_loop(net: Any, processor: Any, info: Info, files: list[Path]) -> list[str]:
    """As a model card shows it: one question about one image in each call."""
    template = info.prompt_template or "{question}"
    texts = []
    for file in files:
        image = Image.open(file).convert("RGB")
        for question in info.questions:
            text = template.replace("{question}", question)
            content = [{"type": "image"}, {"type": "text", "text": text}]
            messages = [{"role": "user", "content": content}]
            prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
            inputs = processor(text=prompt, images=[image], return_tensors="pt")
            inputs = inputs.to(net.device, net.dtype)
            ids = net.generate(**inputs, eos_token_id=info.stop_tokens)[0]
            answer = ids[inputs["input_ids"].shape[1] :]
            texts.append(processor.decode(answer, skip_special_tokens=True).strip())
    return texts


def ratio(args: argparse.Namespace) -> None:
    """Both sides run the same merged weights in one process, after a warm-up. Loading is apart."""
    merged = FOLDER / "merged"
    export.main([args.model, "--output", str(merged)])
    root, names, _ = documents.find(args.images)
    files = [root / name for name in names[: args.count]]
    reader = vlm_ddp.load(merged, precision=args.precision)
    net = AutoModelForImageTextToText.from_pretrained(merged, dtype=reader.model.dtype)
    net.to(reader.model.device)
    plain = partial(plain_loop, net, AutoProcessor.from_pretrained(merged), reader.info)

    def ours(files: list[Path]) -> list[str]:
        """`extract` is `ask` with the trained questions, but gives values and not their texts."""
        questions = reader.info.questions
        return [answer.text for answers in reader.ask(files, questions) for answer in answers]

    plain(files[:1]), ours(files[:1])
    texts, seconds, cpu_seconds = clocked(partial(ours, files))
    plain_texts, plain_seconds, plain_cpu_seconds = clocked(partial(plain, files))
    same = sum(a == b for a, b in zip(texts, plain_texts, strict=True))
    print(f"{len(files)} images in {reader.model.dtype}; equal answers: {same} of {len(texts)}.\n")
    print_header("", "seconds", "CPU seconds")
    print_row("plain `generate`", f"{plain_seconds:.1f}", f"{plain_cpu_seconds:.1f}")
    print_row("`extract`", f"{seconds:.1f}", f"{cpu_seconds:.1f}")
    print_row("ratio", f"{plain_seconds / seconds:.1f}", f"{plain_cpu_seconds / cpu_seconds:.1f}")


def write_records(count: int) -> Path:
    """Drawn delivery notes, with a record of four fields for each."""
    folder = demo.write(FOLDER / str(count), {"train": count})
    records: dict[str, dict[str, str]] = {}
    for row in read_lines(folder / "train.jsonl"):
        records.setdefault(row["image"], {})[row["question"]] = row["answer"]
    rows = [json.dumps({"image": image, "answer": record}) for image, record in records.items()]
    (folder / "train.jsonl").write_text("\n".join(rows))
    return folder


def tiny_model(dataset: Path) -> Path:
    words = ["--model", "random:smolvlm", "--dataset", dataset, "--max-steps", 1]
    words += ["--max-new-tokens", 16, "--report-to", "none"]
    run_script("train_ddp.py", *words, "--output-dir", FOLDER, "--run-name", "tiny")
    return FOLDER / "tiny"


def measure(model: Path, folder: Path) -> dict[str, str]:
    evaluate = [sys.executable, ROOT / "evaluate.py", "--model", model, "--output", folder / "out"]
    commands = {
        "`load` and `extract`": [sys.executable, "-c", EXTRACT, model, folder / "images"],
        "`evaluate.py --image`": [*evaluate, "--image", folder / "images"],
        "`evaluate.py --dataset`": [*evaluate, "--dataset", folder / "train.jsonl"],
    }
    figures = {}
    for title, command in commands.items():
        result = timed(command, FOLDER / "log", emptied(FOLDER / "cache"))
        figures[title] = "{seconds} s, {cpu_seconds} CPU s, {peak_gb} GB".format_map(result)

    examples = sources.from_files([folder / "train.jsonl"], Options())
    scores = Scores({}, "", True, read_lines(folder / "out/predictions.jsonl"), Counter(), examples)
    write = partial(report.write_for_evaluation, folder / "report.html", "", "", scores, ["anls"])
    _, seconds, cpu_seconds = clocked(write)
    figures["its report alone"] = f"{seconds:.1f} s, {cpu_seconds:.1f} CPU s"
    return figures


def sizes(args: argparse.Namespace) -> None:
    """Each figure but the last is of a whole process, start-up included."""
    folders = [write_records(count) for count in args.counts]
    model = args.model or tiny_model(folders[0])
    columns = [measure(model, folder) for folder in folders]
    print_header("", *(f"{count:,} documents" for count in args.counts))
    for title in columns[0]:
        print_row(title, *(column[title] for column in columns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    part = parts.add_parser("ratio")
    part.add_argument("model", help="a chat model that was trained on fields of text")
    part.add_argument("images", type=Path)
    part.add_argument("--count", type=int, default=16)
    part.add_argument("--precision", default="auto")
    part.set_defaults(work=ratio)
    part = parts.add_parser("sizes")
    part.add_argument("--model", type=Path)
    part.add_argument("--counts", type=int, nargs=2, default=[200, 2000])
    part.set_defaults(work=sizes)
    args = parser.parse_args()

    shutil.rmtree(FOLDER, ignore_errors=True)
    print(f"On {hardware()}, with {torch.get_num_threads()} threads:\n")
    args.work(args)
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    main()
