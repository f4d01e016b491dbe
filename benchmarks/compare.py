"""Time vlm-ddp beside other trainers, as whole processes, taking turns.

    python -m benchmarks.compare --data RECEIPTS     # pretrained SmolVLM; TRL and ms-swift come from PyPI
    python -m benchmarks.compare --offline --scale 8 # for a GPU with no network: random weights, drawn pages

RECEIPTS is a dataset folder with train.jsonl and validation.jsonl, and four questions for each
image.
"""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.workloads import WORKLOADS, Workload, write_data, write_model
from vlm_ddp import flags
from vlm_ddp.synthetic import demo

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = {"trl": ["trl", "peft"], "swift": ["ms-swift"]}  # the other peers need only what we need


def hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return f"{os.cpu_count()} cores of {torch.cpu.get_capabilities().get('cpu_name') or platform.machine()}"


def python_for(peer: str, environments: Path) -> str:
    if peer not in PACKAGES:
        return sys.executable
    python, done = environments / peer / "bin" / "python", environments / peer / "installed"
    if not done.exists():
        subprocess.run([sys.executable, "-m", "venv", environments / peer], check=True)
        same_torch = f"torch=={torch.__version__.partition('+')[0]}"
        subprocess.run(
            [python, "-m", "pip", "install", "-q", same_torch, "torchvision", *PACKAGES[peer]],
            check=True,
        )
        done.touch()
    return str(python)


def timed(command: list[Any], folder: Path, cache: Path | None = None) -> dict[str, Any]:
    """Wall time and peak main memory of a process that starts with empty caches, or with this
    one."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    caches = {
        name: str(cache or folder / "cache")
        for name in ("VLM_DDP_CACHE", "HF_DATASETS_CACHE", "MODELSCOPE_CACHE")
    }
    one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    os.sync()  # the last run's checkpoints are not this run's to write
    with (folder / "log").open("w") as log:
        started = time.time()
        environment = os.environ | caches | one_gpu | {"HF_HUB_OFFLINE": "1"}
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.time() - started
    if status:
        raise SystemExit(f"{folder} failed:\n{(folder / 'log').read_text()[-3000:]}")
    return {
        "seconds": round(seconds, 1),
        "peak_gb": round(usage.ru_maxrss / 1e6, 2),
        "started": started,
    }


def run(name: str, trainer: str, seed: int, args: argparse.Namespace) -> dict[str, Any]:
    """`trainer` is a peer, or "ours" with optional flags, such as "ours --questions-per-image
    1"."""
    work, data, model = WORKLOADS[name], *inputs(name, args)
    output = args.work / "runs" / name / f"{''.join(trainer.split())}-{seed}"
    lr = flags.LORA_LR if work.lora else flags.FULL_LR
    save_steps = (
        work.images * args.scale // 4 if name == "lora-3" else 0
    )  # half epochs, for time_to_loss.py
    if trainer.startswith("ours") and work.evaluation:
        command = [
            sys.executable,
            ROOT / "evaluate.py",
            "--model",
            model,
            "--dataset",
            data,
            "--output",
            output,
        ]
    elif trainer.startswith("ours"):
        batch = max(
            work.batch, 4
        )  # memory limits a pass by its images, and our four questions have only one
        command = [
            sys.executable,
            ROOT / "train_ddp.py",
            "--model",
            model,
            "--dataset",
            data,
            "--output-dir",
            output,
        ]
        command += [
            "--run-name",
            "run",
            "--epochs",
            work.epochs,
            "--batch-size",
            batch,
            "--global-batch-size",
            8,
        ]
        command += [
            "--lr",
            lr,
            "--seed",
            seed,
            "--precision",
            "bf16",
            "--val-metrics",
            "loss",
            "--report-to",
            "none",
        ]
        command += ["--benchmark"] + ["--use-lora"] * work.lora + trainer.split()[1:]
        command += ["--save-steps", save_steps, "--keep-checkpoints", 99] if save_steps else []
    else:
        peer, _, attention = trainer.partition(":")
        job = {
            "model": str(model),
            "data": str(data),
            "output": str(output),
            "lr": lr,
            "seed": seed,
        }
        job |= {
            "lora": work.lora,
            "epochs": work.epochs,
            "batch": work.batch,
            "save_steps": save_steps,
        }
        job |= {"attention": attention or "sdpa", "workers": min(4, (os.cpu_count() or 2) - 2)}
        (file := args.work / "job.json").write_text(json.dumps(job))
        command = [
            python_for(peer, args.environments),
            ROOT / "benchmarks" / "peers.py",
            peer,
            file,
        ]
    result = {
        "job": name,
        "trainer": trainer,
        "seed": seed,
        **timed(command, output),
        "hardware": hardware(),
    }
    for file in output.rglob("benchmark.json") if torch.cuda.is_available() else ():
        result["peak_gb"] = json.loads(file.read_text())[
            "peak_memory_gb"
        ]  # on a GPU, its memory is what counts
    if not work.lora:  # gigabytes that nobody reads
        shutil.rmtree(output)
    return result | {"output": str(output)}


