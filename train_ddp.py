"""Fine-tune a vision-language model on one GPU or many.

    python train_ddp.py --dataset docvqa --use-lora          # on every GPU of this machine
    python train_ddp.py --dataset demo --model random:smolvlm --nproc 2      # on two CPU cores
    torchrun --nnodes 2 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint HOST:29500 \\
        train_ddp.py --dataset docvqa

The same command with the same --run-name resumes.
"""
# This file reads in the order that it runs. `main` prepares a job and starts one process, a rank,
# for each GPU. Each runs `train`. docs/walkthrough.md follows one step through it.

from __future__ import annotations

import math
import os
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from vlm_ddp.util.lazy import __lazy_modules__  # so that --help needn't wait for torch

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

import data
import evaluate
import tasks
from models import VLM
from vlm_ddp import flags
from vlm_ddp.dataset import Examples
from vlm_ddp.inputs import MicroBatch
from vlm_ddp.nets import ModelFiles, detaching, speed
from vlm_ddp.nets.loading import placement
from vlm_ddp.nets.sharing import towers
from vlm_ddp.nets.speed import compiling
from vlm_ddp.parallel import Ranks, launch, layers, rank_order, sharding, stopping
from vlm_ddp.run import MetricsLogger, Run, closing, non_finite, optimizers
from vlm_ddp.util import console
from vlm_ddp.util.errors import one_line_errors


class Job(NamedTuple):
    """What `prepare` makes, and every rank is handed."""

    args: Namespace
    task: tasks.Task  # the examples, their batches, the loss and the scores
    run: Run  # the folder, and how far training has come
    weights: ModelFiles  # to start from
    train_set: Examples
    val_sets: dict[str, Examples]


def main(argv: Sequence[str] | None = None) -> int:
    with one_line_errors():
        task_class = tasks.find(flags.task_named(argv))  # a task may add flags
        args = flags.parse_train(argv, __doc__, task_class)
        console.setup(speaks=launch.is_first())
        if args.preview:
            task = task_class(args)
            _, train_set, val_sets = tasks.load_data(task, Run(args))
            task.preview(Path(args.preview), train_set, val_sets)
            return 0
        world_size = launch.world_size(args.nproc)
        with Run.lock(args), launch.once_per_machine(prepare, args) as job:
            if world_size == 1 or launch.under_torchrun():  # this process is a rank already
                return train(launch.local_rank(), world_size, job)
            processes = mp.spawn(train, args=(world_size, job), nprocs=world_size, join=False)
            return launch.watch(processes)


def prepare(args: Namespace) -> Job:
    """Download, index and check. That may take hours, and a rank that waits for one times out."""
    run = Run.find(args)  # with the checkpoint to resume, if there is one
    task = tasks.find(args.task)(args)
    weights, train_set, val_sets = tasks.load_data(task, run)
    weights = run.adopt(weights, train_set, task.info, task.processor, task.fixed)

    # Steps are counted from where the run stands, since a resume may change the global batch.
    steps_per_epoch = math.ceil(train_set.epoch_size / run.global_batch)
    steps_left = 0
    if run.epoch < args.epochs:
        steps_left = math.ceil((train_set.epoch_size - run.offset) / run.global_batch)
        steps_left += (args.epochs - run.epoch - 1) * steps_per_epoch
    run.total_steps = args.max_steps or run.step + steps_left
    return Job(args, task, run, weights, train_set, val_sets)


