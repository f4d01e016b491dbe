"""Running and timing the scripts as a user does, and printing tables."""

import json
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "benchmarks" / ".work"


def run_script(name: str, *words: object) -> None:
    subprocess.run([sys.executable, ROOT / name, *map(str, words)], check=True)


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def environment(cache: Path) -> dict[str, str]:
    """One GPU, no downloads, and every cache of data in one folder."""
    return os.environ | {
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "HF_HUB_OFFLINE": "1",
        "USE_HUB_KERNELS": "NO",  # or the peers would try to download some
        "VLM_DDP_CACHE": str(cache),
        "HF_DATASETS_CACHE": str(cache),
        "MODELSCOPE_CACHE": str(cache),
    }


def timed(command: Sequence[object], log_file: Path, cache: Path) -> dict[str, float]:
    """The wall time, the time of all cores together, and the peak main memory of a process."""
    words = list(map(str, command))
    os.sync()  # the last run's checkpoints are not this run's to write
    with log_file.open("w") as log:
        started = time.perf_counter()
        process = subprocess.Popen(words, stdout=log, stderr=log, env=environment(cache))
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    if status:
        raise SystemExit(f"A run failed. {log_file} ends:\n{log_file.read_text()[-3000:]}")
    return {
        "seconds": round(seconds, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_gb": round(usage.ru_maxrss / 1e6, 2),
    }


def hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{os.cpu_count()} cores of {name}"


def read_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---" for _ in titles])
