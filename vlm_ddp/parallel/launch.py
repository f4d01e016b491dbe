"""Starting and ending ranks: the meeting point, the prepared job, and the watch over them."""

import functools
import json
import os
import signal
import socket
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import connection, resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from vlm_ddp.util.lazy import __lazy_modules__  # so that --help needn't wait for torch

import torch.distributed as dist
from torch.multiprocessing import ProcessContext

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


def world_size(nproc: int | None) -> int:
    gpus = machine.usable_gpus()
    if under_torchrun():
        local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if gpus and local > gpus:
            raise UserError(f"--nproc-per-node {local} is more than the {gpus} GPUs here")
        return int(os.environ["WORLD_SIZE"])
    if gpus and nproc and nproc > gpus:
        raise UserError(f"--nproc {nproc} is more than the {gpus} GPUs here")
    return nproc or gpus or 1


def ranks_here(size: int) -> int:
    """How many of the run's ranks are on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", size)) if under_torchrun() else size


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0)) if under_torchrun() else 0


def global_rank(local_rank: int) -> int:
    return int(os.environ["RANK"]) if under_torchrun() else local_rank


@contextmanager
def once_per_machine[Job](prepare: Callable[[Namespace], Job], args: Namespace) -> Iterator[Job]:
    """Yields what `prepare` makes, and sets MASTER_ADDR and MASTER_PORT, where the ranks meet.

    For ranks that have yet to be spawned it yields a stand-in, which becomes the job in each.
    """
    size = world_size(args.nproc)
    machine.check_slurm_cores(ranks_here(size))
    if under_torchrun():
        yield prepare_under_torchrun(prepare, args, ranks_here(size))
        return
    job = prepare(args)
    with meeting_point():
        if size == 1:
            yield job
            return
        with handover.stand_in_for(job) as stand_in:
            del job
            # Ranks inherit blocked signals, so one that comes early waits for their handler.
            resource_tracker.ensure_running()
            signal.pthread_sigmask(signal.SIG_BLOCK, stopping.SIGNALS)
            try:
                yield stand_in
            finally:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, stopping.SIGNALS)


def prepare_under_torchrun(
    prepare: Callable[[Namespace], Any], args: Namespace, local_size: int
) -> Any:
    folder = handover.torchrun_folder()
    if not folder:  # another launcher has set RANK and WORLD_SIZE
        return prepare(args)
    stopping.follow_parent()
    if local_rank() > 0:
        return handover.receive(folder, local_rank())
    job = prepare(args)
    handover.send(job, folder, local_size)
    return job


@contextmanager
def meeting_point() -> Iterator[dist.Store]:
    """Host the ranks' store as torchrun does, on a free port that only this machine can reach."""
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


def rank_process[Job](work: Callable[[int, int, Job], int]) -> Callable[[int, int, Job], int]:
    """For a function of (local rank, world size, job) that returns an exit status.

    While it runs, a signal only asks for a stop, and an error is explained in one message. Among
    several ranks, the process ends with it.
    """

    @functools.wraps(work)
    def run(local_rank: int, world_size: int, job: Job) -> int:
        rank, alone = global_rank(local_rank), world_size == 1
        spawned = not alone and not under_torchrun()
        if spawned:
            stopping.follow_parent()
        console.setup(speaks=rank == 0)
        if ranks_here(world_size) < world_size:
            machine.choose_gloo_interface(os.environ.get("MASTER_ADDR", ""))
        with stopping.on_request():  # to the very end, or a late signal would kill a saved rank
            try:
                status = work(local_rank, world_size, job)
            except Exception as error:
                status = report_failure(error, "" if alone else f"rank {rank}: ", spawned)
                if not alone:
                    leave(status)
            if dist.is_initialized():
                dist.destroy_process_group()
            if not alone:
                leave(status)
        return status

    return run


def report_failure(error: Exception, who: str, spawned: bool) -> int:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the loader's handler would raise again in here
    status, message = explain(error, who)
    if spawned:  # the first report stays. Those of the other ranks only say that this one is gone
        join_meeting_point().compare_set(FIRST_FAILURE, "", json.dumps([status, message]))
    else:
        print(message, file=sys.stderr)
    return status


def leave(status: int) -> NoReturn:
    """Without waiting for collectives that will never finish, or a second of library teardown."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


def watch(context: ProcessContext | None) -> int:
    """Wait for the spawned ranks, pass on requests to stop, and end them all if one fails."""
    assert context
    running: list[BaseProcess] = list(context.processes)
    failed: list[int] = []  # exit codes
    with stopping.on_request():
        while running and not failed:
            connection.wait([process.sentinel for process in running], timeout=0.1)
            codes = {process: process.exitcode for process in running}
            failed = [code for code in codes.values() if code and code != EXIT_STOPPED]
            running = [process for process, code in codes.items() if code is None]
            if stopping.requested.is_set():
                stopping.requested.clear()
                for process in running:
                    process.terminate()  # SIGTERM: save and exit
    if not failed:
        return int(context.processes[0].exitcode)
    status, message = end_after_failure(context.processes, failed[0])
    print(f"\n{message}" if sys.stderr.isatty() else message, file=sys.stderr)
    return status


def end_after_failure(processes: list[BaseProcess], exit_code: int) -> tuple[int, str]:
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
