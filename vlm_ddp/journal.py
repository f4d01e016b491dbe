"""What a run tells its user: the bar, the rows of metrics, the report and the closing words."""

import json
import shlex
from pathlib import Path
from typing import Any

from tqdm import tqdm

from vlm_ddp import checkpoints, mixture, report, runs, sources, storage, upload
from vlm_ddp.console import log
from vlm_ddp.errors import EXIT_STOPPED, UserError
from vlm_ddp.index import Examples
from vlm_ddp.stopping import Stop
from vlm_ddp.trackers import Table, Trackers


class Journal:
    """Every rank has one, and only the first rank's writes."""

    def __init__(self, run: runs.Run, first: bool) -> None:
        self.run, progress = run, run.progress
        self.trackers = (
            Trackers(run.args, run.folder, progress.tracker_id, run.world_size, progress.step) if first else None
        )
        self.bar = tqdm(
            total=run.total_steps,
            initial=progress.step,
            unit="step",
            disable=not first,
            dynamic_ncols=True,
            leave=False,
        )

    def write(self, row: dict[str, Any], predictions: dict[str, Table]) -> None:
        if self.trackers:
            self.trackers.write(row, predictions)
            report.keep_predictions(self.run.folder, row["step"], predictions)
        self.bar.set_postfix_str(f"epoch {row['epoch']:.2f}, loss {row['train_loss']:.3f}" if row["step"] else "")

    def close(self) -> None:
        self.bar.close()
        if self.trackers:  # a run that has been told to stop has little time
            self.trackers.close(patience=120 if self.run.finished else 10)


def report_benchmark(folder: Path, figures_by_rank: list[dict[str, float]]) -> None:
    figures = {name: max(own[name] for own in figures_by_rank) for name in figures_by_rank[0]}
    storage.write_text(folder / "benchmark.json", json.dumps(figures, indent=1))
    log.info(", ".join(f"{name.replace('_', ' ')} {round(value, 2):,}" for name, value in figures.items()))


def conclude(run: runs.Run, val_sets: dict[str, Examples], stop: Stop | None) -> int:
    """Write the report, say what became of the run and what to do next, and return the exit status."""
    progress, rows = run.progress, runs.read_metrics(run.folder)
    report.write_for_run(run.folder, rows, val_sets)
    if progress.skipped or progress.shortened:
        log.info(
            f"In training, {progress.skipped:,} bad rows were skipped and {progress.shortened:,} prompts shortened."
        )
    if stop:
        saved = " and saved" if progress.step else ""
        log.info(f"Stopped at step {progress.step}{saved}. To resume:\n  {run.resume_command()}")
        if stop.bad_rows:
            raise UserError(f"{stop.bad_rows[0]}. Fix it, or resume with --skip-bad-rows")
        return EXIT_STOPPED
    for name in val_sets:
        before, after = (row.get(f"{name}_val_anls") for row in (rows[0], rows[-1])) if rows else (None, None)
        if before is not None and after is not None:
            log.info(f"ANLS on {name}: {before:.3f} before, {after:.3f} after.")
    last = checkpoints.newest(run.folder) or run.checkpoint
    assert last
    log.info(f"Finished. The model is in {last}, and the report in {run.folder / 'report.html'}. Next:")
    log.info(f"  {shlex.join(['python', 'evaluate.py', '--model', str(last), *what_to_evaluate(run)])}")
    if run.args.push_to_hub:
        upload.push(last, run.args.push_to_hub)
    return 0


def what_to_evaluate(run: runs.Run) -> list[str]:
    """Never the training rows."""
    args = run.args
    if args.val_dataset or not args.validation or mixture.is_mixture(args.dataset):
        return ["--image", "PAGE.png", "--question", "What is the total?"]
    words = ["--dataset", args.dataset, "--split", "validation"]
    for name in vars(sources.Options()):
        if value := getattr(args, name):
            values = (
                value if isinstance(value, list) else [",".join(map(str, value)) if name == "split_ratios" else value]
            )
            words += ["--" + name.replace("_", "-"), *map(str, values)]
    return words
