"""How the ranks divide the data, and what they tell each other before each step."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from vlm_ddp.inputs.micro_batch import Share
from vlm_ddp.nets import cpu
from vlm_ddp.parallel import stopping
from vlm_ddp.parallel.launch import Place


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)
    if device.type == "cuda":
        return (
            torch.bfloat16
            if torch.cuda.is_bf16_supported(including_emulation=False)
            else torch.float16
        )
    return torch.bfloat16 if cpu.has_bf16() else torch.float32


@dataclass
class Totals:
    """One step over all ranks."""

    questions: int
    targets: int
    tokens: int
    shortened: int
    real_positions: int
    positions: int
    by_stream: list[int]
    passes: int  # that this rank must run: at least one, and in a sharded model as many as any other rank
    bad_rows: list[str]
    save: bool


class Ranks:
    """The ranks of one tensor-parallel group get the same data, and count as one."""

    def __init__(self, place: Place, args: Namespace) -> None:
        self.device, self.dtype = place.device, compute_dtype(args.precision, place.device)
        self.world_size, self.first = place.world_size, place.rank == 0
        self.tensor_parallel: int = getattr(args, "tensor_parallel", 1)
        self.data_rank, self.data_ranks = (
            place.rank // self.tensor_parallel,
            place.world_size // self.tensor_parallel,
        )
        self.sharded = getattr(args, "parallel", "ddp") == "fsdp" or self.tensor_parallel > 1
        # TF32 rounds the inputs of float32 products to 10 bits: fine beside 16-bit layers, not if fp32 is asked for.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = (
            args.precision != "fp32"
        )

    def __str__(self) -> str:
        ranks = f"{self.world_size} rank{'s' * (self.world_size > 1)}"
        return f"{ranks} ({self.device.type}, {str(self.dtype).removeprefix('torch.')})"

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def gather(self, value: Any) -> list[Any]:
        """The values of all data ranks, on every rank."""
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values[:: self.tensor_parallel]

    def any(self, flag: bool) -> bool:
        flags = torch.tensor(int(flag))
        dist.all_reduce(flags)
        return bool(flags)

    def agree(self, share: Share, stop: bool = False, save: bool = False) -> Totals:
        """Add up the step that is about to run. If any rank wants to stop, all raise `Stop` here."""
        wishes = [len(share.batches), share.fatal, stop or stopping.requested.is_set(), save]
        counts = [
            len(share.bad_rows),
            share.questions,
            share.targets,
            share.tokens,
            share.shortened,
        ]
        own = torch.tensor([*wishes, *counts, *share.positions(), *share.by_stream])
        table = own.new_zeros(self.world_size, len(own))
        dist.all_gather_into_tensor(table.view(-1), own)
        most_passes, fatal, stop, save = table[:, :4].amax(0).tolist()
        bad, questions, targets, tokens, cut, real, total, *streams = (
            table[:: self.tensor_parallel, 4:].sum(0).tolist()
        )
        bad_rows = [row for rows in self.gather(share.bad_rows) for row in rows] if bad else []
        if fatal or stop:
            raise stopping.Stop(bad_rows if fatal else None)
        passes = max(1, most_passes if self.sharded else len(share.batches))
        return Totals(
            questions, targets, tokens, cut, real, total, streams, passes, bad_rows, bool(save)
        )
