"""A run's name, and the lock that keeps a second run out of its folder."""

import random
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import friendlywords
from filelock import FileLock, Timeout

from vlm_ddp.parallel import launch
from vlm_ddp.run import resuming
from vlm_ddp.util.errors import UserError


@contextmanager
def lock(args: Namespace) -> Iterator[None]:
    """Name the run, and hold its lock. The system frees that however the process ends."""
    if not launch.is_first():
        yield
        return
    if not args.run_name:
        rng = random.SystemRandom()  # a seeded generator would repeat the name
        while not args.run_name or resuming.folder_of(args).exists():
            args.run_name = friendlywords.generate(2, separator="_", rng=rng)
    file_lock = FileLock(Path(args.output_dir, f".{args.run_name}.lock"))
    try:
        file_lock.acquire(timeout=2)
    except Timeout:
        raise UserError(
            f"another run is using {resuming.folder_of(args)}; wait for it, or choose another "
            "--run-name"
        ) from None
    except OSError as error:
        message = f"can't write to --output-dir {args.output_dir}: {error.strerror}"
        raise UserError(message) from None
    try:
        yield
    finally:
        file_lock.release()
