"""A run's folder: who may use it, whether to resume, what may change on a resume, and what is recorded."""

import datetime
import json
import os
import platform
import random
import shlex
import shutil
import sys
import textwrap
import time
import uuid
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import friendlywords
import torch.distributed as dist
import yaml
from filelock import FileLock, Timeout

from vlm_ddp import flags
from vlm_ddp.dataset.ledger import Ledger
from vlm_ddp.nets import model_files
from vlm_ddp.parallel import launch
from vlm_ddp.run import checkpoints
from vlm_ddp.run.progress import Progress
from vlm_ddp.util import parsing, scripts_folder, storage
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import UserError

LIBRARIES = ("torch", "transformers", "peft", "datasets", "pillow")
# With any of these changed it would be another run. Every other flag may change, and the change is recorded.
FIXED = ("task", "seed", "questions_per_image", "prompt_template", "use_lora", "freeze", "unfreeze")
FIXED_FOR_LORA = ("lora_rank", "lora_alpha", "lora_targets", "dora", "qlora")


@contextmanager
def claimed(args: Namespace) -> Iterator[None]:
    """Name the run, and hold its lock. The system frees that when the process ends, however it ends."""
    if not launch.is_first():
        yield
        return
    if not args.run_name:
        while (
            folder_of(args).exists() or not args.run_name
        ):  # not `random`'s generator: a seed would repeat the name
            args.run_name = friendlywords.generate(2, separator="_", rng=random.SystemRandom())
    lock = FileLock(Path(args.output_dir, f".{args.run_name}.lock"))
    try:
        lock.acquire(timeout=2)
    except Timeout:
        raise UserError(
            f"another run is using {folder_of(args)}; wait for it, or choose another --run-name"
        ) from None
    except OSError as error:
        raise UserError(
            f"can't write to --output-dir {args.output_dir}: {error.strerror}"
        ) from None
    try:
        yield
    finally:
        lock.release()


def folder_of(args: Namespace) -> Path:
    return Path(args.output_dir, args.run_name or "")


def checkpoint_to_resume(args: Namespace) -> Path | None:
    """Only reads, so that every machine of a run comes to the same answer."""
    if (
        args.overwrite
        and args.use_lora
        and Path(args.model or "/").resolve().is_relative_to(folder_of(args).resolve())
    ):
        raise UserError(
            f"--overwrite would move {args.model}, which the adapter needs; choose another --run-name"
        )
    own = checkpoints.newest(folder_of(args)) if args.run_name and not args.overwrite else None
    chosen, given = own, Path(args.resume_from or "")
    # The same command again, after a pre-emption, goes on from the run's own newest checkpoint.
    if args.resume_from and not (
        own and checkpoints.read_state(own)["resumed_from"] == str(given.resolve())
    ):
        if not (
            chosen := given if (given / checkpoints.STATE).exists() else checkpoints.newest(given)
        ):
            raise UserError(
                f"--resume-from {given} is not a checkpoint or a run's folder; --model takes any weights"
            )
        if own and chosen.resolve().parent != folder_of(args).resolve():
            raise UserError(
                f"{folder_of(args)} holds another run; choose another --run-name for --resume-from"
            )
    if chosen and not (chosen / checkpoints.OPTIMIZER).exists():
        raise UserError(
            f"{chosen} no longer has its optimizer's state; start a new run from it with --model {chosen}"
        )
    return chosen


def has_format_1_data(checkpoint: Path | None) -> bool:
    """A run that began in format 1 reads its rows as it did then, also after later saves."""
    return bool(checkpoint and checkpoints.read_state(checkpoint).get("data_format", 1) == 1)


def known_model(args: Namespace, checkpoint: Path | None) -> str | None:
    """The identity of the weights that the run began with, if the checkpoint can do without them.

    With the same --model it can, though that may be gone by now, or stand for a newer commit or checkpoint.
    """
    saved = checkpoints.read_state(checkpoint) if checkpoint else None
    if not saved or saved["settings"]["model"] != args.model:
        return None
    if saved["settings"]["use_lora"]:
        try:
            adapter = model_files.locate(str(checkpoint))
            adapter.download()
        except UserError:  # its base has moved or changed, and --model may say where it is now
            return None
        if not adapter.expected_base() and not checkpoints.newest(Path(args.model)):
            return None
    return str(saved["identity"]["model"])


def model_info(
    args: Namespace, base: model_files.ModelFiles, settings: dict[str, Any]
) -> dict[str, Any]:
    """What a checkpoint says about itself to whoever loads it. The processor's own files hold the image size."""
    info = {
        "trained_from": base.info.get("trained_from") or base.root.public_name,
        "dataset": Path(args.dataset).name,
    }
    info |= settings | {name: value for name in ("task", "qlora") if (value := getattr(args, name))}
    if args.use_lora:
        info["base_weights"] = base.root.fingerprint()
        # For plain peft, an adapter names the converted copy in the cache. We can make that again from the original.
        if base.root.converted:
            info["base_model"] = base.root.name
    return info


