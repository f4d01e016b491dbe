"""`Run`: a run's folder and its progress, from finding a checkpoint to saving the next.

The training script calls `lock`, `find`, `adopt`, `start` and `restore`, in this order. The files
beside this one do the work.
"""

import math
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from vlm_ddp import flags
from vlm_ddp.dataset import Examples, catalog, migration, revisions
from vlm_ddp.dataset.ledger import Ledger
from vlm_ddp.nets import Backbone, ModelFiles, edits
from vlm_ddp.parallel import Ranks, launch, sharding
from vlm_ddp.run import (
    checkpoints,
    housekeeping,
    locking,
    machines,
    opening,
    optimizer_state,
    resuming,
    upload,
)
from vlm_ddp.run.progress import Progress
from vlm_ddp.run.validations import Validations
from vlm_ddp.scoring import Scores
from vlm_ddp.util import checkpoint_format, console, extras
from vlm_ddp.util.checkpoint_info import Info, Verdict
from vlm_ddp.util.console import log

KEEP_THE_EDIT = "A resume needs that edit. Without it, start a new run from it with --model"


class Run(Progress):
    lock = staticmethod(locking.lock)

    def __init__(self, args: Namespace, checkpoint: Path | None = None) -> None:
        super().__init__()
        self.args = args
        self.total_steps = 0
        self.validations = Validations()
        self.best_step = 0  # of the best validation so far
        self.last_saved = time.time()
        minutes = args.exit_after_minutes
        self.deadline = math.inf if minutes is None else time.time() + 60 * minutes

        # What `adopt` learns.
        self.epoch_size = 0
        self.info = Info()  # each checkpoint gets it
        self.processor: Any = None  # likewise
        self.base: ModelFiles | None = None  # the weights under an adapter
        self.identity: dict[str, str] = {}  # checksums of the first weights and of the data
        self.revisions: dict[str, str] = {}  # the commit of each Hub dataset

        self.checkpoint = checkpoint  # to resume
        self.saved: dict[str, Any] = {}  # its state
        self.ledger = Ledger()  # the images that have trained, and the held-out ones
        self.own_weights: ModelFiles | None = None
        self.earlier_info = Info()  # of the checkpoint that it resumes, or starts from
        self.stored_verdict: Verdict | None = None  # of the check at an earlier start
        self.migrated_flags: dict[str, Any] | None = None  # of a run that began in format 1
        if checkpoint:
            self.saved = checkpoint_format.read_state(checkpoint)
            self.load_json(self.saved["progress"])
            self.ledger = Ledger.read(checkpoint)
            self.own_weights = resuming.own_weights(args, checkpoint, self.saved)
            self.earlier_info = checkpoint_format.read_info(checkpoint)
            self.stored_verdict = self.earlier_info.sharing
            self.migrated_flags = self.saved.get("migrated_flags")

    @property
    def folder(self) -> Path:
        return resuming.folder_of(self.args)

    @property
    def needs_migration(self) -> bool:
        return bool(self.saved) and self.saved.get("data_format", 1) == 1

    # Before the ranks meet. Nothing is written yet.

    @classmethod
    def find(cls, args: Namespace) -> "Run":
        extras.check(args)
        run = cls(args, resuming.checkpoint_to_resume(args))
        revisions.pin(run.saved.get("revisions", {}))
        if run.saved:
            resuming.keep_settings(args, run.saved)
        data_ranks = launch.world_size(args.nproc) // args.tensor_parallel
        # A resume on another number of ranks keeps its global batch.
        run.global_batch = (
            args.global_batch_size or run.global_batch or args.batch_size * data_ranks
        )
        return run

    def migrate(self, open_dataset: catalog.Opener) -> None:
        assert self.checkpoint
        found = migration.find(self.args, self.checkpoint, open_dataset)
        if not found:
            raise resuming.other_data(self.args, self.checkpoint, self.saved)
        self.ledger = found.ledger
        self.migrated_flags = found.flags
        migration.add_flags(self.args, found.flags)

    def adopt(
        self,
        start: ModelFiles,
        train_set: Examples,
        info: Info,
        processor: Any,
        fixed: Sequence[str],
    ) -> ModelFiles:
        """Download the weights, and refuse a resume that would be another run.

        Each checkpoint gets the `info` and the `processor`. A resume can't change the task's
        `fixed` flags. Returns the weights to load.
        """
        args = self.args
        sharding.check(start.config(), launch.world_size(args.nproc), args.tensor_parallel)
        if args.push_to_hub and launch.is_first():
            args.push_to_hub = upload.check_access(args.push_to_hub, args.public)
        start.download()
        if launch.world_size(args.nproc) > 1:
            start.root.share_among_ranks()
        self.epoch_size = train_set.epoch_size
        self.revisions = revisions.pinned()
        self.processor = processor
        self.base = start.root
        self.info = checkpoints.with_origin(info, args, start)
        if self.own_weights:
            self.identity["model"] = self.saved["identity"]["model"]
        else:
            self.identity["model"] = f"weights {start.fingerprint()}"
        self.identity["dataset"] = train_set.identity()
        if not self.checkpoint:
            self.earlier_info = start.info
            return start

        must_match = dict(self.identity)
        if self.needs_migration:
            del must_match["dataset"]  # `migrate` has checked it
        task_flags = [*info.task_flags, *fixed]
        resuming.refuse_another_run(args, self.checkpoint, self.saved, must_match, task_flags)
        self.ledger.check_unchanged(train_set)
        if self.offset >= self.epoch_size:  # a migrated run may have lost rows
            self.epoch += 1
            self.offset = 0
        return start.continued_in(self.checkpoint, args.use_lora)

    def began_with_new_adapter(self) -> bool:
        """Then its first weights are those of its base, also after a resume."""
        assert self.base
        is_base = self.identity["model"] == f"weights {self.base.fingerprint()}"
        return bool(self.args.use_lora) and is_base

    def last_epoch(self) -> int:
        """The epoch that the last step lies in, counted from 0."""
        steps_per_epoch = math.ceil(self.epoch_size / self.global_batch)
        in_this_epoch = math.ceil((self.epoch_size - self.offset) / self.global_batch)
        later_steps = max(0, self.total_steps - self.step - in_this_epoch)
        return self.epoch + math.ceil(later_steps / steps_per_epoch)

    # All ranks call the rest together.

    def start(self, ranks: Ranks, model: Backbone, train_set: Examples) -> None:
        """The first rank sets the folder up. The others learn its name, and must see it too."""
        args = self.args
        if self.checkpoint:
            edits.require(model, self.earlier_info, KEEP_THE_EDIT)
        else:
            edits.warn_of_absent(model, self.earlier_info)
        self.info.scripts = housekeeping.scripts_name()
        self.info.models_checksum = edits.models_checksum(model)
        if ranks.first:
            self.set_up_folder(ranks.world_size)
            self.validations.earlier = checkpoint_format.validated(self.folder)
        shared: list[Any] = [args.run_name, self.to_json(), self.validations]
        dist.broadcast_object_list(shared)
        args.run_name, progress, self.validations = shared
        self.load_json(progress)
        self.best_step = self.validations.best_step(self.validation)
        machines.check(ranks, self.folder, self.identity, args.timeout_minutes)
        self.last_saved = time.time()
        console.setup(speaks=ranks.first, file=self.folder / "train.log")
        self.announce(ranks, model, train_set)

    def set_up_folder(self, world_size: int) -> None:
        source = self.checkpoint.parent if self.checkpoint else self.folder
        if source.resolve() != self.folder.resolve():  # a branch is a new run to wandb
            self.tracker_id = Progress().tracker_id
        last_row = self.step - 1 if self.validation_due else self.step
        housekeeping.tidy(self.folder, source, self.step, last_row, self.args.overwrite)
        changes = resuming.changed_flags(self.args, self.saved, self.global_batch)
        housekeeping.record(self.folder, self.args, self.step, world_size, changes)
        if self.args.use_lora:
            assert self.base
            self.base = housekeeping.keep_base(self.folder, self.base)

    def announce(self, ranks: Ranks, model: Backbone, train_set: Examples) -> None:
        args = self.args
        assert self.info.sharing
        log.info(f"Run {args.run_name}: {args.model or self.info.trained_from} on {ranks}.")
        opening.describe_model(model, self.info.sharing)
        steps = f"{self.total_steps:,} steps of {self.global_batch}"
        log.info(f"Data: {train_set.describe()}, in {steps}.")
        if args.config:
            opening.describe_config(args)
        if not self.checkpoint:
            return
        log.info(f"Resuming {self.checkpoint} at step {self.step}.")
        changes = resuming.changed_flags(args, self.saved, self.global_batch)
        opening.describe_changes(changes, self.saved["total_steps"], self.total_steps)
        if self.migrated_flags:
            data_before = self.saved["identity"]["dataset"]
            opening.describe_migration(self.migrated_flags, data_before, self.identity["dataset"])

    def restore(
        self,
        model: Backbone,
        optimizer: torch.optim.Optimizer,
        scheduler: LRScheduler,
        scaler: torch.amp.GradScaler,
        extra_state: dict[str, Tensor],
    ) -> None:
        """The model has its weights already. Without a checkpoint this does nothing."""
        if not self.checkpoint:
            return
        resuming.refuse_another_optimizer(self.checkpoint, self.saved, optimizer)
        optimizer_state.restore(model, optimizer, extra_state, self.checkpoint)
        if self.scaler:
            scaler.load_state_dict(self.scaler)
        resuming.replay(scheduler, self.step)

    def record_validation(self, scores: dict[str, Scores], sets: dict[str, Examples]) -> None:
        self.validations.record(self, self.folder, scores, sets)
        self.best_step = self.validations.best_step(self.validation)

    def save(
        self,
        model: Backbone,
        optimizer: torch.optim.Optimizer,
        scaler: torch.amp.GradScaler,
        extra_state: dict[str, Tensor],
    ) -> None:
        if self.step == 0:
            return
        assert self.base
        self.scaler = scaler.state_dict()
        whole_epoch = self.ends_epoch and not self.validation_due
        folder = self.folder / (f"epoch_{self.epoch}" if whole_epoch else f"step_{self.step}")
        info = replace(self.info, calibration=None)
        if self.validated_step == self.step:  # an earlier validation's is for other weights
            info.calibration = self.validations.calibration
        notes = checkpoints.Notes(self.state(optimizer), info, self.processor, self.ledger)
        checkpoints.save(folder, model, self.base, optimizer, extra_state, notes)
        if dist.get_rank() == 0:
            checkpoints.prune(self.folder, self.args.keep_checkpoints, not self.args.use_lora)
        self.last_saved = time.time()

    def state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """The file training.json. These keys are part of the checkpoint format."""
        resumed_from = self.args.resume_from and str(Path(self.args.resume_from).resolve())
        return {
            "progress": self.to_json(),
            "settings": flags.settings(self.args),
            "identity": self.identity,
            "revisions": self.revisions,
            "data_format": 2,
            "migrated_flags": self.migrated_flags,
            "optimizer": optimizer_state.kind(optimizer),
            "total_steps": self.total_steps,
            "world_size": dist.get_world_size(),
            "resumed_from": resumed_from or self.saved.get("resumed_from"),
        }