@launch.rank_process
def train(local_rank: int, world_size: int, job: Job) -> int:
    """The life of one rank. Every rank runs every line. Returns the exit status."""
    args, task, run = job.args, job.task, job.run
    precision = job.weights.precision(args.precision)
    ranks = Ranks(local_rank, world_size, precision, args.parallel, args.tensor_parallel)
    # NCCL moves gradients between GPUs. Counts and flags go through gloo, as CPU tensors, so that
    # reading them never waits for the GPU.
    backend = "cpu:gloo,cuda:nccl" if ranks.device.type == "cuda" else "gloo"
    timeout = timedelta(minutes=args.timeout_minutes)
    dist.init_process_group(backend, rank=ranks.rank, world_size=world_size, timeout=timeout)
    if world_size > 1:  # NCCL starts at its first use. If it can't, we want to know now
        dist.all_reduce(torch.zeros(1, device=ranks.device))
    if run.step >= run.total_steps and not run.validation_due:
        return closing.finished_already(run, ranks, task, job.train_set, job.val_sets)
    if args.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)

    torch.manual_seed(args.seed)  # the same on all ranks, so that they draw the same adapters
    model = task.load_model(job.weights, ranks, training=True)
    optimizers.check_something_trains(model, args)
    if args.activation_checkpointing:
        layers.checkpoint_activations(model)
    if ranks.sharded:  # FSDP, tensor parallelism, or both
        sharding.shard(model, placement.sharding_plan(model), ranks, args.parallel)
    else:
        placement.place(model, ranks.device)
    extra_state: dict[str, Tensor] = {}  # tensors that are saved with each checkpoint too
    if args.prefix != "trained":  # the pass over the leading images gets no gradient
        encoder = task.encoder if task.has_prompts else None
        from_base = run.began_with_new_adapter()
        extra_state |= detaching.detach_prefix(
            model, args.prefix, encoder, from_base, ranks.sharded
        )
    if args.speed_ups:  # faster layers that compute the same. The log names them
        speed.speed_up(model, args.attention, split_layers=ranks.tensor_parallel > 1)
    if args.compile:
        compiling.compile_layers(model, ranks.sharded)
    if args.feature_cache and task.has_prompts:
        towers.use_cache(model, task.encoder.test_image, args.cache_gb, ranks.local_size)
    # Check last, so that what is checked is what trains. What is not exact here is left out.
    run.info.sharing = tasks.check_model(task, model, job.train_set, ranks, run.stored_verdict)
    model.use(run.info.sharing)
    # For one rank, DDP would only copy each gradient.
    ddp = model if ranks.sharded or world_size == 1 else wrap_in_ddp(model, ranks, args)

    groups = optimizers.parameter_groups(model, args)  # by learning rate and weight decay
    optimizer: torch.optim.Optimizer
    optimizer = torch.optim.AdamW(groups, args.lr, tuple(args.betas), eps=1e-6, fused=True)
    if args.parallel == "zero" and not ranks.sharded:
        optimizer = optimizers.shard_state(optimizer)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: lr_factor(step, job))
    scaler = torch.amp.GradScaler(ranks.device.type, enabled=ranks.dtype == torch.float16)
    sets = [job.train_set, *job.val_sets.values()]
    extra_state |= task.starting_state(model, run, sets, ranks)

    run.start(ranks, model, job.train_set)
    run.restore(model, optimizer, scheduler, scaler, extra_state)  # if this is a resume

    # GroupedSampler is our DistributedSampler: it yields this rank's examples of each step. The
    # collator turns them into a list of micro-batches.
    sampler = data.GroupedSampler(
        job.train_set,
        run.global_batch,
        args.batch_size,
        num_replicas=ranks.data_ranks,
        rank=ranks.data_rank,
        seed=args.seed,
        questions_per_image=args.questions_per_image,
    )
    collator = task.collator(job.train_set, model, training=True, last_epoch=run.last_epoch())
    loader = DataLoader(
        collator,
        sampler=sampler,
        batch_size=None,  # the sampler has batched already
        **data.loader_options(args.num_workers, ranks),
    )
    logger = MetricsLogger(run, ranks, task.line_scores, overflows_expected=scaler.is_enabled())

    def save() -> None:
        with logger.paused():  # raises if a loss was not finite, so that is never saved
            run.save(model, optimizer, scaler, extra_state)

    stop = False
    with logger, non_finite.naming_the_cause(model, task, collator, ranks):
        if run.validation_due:  # at step 0, or if a stop came during validation
            validate(job, model, ranks, logger)
            save()

        for batches in logger.timed(remaining_steps(loader, sampler, run)):
            batches, rewards = task.rollout(model, batches, ranks)  # GRPO samples its answers here
            token_count, stop, save_by_clock = agree(batches, run)
            if stop:
                break
            if ranks.sharded:  # each forward pass gathers weights, so all must run equally many
                batches = collator.with_dummies(batches, ranks.max(len(batches)))
            sums, grad_norm = train_step(job, ddp, batches, token_count, optimizer, scaler, ranks)
            if args.skip_bad_rows and not logger.is_finite(sums, grad_norm):
                batches = non_finite.without_culprits(batches, model, task, collator, ranks)
                token_count, _, _ = agree(batches, run)
                sums, grad_norm = train_step(
                    job, ddp, batches, token_count, optimizer, scaler, ranks
                )

            numbers = {"grad_norm": grad_norm, "lr": optimizer.param_groups[0]["lr"]}
            if args.log_gradients:
                numbers |= optimizers.gradient_statistics(optimizer)
            logger.add(batches, sums, token_count, numbers | rewards)
            scheduler.step()

            run.step += 1
            run.offset += run.global_batch
            end_of_epoch = run.offset >= job.train_set.epoch_size
            if end_of_epoch:
                run.epoch += 1
                run.offset = 0
            last_step = run.step == run.total_steps

            run.validation_due = end_of_epoch or last_step or run.step % args.eval_steps == 0
            if run.validation_due:
                stop = not validate(job, model, ranks, logger)
            elif run.step % args.log_steps == 0:
                logger.write()
            if stop:
                break

            save_by_step = args.save_steps and run.step % args.save_steps == 0
            if end_of_epoch or run.best_step == run.step or save_by_step or save_by_clock:
                save()
        save()

    if args.benchmark:
        logger.write_benchmark(optimizers.gigabytes_held(model, optimizer))
    model.close()
    if stop or run.validation_due:
        return closing.stopped(run, ranks, task, job.val_sets)
    return closing.finished(run, ranks, task, job.train_set, job.val_sets)


