"""Time every command, start-up included, on a small input and on one ten times as large.

python -m benchmarks.commands
"""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from huggingface_hub import snapshot_download

from benchmarks.compare import hardware, timed
from benchmarks.scripts import WORK, last_checkpoint, print_header, print_row
from benchmarks.workloads import SMOLVLM
from vlm_ddp.synthetic import demo

FOLDER = WORK / "commands"


def write_clip(path: Path, seconds: int, seed: int) -> None:
    """640 by 360 at 25 frames a second, with a key frame every two seconds."""
    blocks = np.random.default_rng(seed).integers(0, 256, (18, 32, 3), np.uint8)
    picture = blocks.repeat(20, 0).repeat(20, 1)
    with av.open(str(path), "w") as container:
        track: Any = container.add_stream("libx264", 25, options={"g": "50", "preset": "ultrafast"})
        track.width, track.height = 640, 360
        for n in range(25 * seconds):
            frame = av.VideoFrame.from_ndarray(np.roll(picture, 3 * n, axis=1), "rgb24")
            container.mux(track.encode(frame))
        container.mux(track.encode())


def write_inputs(scale: int) -> Path:
    counts = {"train": 8 * scale, "validation": scale}
    folder = demo.write(FOLDER / str(scale), counts, sizes=((768, 1024),))
    write_clip(folder / "long.mp4", 20 * scale, 0)
    with (folder / "clips.jsonl").open("w") as rows:
        for n in range(20 * scale):
            write_clip(folder / f"{n}.mp4", 1, n)
            row = {"video": f"{n}.mp4", "caption": f"pattern {n} moves right"}
            print(json.dumps(row), file=rows)
    return folder


def commands(folder: Path) -> Iterator[tuple[str, list[Any]]]:
    """Yields (title, words). Run each before asking for the next, which may need its output."""
    yield "`train --help`", ["train", "--help"]
    yield "`copy`", ["copy", folder / "copy"]

    train = ["train", "--dataset", folder, "--model", SMOLVLM, "--image-size", 512]
    yield "`train --preview`, 8 / 80 pages", [*train, "--preview", folder / "preview.html"]
    run = ["--use-lora", "--epochs", 1, "--output-dir", folder, "--run-name", "run"]
    yield "`train --use-lora --epochs 1`, the same", [*train, *run]
    yield "the same command again, on the finished run", [*train, *run]

    trained = last_checkpoint(folder / "run")
    limit = ["--max-new-tokens", 128]
    evaluate = ["evaluate", "--model", trained, "--output", folder / "scores", *limit]
    dataset = ["--dataset", folder, "--split", "train"]
    yield "`evaluate --dataset`, 32 / 320 questions", [*evaluate, *dataset]
    pages = ["--image", folder / "images", "--question", "Who is the customer?"]
    yield "`evaluate --image`, one question on 9 / 90 pages", [*evaluate, *pages]
    yield "`export` of that adapter", ["export", trained, "--output", folder / "merged"]

    clip = ["--model", "random:smolvlm2", "--video", folder / "long.mp4", "--question", "Why?"]
    yield "`evaluate --video`, a tiny model, 20 / 200 s", ["evaluate", *clip, *limit]
    tokenize = ["tokenize", folder / "clips.jsonl", "--output", folder / "tokens"]
    yield "`tokenize`, 20 / 200 clips", tokenize


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    snapshot_download(SMOLVLM, ignore_patterns="*/*")
    small = commands(write_inputs(1))
    large = commands(write_inputs(10))
    launcher = Path(sys.executable).with_name("vlm-ddp")
    print(f"On {hardware()}:\n")
    print_header("command", "small, s", "ten times that, s")
    for (title, small_words), (_, large_words) in zip(small, large, strict=True):
        small_run = timed([launcher, *small_words], FOLDER / "log")
        large_run = timed([launcher, *large_words], FOLDER / "log")
        print_row(title, small_run["seconds"], large_run["seconds"])
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    main()
