"""Read flags from the command line and `--config`, with one-line errors. flags.py lists them."""

import argparse
import json
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml

from vlm_ddp.util import scripts_folder
from vlm_ddp.util.errors import UserError, first_line

# Typing the key sets aside its rival in a --config file, which would override or contradict it.
RIVALS = {"--epochs": "--max-steps", "--image-size": "--max-pixels", "--max-pixels": "--image-size"}


class Help(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        text = action.help or ""
        default = action.default
        if isinstance(default, list):
            default = " ".join(map(str, default))
        if default is None or default is False or default in ("", argparse.SUPPRESS):
            return text
        return f"{text} (default: {default})"


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, config: bool = True) -> None:
        usage = "%(prog)s [flags]" if config else None
        super().__init__(command, usage, description, formatter_class=Help, allow_abbrev=False)
        self.set_defaults(config=None)
        if config:
            self.add_argument(
                "--config",
                metavar="FILE",
                help="YAML or JSON with flags, or a recipe; typed flags win",
            )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")

    def group(self, title: str) -> Callable[..., Any]:
        return self.add_argument_group(title).add_argument

    def parse(self, argv: Sequence[str] | None) -> Namespace:
        argv = list(sys.argv[1:] if argv is None else argv)
        args = self.parse_args(argv)
        if args.config:
            given = {word.partition("=")[0] for word in argv}
            given |= {RIVALS[flag] for flag in given & RIVALS.keys()}
            settings = read_config(args.config)
            try:
                from_file = []
                for key, value in settings.items():
                    from_file += self.words(key, value, given)
                args = self.parse_args(from_file + argv)
            except UserError as error:
                raise UserError(f"{args.config}: {error}") from None
        args.argv = argv
        return args

    def words(self, key: str, value: Any, given: set[str]) -> list[str]:
        """A setting as it would be typed, so that it meets the same checks."""
        flag = "--" + key.replace("_", "-")
        action = self._option_string_actions.get(flag)
        if action is None:
            raise UserError(f"{key!r} is not a flag")
        if value is None or value == [] or value == {} or flag in given:
            return []
        if action.nargs == 0:
            if not isinstance(value, bool):
                raise UserError(f"{key} must be true or false, not {value!r}")
            # A switch has two spellings: --name, then --no-name.
            spellings = list(action.option_strings)
            return spellings[:1] if value else spellings[1:]
        if isinstance(value, dict):
            value = [f"{name}={item}" for name, item in value.items()]
        if not isinstance(value, list):
            return [f"{flag}={value}"]
        items = [str(item) for item in value]
        if action.nargs:
            return [flag, *items]
        return [f"{flag}={','.join(items)}"]


def read_config(name: str) -> dict[str, Any]:
    """Read a file or a named recipe. Data not in the current folder is sought beside the file."""
    recipes = {file.stem: file for file in scripts_folder.RECIPES.glob("*.yaml")}
    path = Path(name)
    if not path.is_file():
        path = recipes.get(name.removeprefix("recipes/").removesuffix(".yaml"), path)
    settings = read_settings(path)
    for key in ("dataset", "prompts_file"):
        value = str(settings.get(key))
        if not Path(value).exists() and (path.parent / value).is_file():
            settings[key] = str(path.parent / value)
    return settings


def read_settings(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        settings = json.loads(text) if path.suffix.lower() == ".json" else yaml.safe_load(text)
    except (OSError, ValueError, yaml.YAMLError) as error:
        reason = " ".join(str(error).split()) or first_line(error)
        raise UserError(f"can't read {path}: {reason}") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} must map names to values")
    return {str(key).strip().lower().replace("-", "_"): value for key, value in settings.items()}


def bounded[Value](
    kind: Callable[[str], Value], allowed: Callable[[Value], bool], wanted: str
) -> Callable[[str], Value]:
    """An argparse `type` that converts with `kind`, and refuses what isn't `allowed`."""

    def convert(text: str) -> Value:
        try:
            value = kind(text)
            if allowed(value):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return convert
