"""Starting and ending ranks: the meeting point, the prepared job, and the watch over them."""

import gc
import json
import os
import signal
import socket
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import connection, resource_tracker
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from vlm_ddp.nets import cpu
from vlm_ddp.parallel import handover, machine, stopping
from vlm_ddp.parallel.failures import explain, explain_kill
from vlm_ddp.util import console
from vlm_ddp.util.errors import EXIT_FAILED, EXIT_STOPPED, UserError

FIRST_FAILURE = "vlm-ddp/first failure"  # a key in the store of the ranks that we spawn


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_first() -> bool:
    """True in the one process that speaks for the whole run before the ranks have met."""
    return not under_torchrun() or os.environ["RANK"] == "0"


def world_size(args: Namespace) -> int:
    gpus = machine.usable_gpus()
    if under_torchrun():
        local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if gpus and local > gpus:
            raise UserError(f"--nproc-per-node {local} is more than the {gpus} GPUs here")
        return int(os.environ["WORLD_SIZE"])
    if gpus and (args.nproc or 0) > gpus:
        raise UserError(f"--nproc {args.nproc} is more than the {gpus} GPUs here")
    return args.nproc or gpus or 1


def ranks_here(size: int) -> int:
    """How many of the run's ranks are on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", size)) if under_torchrun() else size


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
    """The prepared job: in a file for ranks that we spawn, and otherwise the job itself."""

    world_size: int
    job: Any = None
    file: handover.NamelessFile | None = None


@contextmanager
def prepared(prepare: Callable[[Namespace], Any], args: Namespace) -> Iterator[Handover]:
    """Run `prepare` once on each machine, before the ranks meet, so that none times out waiting."""
    gc.freeze()  # the libraries' millions of objects stay, so collections needn't visit them
    size = world_size(args)
    machine.check_slurm_cores(ranks_here(size))
    if under_torchrun():
        yield Handover(size, job=prepare_under_torchrun(prepare, args, ranks_here(size)))
        return
    job = prepare(args)
    with meeting_point(), ExitStack() as stack:
        if not spawns(args):
            yield Handover(size, job=job)
            return
        file = stack.enter_context(handover.nameless_file(job))
        del job
        # Ranks inherit the blocked signals, so one that comes early waits for their handler.
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, stopping.SIGNALS)
        stack.callback(signal.pthread_sigmask, signal.SIG_UNBLOCK, stopping.SIGNALS)
        yield Handover(size, file=file)


def prepare_under_torchrun(
    prepare: Callable[[Namespace], Any], args: Namespace, local_size: int
) -> Any:
    folder = handover.torchrun_folder()
    if not folder:  # another launcher has set RANK and WORLD_SIZE
        return prepare(args)
    stopping.follow_parent()
    local_rank = int(os.environ["LOCAL_RANK"])
    if local_rank > 0:
        return handover.receive(folder, local_rank)
    job = prepare(args)
    handover.send(job, folder, local_size)
    return job


@contextmanager
def meeting_point() -> Iterator[dist.Store]:
    """Host the ranks' store as torchrun does, on a port that the system picks, open to this machine only."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    settings = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    settings["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield store
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def join_meeting_point() -> dist.Store:
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)


def take_place(local_rank: int, size: int) -> Place:
    rank, local_size = local_rank, ranks_here(size)
    if under_torchrun():
        rank, local_rank = int(os.environ["RANK"]), int(os.environ.get("LOCAL_RANK", 0))
    if local_size < size:
        machine.choose_gloo_interface(os.environ.get("MASTER_ADDR", ""))
    if torch.cuda.is_available():
        return Place(rank, size, local_size, machine.take_gpu(local_rank))
    if "OMP_NUM_THREADS" not in os.environ and local_size > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_size))
    cpu.keep_freed_memory()
    return Place(rank, size, local_size, torch.device("cpu"))


def as_rank(local_rank: int, work: Callable[[Place, Any], int], given: Handover) -> int:
    """Run `work`. In a run of several ranks this is the rest of the process's life."""
    alone = given.world_size == 1
    rank = int(os.environ["RANK"]) if under_torchrun() else local_rank
    if given.file:
        stopping.follow_parent()
        gc.freeze()
    console.setup(speaks=rank == 0)
    with stopping.on_request():  # to the end, or a late signal would kill a rank that has saved
        try:
            place = take_place(local_rank, given.world_size)
            status = work(place, given.file.take() if given.file else given.job)
        except Exception as error:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or the loader's handler raises again
            status, message = explain(error, "" if alone else f"rank {rank}: ")
            if given.file:
                # The first report stays. Those of the other ranks only say that this one is gone.
                join_meeting_point().compare_set(FIRST_FAILURE, "", json.dumps([status, message]))
            else:
                print(message, file=sys.stderr)
            if not alone:
                leave(status)
        if dist.is_initialized():
            dist.destroy_process_group()
        if not alone:
            leave(status)
    return status


def leave(status: int) -> NoReturn:
    """Without waiting for collectives that will never finish, or a second of library teardown."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


def watch(context: Any, _: Handover) -> int:
    """Wait for the spawned ranks, pass on requests to stop, and end them all if one fails."""
    running, failed = list(context.processes), list[Any]()
    with stopping.on_request():
        while running and not failed:
            connection.wait([process.sentinel for process in running], timeout=0.1)
            statuses = {process: process.exitcode for process in running}
            failed = [
                process
                for process, status in statuses.items()
                if status not in (None, 0, EXIT_STOPPED)
            ]
            running = [process for process, status in statuses.items() if status is None]
            if stopping.requested.is_set():
                stopping.requested.clear()
                for process in running:
                    process.terminate()  # SIGTERM: save and exit
    if not failed:
        return int(context.processes[0].exitcode)
    status, message = end_after_failure(context.processes, failed[0].exitcode)
    print(f"\n{message}" if sys.stderr.isatty() else message, file=sys.stderr)
    return status


def end_after_failure(processes: list[Any], exit_code: int) -> tuple[int, str]:
    """End all ranks. Returns the exit status, and the message of the failure that came first."""
    time.sleep(0.2)  # a killed rank's sockets close a moment before it can be seen to be dead
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
        process.join()
    for rank, code in enumerate(codes):
        if code is not None and code < 0:
            return explain_kill(rank, -code)
    store = join_meeting_point()
    if not store.check([FIRST_FAILURE]):
        return EXIT_FAILED, f"error: a rank exited with status {exit_code}"
    status, message = json.loads(store.get(FIRST_FAILURE))
    return status, message
