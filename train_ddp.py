"""Fine-tune a vision-language model on one GPU or many.

    python train_ddp.py --dataset docvqa --use-lora                     # every GPU of this machine
    python train_ddp.py --dataset demo --model HuggingFaceTB/SmolVLM-256M-Instruct --use-lora --image-size 512
    torchrun --nnodes 2 --nproc-per-node 8 --rdzv-endpoint HOST:29500 --rdzv-backend c10d train_ddp.py --dataset docvqa

The same command with the same --run-name resumes.
"""
# This file reads in the order that it runs. `main` prepares a job and starts the ranks. Each rank sets itself up in
# `train`, and then goes round `loop`, whose heart is `train_step`.

import os
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.nn.parallel import DistributedDataParallel as DDP

import data
import evaluate
import models
from vlm_ddp import flags
from vlm_ddp.dataset import revisions, sources, splits
from vlm_ddp.dataset.index import Examples
from vlm_ddp.dataset.ledger import TRAIN, Ledger
from vlm_ddp.inputs import check
from vlm_ddp.inputs.micro_batch import MicroBatch, Share
from vlm_ddp.nets import model_files, trainable
from vlm_ddp.parallel import launch, layers, sharding, stopping
from vlm_ddp.parallel.ranks import Ranks, Totals
from vlm_ddp.run import checkpoints, folder, logger, non_finite, optimizers, upload
from vlm_ddp.run.progress import Losses, Meter
from vlm_ddp.util import console, extras
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import EXIT_STOPPED, UserError, one_line_errors


def main(argv: Sequence[str] | None = None) -> int:
    with one_line_errors():
        args = flags.parse_train(
            argv, __doc__, task=evaluate.find_task(flags.task_named(argv))
        )  # it may add flags
        console.setup(speaks=launch.is_first())
        if args.preview:
            task, _, train_set, val_sets = load_data(args)
            task.preview(Path(args.preview), train_set, val_sets)
            return 0
        with folder.claimed(args), launch.prepared(prepare, args) as job:
            if not launch.spawns(args):  # there is one rank, or torchrun has started them
                return launch.as_rank(0, train, job)
            processes = mp.spawn(
                launch.as_rank, args=(train, job), nprocs=job.world_size, join=False
            )
            return launch.watch(processes, job)


@dataclass
class Job:
    """What every rank is handed."""

    run: folder.Run  # the flags, the folder, and how far training has come
    task: (
        evaluate.Task
    )  # the examples, their batches, the loss and the scores; by default, question answering
    stored: model_files.ModelFiles  # the weights to start from
    base: model_files.ModelFiles  # the model that an adapter is for
    info: dict[str, Any]  # what a checkpoint remembers of its model and prompt
    train_set: Examples
    val_sets: dict[str, Examples]
    deadline: float


def load_data(
    args: Namespace, checkpoint: Path | None = None, resumes_alone: bool = False
) -> tuple[evaluate.Task, model_files.ModelFiles, Examples, dict[str, Examples]]:
    """Index and check the data. This needs the model's processor, but not its weights."""
    task = evaluate.find_task(args.task)(args)
    if checkpoint:
        task.ledger = Ledger.read(checkpoint)
    elif args.model and Path(args.model).is_dir():  # what it has trained on is never held out
        earlier = data.ledger_of(model_files.locate(args.model).folder, args.dataset, task.splits)
        task.ledger = earlier.trained_only() if earlier else Ledger()
    options = sources.Options.of(
        args, format_1=folder.has_format_1_data(checkpoint), ledger=task.ledger
    )
    train_set, val_sets = data.load(args, task.splits, options)
    stored = model_files.locate(str(checkpoint)) if resumes_alone else task.base_model()
    task.set_up(stored, train_set)
    train_set = task.usable(train_set)
    val_sets = {
        name: splits.subset(task.usable(own), args.max_val_item_count)
        for name, own in val_sets.items()
    }
    task.check([train_set, *val_sets.values()], labelled=True)
    check.check_sets(args.dataset, train_set, val_sets)
    task.remember(train_set)
    task.ledger.record(train_set, TRAIN)
    for name, examples in val_sets.items():
        check.mark_trained(f"the validation set {name}", examples, task.ledger, options.unit)
    return task, stored, train_set, val_sets


