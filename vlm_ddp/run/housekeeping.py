"""Setting a run's folder up for a start. Only the first rank does this."""

import datetime
import json
import platform
import shutil
from argparse import Namespace
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from vlm_ddp import flags
from vlm_ddp.nets import ModelFiles
from vlm_ddp.nets.loading import downloads
from vlm_ddp.util import checkpoint_format, scripts_folder, storage
from vlm_ddp.util.checkpoint_format import KEPT_BASE, OPTIMIZER, STATE
from vlm_ddp.util.console import log

LIBRARIES = ("torch", "transformers", "peft", "datasets", "pillow")


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    if not path.exists():
        return []
    whole_lines = path.read_text().split("\n")[:-1]  # a kill may have cut off the last
    return [json.loads(line) for line in whole_lines]


def tidy(folder: Path, source: Path, step: int, last_row: int, overwrite: bool) -> None:
    """Make the folder agree with the checkpoint of `step` in the run `source`.

    What a person might want back is moved, never deleted.
    """
    stamp = f"{datetime.datetime.now():%Y%m%d-%H%M%S-%f}"
    if overwrite and folder.exists():
        old = folder.rename(folder.with_name(f"{folder.name}.old-{stamp}"))
        log.info(f"Moved the earlier run to {old}.")
    folder.mkdir(parents=True, exist_ok=True)
    for draft in folder.glob(".draft-*"):
        storage.discard(draft)
    if source.resolve() != folder.resolve():  # a branch of another run
        with suppress(FileNotFoundError):
            shutil.copytree(source / "predictions", folder / "predictions", dirs_exist_ok=True)

    later = [path for path, progress in checkpoint_format.listed(folder) if progress["step"] > step]
    if later:
        aside = folder / f"superseded-{stamp}"
        aside.mkdir()
        shutil.copy(folder / "metrics.jsonl", aside)
        for path in later:
            path.rename(aside / path.name)
        log.info(f"Moved the checkpoints after step {step} to {aside}.")
    rows = [row for row in read_metrics(source) if row["step"] <= last_row]
    storage.write_text(folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def scripts_name() -> str:
    """Where a run's folder keeps the code as it is now."""
    return f"scripts/{downloads.digest(list(scripts_folder.sources().values()))[:8]}"


def record(folder: Path, args: Namespace, step: int, world_size: int, changes: list[str]) -> None:
    """The settings, the versions and the scripts. Never the environment, which holds tokens."""
    storage.write_text(
        folder / "config.yaml", yaml.safe_dump(flags.settings(args), sort_keys=False)
    )
    copy = folder / scripts_name()
    if not copy.exists():
        with storage.drafted(copy) as draft:
            scripts_folder.copy(draft)
    versions = {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
    entry = {
        "time": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        "step": step,
        "world_size": world_size,
        "changes": changes,
        "scripts": scripts_name(),
        "versions": versions,
    }
    with (folder / "starts.jsonl").open("a") as file:
        print(json.dumps(entry), file=file)


def keep_base(folder: Path, base: ModelFiles) -> ModelFiles:
    """An adapter's base may be another run's checkpoint, which that run can prune.

    Links keep it.
    """
    is_checkpoint = (base.folder / STATE).exists() or base.folder.name == KEPT_BASE
    if not is_checkpoint or not base.info.format:
        return base
    place = (folder / KEPT_BASE).resolve()
    kept = ModelFiles(str(place), place, info=base.info)
    if not place.exists() or not kept.has_weights(base.fingerprint()):
        storage.discard(place)
        with storage.drafted(place) as draft:
            unneeded = shutil.ignore_patterns(OPTIMIZER, STATE)
            shutil.copytree(base.folder, draft, ignore=unneeded, copy_function=storage.link)
    return kept
