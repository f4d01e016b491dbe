"""Fine-tune a vision-language model on one GPU or many.

    python train_ddp.py --dataset docvqa --use-lora                     # every GPU of this machine
    python train_ddp.py --dataset demo --model HuggingFaceTB/SmolVLM-256M-Instruct --use-lora --image-size 512
    torchrun --nnodes 2 --nproc-per-node 8 --rdzv-endpoint HOST:29500 --rdzv-backend c10d train_ddp.py --dataset docvqa

The same command with the same --run-name resumes.
"""
# This file reads in the order that it runs: `main` prepares the job and starts the ranks, and each rank runs `train`.

import json
import os
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.nn.parallel import DistributedDataParallel as DDP
from tqdm import tqdm

import data
import evaluate
import models
from vlm_ddp import check, checkpoints, console, flags, launch, memory, optimizing, preview, report, runs
from vlm_ddp import sharding, splits, stopping, storage, trainable, upload, weights
from vlm_ddp.batch import Batch
from vlm_ddp.console import log
from vlm_ddp.errors import EXIT_STOPPED, UserError, one_line_errors
from vlm_ddp.index import Examples
from vlm_ddp.progress import Losses, Meter
from vlm_ddp.prompts import Prompter
from vlm_ddp.ranks import Ranks
from vlm_ddp.trackers import Trackers


def main(argv: Sequence[str] | None = None) -> int:
    with one_line_errors():
        args = flags.parse_train(argv, __doc__)
        console.setup(speaks=launch.is_first())
        if args.preview:
            prompter, train_set, val_sets = load_data(args, args.model)[1:]
            preview.write(
                Path(args.preview),
                {"training": train_set} | {f"validation: {n}": s for n, s in val_sets.items()},
                prompter,
            )
            return 0
        with runs.claimed(args), launch.prepared(prepare, args) as job:
            if not launch.spawns(args):  # one rank, or torchrun has started them
                return launch.as_rank(0, train, job)
            ranks = mp.spawn(launch.as_rank, args=(train, job), nprocs=job.world_size, join=False)
            return launch.watch(ranks, job)


@dataclass
class Job:
    """What every rank is handed."""

    run: runs.Run
    stored: weights.Stored  # the weights to start from
    info: dict[str, Any]  # what checkpoints remember of the model and its prompt
    prompter: Prompter
    train_set: Examples
    val_sets: dict[str, Examples]
    deadline: float


def load_data(args: Namespace, model: str) -> tuple[weights.Stored, Prompter, Examples, dict[str, Examples]]:
    """Index and check the data. This needs the model's processor, but not its weights."""
    train_set, val_sets = data.load(args)
    stored = weights.locate(model)
    prompter = models.load_prompter(stored, args)
    train_set = data.within_image_limit(train_set, prompter)
    val_sets = {
        name: splits.subset(data.within_image_limit(examples, prompter), args.max_val_item_count)
        for name, examples in val_sets.items()
    }
    check.check([train_set, *val_sets.values()], prompter, args.skip_bad_rows)
    check.check_sets(args.dataset, train_set, val_sets)
    return stored, prompter, train_set, val_sets


def prepare(args: Namespace) -> Job:
    """Once per machine, before the ranks meet: all that may take long, and all that may be refused."""
    deadline = time.time() + 60 * args.exit_after_minutes if args.exit_after_minutes is not None else float("inf")
    checkpoint = runs.checkpoint_to_resume(args)
    known = runs.known_model(args, checkpoint)  # a full fine-tune resumes without its base model
    base, prompter, train_set, val_sets = load_data(args, str(checkpoint) if known else args.model)
    sharding.check(prompter.config, launch.world_size(args), args.tensor_parallel)
    if args.push_to_hub and launch.is_first():
        args.push_to_hub = upload.check_access(args.push_to_hub, args.public)
    base.download()
    identity = {
        "model": known or f"weights {base.fingerprint()}",
        "dataset": f"{len(train_set):,} questions with checksum {train_set.fingerprint()}",
    }
    run = runs.Run.plan(args, checkpoint, identity, train_set.epoch_size)
    stored = base
    if checkpoint:
        stored = weights.Stored(str(checkpoint), checkpoint, base.root if args.use_lora else None)
    return Job(run, stored, runs.model_info(args, base, prompter), prompter, train_set, val_sets, deadline)