def inputs(name: str, args: argparse.Namespace) -> tuple[Path, Path]:
    work, source = WORKLOADS[name], args.data
    if not source and not (source := args.work / "drawn").exists():
        demo.write(
            source,
            {"train": 32 * args.scale, "validation": 30 * args.scale},
            sizes=((768, 1024), (512, 1024)),
        )
    data, model = (
        args.work / "data" / name,
        args.work / "models" / f"{work.family}-{work.image_size}",
    )
    if not data.exists():
        write_data(work, source, data, args.scale)
    if not model.exists():
        write_model(work, source, model, pretrained=not args.offline)
    return data, model


def peers_for(work: Workload, args: argparse.Namespace) -> list[str]:
    """TRL trains no encoder-decoder, and ms-swift knows only the Florence-2 that needs remote
    code."""
    if work.evaluation:
        return ["generate"]
    able = (
        ["plain", "trainer"]
        if args.offline or work.family == "florence2"
        else ["plain", "trainer", *PACKAGES]
    )
    return [peer for peer in args.peers or able if peer.partition(":")[0] in able]


def read_results(work: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (work / "results.jsonl").read_text().splitlines()]


def table(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    rows = []
    for name, work in WORKLOADS.items():
        own = [result for result in results if result["job"] == name]
        medians = {
            trainer: {
                key: median(r[key] for r in own if r["trainer"] == trainer)
                for key in ("seconds", "peak_gb")
            }
            for trainer in dict.fromkeys(result["trainer"] for result in own)
        }
        if "ours" in medians and (
            peers := [trainer for trainer in medians if not trainer.startswith("ours")]
        ):
            ratio = min(medians[peer]["seconds"] for peer in peers) / medians["ours"]["seconds"]
            rows.append(
                {"title": work.title, "goal": work.goal, "ratio": ratio, "medians": medians}
            )
    return rows


def plot(rows: list[dict[str, Any]], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.36 * len(rows)), layout="constrained")
    axes, titles = figure.subplots(), [row["title"] for row in rows]
    axes.bar_label(
        axes.barh(titles, [row["ratio"] for row in rows], color="#2456c9"),
        fmt="%.1fx",
        label_type="center",
        color="white",
    )
    axes.scatter(
        [row["goal"] for row in rows], titles, marker="|", s=260, color="#d1600f", label="goal"
    )
    axes.set_xlabel(f"times as fast as the fastest peer, on {machine}")
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="default: drawn pages")
    parser.add_argument(
        "--offline", action="store_true", help="no download: random weights, and no TRL or ms-swift"
    )
    parser.add_argument("--jobs", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--peers", nargs="+", help="of plain, trainer, trl, swift; NAME:eager picks that attention"
    )
    parser.add_argument(
        "--variants", nargs="+", default=[], help="more runs of ours, such as ' --no-feature-cache'"
    )
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=[0], help="one round of turns for each"
    )
    parser.add_argument("--scale", type=int, default=1, help="multiplies the number of images")
    parser.add_argument(
        "--work", type=Path, default=ROOT / "benchmarks" / ".work", help="results add up here"
    )
    parser.add_argument(
        "--environments", type=Path, default=ROOT / "benchmarks" / ".work" / "environments"
    )
    args = parser.parse_args()
    args.work = args.work.resolve()
    args.work.mkdir(parents=True, exist_ok=True)
    for name in args.jobs:
        for seed in args.seeds:
            for trainer in [
                "ours",
                *peers_for(WORKLOADS[name], args),
                *(f"ours {v.strip()}" for v in args.variants),
            ]:
                result = run(name, trainer, seed, args)
                print(
                    f"{name}, {trainer}, seed {seed}: {result['seconds']} s, "
                    f"{result['peak_gb']} GB",
                    flush=True,
                )
                with (args.work / "results.jsonl").open("a") as file:
                    print(json.dumps(result), file=file)
            if WORKLOADS[name].evaluation:
                files = (
                    args.work / "runs" / name / f"{who}-{seed}" / "predictions.jsonl"
                    for who in ("ours", "generate")
                )
                ours, theirs = (
                    [json.loads(line)["prediction"] for line in file.read_text().splitlines()]
                    for file in files
                )
                print(
                    f"{sum(a == b for a, b in zip(ours, theirs, strict=True))} of {len(ours)} "
                    "answers are the same"
                )
    rows = table(read_results(args.work))
    print(
        f"\nOn {hardware()}:\n\n| job | goal | ratio | seconds (peak GB) |\n| --- | --- | --- "
        "| --- |"
    )
    for row in rows:
        times = ", ".join(
            f"{who} {own['seconds']:.0f} ({own['peak_gb']:.1f})"
            for who, own in row["medians"].items()
        )
        print(f"| {row['title']} | {row['goal']}x | {row['ratio']:.1f}x | {times} |")
    plot(rows, hardware(), args.work / "speed.png")


if __name__ == "__main__":
    main()
