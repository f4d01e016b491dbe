"""Where the scripts are: beside this package in a clone or a copy, inside it once installed."""

import filecmp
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
    "tokenize": "python -m vlm_ddp.tokenize_clips",
}
SCRIPT_NAMES = ("train_ddp.py", "data.py", "models.py", "evaluate.py")
TEACHING = (
    "lessons/*.py",
    "docs/walkthrough.md",
    "docs/mask.png",
    "docs/extending.md",
    "docs/lessons.md",
    "docs/changes/*.diff",
)


def command(name: str) -> str:
    """As this user types it."""
    return f"vlm-ddp {name}" if os.environ.get(LAUNCHED) else BY_HAND[name]


def sources() -> dict[Path, Path]:
    """All that a person may want to edit: each file's place in a copy, and where it is now."""
    script_files = [SCRIPTS / name for name in SCRIPT_NAMES]
    script_files += sorted(SCRIPTS.glob("tasks/**/*.py"))
    script_files += sorted(RECIPES.rglob("*.*"))
    places = {file.relative_to(SCRIPTS): file for file in script_files if file.is_file()}

    for pattern in ("*.py", "*.html", "*.txt"):
        for file in sorted(PACKAGE.rglob(pattern)):
            if not file.is_relative_to(PACKAGE / "scripts"):
                places[file.relative_to(PACKAGE.parent)] = file
    return places


def edited_in(folder: Path) -> list[Path]:
    """If the folder is a copy of these scripts, the Python files in which it differs."""
    if folder.resolve() == SCRIPTS or not (folder / "train_ddp.py").exists():
        return []
    ours = {place: file for place, file in sources().items() if place.suffix == ".py"}
    new_tasks = {file.relative_to(folder) for file in folder.glob("tasks/**/*.py")} - ours.keys()
    theirs = [place for place in ours if (folder / place).exists()]
    edited = [place for place in theirs if not filecmp.cmp(folder / place, ours[place], False)]
    return edited + sorted(new_tasks)


def teaching() -> dict[Path, Path]:
    """The lessons, and the pages on changing the scripts. A run's own copy goes without them."""
    files = [file for pattern in TEACHING for file in sorted(SCRIPTS.glob(pattern))]
    return {file.relative_to(SCRIPTS): file for file in files}


def copy(folder: Path, files: dict[Path, Path] | None = None) -> None:
    """Of `files` by their places, or else of the `sources`."""
    for place, file in (files or sources()).items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / place)