def prepare(args: Namespace) -> Job:
    """Once per machine, before the ranks meet: all that may take long, and all that may be refused."""
    deadline = (
        float("inf")
        if args.exit_after_minutes is None
        else time.time() + 60 * args.exit_after_minutes
    )
    extras.check(args)
    checkpoint = folder.checkpoint_to_resume(args)
    revisions.pin(checkpoints.read_state(checkpoint).get("revisions", {}) if checkpoint else {})
    known = folder.known_model(args, checkpoint)
    task, base, train_set, val_sets = load_data(args, checkpoint, resumes_alone=bool(known))
    sharding.check(base.config(), launch.world_size(args), args.tensor_parallel)
    if args.push_to_hub and launch.is_first():
        args.push_to_hub = upload.check_access(args.push_to_hub, args.public)
    base.download()
    identity = {"model": known or f"weights {base.fingerprint()}", "dataset": train_set.identity()}
    run = folder.Run.plan(args, checkpoint, identity, train_set.epoch_size, task.remembered)
    if checkpoint:
        task.ledger.check_unchanged(train_set)
    run.ledger, run.revisions = task.ledger, revisions.pinned()
    for examples in list(val_sets.values())[:1]:
        run.validation = f"{args.val_metrics}, {task.main_metric}, {examples.identity()}"
    stored = base.continued_in(checkpoint, args.use_lora) if checkpoint else base
    return Job(
        run,
        task,
        stored,
        base.root,
        folder.model_info(args, base, task.settings()),
        train_set,
        val_sets,
        deadline,
    )


@dataclass
class State:
    """What one rank trains with."""

    ranks: Ranks
    model: models.VisionLanguageModel
    parallel: Any  # the model again, in the wrapper that exchanges its gradients
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler
    scaler: torch.amp.GradScaler  # does nothing unless the precision is fp16
    journal: logger.Journal
    losses: Losses
    meter: Meter = field(default_factory=Meter)
    last_saved: float = field(default_factory=time.time)


def train(place: launch.Place, job: Job) -> int:
    """The life of one rank. From here on every rank runs every line, unless it says `ranks.first`."""
    run, args = job.run, job.run.args
    timeout = timedelta(minutes=args.timeout_minutes)
    dist.init_process_group(
        place.backend, rank=place.rank, world_size=place.world_size, timeout=timeout
    )
    ranks = Ranks(place, args)
    if run.finished:
        log.info(
            f"This run has finished its {run.progress.step} steps. More --epochs or --max-steps train it longer."
        )
        return conclude(job, None) if ranks.first and run.folder.exists() else 0
    if args.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)

    torch.manual_seed(args.seed)  # the same on all ranks, so that they draw the same adapters
    model = job.task.load_model(job.stored, ranks, training=True)
    if not model.trained:
        raise UserError(f"--freeze {' '.join(args.freeze)} leaves nothing to train")
    parallel = parallelize(model, ranks, args)
    if args.feature_cache:
        model.use_cache(job.task.encoder, args.cache_gb, place.local_size)

    run.start()
    if ranks.first:
        job.base = run.keep_base(job.base)
    console.setup(speaks=ranks.first, file=run.folder / "train.log")
    log.info(f"Run {args.run_name}: {args.model or job.info['trained_from']} on {ranks}.")
    log.info(f"Parameters that train: {trainable.summary(model.net, model.parts)}.")
    log.info(
        f"Data: {job.train_set.describe()}, in {run.total_steps:,} steps of {run.progress.global_batch}."
    )
    run.announce()

    optimizer, scheduler, scaler = make_optimizer(model, ranks, run)
    losses = Losses(run.progress, overflows_expected=scaler.is_enabled())
    state = State(
        ranks,
        model,
        parallel,
        optimizer,
        scheduler,
        scaler,
        logger.Journal(run, ranks.first),
        losses,
    )
    stop = None
    try:
        try:
            loop(job, state)
        except (
            stopping.Stop
        ) as request:  # a signal, the deadline or a bad row: all ranks get here at the same step
            stop = request
            save(job, state)
    except non_finite.NotFinite as error:
        collator = job.task.collator(job.train_set, model, args.batch_size, training=True)
        bad = non_finite.culprits(error, model, job.task.loss, collator, ranks)
        raise non_finite.refuse(error, [job.train_set.where(number) for number in bad]) from None
    finally:
        figures = state.meter.summary() | optimizers.gigabytes_held(model, optimizer, ranks.device)
        state.journal.close()
        if model.cache:
            model.cache.close()

    figures_by_rank = ranks.gather(figures)
    if not ranks.first:
        return EXIT_STOPPED if stop else 0
    if args.benchmark:
        logger.report_benchmark(run.folder, figures_by_rank)
    return conclude(job, stop)


