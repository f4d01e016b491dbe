"""A run on several machines needs one folder, and the same weights and data on each."""

import time
import uuid
from pathlib import Path
from typing import Any

import torch.distributed as dist

from vlm_ddp.parallel import Ranks
from vlm_ddp.util.errors import UserError


def check(ranks: Ranks, folder: Path, identity: dict[str, str], timeout_minutes: float) -> None:
    """All ranks call this. The first one writes a file, and the others must see it."""
    names = [f".draft-{uuid.uuid4().hex}"]
    if ranks.first:
        (folder / names[0]).touch()
    dist.broadcast_object_list(names)
    marker = folder / names[0]
    # NFS remembers for a minute that a name was missing.
    patience = time.time() + min(65, 30 * timeout_minutes)
    while not marker.exists() and time.time() < patience:
        time.sleep(0.5)

    reports: list[Any] = [None] * ranks.world_size
    dist.all_gather_object(reports, (marker.exists(), identity))
    if ranks.first:
        marker.unlink()
    _, first_identity = reports[0]
    for rank, (sees_folder, its_identity) in enumerate(reports):
        if not sees_folder:
            raise UserError(
                f"rank {rank} can't see {folder}; --output-dir must be on a shared disk"
            )
        if its_identity != first_identity:
            raise UserError(f"rank {rank} has other weights or data than rank 0")
