"""What `evaluate.py` keeps while it works: a journal, and a sheet with the answers so far."""

import json
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from vlm_ddp import flags
from vlm_ddp.dataset import Examples
from vlm_ddp.dataset.index import checksum
from vlm_ddp.nets import ModelFiles, edits
from vlm_ddp.nets.loading.downloads import digest, weight_files
from vlm_ddp.parallel import Ranks
from vlm_ddp.scoring import results
from vlm_ddp.scoring.journal import Journal, Scored
from vlm_ddp.scoring.scores import Scores
from vlm_ddp.util import storage
from vlm_ddp.util.console import log

SHEET_SECONDS = 30.0  # between two sheets, or longer if writing would take over a twentieth of it
# These choose the examples or the pace. With any other flag changed, no answer is kept.
KEEP_THE_ANSWERS = {
    *("dataset", "image", "split", "limit", "max_rows", "skip_bad_rows", "output", "model"),
    *("min_confidence", "nproc", "num_workers", "timeout_minutes", "feature_cache", "cache_gb"),
    *("eval_batch_size", "pack_tokens", "pack_images"),
}


def journal_folder(output: Path, weights: ModelFiles, args: Namespace) -> Path:
    files = [file for part in weights.with_base() for file in weight_files(part.folder)]
    versions = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    settings = {k: v for k, v in flags.settings(args).items() if k not in KEEP_THE_ANSWERS}
    key = repr((versions, weights.info, settings, edits.code_checksum()))
    return output / f".unfinished-{checksum(key):016x}"


class Unfinished:
    """All ranks make one. `write_sheet` is None if there is no sheet."""

    def __init__(
        self,
        folder: Path,
        examples: Examples,
        ranks: Ranks,
        write_sheet: Callable[[Path, Scores], list[str]] | None,
    ) -> None:
        self.output = folder.parent
        self.journal = Journal(folder, examples, ranks.rank)
        self.write_sheet = write_sheet if ranks.first else None
        self.next_sheet = time.monotonic() + SHEET_SECONDS
        self.faults: dict[str, str] = {}
        # The first rank's reading holds for all, since they may not see the same disk.
        self.earlier, *_ = ranks.gather(self.journal.read() if ranks.first else [])
        if self.earlier:
            count = sum(len(scored.indices) for scored in self.earlier)
            log.info(f"Going on: {count:,} of {len(examples):,} answers are there already.")

    def add(self, scored: Scored) -> None:
        self.journal.add(scored)
        self.faults |= scored.faults
        if time.monotonic() > self.next_sheet:  # so that a kill, too, leaves a sheet
            start = time.monotonic()
            self.update_sheet()
            self.next_sheet = time.monotonic() + max(SHEET_SECONDS, 20 * (time.monotonic() - start))

    def update_sheet(self) -> list[str]:
        """Returns the names of its files."""
        if not self.write_sheet:
            return []
        lines = [line for scored in self.journal.read() for line in scored.lines]
        if not lines:
            return []
        lines.sort(key=lambda line: line["index"])
        scores = Scores({}, "", True, lines, Counter(), self.journal.examples, self.faults)
        with results.writing(self.output, self.own_files()) as draft:
            names = self.write_sheet(draft, scores)
            ours = self.written() + [digest([file]) for file in draft.iterdir()]
            storage.write_text(self.journal.folder / "written.json", json.dumps(ours[-100:]))
        return names

    def written(self) -> list[str]:
        file = self.journal.folder / "written.json"
        return json.loads(file.read_text()) if file.exists() else []

    def own_files(self) -> set[str]:
        """The unfinished sheets that may be replaced. One that a person has corrected may not."""
        ours = self.written()
        sheets = self.output.glob("answers.*") if ours else []
        return {file.name for file in sheets if digest([file]) in ours}

    def say_stopped(self) -> None:
        count = sum(len(scored.indices) for scored in self.journal.read())
        names = self.update_sheet()
        place = f" They are in {self.output / names[-1]}." if names else ""
        log.info(
            f"Stopped after {count:,} of {len(self.journal.examples):,} answers.{place} "
            "The same command does the rest."
        )
