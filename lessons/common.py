"""Two real processes on gloo, and the table that a lesson prints."""

import os
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def on_two_ranks(lesson: Callable[[int], None]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = f"file://{folder}/rendezvous"  # where the processes find each other
        mp.spawn(as_rank, args=(lesson, rendezvous), nprocs=2)


def as_rank(rank: int, lesson: Callable[[int], None], rendezvous: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    lesson(rank)
    dist.barrier()
    # A thread of gloo may still hold a hook of ours, and would abort Python while it shuts down.
    os._exit(0)


def show(rows: dict[str, tuple[float, float]], moral: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"{'':50}{'wrong':>9}{'right':>9}")
        for name, (wrong, right) in rows.items():
            print(f"{name:50}{wrong:9.4g}{right:9.4g}")
        print(f"\n{moral}", flush=True)
