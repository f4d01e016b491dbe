"""Running and timing the scripts as a user does, and printing tables."""

import json
import math
import os
import platform
import shutil
import signal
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


class Timed:
    """A process, and the time for which it has been allowed to run."""

    def __init__(self, command: Sequence[object], log_file: Path, cache: Path) -> None:
        self.words = list(map(str, command))
        self.log_file = log_file
        self.cache = cache
        self.process: subprocess.Popen[bytes] | None = None
        self.seconds = 0.0
        self.figures: dict[str, float] = {}  # once it has ended

    def run(self, limit: float) -> None:
        """Until it ends, or for `limit` seconds. Then it is paused, with all its children."""
        started = time.perf_counter()
        if self.process is None:
            with self.log_file.open("w") as log:
                variables = environment(self.cache)
                self.process = subprocess.Popen(
                    self.words, stdout=log, stderr=log, env=variables, process_group=0
                )
        os.killpg(self.process.pid, signal.SIGCONT)
        ended = 0
        while not ended and time.perf_counter() - started < limit:
            time.sleep(0.02)
            ended, status, usage = os.wait4(self.process.pid, os.WNOHANG)
        self.seconds += time.perf_counter() - started
        if not ended:
            os.killpg(self.process.pid, signal.SIGSTOP)
            return
        self.process.returncode = status
        if status:
            text = self.log_file.read_text()
            raise SystemExit(f"A run failed. {self.log_file} ends:\n{text[-3000:]}")
        self.figures = {
            "seconds": round(self.seconds, 1),
            "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
            "peak_gb": round(usage.ru_maxrss / 1e6, 2),
        }

    def kill(self) -> None:
        if self.process and self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)


def in_turns(runs: list[Timed], seconds: float = math.inf) -> None:
    """Only one runs at a time. In short turns, a machine whose speed drifts slows all alike."""
    os.sync()  # the last run's checkpoints are not this run's to write
    try:
        while waiting := [run for run in runs if not run.figures]:
            for run in waiting:
                run.run(seconds)
    finally:
        for run in runs:
            run.kill()


def timed(command: Sequence[object], log_file: Path, cache: Path) -> dict[str, float]:
    """The wall time, the time of all cores together, and the peak main memory of a process."""
    run = Timed(command, log_file, cache)
    in_turns([run])
    return run.figures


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
