"""What a run tells its user: the bar, the rows of metrics, the report and the closing words."""

import json
import logging
import shlex
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from vlm_ddp import flags
from vlm_ddp.dataset import mixture, sources
from vlm_ddp.dataset.index import Examples
from vlm_ddp.parallel.stopping import Stop
from vlm_ddp.run import checkpoints, folder, upload
from vlm_ddp.run.trackers import Table, Trackers
from vlm_ddp.scoring import report
from vlm_ddp.util import console, scripts_folder, storage
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import EXIT_STOPPED, UserError

SCORE_LINES = 10


class Journal:
    """Every rank has one, and only the first rank's writes."""

    def __init__(self, run: folder.Run, first: bool) -> None:
        self.run, progress = run, run.progress
        self.trackers = (
            Trackers(run.args, run.folder, progress.tracker_id, run.world_size, progress.step)
            if first
            else None
        )
        self.bar = console.progress(
            delay=0, total=run.total_steps, initial=progress.step, unit="step", disable=not first
        )
        self.lines_shown = 0

    def validating(self, name: str) -> None:
        self.bar.set_postfix_str(f"validating on {name}", refresh=sys.stderr.isatty())

    def show(self, scores: dict[str, Any]) -> None:
        """However long the run, the terminal gets about a dozen of these lines. The log gets them all."""
        step, total = self.run.progress.step, self.run.total_steps
        shown = step >= total or self.lines_shown <= SCORE_LINES * step / total
        if shown:
            self.lines_shown = max(self.lines_shown, SCORE_LINES * step // total) + len(scores)
        for name, own in scores.items():
            log.log(
                logging.INFO if shown else logging.DEBUG, f"step {step}, {name}: {own.describe()}"
            )

    def write(self, row: dict[str, Any], scores: dict[str, Any]) -> None:
        """`scores` has the `evaluate.Scores` of each validation set, if this step was validated."""
        if scores:
            self.show(scores)
        if self.trackers:
            predictions = {name: own.predictions for name, own in scores.items() if own.predictions}
            self.trackers.write(row, predictions)
            report.keep_predictions(self.run.folder, row["step"], predictions)
        latest = f"epoch {row['epoch']:.2f}, loss {row['train_loss']:.3f}" if row["step"] else ""
        self.bar.set_postfix_str(latest, refresh=sys.stderr.isatty())

    def close(self) -> None:
        self.bar.close()
        if self.trackers:  # a run that has been told to stop has little time
            self.trackers.close(patience=120 if self.run.finished else 10)


def report_benchmark(folder: Path, figures_by_rank: list[dict[str, float]]) -> None:
    figures = {name: max(own[name] for own in figures_by_rank) for name in figures_by_rank[0]}
    storage.write_text(folder / "benchmark.json", json.dumps(figures, indent=1))
    log.info(
        ", ".join(
            f"{name.replace('_', ' ')} {round(value, 2):,}" for name, value in figures.items()
        )
    )


def conclude(
    run: folder.Run,
    train_set: Examples,
    val_sets: dict[str, Examples],
    stop: Stop | None,
    try_out: tuple[str, ...],
) -> int:
    """Write the report, say what became of the run and what to do next, and return the exit status."""
    progress, rows = run.progress, folder.read_metrics(run.folder)
    report.write_for_run(run.folder, rows, val_sets)
    if progress.skipped or progress.shortened:
        log.info(
            f"In training, {progress.skipped:,} bad rows were skipped and {progress.shortened:,} examples "
            "shortened by the length limit."
        )
    if stop:
        saved = " and saved" if progress.step else ""
        log.info(f"Stopped at step {progress.step}{saved}. To resume:\n  {run.resume_command()}")
        if stop.bad_rows:
            raise UserError(f"{stop.bad_rows[0]}. Fix it, or resume with --skip-bad-rows")
        return EXIT_STOPPED
    best = checkpoints.best(run.folder) or run.checkpoint
    assert best
    if rows:
        sum_up(run, rows, train_set, list(val_sets), best)
    which = "best model" if checkpoints.rivals(run.folder) else "model"
    log.info(
        f"Finished. The {which} is in {best}, and the report in {run.folder / 'report.html'}. Next:"
    )
    words = ["--model", str(best), *(held_out(run.args) or try_out)]
    log.info(f"  {scripts_folder.command('evaluate')} {shlex.join(words)}")
    if run.args.push_to_hub:
        upload.push(best, run.args.push_to_hub)
    return 0


def sum_up(
    run: folder.Run, rows: Table, train_set: Examples, val_names: list[str], best: Path
) -> None:
    progress, first, last = (
        run.progress,
        rows[0],
        checkpoints.read_state(best)["progress"]["scores"],
    )
    final = rows[-1] | {"best_checkpoint": best.name}
    final |= {
        "real_token_share": progress.real_positions / progress.positions
        if progress.positions
        else None
    }
    if len(train_set.streams) > 1 and (seen := sum(progress.by_stream)):
        pairs = list(zip(train_set.streams, progress.by_stream, strict=True))
        final["sources"] = [
            {"dataset": name, "examples": count, "share": count / seen} for name, count in pairs
        ]
        log.info(
            f"Trained on {', '.join(f'{count / seen:.1%} {Path(name).name}' for name, count in pairs)}."
        )
    storage.write_text(run.folder / "final_metrics.json", json.dumps(final, indent=1))
    for name in val_names:
        # A task's main score is its first; with no score, it is the loss.
        keys = [
            key
            for key in last
            if key in first and key.startswith(f"{name}_val_") and key != f"{name}_val_count"
        ]
        for key in sorted(keys, key=lambda key: key.endswith("loss"))[:1]:
            if first[key] is not None and last[key] is not None:
                title = report.title(key.removeprefix(f"{name}_val_"))
                log.info(
                    f"{title[0].upper()}{title[1:]} on {name}: {first[key]:.3f} before, {last[key]:.3f} after."
                )


def held_out(args: Namespace) -> list[str]:
    """The flags that name this run's validation rows, if it has such rows of its own."""
    if args.val_dataset or not args.validation or mixture.is_mixture(args.dataset):
        return []
    parser, settings = flags.evaluate_parser(), flags.settings(args)
    reading = [
        word for name in sorted(sources.FLAGS) for word in parser.words(name, settings[name], set())
    ]
    return ["--dataset", args.dataset, "--split", "validation", *reading]
