"""The folder that `evaluate.py` writes to. Nothing in it is ever overwritten."""

import datetime
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vlm_ddp.util import storage
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import UserError


def folder(output: str | None) -> Path:
    """Checked before the work. A run's own folder has a report already, so results go below it."""
    path = Path(output or "evaluation")
    if (path / "starts.jsonl").exists():
        path = path / "evaluation"
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UserError(f"can't write to --output {path}: {error.strerror}") from None
    return path


@contextmanager
def writing(output: Path) -> Iterator[Path]:
    """Yield a place to write files. They then move into `output`, and their namesakes aside."""
    draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=output))
    try:
        yield draft
        names = sorted(file.name for file in draft.iterdir())
        taken = [name for name in names if (output / name).exists()]
        if taken:
            aside = output / f"earlier-{datetime.datetime.now():%Y%m%d-%H%M%S-%f}"
            aside.mkdir()
            for name in taken:
                (output / name).rename(aside / name)
            log.info(f"Moved the earlier {', '.join(taken)} to {aside}.")
        for name in names:
            (draft / name).rename(output / name)
    finally:
        storage.discard(draft)
