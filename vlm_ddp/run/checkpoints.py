"""A checkpoint folder: whole or absent, and read without running code. docs/checkpoints.md has the format."""

import json
import math
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor

from vlm_ddp.nets import adapters, model_files
from vlm_ddp.parallel import sharding
from vlm_ddp.run import card, optimizers
from vlm_ddp.util import storage
from vlm_ddp.util.errors import RunFailed, first_line

if TYPE_CHECKING:
    from vlm_ddp.run.folder import Run

STATE, OPTIMIZER = "training.json", "optimizer"


def read_state(folder: Path) -> dict[str, Any]:
    model_files.read_info(folder)  # refuses a later format
    return model_files.read_json(folder / STATE)


def listed(run: Path) -> list[tuple[Path, dict[str, Any]]]:
    """A run's checkpoints with their progress, oldest first."""
    folders = [
        path.parent
        for path in run.glob(f"*/{STATE}")
        if re.fullmatch(r"(step|epoch)_\d+", path.parent.name)
    ]
    found = [(folder, read_state(folder)["progress"]) for folder in folders]
    return sorted(
        found,
        key=lambda pair: (
            pair[1]["step"],
            pair[1]["row"] is None,
            pair[0].name.startswith("epoch"),
        ),
    )


def newest(run: Path) -> Path | None:
    return next((folder for folder, _ in reversed(listed(run))), None)


def merit(state: dict[str, Any]) -> list[float]:
    """How good a checkpoint's validation was; higher is better. Empty if it had none."""
    if "merit" in state["progress"]:
        return list(state["progress"]["merit"])
    # Format 1 has only the scores. Those of the first set come first, and its main one after its losses.
    scores = state["progress"]["scores"]
    names = list(takewhile(lambda name: not name.endswith("_val_count"), scores))
    main = [scores[name] for name in names if not name.endswith("loss")][:1]
    return main + [-scores[name] for name in names if name.endswith("_val_loss")]


def rivals(run: Path, validation: str | None = None) -> list[tuple[list[float], int, Path]]:
    """(merit, age rank, folder) of the checkpoints that were scored as the newest was, or on `validation`."""
    states = {folder: read_state(folder) for folder, _ in listed(run)}
    scored = {folder: state for folder, state in states.items() if merit(state)}
    if scored and validation is None:
        validation = list(scored.values())[-1].get("validation")
    return [
        ([-math.inf if math.isnan(value) else value for value in merit(state)], number, folder)
        for number, (folder, state) in enumerate(scored.items())
        if state.get("validation", validation) == validation
    ]


def best(run: Path) -> Path | None:
    """By the task's main metric on the first validation set. Without validation, the newest."""
    scored = rivals(run)
    return max(scored)[2] if scored else newest(run)


def save(
    run: "Run",
    model: Any,
    optimizer: Any,
    processor: Any,
    info: dict[str, Any],
    base: model_files.ModelFiles,
) -> None:
    """All ranks call this. `info` is for whoever loads the model, and an adapter names its `base`."""
    progress, first = run.progress, dist.get_rank() == 0
    whole_epoch = progress.ends_epoch and progress.row is None
    folder = run.folder / (f"epoch_{progress.epoch}" if whole_epoch else f"step_{progress.step}")
    state = json.dumps(run.state(), indent=1)
    plan: list[Any] = [(folder / STATE).exists(), run.folder / f".draft-{uuid.uuid4().hex[:8]}"]
    dist.broadcast_object_list(plan)
    exists, draft = plan
    if exists:  # the same weights, saved before this step's validation or before a stop
        if first:
            storage.write_text(folder / STATE, state)
        return

    with failing_cleanly(draft, folder):
        (draft / OPTIMIZER).mkdir(parents=True, exist_ok=True)
        save_optimizer(model, optimizer, draft / OPTIMIZER)
        tensors = (
            adapters.tensors(model.net, model.lora)
            if model.lora
            else model.net.state_dict(keep_vars=True)
        )
        tensors = sharding.gathered(tensors)
        dist.all_reduce(torch.zeros(1))  # every rank's part is written
        if first:
            refuse_non_finite(tensors, progress.step)
            tensors = model_files.save_head(tensors, draft)
            if model.lora:
                adapters.save(tensors, model.lora, base, draft)
            else:
                model_files.save(model.net, tensors, draft, info)
            if processor:
                processor.save_pretrained(draft)
            (draft / model_files.INFO).write_text(
                json.dumps({"format": model_files.FORMAT, **info}, indent=1)
            )
            run.ledger.write(draft)
            card.write(draft, info, progress.step, progress.scores)
            (draft / STATE).write_text(state)
            storage.publish(draft, folder)


