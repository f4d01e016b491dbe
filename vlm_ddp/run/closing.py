"""How a run ends: the report, the closing words and the exit status.

All ranks call one of these.
"""

import json
import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any, Protocol

from vlm_ddp import flags
from vlm_ddp.dataset import Examples, mixture, sources
from vlm_ddp.parallel import Ranks, stopping
from vlm_ddp.run import housekeeping, opening, resuming, upload
from vlm_ddp.run.folder import Run
from vlm_ddp.scoring import metrics, report
from vlm_ddp.util import checkpoint_format, scripts_folder, storage
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import UserError

# A finished run's command may differ in these, and still ask for the weights that are there. Where
# the model or the data differ in more than their place, the resume has been refused already.
NO_PART_IN_LEARNING = {
    *("model", "dataset", "image_root", "data_dir", "prompts_file", "reward", "skip_bad_rows"),
    *("nproc", "sharing", "attention", "speed_ups", "compile", "deterministic", "batch_size"),
    *("eval_batch_size", "pack_tokens", "pack_images", "num_workers", "feature_cache", "cache_gb"),
    *("parallel", "tensor_parallel", "activation_checkpointing", "timeout_minutes"),
    *("log_steps", "log_gradients", "report_to", "log_predictions", "benchmark"),
    *("run_name", "output_dir", "save_steps", "save_minutes", "keep_checkpoints"),
    *("exit_after_minutes", "push_to_hub", "public"),
}


class Task(Protocol):
    line_scores: tuple[str, ...]
    try_out: tuple[str, ...]


def stopped(run: Run, ranks: Ranks, task: Task, val_sets: dict[str, Examples]) -> int:
    if ranks.first:
        write_report(run, task, val_sets)
        saved = " and saved" if run.step else ""
        log.info(f"Stopped at step {run.step}{saved}. To resume:\n  {resuming.command(run.args)}")
    return stopping.status(ranks.gather(stopping.errors), "resume with")


def finished_already(
    run: Run, ranks: Ranks, task: Task, train_set: Examples, val_sets: dict[str, Examples]
) -> int:
    finished_before = f"has finished its {run.step} steps, so nothing ran"
    learning = flags.settings(run.args).keys() - NO_PART_IN_LEARNING
    changes = resuming.changed_flags(run.args, run.saved, run.global_batch, learning)
    if changes:
        raise UserError(
            f"this run {finished_before}, though {'; '.join(changes)}. To train with that, use "
            "another --run-name or --overwrite, or go on with more --epochs or --max-steps"
        )
    log.info(f"This run {finished_before}. More --epochs or --max-steps train it longer.")
    opening.describe_changes(
        resuming.changed_flags(run.args, run.saved, run.global_batch), run.step, run.step
    )
    if ranks.first and run.folder.exists():
        return finished(run, ranks, task, train_set, val_sets)
    return 0


def finished(
    run: Run, ranks: Ranks, task: Task, train_set: Examples, val_sets: dict[str, Examples]
) -> int:
    if not ranks.first:
        return 0
    rows = write_report(run, task, val_sets)
    best = checkpoint_format.best(run.folder) or run.checkpoint
    assert best
    if rows:
        write_final_metrics(run, rows[-1], train_set, best)
        compare(rows[0], checkpoint_format.read_state(best)["progress"], list(val_sets))
    which = "best model" if checkpoint_format.validated(run.folder) else "model"
    report_file = run.folder / "report.html"
    log.info(f"Finished. The {which} is in {best}, and the report in {report_file}. Next:")
    words = ["--model", str(best), *(held_out_flags(run.args) or task.try_out)]
    log.info(f"  {scripts_folder.command('evaluate')} {shlex.join(words)}")
    if run.args.push_to_hub:
        upload.push(best, run.args.push_to_hub)
    return 0


def write_report(run: Run, task: Task, val_sets: dict[str, Examples]) -> list[dict[str, Any]]:
    rows = housekeeping.read_metrics(run.folder)
    report.write_for_run(run.folder, rows, val_sets, task.line_scores)
    skipped, shortened = run.stats["skipped"], run.stats["shortened"]
    if skipped or shortened:
        log.info(
            f"In training, {skipped:,} bad rows were skipped and {shortened:,} examples shortened "
            "by the length limit."
        )
    if run.stats["skipped updates"]:
        log.info(
            f"{run.stats['skipped updates']:,} of {run.step:,} updates were skipped: their "
            "gradient was zero, or overflowed in fp16."
        )
    return rows


def write_final_metrics(run: Run, last: dict[str, Any], train_set: Examples, best: Path) -> None:
    positions = run.stats["positions"]
    final: dict[str, Any] = last | {"best_checkpoint": best.name}
    final["real_token_share"] = run.stats["real positions"] / positions if positions else None
    counts = run.by_source(len(train_set.streams))
    total = sum(counts)
    if len(counts) > 1 and total:
        final["sources"] = [
            {"dataset": name, "examples": count, "share": count / total}
            for name, count in zip(train_set.streams, counts, strict=True)
        ]
        shares = [f"{one['share']:.1%} {Path(one['dataset']).name}" for one in final["sources"]]
        log.info(f"Trained on {', '.join(shares)}.")
    storage.write_text(run.folder / "final_metrics.json", json.dumps(final, indent=1))


def compare(before: dict[str, Any], best: dict[str, Any], val_names: list[str]) -> None:
    """The main metric before training, and at the best checkpoint."""
    main = (best.get("validation") or "loss").partition(" on ")[0]
    for name in val_names:
        for metric in (main, main.removeprefix("held_out_")):
            key = f"{name}_val_{metric}"
            if before.get(key) is not None and key in best["scores"]:
                title = metrics.title(metric)
                values = f"{before[key]:.3f} before, {best['scores'][key]:.3f} after"
                log.info(f"{title[0].upper()}{title[1:]} on {name}: {values}.")
                break


def held_out_flags(args: Namespace) -> list[str]:
    """The flags that name this run's validation rows, if it has such rows of its own."""
    if args.val_dataset or not args.validation or mixture.is_mixture(args.dataset):
        return []
    parser, settings = flags.evaluate_parser(), flags.settings(args)
    words = ["--dataset", args.dataset, "--split", "validation"]
    for name in sorted(sources.FLAGS):
        if settings[name]:
            words += parser.words(name, settings[name], set())
    return words
