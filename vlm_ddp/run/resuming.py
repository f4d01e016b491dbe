"""Which checkpoint a command resumes, and what may change on the way."""

import os
import shlex
import sys
import warnings
from argparse import Namespace
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from vlm_ddp import flags
from vlm_ddp.dataset import migration
from vlm_ddp.nets import ModelFiles
from vlm_ddp.nets.loading import model_files
from vlm_ddp.parallel import launch
from vlm_ddp.run import optimizer_state
from vlm_ddp.util import scripts_folder
from vlm_ddp.util.checkpoint_format import OPTIMIZER, STATE, newest, read_state
from vlm_ddp.util.errors import UserError

# With any of these changed it would be another run. A change to any other flag is only recorded.
FIXED = ("task", "seed", "questions_per_image", "prompt_template")
FIXED_WHAT_TRAINS = ("use_lora", "freeze", "unfreeze", "prefix")
FIXED_FOR_LORA = ("lora_rank", "lora_alpha", "lora_targets", "dora", "qlora")


def folder_of(args: Namespace) -> Path:
    return Path(args.output_dir, args.run_name or "")


def checkpoint_to_resume(args: Namespace) -> Path | None:
    """Only reads, so that every machine of a run comes to the same answer."""
    folder = folder_of(args)
    starts_inside = args.model and Path(args.model).resolve().is_relative_to(folder.resolve())
    if args.overwrite and args.use_lora and starts_inside:
        raise UserError(
            f"--overwrite would move {args.model}, which the adapter needs; choose another "
            "--run-name"
        )
    chosen = newest(folder) if args.run_name and not args.overwrite else None
    if args.resume_from:
        chosen = named_checkpoint(Path(args.resume_from), folder, latest=chosen)
    if chosen and not (chosen / OPTIMIZER).exists():
        raise UserError(
            f"{chosen} no longer has its optimizer's state; start a new run from it with "
            f"--model {chosen}"
        )
    return chosen


def named_checkpoint(given: Path, folder: Path, latest: Path | None) -> Path:
    # The same command again, after a pre-emption, goes on from the run's own newest checkpoint.
    if latest and read_state(latest)["resumed_from"] == str(given.resolve()):
        return latest
    chosen = given if (given / STATE).exists() else newest(given)
    if not chosen:
        raise UserError(
            f"--resume-from {given} is not a checkpoint or a run's folder; --model takes any "
            "weights"
        )
    if latest and chosen.resolve().parent != folder.resolve():
        raise UserError(f"{folder} holds another run; choose another --run-name for --resume-from")
    return chosen


def keep_settings(args: Namespace, saved: dict[str, Any]) -> None:
    """What a resume takes from its checkpoint, though the command doesn't say it."""
    if args.lr_is_default:
        args.lr = saved["settings"]["lr"]
    migration.add_flags(args, saved.get("migrated_flags") or {})


def own_weights(args: Namespace, checkpoint: Path, saved: dict[str, Any]) -> ModelFiles | None:
    """The checkpoint as a model, if the run can go on without looking at --model.

    With the same --model it can. That may be gone by now, or stand for a newer commit or
    checkpoint.
    """
    if saved["settings"]["model"] != args.model:
        return None
    try:
        files = model_files.locate(str(checkpoint))
        files.download()
    except UserError:
        if not saved["settings"]["use_lora"]:
            raise
        return None  # its base has moved or changed, and --model may say where it is now
    if files.base and not files.expected_base() and not newest(Path(args.model)):
        return None  # only --model can tell whether the base is still the same
    return files


def refuse_another_run(
    args: Namespace,
    checkpoint: Path,
    saved: dict[str, Any],
    identity: dict[str, str],
    task_flags: Iterable[str],
) -> None:
    before, now = saved["settings"], flags.settings(args)
    fixed = [*FIXED, *FIXED_WHAT_TRAINS, *(FIXED_FOR_LORA if args.use_lora else ()), *task_flags]
    differences = []
    for key in fixed:
        if without_folder(before.get(key)) != without_folder(now[key]):
            differences.append(change(key, before.get(key), now[key]))
    for key, value in identity.items():
        if saved["identity"][key] == value:
            continue
        if before[key] != now[key]:
            differences.append(change(key, before[key], now[key]))
        else:
            differences.append(f"the {key} was {saved['identity'][key]} and is {value}")
    if differences:
        raise refusal(checkpoint, "; ".join(differences))


def other_data(args: Namespace, checkpoint: Path, saved: dict[str, Any]) -> UserError:
    before, now = saved["settings"], flags.settings(args)
    keys = [key for key in ("dataset", *migration.CHOOSE_ROWS) if before[key] != now[key]]
    differences = [change(key, before[key], now[key]) for key in keys]
    differences.append(f"the dataset was {saved['identity']['dataset']}, and has other rows now")
    return refusal(checkpoint, "; ".join(differences))


def refuse_another_optimizer(
    checkpoint: Path, saved: dict[str, Any], optimizer: torch.optim.Optimizer
) -> None:
    before, now = saved.get("optimizer", "AdamW"), optimizer_state.kind(optimizer)
    if before != now:
        raise refusal(checkpoint, f"the optimizer was {before} and is {now}")


def refusal(checkpoint: Path, reason: str) -> UserError:
    return UserError(f"can't resume {checkpoint}: {reason}. Use another --run-name, or --overwrite")


def replay(scheduler: LRScheduler, steps: int) -> None:
    """The schedule is replayed, not stored. So it follows a change of --lr or of --epochs."""
    with warnings.catch_warnings(action="ignore"):  # "called before optimizer.step()"
        for _ in range(steps):
            scheduler.step()


def changed_flags(
    args: Namespace, saved: dict[str, Any], global_batch: int, among: Collection[str] | None = None
) -> list[str]:
    if not saved:
        return []
    before = saved["settings"] | {"global_batch_size": saved["progress"]["global_batch"]}
    now = flags.settings(args) | {"global_batch_size": global_batch}
    keys = [key for key in now if key in before and (among is None or key in among)]
    return [change(key, before[key], now[key]) for key in keys if before[key] != now[key]]


def without_folder(setting: Any) -> Any:
    """The file of a FILE.py:FUNCTION may move."""
    return os.path.basename(setting) if ".py:" in str(setting) else setting


def change(key: str, before: Any, now: Any) -> str:
    before, now = ("not given" if value is None else value for value in (before, now))
    return f"--{key.replace('_', '-')} was {before} and is {now}"


def command(args: Namespace) -> str:
    """What the user types to resume."""
    words = [word for word in args.argv if word != "--overwrite"]
    if args.overwrite and args.config:
        words.append("--no-overwrite")
    if not any(word.partition("=")[0] == "--run-name" for word in words):
        words += ["--run-name", args.run_name]
    if os.environ.get(scripts_folder.LAUNCHED):
        launcher = "torchrun ... --no-python " if launch.under_torchrun() else ""
        return launcher + shlex.join(["vlm-ddp", "train", *words])
    launcher = "torchrun ... " if launch.under_torchrun() else "python "
    return launcher + shlex.join([sys.argv[0], *words])