def wrap_in_ddp(model: VLM, ranks: Ranks, args: Namespace) -> nn.Module:
    """Backward passes through the result average the gradients over the ranks."""
    # Buffers never change, and ranks may run unequal micro-batches, so they are not synchronised.
    # The option has another name in the torch of "Versions" in docs/extending.md.
    sync_buffers = "forward_sync_buffers" if torch.__version__ >= "2.14" else "broadcast_buffers"
    options: dict[str, Any] = {sync_buffers: False}
    # Every rank has loaded the same weights, so there are none to send at the start.
    ddp = DDP(model, gradient_as_bucket_view=True, init_sync=False, **options)
    repeatable = args.deterministic or ranks.device.type == "cpu"
    if repeatable and ranks.world_size > 2:
        ddp.register_comm_hook(None, rank_order.average)
    return ddp


def lr_factor(step: int, job: Job) -> float:
    """The share of the peak learning rate for the update that follows `step` finished ones."""
    args, total_steps = job.args, job.run.total_steps
    warmup_steps = math.ceil(args.warmup_ratio * total_steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    done = min(1.0, (step - warmup_steps) / max(1, total_steps - warmup_steps))
    shapes = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}
    floor = args.min_lr / args.lr if args.lr else 0.0
    return floor + (1 - floor) * shapes[args.schedule]


def remaining_steps(
    loader: DataLoader, sampler: data.GroupedSampler, run: Run
) -> Iterator[list[MicroBatch]]:
    """Epoch after epoch, from where the run stands."""
    while run.step < run.total_steps:
        # Without this, every epoch would come in the same order.
        sampler.set_epoch(run.epoch, run.offset, max_steps=run.total_steps - run.step)
        yield from loader


def agree(batches: list[MicroBatch], run: Run) -> tuple[int, bool, bool]:
    """Returns the step's answer tokens on all ranks, whether to stop, and whether to save.

    A signal reaches the ranks at different moments, and their clocks differ. If each acted on its
    own, one would save while another waited for its gradients.
    """
    for batch in batches:
        if batch.error:  # a bad row
            stopping.request(batch.error)
    stop = stopping.requested.is_set() or time.time() > run.deadline
    save = time.time() > run.last_saved + 60 * run.args.save_minutes

    totals = torch.tensor([sum(batch.count for batch in batches), stop, save])
    dist.all_reduce(totals)
    token_count, ranks_stopping, ranks_saving = totals.tolist()
    return token_count, ranks_stopping > 0, ranks_saving > 0


def train_step(
    job: Job,
    ddp: nn.Module,
    batches: list[MicroBatch],
    token_count: int,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    ranks: Ranks,
) -> tuple[dict[str, Tensor], Tensor]:
    """One update. Returns the task's sums over all ranks, and the gradient norm."""
    args = job.args
    # Dropout depends on the seed, the step and the rank alone, so a resume has no random state.
    seeds = np.random.SeedSequence([args.seed, job.run.step, ranks.data_rank])
    torch.manual_seed(seeds.generate_state(1)[0])

    optimizer.zero_grad(set_to_none=not args.compile)  # see `compile_layers`
    totals: dict[str, Tensor] = {}
    for batch in batches:
        # Gradients add up on each rank, and are all-reduced once, in the last backward pass.
        syncs = batch is batches[-1] or ranks.world_size == 1
        with nullcontext() if syncs else ddp.no_sync():  # type: ignore[operator]
            with ranks.autocast():
                sums = ddp(batch.to(ranks.device), job.task.loss)  # {"loss": ...}, never means
            # DDP averages the ranks' gradients. Times their number, that is a sum. Divided by the
            # step's tokens, it is the gradient of the mean loss, however the tokens were spread.
            loss = sums["loss"] * ranks.world_size / max(token_count, 1)
            scaler.scale(loss).backward()
        for name, value in sums.items():
            totals[name] = totals.get(name, 0) + value.detach()
    totals = ranks.sum(totals)

    scaler.unscale_(optimizer)
    grad_norm = optimizers.clip_gradients(optimizer, args.max_grad_norm)
    if optimizers.may_step(optimizer, finite=(totals["loss"] + grad_norm).isfinite()):
        optimizer.step()
    scaler.update()
    return totals, grad_norm


def validate(job: Job, model: VLM, ranks: Ranks, logger: MetricsLogger) -> bool:
    """Score every validation set, and log the step. False if a stop came: it then stays due."""
    args, run = job.args, job.run
    scores = {}
    for name, examples in job.val_sets.items():
        collator = job.task.collator(
            examples,
            model,
            generate=args.val_metrics == "all",
            last_epoch=int(run.step < run.total_steps),  # these images come again until the end
        )
        with logger.paused(f"validating on {name}"):
            result = evaluate.score(job.task, model, collator, ranks)
        if result is None:
            return False
        scores[name] = result
    run.record_validation(scores, job.val_sets)  # sets `run.best_step`
    logger.write(scores)
    run.validation_due = False
    return True


if __name__ == "__main__":
    launch.leave(main())
