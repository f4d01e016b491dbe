"""Time each small recipe beside the `transformers` Trainer on the same work, as whole processes.

python -m benchmarks.recipes [--recipes video_score ...] [--epochs N]
"""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import evaluate
import train_ddp
from benchmarks.compare import ROOT, hardware, timed
from vlm_ddp import flags
from vlm_ddp.dataset import mixture
from vlm_ddp.dataset.index import Examples
from vlm_ddp.dataset.media.video import Clip
from vlm_ddp.run import checkpoints
from vlm_ddp.util import console

NAMES = [file.stem.removesuffix("_small") for file in sorted(ROOT.glob("recipes/*_small.yaml"))]


def rows(examples: Examples, numbers: Any, task: str | None) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    for number in np.asarray(numbers).tolist():
        if task == "text_to_video":
            found.append(
                {
                    "tokens": examples.source(number)
                    .rows[int(examples.index["row"][number])]
                    .tolist()
                }
            )
            continue
        example = examples.example(number)
        files = [
            file.path
            for item in example.images
            for file in (item.files if isinstance(item, Clip) else [item])
        ]
        found.append({"images": files, "question": example.question, "answers": example.answers})
    return found


def describe(words: list[str], folder: Path) -> dict[str, Any]:
    """The run as the peer needs it. Data is drawn and models are made here, off both clocks."""
    args = flags.parse_train(words, task=evaluate.find_task(flags.task_named(words)))
    task, stored, train_set, val_sets = train_ddp.load_data(args)
    stored.download()
    cpu: Any = SimpleNamespace(dtype=torch.bfloat16, device=torch.device("cpu"))
    model = task.load_model(stored, cpu, training=True)
    task.processor.save_pretrained(folder)
    return flags.settings(args) | {
        "model": str(stored.folder),
        "processor": str(folder),
        "output": str(folder / "trainer"),
        "trained": [
            name for name, parameter in model.net.named_parameters() if parameter.requires_grad
        ],
        "train": rows(train_set, mixture.draw(train_set, args.seed, 0)[0], args.task),
        "validation": {
            name: rows(own, range(len(own)), args.task) for name, own in val_sets.items()
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--recipes", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--epochs", type=int, help="default: each recipe's")
    parser.add_argument("--work", type=Path, default=ROOT / "benchmarks" / ".work" / "recipes")
    args = parser.parse_args()
    console.setup()
    os.environ["VLM_DDP_CACHE"] = str(cache := args.work.resolve() / "cache")
    print(
        f"On {hardware()}:\n\n| recipe | ours, s | Trainer, s | ratio | last validation "
        f"losses |\n{'| --- ' * 5}|"
    )
    for name in args.recipes:
        (folder := args.work.resolve() / name).mkdir(parents=True, exist_ok=True)
        words = [
            "--config",
            f"{name}_small",
            "--val-metrics",
            "loss",
            "--report-to",
            "none",
            "--precision",
            "bf16",
        ]
        words += [
            "--output-dir",
            str(folder),
            "--run-name",
            "ours",
            *["--epochs", str(args.epochs)] * bool(args.epochs),
        ]
        (file := folder / "job.json").write_text(json.dumps(describe(words, folder)))
        shutil.rmtree(cache / "features", ignore_errors=True)
        ours = timed([sys.executable, ROOT / "train_ddp.py", *words], folder / "ours", cache)[
            "seconds"
        ]
        peer = timed(
            [sys.executable, ROOT / "benchmarks" / "recipe_peer.py", file], folder / "trainer"
        )["seconds"]
        finals = [
            json.loads((folder / who / "final_metrics.json").read_text())
            for who in ("ours", "trainer")
        ]
        losses = [", ".join(f"{own[key]:.3f}" for key in finals[1]) for own in finals]
        print(
            f"| {name} | {ours:.0f} | {peer:.0f} | {peer / ours:.1f}x | "
            f"{' against '.join(losses)} |",
            flush=True,
        )
        for checkpoint in [
            *(path for path, _ in checkpoints.listed(folder / "ours")[:-1]),
            *folder.glob("trainer/check*"),
        ]:
            shutil.rmtree(checkpoint)


if __name__ == "__main__":
    main()
