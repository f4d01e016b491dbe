"""`Run`: a run's folder and its progress, from finding a checkpoint to saving the next."""

import json
import math
import random
import textwrap
import time
import uuid
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import friendlywords
import torch
import torch.distributed as dist
from filelock import FileLock, Timeout
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from vlm_ddp import flags
from vlm_ddp.dataset import Examples, revisions
from vlm_ddp.dataset.ledger import Ledger
from vlm_ddp.nets import Backbone, ModelFiles, speed
from vlm_ddp.nets.loading import trainable
from vlm_ddp.parallel import Ranks, launch, sharding
from vlm_ddp.run import checkpoints, housekeeping, optimizer_state, resuming, upload
from vlm_ddp.run.progress import Progress
from vlm_ddp.scoring import Scores, confidence
from vlm_ddp.util import checkpoint_format, console, extras, parsing
from vlm_ddp.util.checkpoint_info import Info, Verdict
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import UserError


class Run(Progress):
    def __init__(self, args: Namespace, checkpoint: Path | None = None) -> None:
        super().__init__()
        self.args = args
        self.total_steps = 0
        self.calibration: confidence.Calibration | None = None  # from the last validation
        self.best_step = 0  # of the best validation so far
        self.last_saved = time.time()
        minutes = args.exit_after_minutes
        self.deadline = math.inf if minutes is None else time.time() + 60 * minutes

        self.checkpoint = checkpoint  # to resume
        self.saved: dict[str, Any] = {}  # its state
        self.ledger = Ledger()  # the images that have trained, and the held-out ones
        self.data_format = 2  # a run that began in format 1 goes on reading its rows as it did
        self.own_weights: ModelFiles | None = None
        self.stored_verdict: Verdict | None = None  # of the check at an earlier start
        if checkpoint:
            self.saved = checkpoint_format.read_state(checkpoint)
            self.load_json(self.saved["progress"])
            self.ledger = Ledger.read(checkpoint)
            self.stored_verdict = checkpoint_format.read_info(checkpoint).sharing
            self.data_format = self.saved.get("data_format", 1)
            self.own_weights = resuming.own_weights(args, checkpoint, self.saved)

    @property
    def folder(self) -> Path:
        return resuming.folder_of(self.args)

    @staticmethod
    @contextmanager
    def lock(args: Namespace) -> Iterator[None]:
        """Name the run, and hold its lock. The system frees that however the process ends."""
        if not launch.is_first():
            yield
            return
        if not args.run_name:
            rng = random.SystemRandom()  # a seeded generator would repeat the name
            while not args.run_name or resuming.folder_of(args).exists():
                args.run_name = friendlywords.generate(2, separator="_", rng=rng)
        lock = FileLock(Path(args.output_dir, f".{args.run_name}.lock"))
        try:
            lock.acquire(timeout=2)
        except Timeout:
            raise UserError(
                f"another run is using {resuming.folder_of(args)}; wait for it, or choose another "
                "--run-name"
            ) from None
        except OSError as error:
            message = f"can't write to --output-dir {args.output_dir}: {error.strerror}"
            raise UserError(message) from None
        try:
            yield
        finally:
            lock.release()

    # Before the ranks meet. Nothing is written yet.

    @classmethod
    def find(cls, args: Namespace) -> "Run":
        extras.check(args)
        run = cls(args, resuming.checkpoint_to_resume(args))
        revisions.pin(run.saved.get("revisions", {}))
        if run.saved and args.lr_is_default:  # a resume keeps its rate
            args.lr = run.saved["settings"]["lr"]
        data_ranks = launch.world_size(args.nproc) // args.tensor_parallel
        # A resume on another number of ranks keeps its global batch.
        run.global_batch = (
            args.global_batch_size or run.global_batch or args.batch_size * data_ranks
        )
        return run

    def adopt(
        self, start: ModelFiles, train_set: Examples, info: Info, processor: Any
    ) -> ModelFiles:
        """Download the weights, and refuse a resume that would be another run.

        Each checkpoint gets the `info` and the `processor`. Returns the weights to load.
        """
        args = self.args
        sharding.check(start.config(), launch.world_size(args.nproc), args.tensor_parallel)
        if args.push_to_hub and launch.is_first():
            args.push_to_hub = upload.check_access(args.push_to_hub, args.public)
        start.download()
        self.epoch_size = train_set.epoch_size
        self.revisions = revisions.pinned()
        self.processor = processor
        self.base = start.root
        self.info = checkpoints.with_origin(info, args, start)
        if self.own_weights:
            self.identity = {"model": self.saved["identity"]["model"]}
        else:
            self.identity = {"model": f"weights {start.fingerprint()}"}
        self.identity["dataset"] = train_set.identity()
        if not self.checkpoint:
            return start
        task_flags = info.task_flags
        resuming.refuse_another_run(args, self.checkpoint, self.saved, self.identity, task_flags)
        self.ledger.check_unchanged(train_set)
        return start.continued_in(self.checkpoint, args.use_lora)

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
        marker, self.rivals = f".draft-{uuid.uuid4().hex}", []
        if ranks.first:
            self.set_up_folder(ranks.world_size)
            self.rivals = checkpoint_format.validated(self.folder)
            (self.folder / marker).touch()
        shared: list[Any] = [args.run_name, self.to_json(), self.rivals, marker]
        dist.broadcast_object_list(shared)
        args.run_name, progress, self.rivals, marker = shared
        self.load_json(progress)
        self.update_best()
        self.check_machines(ranks, self.folder / marker)
        self.last_saved = time.time()

        console.setup(speaks=ranks.first, file=self.folder / "train.log")
        log.info(f"Run {args.run_name}: {args.model or self.info.trained_from} on {ranks}.")
        log.info(f"Parameters that train: {trainable.summary(model.net, model.parts)}.")
        assert self.info.sharing
        for line in (*speed.describe(model), *self.info.sharing.report):
            log.info(line)
        steps = f"{self.total_steps:,} steps of {self.global_batch}"
        log.info(f"Data: {train_set.describe()}, in {steps}.")
        self.announce_settings()

    def set_up_folder(self, world_size: int) -> None:
        source = self.checkpoint.parent if self.checkpoint else self.folder
        if source.resolve() != self.folder.resolve():  # a branch is a new run to wandb
            self.tracker_id = Progress().tracker_id
        last_row = self.step - 1 if self.validation_due else self.step
        housekeeping.tidy(self.folder, source, self.step, last_row, self.args.overwrite)
        changes = resuming.changed_flags(self.args, self.saved, self.global_batch)
        housekeeping.record(self.folder, self.args, self.step, world_size, changes)
        if self.args.use_lora:
            self.base = housekeeping.keep_base(self.folder, self.base)

    def check_machines(self, ranks: Ranks, marker: Path) -> None:
        # NFS remembers for a minute that a name was missing.
        patience = time.time() + min(65, 30 * self.args.timeout_minutes)
        while not marker.exists() and time.time() < patience:
            time.sleep(0.5)
        reports: list[Any] = [None] * ranks.world_size
        dist.all_gather_object(reports, (marker.exists(), self.identity))
        if ranks.first:
            marker.unlink()
        for rank, (sees_folder, identity) in enumerate(reports):
            if not sees_folder:
                raise UserError(
                    f"rank {rank} can't see {self.folder}; --output-dir must be on a shared disk"
                )
            if identity != reports[0][1]:
                raise UserError(f"rank {rank} has other weights or data than rank 0")

    def announce_settings(self) -> None:
        if self.args.config:
            now = flags.settings(self.args)
            keys = [key for key in parsing.read_config(self.args.config) if now.get(key)]
            text = f"Settings: {', '.join(f'{key}={now[key]}' for key in keys)}."
            log.info(textwrap.fill(text, 120, subsequent_indent="  ", break_on_hyphens=False))
        if not self.checkpoint:
            return
        log.info(f"Resuming {self.checkpoint} at step {self.step}.")
        changes = resuming.changed_flags(self.args, self.saved, self.global_batch)
        if changes:
            log.info(f"Changed: {'; '.join(changes)}.")
        before = self.saved["total_steps"]
        if before != self.total_steps:
            log.info(
                f"The schedule is recomputed for {self.total_steps} steps instead of {before}."
            )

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
        before, now = self.saved.get("optimizer", "AdamW"), optimizer_state.kind(optimizer)
        if before != now:
            raise UserError(
                f"can't resume {self.checkpoint}: the optimizer was {before} and is {now}. "
                "Use another --run-name, or --overwrite"
            )
        optimizer_state.restore(model, optimizer, extra_state, self.checkpoint)
        if self.scaler:
            scaler.load_state_dict(self.scaler)
        # The schedule is replayed, not stored. So it follows a change of --lr or of --epochs.
        with warnings.catch_warnings(action="ignore"):  # "called before optimizer.step()"
            for _ in range(self.step):
                scheduler.step()

    def record_validation(self, scores: dict[str, Scores], sets: dict[str, Examples]) -> None:
        """The first set decides which checkpoint is the best, and calibrates the confidence."""
        self.validated_step = self.step
        self.scores, self.merit = {}, []
        if scores:
            self.calibration = confidence.fit(next(iter(scores.values())).held_out())
        for name, result in scores.items():
            result.calibrate(self.calibration)
            self.scores |= {f"{name}_val_{key}": value for key, value in result.numbers().items()}
        if not scores or self.step == 0:
            return
        name, result = next(iter(scores.items()))
        self.merit = result.merit()
        self.validation = f"{result.main()} on {sets[name].identity()}"
        entry = {"step": self.step, "merit": self.merit, "validation": self.validation}
        self.rivals.append((self.folder, entry))
        self.update_best()

    def update_best(self) -> None:
        best = checkpoint_format.best_on(self.validation, self.rivals)
        self.best_step = best[1]["step"] if best else 0

    def save(
        self,
        model: Backbone,
        optimizer: torch.optim.Optimizer,
        scaler: torch.amp.GradScaler,
        extra_state: dict[str, Tensor],
    ) -> None:
        if self.step == 0:
            return
        self.scaler = scaler.state_dict()
        progress = self.to_json()
        resumed_from = self.args.resume_from and str(Path(self.args.resume_from).resolve())
        state = {
            "progress": progress,
            "settings": flags.settings(self.args),
            "identity": self.identity,
            "revisions": self.revisions,
            "data_format": self.data_format,
            "optimizer": optimizer_state.kind(optimizer),
            "total_steps": self.total_steps,
            "world_size": dist.get_world_size(),
            "resumed_from": resumed_from or self.saved.get("resumed_from"),
        }
        whole_epoch = self.ends_epoch and not self.validation_due
        folder = self.folder / (f"epoch_{self.epoch}" if whole_epoch else f"step_{self.step}")
        # An earlier validation's is for other weights.
        calibration = self.calibration if self.validated_step == self.step else None
        info = replace(self.info, calibration=calibration)
        with checkpoints.writing(folder, json.dumps(state, indent=1)) as draft:
            if draft:
                optimizer_state.save(model, optimizer, extra_state, draft)
                checkpoints.save_model(model, self.base, self.info, self.step, draft)
            if draft and dist.get_rank() == 0:
                self.ledger.write(draft)
                checkpoints.save_notes(self.processor, info, progress, draft)
            elif calibration and dist.get_rank() == 0:  # it was saved before its validation
                checkpoints.add_calibration(folder, calibration)
        if dist.get_rank() == 0:
            checkpoints.prune(self.folder, self.args.keep_checkpoints, not self.args.use_lora)
        self.last_saved = time.time()
