"""Write tiny models, each into FOLDER/MODEL_TYPE, and try them in plain `transformers`."""

import argparse
from pathlib import Path

import transformers as hf

from tiny_types.build import TYPES, NotBuilt, one_line, write
from tiny_types.trial import trial


def outcome(model_type: str, folder: Path) -> str:
    try:
        write(model_type, folder)
    except NotBuilt as reason:
        return f"not built: {reason}"
    try:
        return f"works: {trial(model_type, folder)}"
    except Exception as error:  # one broken type should not hide the rest
        return f"built, but fails: {one_line(error)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("types", nargs="*", default=TYPES, help="default: all")
    args = parser.parse_args()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for model_type in args.types:
        print(f"{model_type:24} {outcome(model_type, args.folder / model_type)}", flush=True)


if __name__ == "__main__":
    main()
