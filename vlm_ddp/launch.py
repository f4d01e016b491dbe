"""Starting and ending ranks: the meeting point, the prepared job, and the real cause when one of them fails."""

import errno
import gc
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing import connection, resource_tracker
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from vlm_ddp import console, cpu, stopping, storage
from vlm_ddp.errors import EXIT_FAILED, EXIT_STOPPED, UserError, first_line

OUT_OF_MEMORY = (
    "These flags need less memory, and a run may resume with them: a smaller --batch-size, --eval-batch-size, "
    "--pack-tokens or --image-size, --activation-checkpointing, --parallel fsdp. A new run may use LoRA or --qlora."
)


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_first() -> bool:
    """True in the one process that speaks for the whole run before the ranks have met."""
    return not under_torchrun() or os.environ["RANK"] == "0"


def world_size(args: Namespace) -> int:
    if under_torchrun():
        return int(os.environ["WORLD_SIZE"])
    gpus = torch.cuda.device_count()
    if gpus and (args.nproc or 0) > gpus:
        raise UserError(f"--nproc {args.nproc} is more than the {gpus} GPUs here")
    return args.nproc or gpus or 1


def spawns(args: Namespace) -> bool:
    """One rank runs in the command's own process, where a debugger works and nothing is imported twice."""
    return world_size(args) > 1 and not under_torchrun()


@dataclass
class Place:
    """Where one process stands in the run."""

    rank: int
    world_size: int
    local_size: int  # ranks on this machine
    device: torch.device

    @property
    def backend(self) -> str:
        # Counts and flags travel as CPU tensors, so that comparing them never waits for the GPU.
        return "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"


@dataclass
class Handover:
    """The prepared job. Other processes read it from a file: through a pipe they would start one by one."""

    world_size: int
    folder: Path | None = None
    job: Any = None

    def get(self) -> Any:
        if self.job is None and self.folder:
            while not (self.folder / "job").exists():  # under torchrun, this machine's first rank is still at it
                time.sleep(0.05)
            with (self.folder / "job").open("rb") as file:
                return pickle.load(file)  # written by this run, in a folder that only its user can open
        return self.job

    def put(self, job: Any) -> None:
        assert self.folder
        with storage.drafted(self.folder / "job") as draft, draft.open("wb") as file:
            pickle.dump(job, file, pickle.HIGHEST_PROTOCOL)

    def remove(self) -> None:
        if self.folder and self.job:  # this rank prepared it under torchrun, which never removes its folder
            (self.folder / "job").unlink()


@contextmanager
def prepared(prepare: Callable[[Namespace], Any], args: Namespace) -> Iterator[Handover]:
    """Run `prepare` once on each machine, before the ranks meet, so that none of them times out waiting."""
    gc.freeze()  # the libraries' millions of objects are here to stay; collections needn't visit them
    handover = Handover(world_size(args))
    with ExitStack() as stack:
        if not under_torchrun():
            job = prepare(args)
            stack.enter_context(meeting_point())
            if spawns(args):
                handover.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vlm-ddp-")))
                handover.put(job)
                # Ranks inherit the blocked signals, so one that comes while they start waits for their handler.
                resource_tracker.ensure_running()
                signal.pthread_sigmask(signal.SIG_BLOCK, stopping.SIGNALS)
                stack.callback(signal.pthread_sigmask, signal.SIG_UNBLOCK, stopping.SIGNALS)
            else:
                handover.job = job
            del job
        elif Path(error_file := os.environ.get("TORCHELASTIC_ERROR_FILE", "")).name == "error.json":
            handover.folder = Path(error_file).parents[1]  # torchrun's own, for this machine and this attempt
            if os.environ["LOCAL_RANK"] == "0":
                handover.job = prepare(args)
                handover.put(handover.job)
        else:
            handover.job = prepare(args)
        yield handover


