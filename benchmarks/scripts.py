"""Running the scripts as a user does, and printing tables."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from vlm_ddp.util import checkpoint_format

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "benchmarks" / ".work"


def run_script(name: str, *words: object) -> None:
    subprocess.run([sys.executable, ROOT / name, *map(str, words)], check=True)


def read_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def last_checkpoint(run: Path) -> Path:
    """The run's folder itself would stand for its best checkpoint, which may be untrained."""
    folder, _ = checkpoint_format.listed(run)[-1]
    return folder


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---" for _ in titles])
