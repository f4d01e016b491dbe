"""A DataLoader's workers: how they start, and how their batches and errors reach the rank.

`multiprocessing.Queue` sends from a thread that drops whatever it fails to send, and the loader
then waits for ever. It also passes tensors through /dev/shm, which in a Docker container has 64 MB:
less than a batch. So the loader gets a `Context` whose queues have no thread and no shared memory.
"""

import errno
import os
import pickle
import queue
import re
import socket
import sys
import warnings
from dataclasses import dataclass
from multiprocessing import connection, context
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import get_worker_info
from tqdm import tqdm

from vlm_ddp.parallel import handover
from vlm_ddp.util.errors import RunFailed, named

DATAGRAM_BYTES = 2048  # the most that every system takes. A longer message goes in a file
IN_A_FILE = b"file"
# The last one that `Queue.get` raised. On a GPU that ends the thread which pins memory, and the
# loader only says that the thread is gone.
last_failure: RunFailed | None = None


@dataclass
class Undelivered:
    """Arrives in place of a message that couldn't be sent."""

    cause: str


class Queue:
    """Many processes put, and one gets. A message is one datagram, so a kill can't cut it short."""

    def __init__(self) -> None:
        self.sender, self.receiver = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)

    def put(self, message: Any) -> None:
        try:
            self.send(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
        except Exception as error:
            if not get_worker_info():  # the rank itself is sending a step's indices
                raise RunFailed(f"can't send a step to a loader worker: {named(error)}") from None
            cause = why_unsent(message[-1], error)
            cause = cause[: DATAGRAM_BYTES // 5]  # a character has up to four bytes
            self.send(pickle.dumps(Undelivered(cause)))

    def send(self, content: bytes) -> None:
        if len(content) <= DATAGRAM_BYTES:
            self.sender.send(content)
            return
        with handover.nameless_file() as file:
            file.write(content)
            file.flush()
            file.seek(0)
            socket.send_fds(self.sender, [IN_A_FILE], [file.fileno()])

    def get(self, timeout: float) -> Any:
        global last_failure
        if not connection.wait([self.receiver], timeout):
            raise queue.Empty
        try:
            message = self.receive()
        except Exception as error:
            message = Undelivered(f"can't receive a batch from a loader worker: {named(error)}")
        if isinstance(message, Undelivered):
            last_failure = RunFailed(message.cause)
            raise last_failure
        return message

    def receive(self) -> Any:
        content, descriptors, _, _ = socket.recv_fds(self.receiver, DATAGRAM_BYTES, 1)
        if content != IN_A_FILE:
            return pickle.loads(content)
        if not descriptors:  # the system drops one that this process has no room for
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        with open(descriptors[0], "rb") as file:
            return pickle.load(file)

    def cancel_join_thread(self) -> None:
        """The loader calls this. There is no thread to wait for."""

    def close(self) -> None:
        self.sender.close()
        self.receiver.close()

    def __del__(self) -> None:
        self.close()


def why_unsent(result: Any, error: Exception) -> str:
    if isinstance(result, ExceptionWrapper):  # the worker's own error matters more
        return f"a loader worker failed: {cause_in(result.exc_msg)}"
    cause = f"a loader worker can't send its batch: {named(error)}"
    if isinstance(error, OSError):
        return f"{cause}. It goes through a temporary file: see TMPDIR and ulimit"
    return f"{cause}. All that a batch holds must be picklable, unless --num-workers is 0"


def cause_in(traceback: str) -> str:
    """A worker's error reaches the rank as text. Its cause stands below the last frame."""
    after_last_frame = re.split(r'^  File ".*\n(?:    .*\n)*', traceback, flags=re.MULTILINE)[-1]
    return after_last_frame.strip().partition("\n")[0]


class Event:
    """The standard one is a semaphore in /dev/shm, and hangs if a worker dies while it looks."""

    def __init__(self) -> None:
        self.queue = Queue()

    def set(self) -> None:
        self.queue.put(True)

    def is_set(self) -> bool:
        return bool(connection.wait([self.queue.receiver], timeout=0))


class ForkedWorker(context.ForkProcess):
    """A fork starts at once and shares the dataset's memory. Python's default, `forkserver`, would
    import torch again, and copy the dataset into each worker at each validation.

    Python warns of a fork beside threads, since a lock that one of them holds stays locked in the
    child. Of the locks that our threads take, a worker may need two. One is the console's, so the
    fork waits for it. The other is that of a module that is being imported, and our threads import
    only a tracker's own modules.
    """

    def start(self) -> None:
        with tqdm.get_lock(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is multi-threaded", DeprecationWarning)
            super().start()


class Context(context.BaseContext):
    """What a DataLoader makes its workers and their queues with."""

    Process: Any = ForkedWorker if sys.platform == "linux" else context.SpawnProcess
    Queue: Any = Queue
    Event: Any = Event