@contextmanager
def meeting_point() -> Iterator[None]:
    """Host the ranks' store as torchrun does, on a port that the system picks, open to this machine only."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    settings = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    settings["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
        del store


def take_place(local_rank: int, size: int) -> Place:
    rank, local_size = local_rank, size
    if under_torchrun():
        rank, local_rank = int(os.environ["RANK"]), int(os.environ.get("LOCAL_RANK", 0))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if torch.cuda.is_available():
        torch.cuda.set_device(local_rank)
        return Place(rank, size, local_size, torch.device("cuda", local_rank))
    if "OMP_NUM_THREADS" not in os.environ and local_size > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_size))
    cpu.keep_freed_memory()
    return Place(rank, size, local_size, torch.device("cpu"))


def as_rank(local_rank: int, work: Callable[[Place, Any], int], handover: Handover) -> int:
    """Run `work`. In a run of several ranks this is the rest of the process's life."""
    alone = handover.world_size == 1
    if handover.folder:  # we have a launcher, be it this command or torchrun
        stopping.follow_parent()
        gc.freeze()
    place = take_place(local_rank, handover.world_size)
    console.setup(speaks=place.rank == 0)
    failed = False
    try:
        job = handover.get()
        with stopping.on_request():
            status = work(place, job)
    except Exception as error:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the loader's handler would raise again in here
        status, message = explain(error, "" if alone else f"rank {place.rank}: ")
        if alone or under_torchrun() or not handover.folder:
            print(message, file=sys.stderr)
        else:  # before our sockets close: the other ranks' errors come later, and only say that we are gone
            storage.write_text(handover.folder / f"error-{time.monotonic_ns():020}", f"{status}{message}")
        failed = True
    handover.remove()
    if failed and not alone:
        leave(status)
    if dist.is_initialized():
        dist.destroy_process_group()
    return status if alone else leave(status)


def leave(status: int) -> NoReturn:
    """Without waiting for collectives that will never finish, or a second of library teardown."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def explain(error: Exception, who: str) -> tuple[int, str]:
    """(exit status, a message with the cause on its first line)."""
    if isinstance(error, UserError):
        return error.status, f"error: {error}"
    text = str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in text:
        return EXIT_FAILED, f"error: {who}out of memory. {OUT_OF_MEMORY}\n{first_line(error)}"
    if getattr(error, "errno", None) == errno.ENOSPC or "No space left" in text:
        return EXIT_FAILED, f"error: {who}the disk is full. Earlier checkpoints are whole: free some space and resume."
    if "gloo/transport" in text or isinstance(error, dist.DistError):
        advice = "The same command, with the run's --run-name, resumes."
        return EXIT_FAILED, f"error: {who}lost contact with the other ranks. {advice}\n{first_line(error)}"
    details = "".join(traceback.format_exception(error))
    cut_short = isinstance(error, EOFError | OSError) and getattr(error, "errno", None) != errno.EMFILE
    if cut_short and ("in rebuild_storage_fd" in details or "in _try_get_data" in details):
        # A worker hands over its tensors through a socket. If it dies just then, the loader hasn't noticed yet.
        return EXIT_FAILED, f"error: {who}a DataLoader worker died. If memory ran out, lower --num-workers."
    return EXIT_FAILED, f"error: {who}{type(error).__name__}: {first_line(error)}\n\n{details}"


def watch(context: Any, handover: Handover) -> int:
    """Wait for the spawned ranks, pass on requests to stop, and end them all if one fails."""
    assert handover.folder
    running, failed = list(context.processes), list[Any]()
    with stopping.on_request():
        while running and not failed:
            connection.wait([process.sentinel for process in running], timeout=0.1)
            statuses = {process: process.exitcode for process in running}
            failed = [process for process, status in statuses.items() if status not in (None, 0, EXIT_STOPPED)]
            running = [process for process, status in statuses.items() if status is None]
            if stopping.requested.is_set():
                stopping.requested.clear()
                for process in running:
                    process.terminate()  # SIGTERM: save and exit
    if not failed:
        return int(context.processes[0].exitcode)
    time.sleep(0.2)  # a killed rank's sockets close a moment before it can be seen to be dead
    killed = [(rank, -code) for rank, p in enumerate(context.processes) if (code := p.exitcode or 0) < 0]
    for process in context.processes:
        process.kill()
        process.join()
    reports = [report.read_text() for report in sorted(handover.folder.glob("error-*"))]
    if killed:
        rank, number = killed[0]
        hint = f" The system does that when memory runs out. {OUT_OF_MEMORY}" if number == signal.SIGKILL else ""
        reports = [f"{EXIT_FAILED}error: rank {rank} was killed by {signal.Signals(number).name}.{hint}"]
    report = reports[0] if reports else f"{EXIT_FAILED}error: a rank exited with status {failed[0].exitcode}"
    print(f"\n{report[1:]}" if sys.stderr.isatty() else report[1:], file=sys.stderr)
    return int(report[0])