@contextmanager
def failing_cleanly(draft: Path, folder: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, SafetensorError, dcp.CheckpointException) as error:
        causes = (
            [cause for cause, _ in error.failures.values()]
            if hasattr(error, "failures")
            else [error]
        )
        raise RunFailed(
            f"can't write {folder}: {first_line(causes[0])}. Earlier checkpoints are whole; free space and resume"
        ) from None
    finally:
        if dist.get_rank() == 0:
            storage.discard(draft)


def refuse_non_finite(tensors: dict[str, torch.Tensor], step: int) -> None:
    """A finite gradient can still overflow a weight, given a wild rate."""
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not tensor.sum(dtype=torch.float32).isfinite():
            raise RunFailed(
                f"{name} is not finite after step {step}, so it was not saved. Resume with a lower --lr"
            )


def named_parameters(model: Any, optimizer: Any) -> dict[str, Any]:
    """Those whose state this rank holds. Names, unlike places in an optimizer, are the same in every layout."""
    held = set(map(id, optimizers.parameters_of(optimizers.local_optimizer(optimizer))))
    return {
        name: parameter for name, parameter in model.net.named_parameters() if id(parameter) in held
    }


def save_optimizer(model: Any, optimizer: Any, folder: Path) -> None:
    """As safetensors, also when sharded: the default format of `torch.distributed.checkpoint` is a pickle."""
    local = optimizers.local_optimizer(optimizer)
    state = {
        f"{name}.{key}": value.reshape(1) if key == "step" else value
        for name, parameter in named_parameters(model, optimizer).items()
        for key, value in local.state.get(parameter, {}).items()
    }
    if any(isinstance(value, DTensor) for value in state.values()):
        dcp.save(
            state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
        )
    elif local is not optimizer or dist.get_rank() == 0:  # under ZeRO each rank has its own tensors
        save_file(state, file := folder / f"rank-{dist.get_rank()}.safetensors")
        storage.flush(file)


def restore_optimizer(model: Any, optimizer: Any, checkpoint: Path) -> None:
    """Each rank reads the pieces that it needs, whatever layout wrote them."""
    local, reader = (
        optimizers.local_optimizer(optimizer),
        dcp.HuggingFaceStorageReader(str(checkpoint / OPTIMIZER)),
    )
    saved, wanted = reader.read_metadata().state_dict_metadata, dict[str, torch.Tensor]()
    for name, parameter in named_parameters(model, optimizer).items():
        state = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
        local.state[parameter] = {"step": torch.zeros((), device=parameter.device), **state}
        wanted |= {f"{name}.{key}": value for key, value in state.items()}
        wanted[f"{name}.step"] = local.state[parameter]["step"].view(1)
    model_files.refuse_missing(
        str(checkpoint / OPTIMIZER), [name for name in wanted if name not in saved]
    )
    dcp.load(wanted, storage_reader=reader)


def prune(run: Path, keep: int, full_model: bool) -> None:
    """Called once a new checkpoint is safe."""
    found = listed(run)
    steps = [folder for folder, _ in found if folder.name.startswith("step")]
    kept = {*steps[-1:], best(run)} & set(steps)
    for folder in reversed(steps):
        if len(kept) < keep:
            kept.add(folder)
        if folder not in kept:
            remove(folder, run)
    if full_model:  # the optimizer's state is twice the size of the weights
        for folder in [folder for folder, _ in found if folder.name.startswith("epoch")][:-1]:
            remove(folder / OPTIMIZER, run)


def remove(folder: Path, run: Path) -> None:
    """It loses its name first, so that a kill can't leave half of it under that name."""
    if folder.exists():
        os.replace(folder, hidden := run / f".draft-{uuid.uuid4().hex[:8]}")
        storage.discard(hidden)
