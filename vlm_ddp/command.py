"""Fine-tune vision-language models with a loop that you can read.

    vlm-ddp train --dataset docvqa --use-lora     train_ddp.py, with its flags
    vlm-ddp evaluate --model RUN --dataset DATA   evaluate.py, with its flags
    vlm-ddp export RUN --output DIR               merge an adapter into a plain model
    vlm-ddp tokenize CLIPS --output DIR           make rows of tokens for text_to_video
    vlm-ddp copy DIR                              write out the scripts, to edit and run them there

Each takes --help.
"""

import os
import runpy
import sys
from importlib.metadata import version
from pathlib import Path

from vlm_ddp import flags
from vlm_ddp.util import scripts_folder
from vlm_ddp.util.errors import UserError, one_line_errors
from vlm_ddp.util.scripts_folder import PACKAGE, SCRIPTS

COMMANDS = {
    "train": SCRIPTS / "train_ddp.py",
    "evaluate": SCRIPTS / "evaluate.py",
    "export": PACKAGE / "export.py",
    "tokenize": PACKAGE / "tokenize_clips.py",
}


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    with one_line_errors():
        if name in ("-h", "--help"):
            print(__doc__, end="")
        elif name == "--version":
            print(version("vlm-ddp"))
        elif name == "copy":
            copy(arguments)
        elif name in COMMANDS:
            run(name, arguments)
        else:
            raise UserError(f"there is no command {name!r}, only {', '.join(COMMANDS)} and copy")


def run(name: str, arguments: list[str]) -> None:
    """Run a script by its path: as modules, `data` and `evaluate` clash with other packages."""
    edited = scripts_folder.edited_in(Path.cwd())
    if edited:
        raise UserError(
            f"this folder has scripts of its own, with another {edited[0]}, and `vlm-ddp {name}` "
            f"would run the installed ones. Run `{scripts_folder.BY_HAND[name]}` instead"
        )
    script = COMMANDS[name]
    os.environ[scripts_folder.LAUNCHED] = "1"
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(SCRIPTS))
    runpy.run_path(str(script), run_name="__main__")


def copy(arguments: list[str]) -> None:
    parser = flags.Parser(
        "vlm-ddp copy",
        "Write out the four scripts, the tasks, the recipes, vlm_ddp/ with the flags,\n"
        "the lessons, and the pages on changing the scripts.",
        config=False,
    )
    parser.add_argument(
        "folder", type=Path, help="is made if it is missing; no file in it is overwritten"
    )
    folder = parser.parse_args(arguments).folder
    files = scripts_folder.sources() | scripts_folder.teaching()
    for place in files:
        if os.path.lexists(folder / place):
            raise UserError(f"{folder / place} exists; choose a new folder")
    try:
        scripts_folder.copy(folder, files)
    except OSError as error:
        raise UserError(f"can't write to {folder}: {error.strerror}") from None
    print(f"Wrote the scripts to {folder}. The flags are in vlm_ddp/flags.py. In that folder, run:")
    print("  python train_ddp.py --config recipes/florence2_docvqa_small.yaml")
    print("docs/walkthrough.md follows one step, and docs/extending.md has worked changes.")
