"""Stopping on request. A signal only sets a flag, which the ranks compare between steps."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

SIGNALS = (signal.SIGINT, signal.SIGTERM)
requested = threading.Event()


class Stop(Exception):
    """Raised on all ranks at the same point, so that they can still save together."""

    def __init__(self, bad_rows: list[str] | None = None) -> None:
        self.bad_rows = bad_rows or []


@contextmanager
def on_request() -> Iterator[None]:
    interrupts = 0

    def handle(number: int, _: FrameType | None) -> None:
        nonlocal interrupts
        interrupts += number == signal.SIGINT
        if interrupts > 1:  # a second Ctrl-C doesn't wait
            os._exit(128 + number)
        requested.set()

    requested.clear()
    before = [signal.signal(number, handle) for number in SIGNALS]
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    try:
        yield
    finally:
        for number, handler in zip(SIGNALS, before, strict=True):
            signal.signal(number, handler)


def follow_parent(worker: int | None = None) -> None:
    """End this process when its parent does, however that ends."""
    if worker is not None:  # a terminal or Slurm signals every process, and the rank still needs its loader
        for number in SIGNALS:
            signal.signal(number, signal.SIG_IGN)
    parent, launcher = multiprocessing.parent_process(), os.getppid()

    def wait() -> None:
        if parent:
            parent.join()
        while not parent and os.getppid() == launcher:  # torchrun
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
