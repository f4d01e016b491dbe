"""Where a process stands among the ranks, and the small collectives that they use."""

import torch
import torch.distributed as dist
from torch import Tensor

from vlm_ddp.parallel import launch, machine


class Ranks:
    """The ranks of one tensor-parallel group get the same data, and count as one data rank."""

    def __init__(
        self,
        local_rank: int,
        world_size: int,
        precision: str = "auto",
        parallel: str = "ddp",
        tensor_parallel: int = 1,
    ) -> None:
        self.rank = launch.global_rank(local_rank)
        self.world_size = world_size
        self.local_size = launch.ranks_here(world_size)  # on this machine
        self.first = self.rank == 0
        self.tensor_parallel = tensor_parallel
        self.data_rank = self.rank // tensor_parallel
        self.data_ranks = world_size // tensor_parallel
        self.sharded = parallel == "fsdp" or tensor_parallel > 1
        self.device = machine.take_device(local_rank, self.local_size)
        self.dtype = machine.compute_dtype(precision, self.device)
        # TF32 rounds float32 products to 10 bits: fine beside 16-bit layers, but not for fp32.
        torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"
        torch.backends.cudnn.allow_tf32 = precision != "fp32"
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would make a plan for each new shape

    def __str__(self) -> str:
        count = "1 rank" if self.world_size == 1 else f"{self.world_size} ranks"
        return f"{count} ({self.device.type}, {str(self.dtype).removeprefix('torch.')})"

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def sum(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """One all-reduce on the device, which doesn't wait for it."""
        stacked = torch.stack([value.float() for value in values.values()])
        if self.world_size > 1:  # or one GPU would start NCCL for this alone
            dist.all_reduce(stacked)
        return dict(zip(values, stacked, strict=True))

    def max(self, value: int) -> int:
        largest = torch.tensor(value)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return int(largest)

    def any(self, flag: bool) -> bool:
        return bool(self.max(int(flag)))

    def gather[Value](self, value: Value) -> list[Value]:
        """The values of all data ranks, on every rank."""
        values = [value] * self.world_size
        dist.all_gather_object(values, value)
        return values[:: self.tensor_parallel]
