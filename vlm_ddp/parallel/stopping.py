"""Stopping on request. A signal only sets a flag, which the ranks compare between steps."""

import multiprocessing
import os
import select
import signal
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from vlm_ddp.util.errors import EXIT_STOPPED, UserError

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
requested = threading.Event()
errors: list[str] = []  # the bad rows behind a request, if that is what it came from


def request(error: str) -> None:
    errors.append(error)
    requested.set()


def status(errors_by_rank: list[list[str]], verb: str) -> int:
    """The exit status of a command that has stopped."""
    for errors_of_rank in errors_by_rank:
        if errors_of_rank:
            raise UserError(f"{errors_of_rank[0]}. Fix it, or {verb} --skip-bad-rows")
    return EXIT_STOPPED


@contextmanager
def on_request() -> Iterator[None]:
    """In this block, a signal or a closed pipe sets `requested`."""
    interrupts = 0

    def handle(number: int, _: FrameType | None) -> None:
        nonlocal interrupts
        interrupts += number == signal.SIGINT
        if interrupts > 1:  # a second Ctrl-C doesn't wait
            os._exit(128 + number)
        requested.set()

    requested.clear()
    errors.clear()
    done = threading.Event()
    numbers = list(SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        numbers.remove(signal.SIGHUP)  # nohup: the run outlives its terminal, and a `tee` in it
    else:
        threading.Thread(target=watch_output, args=(done,), daemon=True).start()
    before = {number: signal.signal(number, handle) for number in numbers}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    try:
        yield
    finally:
        done.set()
        for number, handler in before.items():
            signal.signal(number, handler)


def watch_output(done: threading.Event) -> None:
    """Request a stop when the reader of our output goes, as `head` does. A write would notice that
    too, but the next one may be hours away."""
    pipes = select.poll()
    for descriptor in (1, 2):
        with suppress(OSError):  # it was closed from the start
            mode = os.fstat(descriptor).st_mode
            if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
                pipes.register(descriptor, select.POLLERR | select.POLLHUP)
    while not done.wait(0.2):
        if pipes.poll(0):
            requested.set()
            return


def follow_parent(worker: int | None = None) -> None:
    """End this process when its parent does, however that ends."""
    # A terminal or Slurm signals every process, and the rank still needs its loader.
    if worker is not None:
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