@dataclass
class Run:
    args: Namespace
    checkpoint: Path | None  # to resume
    saved: dict[str, Any]  # its state
    progress: Progress
    identity: dict[str, str]
    total_steps: int
    world_size: int
    ledger: Ledger = field(default_factory=Ledger)
    revisions: dict[str, str] = field(default_factory=dict)  # the commit of each Hub dataset
    validation: str = ""  # names the examples and the metric, so that only like scores are compared

    @property
    def folder(self) -> Path:
        return folder_of(self.args)

    @property
    def finished(self) -> bool:
        return self.progress.step >= self.total_steps and self.progress.row is None

    @property
    def at_milestone(self) -> bool:
        """The end of an epoch or of the run, which is always validated and saved."""
        return self.progress.ends_epoch or self.progress.step >= self.total_steps

    @property
    def validates(self) -> bool:
        return self.at_milestone or self.progress.step % self.args.eval_steps == 0

    @classmethod
    def plan(
        cls,
        args: Namespace,
        checkpoint: Path | None,
        identity: dict[str, str],
        epoch_size: int,
        fixed: tuple[str, ...],
    ) -> "Run":
        """Refuses a resume that would be another run. `fixed` are the task's flags. Nothing is written yet."""
        world_size = launch.world_size(args)
        saved = checkpoints.read_state(checkpoint) if checkpoint else {}
        progress = Progress(args.batch_size * world_size // args.tensor_parallel)
        if saved:
            before, now = saved["settings"], flags.settings(args)
            fixed = FIXED + FIXED_FOR_LORA * args.use_lora + fixed
            differences = [
                change(key, before.get(key), now[key])
                for key in fixed
                if before.get(key) != now[key]
            ]
            for key, value in identity.items():
                if (old := saved["identity"][key]) != value:
                    moved = before[key] != now[key]
                    differences.append(
                        change(key, before[key], now[key])
                        if moved
                        else f"the {key} was {old} and is {value}"
                    )
            if differences:
                raise UserError(
                    f"can't resume {checkpoint}: {'; '.join(differences)}. Use another --run-name, or --overwrite"
                )
            progress = Progress(**saved["progress"] | {"merit": checkpoints.merit(saved)})
        progress.global_batch = args.global_batch_size or progress.global_batch
        total_steps = progress.total_steps(epoch_size, args.epochs, args.max_steps)
        return cls(args, checkpoint, saved, progress, identity, total_steps, world_size)

    def state(self) -> dict[str, Any]:
        resumed_from = self.args.resume_from and str(Path(self.args.resume_from).resolve())
        return {
            "progress": asdict(self.progress),
            "settings": flags.settings(self.args),
            "identity": self.identity,
            "validation": self.validation,
            "revisions": self.revisions,
            "data_format": 1 if self.saved and self.saved.get("data_format", 1) == 1 else 2,
            "total_steps": self.total_steps,
            "world_size": self.world_size,
            "resumed_from": resumed_from or self.saved.get("resumed_from"),
        }

    def is_best(self) -> bool:
        """Whether this step's validation beats that of every checkpoint."""
        merits = [merit for merit, _, _ in checkpoints.rivals(self.folder, self.validation)]
        return bool(self.progress.merit) and all(self.progress.merit > merit for merit in merits)

    def keep_base(self, base: model_files.ModelFiles) -> model_files.ModelFiles:
        """An adapter's base may be another run's checkpoint, which that run can prune. Links keep it."""
        fragile = (
            base.folder / checkpoints.STATE
        ).exists() or base.folder.name == model_files.KEPT_BASE
        if not self.args.use_lora or not fragile or not base.info:
            return base
        kept = (self.folder / model_files.KEPT_BASE).resolve()
        if not kept.exists() or not model_files.ModelFiles(str(kept), kept).has_weights(
            base.fingerprint()
        ):
            storage.discard(kept)
            with storage.drafted(kept) as draft:
                unneeded = shutil.ignore_patterns(checkpoints.OPTIMIZER, checkpoints.STATE)
                shutil.copytree(base.folder, draft, ignore=unneeded, copy_function=storage.link)
        return model_files.ModelFiles(str(kept), kept, info=base.info)

    def start(self) -> None:
        """All ranks call this. The first sets up the folder, and the others learn its name and must see it too."""
        marker = f".draft-{uuid.uuid4().hex}"
        if first := dist.get_rank() == 0:
            self.tidy()
            self.record()
            (self.folder / marker).touch()
        shared: list[Any] = [self.args.run_name, self.progress, marker]
        dist.broadcast_object_list(shared)
        self.args.run_name, self.progress, marker = shared
        patience = time.time() + min(
            65, 30 * self.args.timeout_minutes
        )  # NFS remembers a missing name for a minute
        while not (self.folder / marker).exists() and time.time() < patience:
            time.sleep(0.5)
        seen: list[Any] = [None] * self.world_size
        dist.all_gather_object(seen, (self.folder / marker).exists())
        if first:
            (self.folder / marker).unlink()
        identities: list[Any] = [None] * self.world_size
        dist.all_gather_object(identities, self.identity)
        if any(identity != self.identity for identity in identities):
            raise UserError(
                "the machines of this run have different weights or data; give all the same copy"
            )
        if not all(seen):
            raise UserError(
                f"rank {seen.index(False)} can't see {self.folder}; --output-dir must be on a shared disk"
            )

    def tidy(self) -> None:
        """Make the folder agree with the checkpoint. What a person might want back is moved, never deleted."""
        folder, step, stamp = (
            self.folder,
            self.progress.step,
            f"{datetime.datetime.now():%Y%m%d-%H%M%S-%f}",
        )
        if self.args.overwrite and folder.exists():
            log.info(
                f"Moved the earlier run to {folder.rename(folder.with_name(f'{folder.name}.old-{stamp}'))}."
            )
        folder.mkdir(parents=True, exist_ok=True)
        for draft in folder.glob(".draft-*"):
            storage.discard(draft)
        source = self.checkpoint.parent if self.checkpoint else folder
        if source.resolve() != folder.resolve():  # a branch of another run
            self.progress.tracker_id = Progress(0).tracker_id
            with suppress(FileNotFoundError):
                shutil.copytree(source / "predictions", folder / "predictions", dirs_exist_ok=True)
        if later := [
            path for path, progress in checkpoints.listed(folder) if progress["step"] > step
        ]:
            (aside := folder / f"superseded-{stamp}").mkdir()
            shutil.copy(folder / "metrics.jsonl", aside)
            for path in later:
                path.rename(aside / path.name)
            log.info(f"Moved the checkpoints after step {step} to {aside}.")
        written = step - (self.progress.row is not None)
        rows = [row for row in read_metrics(source) if row["step"] <= written]
        storage.write_text(
            folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows)
        )

    def changes(self) -> list[str]:
        before = self.saved["settings"] | {
            "global_batch_size": self.saved["progress"]["global_batch"]
        }
        now = flags.settings(self.args) | {"global_batch_size": self.progress.global_batch}
        return [
            change(key, before[key], now[key])
            for key in now
            if before.get(key, now[key]) != now[key]
        ]

    def record(self) -> None:
        """The settings, the versions and the scripts. Never the environment, which holds tokens."""
        storage.write_text(
            self.folder / "config.yaml", yaml.safe_dump(flags.settings(self.args), sort_keys=False)
        )
        copy = (
            self.folder
            / "scripts"
            / model_files.digest(list(scripts_folder.sources().values()))[:8]
        )
        if not copy.exists():
            with storage.drafted(copy) as draft:
                scripts_folder.copy(draft)
        entry = {
            "time": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
            "step": self.progress.step,
            "world_size": self.world_size,
            "changes": self.changes() if self.saved else [],
            "scripts": f"scripts/{copy.name}",
            "versions": {
                "python": platform.python_version(),
                **{name: version(name) for name in LIBRARIES},
            },
        }
        with (self.folder / "starts.jsonl").open("a") as file:
            print(json.dumps(entry), file=file)

    def announce(self) -> None:
        if self.args.config:
            now = flags.settings(self.args)
            listed = ", ".join(
                f"{key}={now[key]}" for key in parsing.read_config(self.args.config) if now.get(key)
            )
            log.info(
                textwrap.fill(
                    f"Settings: {listed}.", 120, subsequent_indent="  ", break_on_hyphens=False
                )
            )
        if not self.saved:
            return
        log.info(f"Resuming {self.checkpoint} at step {self.progress.step}.")
        if changes := self.changes():
            log.info(f"Changed: {'; '.join(changes)}.")
        if (before := self.saved["total_steps"]) != self.total_steps:
            log.info(
                f"The schedule is recomputed for {self.total_steps} steps instead of {before}."
            )

    def resume_command(self) -> str:
        words = [word for word in self.args.argv if word != "--overwrite"]
        if self.args.overwrite and self.args.config:
            words.append("--no-overwrite")
        if not any(word.partition("=")[0] == "--run-name" for word in words):
            words += ["--run-name", self.args.run_name]
        if os.environ.get(scripts_folder.LAUNCHED):
            return "torchrun ... --no-python " * launch.under_torchrun() + shlex.join(
                ["vlm-ddp", "train", *words]
            )
        return ("torchrun ... " if launch.under_torchrun() else "python ") + shlex.join(
            [sys.argv[0], *words]
        )


def change(key: str, before: Any, now: Any) -> str:
    before, now = ("not given" if value is None else value for value in (before, now))
    return f"--{key.replace('_', '-')} was {before} and is {now}"


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """A kill may have cut off the last line."""
    path = folder / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
