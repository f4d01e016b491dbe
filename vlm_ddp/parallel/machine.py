"""What this machine gives its ranks: GPUs, cores and a network interface."""

import os
import resource
import socket
import sys
import warnings
from ipaddress import IPv4Address, IPv4Network, ip_address
from pathlib import Path

import torch

from vlm_ddp.util.console import log
from vlm_ddp.util.errors import UserError, first_line

ROUTES = Path("/proc/net/route")
AUTO_WITHOUT_FP16 = "bf16 or else fp32"


def usable_gpus() -> int:
    """The driver may list GPUs that torch can't use. Those are refused, not traded for the CPU."""
    count = torch.cuda.device_count()
    if not count:
        return 0
    with warnings.catch_warnings(record=True, action="always") as warned:
        available = torch.cuda.is_available()
    if available:
        return count
    if warned:
        raise unusable_gpu(str(warned[0].message))
    try:
        torch.cuda.init()  # torch warns only once, but this raises the cause every time
    except (RuntimeError, AssertionError) as error:
        raise unusable_gpu(first_line(error)) from None
    raise unusable_gpu("torch.cuda.is_available() is False")


def take_device(local_rank: int, local_size: int) -> torch.device:
    """This rank's GPU, or its share of the cores."""
    if torch.cuda.is_available():
        return take_gpu(local_rank)
    if "OMP_NUM_THREADS" not in os.environ and local_size > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_size))
    return torch.device("cpu")


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """For a value of --precision."""
    if precision not in ("auto", AUTO_WITHOUT_FP16):
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)
    if has_bf16(device):
        return torch.bfloat16
    if device.type == "cuda" and precision == "auto":
        return torch.float16
    return torch.float32


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def take_gpu(index: int) -> torch.device:
    device = torch.device("cuda", index)
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()  # fails if this build of torch has no code for the GPU
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise
        raise unusable_gpu(first_line(error)) from None
    return device


def unusable_gpu(cause: str) -> UserError:
    return UserError(
        f"this machine has a GPU that torch {torch.__version__} can't use: {cause.rstrip('.')}. "
        "Update the driver, or install a build of torch that suits the driver and the GPU. "
        "To run on the CPU, put CUDA_VISIBLE_DEVICES= before the command."
    )


def usable_cores() -> int:
    """Slurm, taskset and containers may allow fewer cores than `os.cpu_count()`."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def check_slurm_cores(local_ranks: int) -> None:
    cores = usable_cores()
    if "SLURM_JOB_ID" in os.environ and cores < local_ranks:
        log.warning(
            f"Slurm gives this node's {local_ranks} ranks only {cores} of its cores. "
            "Pass --cpus-per-task to srun itself: it may not inherit that from sbatch."
        )


def choose_gloo_interface(master: str) -> None:
    """For a run on several machines. Gloo listens where the host's name points, and Debian and
    Ubuntu point it at 127.0.1.1, which no other machine can reach."""
    if "GLOO_SOCKET_IFNAME" in os.environ or not ROUTES.exists():
        return
    if outside_address(socket.gethostname()):
        return
    interface = interface_towards(outside_address(master))
    if interface:
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def outside_address(host: str) -> str | None:
    """None if the name is unknown, or only means "this machine"."""
    try:
        address = str(socket.getaddrinfo(host, None)[0][4][0])
    except OSError:
        return None
    return None if ip_address(address).is_loopback else address


def interface_towards(address: str | None) -> str | None:
    """The interface of the best route. The master, which has no address, takes the default."""
    routes = read_routes()
    if address:
        matching = [name for network, name in routes if ip_address(address) in network]
    else:
        matching = [name for network, name in routes if network.prefixlen == 0]
    if matching:
        return matching[0]
    names = {name for _, name in routes}
    return names.pop() if len(names) == 1 else None


def read_routes() -> list[tuple[IPv4Network, str]]:
    """(network, interface), the narrowest networks first."""

    def dotted(hexadecimal: str) -> IPv4Address:
        return IPv4Address(int(hexadecimal, 16).to_bytes(4, sys.byteorder))

    routes = []
    for line in ROUTES.read_text().splitlines()[1:]:
        name, destination, _, _, _, _, _, mask, *_ = line.split()
        if name not in ("lo", "*"):  # a route that drops its packets has the interface *
            routes.append((IPv4Network(f"{dotted(destination)}/{dotted(mask)}"), name))
    return sorted(routes, key=lambda route: -route[0].prefixlen)
