"""Running the scripts as a user does."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "benchmarks" / ".work"


def run_script(name: str, *words: object) -> None:
    subprocess.run([sys.executable, ROOT / name, *map(str, words)], check=True)


def read_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]
