"""Where the scripts are: beside this package in a clone or a copy, and inside it when it is installed."""

import os
import shutil
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
SCRIPTS = PACKAGE / "scripts" if (PACKAGE / "scripts" / "train_ddp.py").exists() else PACKAGE.parent
RECIPES = SCRIPTS / "recipes"
LAUNCHED = "VLM_DDP_LAUNCHED"  # set by the `vlm-ddp` command
BY_HAND = {
    "train": "python train_ddp.py",
    "evaluate": "python evaluate.py",
    "export": "python -m vlm_ddp.export",
}
BY_HAND["tokenize"] = "python -m vlm_ddp.tokenize_clips"


def command(name: str) -> str:
    """As this user types it."""
    return f"vlm-ddp {name}" if os.environ.get(LAUNCHED) else BY_HAND[name]


def sources() -> dict[Path, Path]:
    """All that a person may want to edit: each file's place in a copy, and where it is now."""
    patterns = [
        "train_ddp.py",
        "data.py",
        "models.py",
        "evaluate.py",
        "tasks/*.py",
        "recipes/*.*",
        "recipes/*/*.*",
    ]
    files = [(SCRIPTS, file) for pattern in patterns for file in sorted(SCRIPTS.glob(pattern))]
    for pattern in ("*.py", "*.html", "*.txt"):
        inside = [
            file
            for file in sorted(PACKAGE.rglob(pattern))
            if PACKAGE / "scripts" not in file.parents
        ]
        files += [(PACKAGE.parent, file) for file in inside]
    return {file.relative_to(root): file for root, file in files}


def copy(folder: Path) -> None:
    for place, file in sources().items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / place)