def parallelize(model: models.VisionLanguageModel, ranks: Ranks, args: Namespace) -> Any:
    """Move the model to its device, and wrap it so that backward passes average the gradients over the ranks."""
    if args.activation_checkpointing:
        layers.checkpoint_activations(model)
    if args.compile:
        for layer in layers.find(model):
            layer.compile(dynamic=True)
    if ranks.sharded:
        return sharding.shard(model, ranks, args.parallel)
    return DDP(
        model.place(ranks.device),
        gradient_as_bucket_view=True,
        forward_sync_buffers=False,  # they never change, and ranks may run unequal numbers of passes
        init_sync=False,  # every rank has loaded the same weights
        # This stops DDP from regrouping its buckets after the first step. Among three or more ranks that changes
        # the order of additions, and a resumed run would no longer match an unbroken one bit for bit.
        find_unused_parameters=ranks.world_size > 2,
    )


def make_optimizer(
    model: models.VisionLanguageModel, ranks: Ranks, run: folder.Run
) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler]:
    args, first_step = run.args, run.progress.step
    groups = optimizers.parameter_groups(model, args)
    adamw = {"lr": args.lr, "betas": tuple(args.betas), "eps": optimizers.EPSILON, "fused": True}
    zero = (
        args.parallel == "zero" and not ranks.sharded
    )  # the state of sharded weights is sharded anyway
    optimizer = (
        optimizers.zero_optimizer(groups, adamw) if zero else torch.optim.AdamW(groups, **adamw)
    )
    # The schedule is a function of the step, so it has no state to restore.
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda steps: optimizers.lr_factor(first_step + steps, run.total_steps, args)
    )
    scaler = torch.amp.GradScaler(ranks.device.type, enabled=ranks.dtype == torch.float16)
    if run.checkpoint:
        checkpoints.restore_optimizer(model, optimizer, run.checkpoint)
    if run.progress.scaler:
        scaler.load_state_dict(run.progress.scaler)
    return optimizer, scheduler, scaler


def loop(job: Job, state: State) -> None:
    """Epochs and steps. docs/walkthrough.md follows one step through here."""
    args, progress, total_steps = job.run.args, job.run.progress, job.run.total_steps
    ranks, model, meter = state.ranks, state.model, state.meter
    # GroupedSampler is our DistributedSampler. It yields this rank's share of each global batch.
    sampler = data.GroupedSampler(
        job.train_set,
        progress.global_batch,
        args.batch_size,
        ranks.data_ranks,
        ranks.data_rank,
        args.seed,
        args.questions_per_image,
    )
    collator = job.task.collator(job.train_set, model, args.batch_size, training=True)
    loader = data.make_loader(collator, sampler, ranks.device)

    if progress.row is not None:  # step 0, or a step whose validation was interrupted
        validate_and_log(job, state)
    while progress.step < total_steps:
        # Without this, every epoch would come in the same order.
        sampler.set_epoch(progress.epoch, progress.offset, steps_left=total_steps - progress.step)
        for share in meter.timed(loader):
            now = time.time()
            # One small exchange adds up the step's targets, and carries any rank's wish to stop or to save.
            totals = ranks.agree(
                share, stop=now > job.deadline, save=now > state.last_saved + 60 * args.save_minutes
            )
            summed_loss, norm = train_step(
                job, state, collator.padded(share, totals.passes), totals.targets
            )
            if args.skip_bad_rows and not state.losses.is_sound(summed_loss.item(), norm.item()):
                summed_loss, norm, totals = step_without_culprits(job, state, collator, share)
            state.scheduler.step()
            progress.advance(sampler.epoch_size, totals)
            state.losses.add(summed_loss, norm, totals.targets, share.request)
            meter.add(totals)
            state.journal.bar.update()

            step = progress.step
            if job.run.validates or step % args.log_steps == 0:
                progress.row = {
                    "step": step,
                    **state.losses.read(),
                    **progress.metrics(sampler.epoch_size),
                }
                progress.row["lr"] = args.lr * optimizers.lr_factor(step - 1, total_steps, args)
                progress.row["samples_per_second"] = meter.recent_rate()
                if args.log_gradients:
                    progress.row |= optimizers.gradient_statistics(state.optimizer)
                validate_and_log(job, state)
            if not job.run.at_milestone and (
                totals.save or (args.save_steps and step % args.save_steps == 0)
            ):
                save(job, state)