def train(place: launch.Place, job: Job) -> int:
    """The life of one rank. Every rank runs every line, unless it says `ranks.first`."""
    run, args = job.run, job.run.args
    timeout = timedelta(minutes=args.timeout_minutes)
    dist.init_process_group(place.backend, rank=place.rank, world_size=place.world_size, timeout=timeout)
    ranks = Ranks(place, args)
    if run.finished:
        log.info(
            f"{run.folder} has finished its {run.progress.step} steps. More --epochs or --max-steps train it longer."
        )
        if ranks.first and args.push_to_hub and run.checkpoint:
            upload.push(run.checkpoint, args.push_to_hub)
        return 0
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = args.precision != "fp32"
    if args.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)

    # The model. All ranks seed alike, so they draw the same adapters.
    torch.manual_seed(args.seed)
    model = models.load_for_training(job.stored, args, ranks.dtype, place.device)
    trains = trainable.summary(model.net, model.parts)
    if args.activation_checkpointing:
        memory.checkpoint_activations(model)
    if args.compile:
        for layer in memory.layers(model):
            layer.compile(dynamic=True)
    if ranks.sharded:
        parallel = sharding.shard(model, ranks, across_data=args.parallel == "fsdp")
    else:
        parallel = DDP(
            model.place(place.device),
            gradient_as_bucket_view=True,
            forward_sync_buffers=False,  # they never change, and ranks may run unequal numbers of passes
            init_sync=False,  # every rank has loaded the same weights
            # This stops DDP from regrouping its buckets after the first step. Among three or more ranks that changes
            # the order of additions, and a resumed run would no longer match an unbroken one bit for bit.
            find_unused_parameters=place.world_size > 2,
        )
    if args.feature_cache:
        model.use_cache(job.prompter, args.cache_gb, place.local_size)

    run.start()
    console.setup(speaks=ranks.first, file=run.folder / "train.log")
    progress, total_steps = run.progress, run.total_steps

    # The optimizer. The schedule is a function of the step, so it has no state to restore.
    groups = optimizing.parameter_groups(model, args)
    adamw = {"lr": args.lr, "betas": tuple(args.betas), "eps": optimizing.EPSILON, "fused": True}
    optimizer: torch.optim.Optimizer
    if args.parallel == "zero":
        optimizer = optimizing.zero_optimizer(groups, adamw)
    else:
        optimizer = torch.optim.AdamW(groups, **adamw)
    first_step = progress.step
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: optimizing.lr_factor(first_step + n, total_steps, args)
    )
    scaler = torch.amp.GradScaler(place.device.type, enabled=ranks.dtype == torch.float16)
    if run.checkpoint:
        checkpoints.restore_optimizer(model, optimizer, run.checkpoint)
        if progress.scaler:
            scaler.load_state_dict(progress.scaler)
    parameters = [parameter for group in groups for parameter in group["params"]]

    # The data. GroupedSampler is our DistributedSampler: it yields this rank's share of each global batch.
    sampler = data.GroupedSampler(
        job.train_set,
        progress.global_batch,
        args.batch_size,
        ranks.data_ranks,
        ranks.data_rank,
        args.seed,
        args.questions_per_image,
    )
    needs_image = bool(model.trained & {"vision", "projector"})
    collator = data.Collator(job.train_set, job.prompter, args, args.batch_size, model.cache, needs_image)
    loader = data.make_loader(collator, sampler, place.device)

    def train_step(batches: list[Batch], answer_tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        """One update. Returns the loss summed over all ranks, and the gradient norm."""
        # Dropout depends on the seed, the step and the rank alone, so a resume has no random state to restore.
        torch.manual_seed(np.random.SeedSequence([args.seed, progress.step, ranks.data_rank]).generate_state(1)[0])
        optimizer.zero_grad()
        summed_loss = torch.zeros((), device=place.device)
        for n, batch in enumerate(batches, 1):
            # Gradients add up on each rank, and are exchanged once, in the last backward pass.
            with (
                nullcontext()
                if n == len(batches)
                else sharding.no_sync(parallel)
                if ranks.sharded
                else parallel.no_sync()
            ):
                with ranks.autocast():
                    loss = parallel(batch.to(place.device))
                # The ranks' gradients get averaged. Times their number that is a sum, and over the answer tokens
                # of the whole step it is the gradient of the mean loss, however the tokens were divided.
                scaler.scale(loss * ranks.data_ranks / max(answer_tokens, 1)).backward()
            summed_loss += loss.detach()
        dist.all_reduce(summed_loss)
        scaler.unscale_(optimizer)
        norm = optimizing.clip_gradients(parameters, args.max_grad_norm)
        optimizing.skip_unless_finite(optimizer, summed_loss + norm)
        optimizer.step()
        scaler.update()
        scheduler.step()
        return summed_loss / ranks.tensor_parallel, norm

    def validate() -> dict[str, list[dict[str, Any]]]:
        """Fills in `progress.scores`, and returns each set's predictions."""
        tables = {}
        for name, examples in job.val_sets.items():
            bar.set_postfix_str(f"validating on {name}")
            generate = args.val_metrics == "all"
            scoring = data.Collator(
                examples, job.prompter, args, args.eval_batch_size, model.cache, needs_image, generate=generate
            )
            scores = evaluate.score(model, scoring, ranks, again=progress.step < total_steps)
            progress.scores |= {f"{name}_val_{key}": value for key, value in scores.metrics().items()}
            log.info(f"step {progress.step}, {name}: {scores.describe()}")
            if generate:
                tables[name] = scores.predictions
        return tables

    def save() -> Path:
        nonlocal last_saved
        progress.scaler = scaler.state_dict()
        folder = checkpoints.save(run.folder, progress, model, optimizer, job.prompter.processor, job.info, run.state())
        if ranks.first:
            checkpoints.prune(run.folder, args.keep_checkpoints, full_model=not args.use_lora)
        last_saved = time.time()
        return folder

    def finish_row(row: dict[str, Any], save_now: bool = False) -> None:
        """Validate, log and save. A stop in the middle saves the unwritten row, and the resume starts here."""
        nonlocal tables
        progress.row = row
        milestone = progress.ends_epoch or progress.step >= total_steps
        validated = validate() if milestone or progress.step % args.eval_steps == 0 else {}
        if trackers:
            trackers.write(row | progress.scores, validated)
            report.keep_predictions(run.folder, progress.step, validated)
        progress.row, tables = None, validated or tables
        if milestone or save_now:
            save()

    log.info(f"Run {args.run_name}: {args.model} on {place.world_size} x {place.device.type}, {str(ranks.dtype)[6:]}")
    log.info(f"Training {trains} parameters")
    log.info(f"on {job.train_set.describe()}, in {total_steps:,} steps of {progress.global_batch}.")
    run.announce()
    trackers = Trackers(args, run.folder, progress.tracker_id, place.world_size, first_step) if ranks.first else None
    bar = tqdm(
        total=total_steps, initial=first_step, unit="step", disable=not ranks.first, dynamic_ncols=True, leave=False
    )
    losses, meter, last_saved = Losses(progress, scaler.is_enabled()), Meter(), time.time()
    tables: dict[str, list[dict[str, Any]]] = {}
    stop = None
    try:
        if progress.row is not None:  # step 0, or a step whose validation was interrupted
            with meter.paused():
                finish_row(progress.row)
        while progress.step < total_steps:
            sampler.set_epoch(progress.epoch, progress.offset, steps_left=total_steps - progress.step)
            for share in meter.timed(loader):
                now = time.time()
                totals = ranks.agree(share, stop=now > job.deadline, save=now > last_saved + 60 * args.save_minutes)
                lr = args.lr * optimizing.lr_factor(progress.step, total_steps, args)
                summed_loss, norm = train_step(collator.padded(share, totals.passes), totals.answer_tokens)
                progress.advance(sampler.epoch_size, totals)
                losses.add(summed_loss, norm, totals.answer_tokens)
                meter.add(totals)
                bar.update()

                step = progress.step
                save_now = totals.save or step % (args.save_steps or total_steps) == 0
                if (
                    progress.ends_epoch
                    or step == total_steps
                    or step % args.log_steps == 0
                    or step % args.eval_steps == 0
                ):
                    row = {"step": step, **losses.read(), "lr": lr, "samples_per_second": meter.recent_rate()}
                    row |= progress.metrics(sampler.epoch_size)
                    if args.log_gradients:
                        row |= optimizing.gradient_statistics(parameters)
                    with meter.paused():
                        finish_row(row, save_now)
                    bar.set_postfix_str(f"epoch {row['epoch']:.2f}, loss {row['train_loss']:.3f}")
                elif save_now:
                    losses.read()
                    with meter.paused():
                        save()
    except stopping.Stop as request:  # all ranks get here at the same step
        stop = request
        losses.read()
        if progress.step:
            save()
    finally:
        bar.close()
        figures = meter.summary()
        if model.cache:
            model.cache.wait()
        if trackers:
            trackers.close(patience=120 if progress.step >= total_steps else 10)

    sizes = ranks.gather(
        optimizing.gigabytes_held(model, optimizer) | {"peak_memory_gb": memory.peak_bytes(place.device) / 1e9}
    )
    figures |= {name: max(size[name] for size in sizes) for name in sizes[0]}
    if not ranks.first:
        return EXIT_STOPPED if stop else 0
    report.write_for_run(run.folder, runs.read_metrics(run.folder), job.val_sets, tables)
    if progress.skipped or progress.shortened:
        log.info(
            f"In training, {progress.skipped:,} bad rows were skipped and {progress.shortened:,} prompts shortened."
        )
    if args.benchmark:
        storage.write_text(run.folder / "benchmark.json", json.dumps(figures, indent=1))
        log.info(", ".join(f"{name.replace('_', ' ')} {value:,.2f}" for name, value in figures.items()))
    if stop:
        log.info(
            f"Stopped at step {progress.step}{' and saved' * bool(progress.step)}. To resume:\n  {run.resume_command()}"
        )
        if stop.bad_rows:
            raise UserError(f"{stop.bad_rows[0]}. Fix it, or resume with --skip-bad-rows")
        return EXIT_STOPPED
    last = checkpoints.newest(run.folder)
    log.info(f"Finished. The model is in {last}, and the report in {run.folder / 'report.html'}. Next:")
    log.info(f"  python evaluate.py --model {last} --dataset {args.dataset}")
    if args.push_to_hub and last:
        upload.push(last, args.push_to_hub)
    return 0


if __name__ == "__main__":
    launch.leave(main())
