"""What to tell the user when a rank fails."""

import errno
import signal
import traceback

import torch.distributed as dist

from vlm_ddp.parallel import workers
from vlm_ddp.util.errors import EXIT_FAILED, UserError, first_line, is_out_of_memory, named

OUT_OF_MEMORY = (
    "These flags need less memory, and a run may resume with them: a smaller --batch-size, "
    "--eval-batch-size, --pack-tokens or --image-size, --activation-checkpointing, "
    "--parallel fsdp. A new run may use LoRA or --qlora."
)
NO_CONNECTION = (
    "If they are all running, set GLOO_SOCKET_IFNAME on each machine to the network interface that "
    "leads to the others, and give torchrun that interface's address as --local-addr."
)


def explain(error: Exception, who: str) -> tuple[int, str]:
    """(exit status, a message with the cause on its first line)."""
    if "Pin memory thread exited" in str(error) and workers.last_failure:
        error = workers.last_failure
    if isinstance(error, UserError) and not is_from_loader(error):
        return error.status, f"error: {error}"
    return EXIT_FAILED, f"error: {who}{describe(error)}"


def describe(error: Exception) -> str:
    text, reason = str(error), first_line(error)
    code = getattr(error, "errno", None)
    if is_out_of_memory(error):
        return f"out of memory. {OUT_OF_MEMORY}\n{reason}"
    if is_from_loader(error):
        return f"a loader worker failed: {workers.cause_in(text)}\n\n{text}"
    if "Too many open files" in text:
        return f"Too many open files. Raise `ulimit -n`, or lower --num-workers.\n{reason}"
    if text.startswith("DataLoader worker"):
        advice = "The system kills one when memory runs out; then lower --num-workers."
        return f"a DataLoader worker died. {advice}\n{reason}"
    if "NCCL" in text and "ncclRemoteError" not in text and "timeout" not in text.lower():
        return nccl_failure(text)
    if code == errno.ENOSPC or "No space left" in text:
        return "the disk is full. Earlier checkpoints are whole: free some space and resume."
    if "gloo/transport" in text or "Gloo connect" in text or isinstance(error, dist.DistError):
        if not dist.is_initialized():
            return f"can't reach the other ranks. {NO_CONNECTION}\n{reason}"
        advice = "The same command, with the run's --run-name, resumes."
        return f"lost contact with the other ranks. {advice}\n{text.strip()}"
    details = "".join(traceback.format_exception(error))
    return f"{named(error)}\n\n{details}"


def nccl_failure(text: str) -> str:
    """NCCL's last line has the cause."""
    if "/dev/shm" in text:
        advice = "Give Docker --shm-size 1g or --ipc host, or set NCCL_SHM_DISABLE=1."
        return f"NCCL has too little room in /dev/shm. {advice}\n{text.strip()}"
    *_, cause = text.strip().splitlines()
    return f"NCCL failed: {cause}\nWith NCCL_DEBUG=INFO it says more.\n{text.strip()}"


def is_from_loader(error: Exception) -> bool:
    """The loader raises a worker's error again, with the first traceback as its message."""
    return "Original Traceback" in str(error)


def explain_kill(rank: int, number: int) -> tuple[int, str]:
    message = f"error: rank {rank} was killed by {signal.Signals(number).name}."
    if number == signal.SIGKILL:
        message += f" The system does that when memory runs out. {OUT_OF_MEMORY}"
    return EXIT_FAILED, message