def step_without_culprits(
    job: Job, state: State, collator: data.Collator, share: Share
) -> tuple[torch.Tensor, torch.Tensor, Totals]:
    """The update was skipped, since its loss was not finite. Leave out the rows behind that, and repeat it."""
    error = non_finite.NotFinite(job.run.progress.step + 1, share.request)
    bad = non_finite.culprits(error, state.model, job.task.loss, collator, state.ranks)
    rows = [job.train_set.where(number) for number in bad]
    log.info(f"Skipping {'; '.join(rows)}: the loss or its gradient is not finite.")
    share = collator[
        share.request.only([n for n in share.request.numbers.tolist() if n not in bad])
    ]
    totals = state.ranks.agree(share)
    totals.bad_rows += rows
    return *train_step(job, state, collator.padded(share, totals.passes), totals.targets), totals


def train_step(
    job: Job, state: State, batches: list[MicroBatch], targets: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """One update. Returns the loss summed over all ranks and the gradient norm, without waiting for the GPU."""
    args, ranks, optimizer, scaler = job.run.args, state.ranks, state.optimizer, state.scaler
    # Dropout depends on the seed, the step and the rank alone, so a resume has no random state to restore.
    torch.manual_seed(
        np.random.SeedSequence([args.seed, job.run.progress.step, ranks.data_rank]).generate_state(
            1
        )[0]
    )

    optimizer.zero_grad()
    summed_loss = torch.zeros((), device=ranks.device)
    for batch in batches:
        # Gradients add up on each rank, and are exchanged once, during the last backward pass.
        with nullcontext() if batch is batches[-1] else state.parallel.no_sync():
            with ranks.autocast():
                loss = state.parallel(batch.to(ranks.device), job.task.loss)
            # DDP averages the ranks' gradients. Times their number that is a sum, and divided by the whole step's
            # targets (its answer tokens) it is the gradient of the mean loss, however they fell among ranks and passes.
            scaler.scale(loss * ranks.data_ranks / max(targets, 1)).backward()
        summed_loss += loss.detach()
    dist.all_reduce(summed_loss)

    scaler.unscale_(optimizer)
    norm = optimizers.clip_gradients(optimizer, args.max_grad_norm)
    optimizers.skip_unless_finite(optimizer, summed_loss + norm)
    optimizer.step()
    scaler.update()
    return summed_loss / ranks.tensor_parallel, norm


def validate_and_log(job: Job, state: State) -> None:
    """Complete this step's row of metrics. If a stop comes first, the row is saved, and the resume starts here."""
    args, progress, model = job.run.args, job.run.progress, state.model
    assert progress.row is not None
    scores: dict[str, evaluate.Scores] = {}
    with state.meter.paused():
        for name, examples in job.val_sets.items() if job.run.validates else ():
            state.journal.validating(name)
            collator = job.task.collator(
                examples, model, args.eval_batch_size, generate=args.val_metrics == "all"
            )
            again = progress.step < job.run.total_steps
            scores[name] = evaluate.score(job.task, model, collator, state.ranks, again)
            progress.scores |= {
                f"{name}_val_{key}": value for key, value in scores[name].metrics().items()
            }
        for first_set in list(scores.values())[:1]:
            progress.merit = first_set.merit(job.task.main_metric)
        state.journal.write(progress.row | progress.scores, scores)
    progress.row = None
    if job.run.at_milestone or (
        scores and state.ranks.any(state.ranks.first and job.run.is_best())
    ):
        save(job, state)


def save(job: Job, state: State) -> None:
    run = job.run
    state.losses.read()  # raises if a step since the last row was not finite
    if run.progress.step:
        with state.meter.paused():
            run.progress.scaler = state.scaler.state_dict()
            checkpoints.save(
                run, state.model, state.optimizer, job.task.processor, job.info, job.base
            )
            if state.ranks.first:
                checkpoints.prune(
                    run.folder, run.args.keep_checkpoints, full_model=not run.args.use_lora
                )
    state.last_saved = time.time()


def conclude(job: Job, stop: stopping.Stop | None) -> int:
    """The report, the closing words and the exit status."""
    return logger.conclude(job.run, job.train_set, job.val_sets, stop, job.task.try_out)


if __name__ == "__main__":
    launch.leave(main())
