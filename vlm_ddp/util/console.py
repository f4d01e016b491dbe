"""What a command prints: our own lines, and no library noise."""

import logging
import sys
import threading
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from vlm_ddp.util import lazy, remote_code

log = logging.getLogger("vlm_ddp")


class SafeStream:
    """stdout or stderr, whose terminal or pipe may go away. A run must still be able to save."""

    def __init__(self, stream: Any, fallback: "SafeStream | None" = None) -> None:
        self.stream = stream
        self.fallback = fallback
        self.broken = stream is None  # it was closed from the start

    def write(self, text: str) -> int:
        if not self.broken:
            try:
                self.stream.write(text)
                self.stream.flush()
            except UnicodeEncodeError:  # a file name in another encoding, for one
                self.write(text.encode("ascii", "backslashreplace").decode())
            except OSError:
                self.broken = True
        if self.broken and self.fallback:
            self.fallback.write(text)
        return len(text)

    def flush(self) -> None:
        """`write` has done it."""

    def isatty(self) -> bool:
        return not self.broken and self.stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def protect_streams() -> None:
    """What stdout no longer takes, such as the command that resumes, goes to stderr."""
    if not isinstance(sys.stderr, SafeStream):
        sys.stderr = SafeStream(sys.stderr)
    if not isinstance(sys.stdout, SafeStream):
        sys.stdout = SafeStream(sys.stdout, fallback=sys.stderr)


class AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stdout)


def setup(speaks: bool = True, file: Path | None = None) -> None:
    """Once the flags are read: import the libraries, and send `log` to the terminal and to `file`.

    `speaks` is true on one rank only.
    """
    remote_code.block_hub_kernels()  # here, because every command and every rank calls this
    lazy.import_all()
    import transformers

    protect_streams()
    # tqdm's default lock is a semaphore between processes, which an exiting rank would leak.
    tqdm.set_lock(threading.RLock())
    # This hides the warning about missing weights. model_files.py raises an error for them.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*could be decompression bomb")  # we have a limit of our own
    # DDP says this of Florence-2's depthwise kernels, which are too small for it to matter.
    warnings.filterwarnings("ignore", "Grad strides do not match")

    for handler in log.handlers:
        handler.close()
    log.handlers = [AboveTheBar() if speaks else logging.NullHandler()]
    log.handlers[0].setLevel(logging.INFO)
    log.setLevel(logging.DEBUG)  # debug lines go to the file alone
    log.propagate = False
    if speaks and file:
        log.addHandler(logging.FileHandler(file, encoding="utf-8", errors="backslashreplace"))


def progress(iterable: Iterable[Any] | None = None, delay: float = 1, **options: Any) -> tqdm:
    """A bar that shows once the work has taken `delay` seconds."""
    interval = 0.1 if sys.stderr.isatty() else 60  # in a file, every update stays
    return tqdm(
        iterable, delay=delay, leave=False, dynamic_ncols=True, mininterval=interval, **options
    )


def size(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))
