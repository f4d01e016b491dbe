"""Writing a checkpoint so that it is whole or absent, and pruning old ones."""

import json
import os
import uuid
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch.distributed.checkpoint import CheckpointException

from vlm_ddp.dataset.ledger import Ledger
from vlm_ddp.nets import Backbone, ModelFiles, edits
from vlm_ddp.nets.loading import adapters, model_files
from vlm_ddp.parallel import sharding
from vlm_ddp.run import card, optimizer_state
from vlm_ddp.util import checkpoint_format, storage
from vlm_ddp.util.checkpoint_format import FORMAT, INFO, OPTIMIZER, STATE
from vlm_ddp.util.checkpoint_info import Info
from vlm_ddp.util.errors import RunFailed, first_line


def with_origin(info: Info, args: Namespace, start: ModelFiles) -> Info:
    """What the task remembers, and where the model came from."""
    info = replace(info, dataset=Path(args.dataset).name, task=args.task, qlora=args.qlora)
    info.trained_from = start.info.trained_from or start.root.public_name
    if args.use_lora:
        info.base_weights = start.root.fingerprint()
    if args.use_lora and start.root.converted:
        # For plain peft, an adapter names the copy in the cache. We can make that again from this.
        info.base_model = start.root.name
    return info


class Notes(NamedTuple):
    """All of a checkpoint but its tensors."""

    state: dict[str, Any]  # for a resume
    info: Info
    processor: Any
    ledger: Ledger


def save(
    folder: Path,
    model: Backbone,
    base: ModelFiles,
    optimizer: torch.optim.Optimizer,
    extra_state: dict[str, torch.Tensor],
    notes: Notes,
) -> None:
    """All ranks call this."""
    first = dist.get_rank() == 0
    progress = notes.state["progress"]
    with writing(folder, json.dumps(notes.state, indent=1)) as draft:
        if draft:
            optimizer_state.save(model, optimizer, extra_state, draft)
            save_model(model, base, notes.info, progress["step"], draft)
        if draft and first:
            notes.ledger.write(draft)
            save_notes(notes.processor, notes.info, progress, draft)
        elif first and notes.info.calibration:  # it was saved before its validation
            add_calibration(folder, notes.info.calibration)


@contextmanager
def writing(folder: Path, state: str) -> Iterator[Path | None]:
    """Yields a hidden folder to all ranks. When the block ends, it gets its name.

    If this step has been saved before, as before its validation, only its state is new. Then this
    yields None.
    """
    first = dist.get_rank() == 0
    plan: list[Any] = [(folder / STATE).exists(), hidden_name(folder.parent)]
    dist.broadcast_object_list(plan)
    exists, draft = plan
    try:
        if exists:
            yield None
            if first:
                storage.write_text(folder / STATE, state)
            return
        (draft / OPTIMIZER).mkdir(parents=True, exist_ok=True)
        yield draft
        if first:
            (draft / STATE).write_text(state)
            storage.publish(draft, folder)
    except (OSError, SafetensorError, CheckpointException) as error:
        cause: BaseException = error
        if isinstance(error, CheckpointException):
            cause, _ = next(iter(error.failures.values()))
        raise RunFailed(
            f"can't write {folder}: {first_line(cause)}. Earlier checkpoints are whole; free space "
            "and resume"
        ) from None
    finally:
        if first:
            storage.discard(draft)


def save_model(model: Backbone, base: ModelFiles, info: Info, step: int, folder: Path) -> None:
    """All ranks call this, since sharded weights are gathered. The first one writes."""
    if model.lora:
        tensors = adapters.tensors(model.net, model.lora)
    else:
        tensors = model.net.state_dict(keep_vars=True)
    tensors = sharding.gathered(tensors | edits.own_tensors(model))
    dist.all_reduce(torch.zeros(1))  # a barrier: every rank has written its optimizer state
    if dist.get_rank() != 0:
        return
    buffers = dict(model.net.named_buffers())  # Gemma 4 has infinite limits among them
    for name, tensor in tensors.items():  # a finite gradient can still overflow a weight
        if (
            name not in buffers
            and tensor.is_floating_point()
            and not tensor.sum(dtype=torch.float32).isfinite()
        ):
            raise RunFailed(
                f"{name} is not finite after step {step}, so it was not saved. Resume with a "
                "lower --lr"
            )
    edits.save({name: tensors.pop(name) for name in model.own_weights}, folder)
    tensors = model_files.save_head(tensors, folder)
    if model.lora:
        adapters.save(tensors, model.lora, base, folder)
    else:
        model_files.save(model.net, tensors, folder, info)


def save_notes(processor: Any, info: Info, progress: dict[str, Any], folder: Path) -> None:
    if processor:
        processor.save_pretrained(folder)
    stored = {"format": FORMAT} | info.to_json()
    (folder / INFO).write_text(json.dumps(stored, indent=1))
    card.write(folder, info, progress.get("step"), progress.get("scores", {}))


def add_calibration(folder: Path, calibration: dict[str, Any]) -> None:
    info = replace(checkpoint_format.read_info(folder), calibration=calibration)
    storage.write_text(folder / INFO, json.dumps(info.to_json(), indent=1))


def prune(run: Path, keep: int, full_model: bool) -> None:
    """Called once a new checkpoint is safe."""
    folders = [folder for folder, _ in checkpoint_format.listed(run)]
    steps = [folder for folder in folders if folder.name.startswith("step")]
    kept = {*steps[-1:], checkpoint_format.best(run)} & set(steps)
    for folder in reversed(steps):
        if len(kept) < keep:
            kept.add(folder)
        if folder not in kept:
            remove(folder, run)
    if full_model:  # the optimizer's state is twice the size of the weights
        epochs = [folder for folder in folders if folder.name.startswith("epoch")]
        for folder in epochs[:-1]:
            remove(folder / OPTIMIZER, run)


def hidden_name(run: Path) -> Path:
    return run / f".draft-{uuid.uuid4().hex[:8]}"


def remove(folder: Path, run: Path) -> None:
    """It loses its name first, so that a kill can't leave half of it under that name."""
    if folder.exists():
        hidden = hidden_name(run)
        os.replace(folder, hidden)
        storage.discard(hidden)
