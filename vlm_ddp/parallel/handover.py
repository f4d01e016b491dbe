"""How a prepared job gets to the other ranks of its machine.

A job holds text of the dataset. It never lies in a named file, so no kill can leave it behind.
"""

import mmap
import os
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import reduction
from pathlib import Path
from typing import Any, BinaryIO

from vlm_ddp.util.errors import RunFailed, named


@dataclass
class JobFile:
    """For ranks that we spawn. Given the job as an argument, they would start one by one."""

    descriptor: int

    def __reduce__(self) -> tuple[Any, ...]:
        """Sent to another process, this becomes the job."""
        return read_job, (reduction.DupFd(self.descriptor),)


def read_job(duplicate: Any) -> Any:
    # Mapped, not read: all ranks share one position in the file.
    with (
        open(duplicate.detach(), "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return pickle.loads(content)


def nameless_file() -> BinaryIO:
    """In memory, if this build of Python can do that. conda's can't."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("vlm-ddp"), "w+b")
    return tempfile.TemporaryFile()


@contextmanager
def stand_in_for(job: Any) -> Iterator[Any]:
    with nameless_file() as file:
        try:
            pickle.dump(job, file, pickle.HIGHEST_PROTOCOL)
            file.flush()
        except Exception as error:
            raise RunFailed(f"can't send the task to the ranks: {named(error)}") from None
        del job
        yield JobFile(file.fileno())


def torchrun_folder() -> Path | None:
    """torchrun's own folder for this machine and this attempt, which only its user can open."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    return error_file.parents[1] if error_file.name == "error.json" else None


def pipe_to(local_rank: int, folder: Path) -> Path:
    """torchrun's ranks share no open file, so each gets a named pipe. Either end may make it."""
    pipe = folder / f"job-{local_rank}"
    with suppress(FileExistsError):
        os.mkfifo(pipe, 0o600)
    return pipe


def send(job: Any, folder: Path, local_size: int) -> None:
    if local_size == 1:
        return
    content = pickle.dumps(job, pickle.HIGHEST_PROTOCOL)
    for local_rank in range(1, local_size):
        pipe_to(local_rank, folder).write_bytes(content)


def receive(folder: Path, local_rank: int) -> Any:
    """Waits for as long as this machine's first rank prepares."""
    pipe = pipe_to(local_rank, folder)
    content = pipe.read_bytes()
    pipe.unlink()
    return pickle.loads(content)
