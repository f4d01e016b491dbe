"""Time every command, start-up included, on a small input and on one ten times as large.

python -m benchmarks.commands
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import av
import numpy as np
from huggingface_hub import snapshot_download

from benchmarks.compare import ROOT, hardware, timed
from benchmarks.workloads import SMOLVLM
from vlm_ddp.synthetic import demo

WORK = ROOT / "benchmarks" / ".work" / "commands"


def write_clip(path: Path, seconds: int, seed: int) -> None:
    """640 by 360 at 25 frames a second, with a key frame every two seconds."""
    picture = (
        np.random.default_rng(seed)
        .integers(0, 256, (18, 32, 3), np.uint8)
        .repeat(20, 0)
        .repeat(20, 1)
    )
    with av.open(str(path), "w") as container:
        track: Any = container.add_stream("libx264", 25, options={"g": "50", "preset": "ultrafast"})
        track.width, track.height = 640, 360
        for n in range(25 * seconds):
            container.mux(
                track.encode(av.VideoFrame.from_ndarray(np.roll(picture, 3 * n, axis=1), "rgb24"))
            )
        container.mux(track.encode())


def commands(scale: int) -> dict[str, list[Any]]:
    folder = demo.write(
        WORK / str(scale), {"train": 8 * scale, "validation": scale}, sizes=((768, 1024),)
    )
    write_clip(folder / "long.mp4", 20 * scale, 0)
    with (folder / "clips.jsonl").open("w") as rows:
        for n in range(20 * scale):
            write_clip(folder / f"{n}.mp4", 1, n)
            print(
                json.dumps({"video": f"{n}.mp4", "caption": f"pattern {n} moves right"}), file=rows
            )
    train = ["train", "--dataset", folder, "--model", SMOLVLM, "--image-size", 512]
    trained, run = (
        folder / "run",
        ["--use-lora", "--epochs", 1, "--output-dir", folder, "--run-name", "run"],
    )
    evaluate = ["evaluate", "--model", trained, "--output", folder / "scores"]
    pages = ["--image", folder / "images", "--question", "Who is the customer?"]
    clip = ["--model", "random:smolvlm2", "--video", folder / "long.mp4", "--question", "Why?"]
    return {
        "`train --help`": ["train", "--help"],
        "`copy`": ["copy", folder / "copy"],
        "`train --preview`, 8 / 80 pages": [*train, "--preview", folder / "preview.html"],
        "`train --use-lora --epochs 1`, the same": [*train, *run],
        "the same command again, on the finished run": [*train, *run],
        "`evaluate --dataset`, 32 / 320 questions": [
            *evaluate,
            "--dataset",
            folder,
            "--split",
            "train",
        ],
        "`evaluate --image`, one question on 9 / 90 pages": [*evaluate, *pages],
        "`export` of that adapter": ["export", trained, "--output", folder / "merged"],
        "`evaluate --video`, a tiny model, 20 / 200 s": ["evaluate", *clip],
        "`tokenize`, 20 / 200 clips": [
            "tokenize",
            folder / "clips.jsonl",
            "--output",
            folder / "tokens",
        ],
    }


def main() -> None:
    shutil.rmtree(WORK, ignore_errors=True)
    snapshot_download(SMOLVLM, ignore_patterns="*/*")
    small, large, launcher = commands(1), commands(10), Path(sys.executable).with_name("vlm-ddp")
    print(f"On {hardware()}:\n\n| command | small, s | ten times that, s |\n| --- | --- | --- |")
    for name in small:
        times = [timed([launcher, *own[name]], WORK / "log")["seconds"] for own in (small, large)]
        print(f"| {name} | {times[0]} | {times[1]} |", flush=True)
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
