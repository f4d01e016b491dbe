"""A frozen vision tower's output, kept on disk and shared by ranks and runs.

Under --prefix frozen, a prefix's keys, values and states are kept in the same way and budget.

A run gets the same result with the cache as without it, whatever was edited. So an entry is named
by the very pixels that the tower gets, and by what the tower makes of a fixed test image.
"""

import math
import os
import random
import shutil
import time
import uuid
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from vlm_ddp.inputs.tokens import ImageInput
from vlm_ddp.nets.image_features import Features
from vlm_ddp.util import storage
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import named

MAX_BYTES = 50 * 10**9
MAX_UNWRITTEN = 2**28  # bytes that may wait on the device for a slow disk
type Encode = Callable[[list[ImageInput]], list[Features]]
type Compute = Callable[[list[int]], list[Features]]


def digest(tensors: Iterable[Tensor], context: object = None) -> str:
    hasher = xxhash.xxh3_128(repr(context).encode())
    for tensor in tensors:
        hasher.update(repr((tensor.dtype, tensor.shape)).encode())
        hasher.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def random_state(device: torch.device) -> bytes:
    """Changes when anything draws from one of the global generators."""
    state = torch.get_rng_state().numpy().tobytes()
    if device.type == "cuda":
        state += torch.cuda.get_rng_state(device).numpy().tobytes()
    _, numpy_keys, numpy_place, *_ = np.random.get_state()
    return state + repr((hash(random.getstate()), numpy_keys[0], numpy_place)).encode()


class FeatureCache:
    def __init__(
        self,
        key: str,
        test_image: ImageInput,
        device: torch.device,
        gigabytes: float | None,
        writers: int,
    ) -> None:
        """`key` names the tower's weights.

        The budget covers all models and a machine's `writers`.
        """
        self.key, self.test_image, self.device = key, test_image, device
        self.root = storage.cache_root() / "features"
        self.folders: dict[Hashable, Path | None] = {}  # by the model's mode
        self.edits: list[object] = []  # that the tower had when the cache was set up
        self.root.mkdir(exist_ok=True)
        self.started = time.time()
        entries = sorted(filter(None, map(age_and_size, self.root.glob("*/*"))), reverse=True)
        self.evictable = [(file, size) for _, size, file in entries]  # the oldest last
        self.of_others = [one for one in self.evictable if not one[0].parent.name.startswith(key)]
        self.giving_way: dict[Path, int] = {}  # with their sizes
        used = sum(size for _, size in self.evictable)
        budget = min(MAX_BYTES, (shutil.disk_usage(self.root).free + used) / 2)
        self.room = ((budget if gigabytes is None else gigabytes * 1e9) - used) / writers
        self.said: set[str] = set()
        self.unwritten: dict[Path, Features] = {}
        self.writer = ThreadPoolExecutor(1)  # a copy from a GPU waits for it, and the loop must not

    def features(self, images: list[ImageInput], encode: Encode, mode: Hashable) -> list[Features]:
        """What `encode(images)` returns. It is only given those that are not here.

        `mode` changes when `encode` may have, as from training to validation.
        """
        keep = [image.will_recur for image in images]
        if not images or not (any(keep) or self.knows_tower()):
            return encode(images)
        folder = self.folder_of_tower(encode, mode)
        if folder is None:
            return encode(images)
        files = [folder / digest(image.tensors.values(), list(image.tensors)) for image in images]
        return self.entries(files, keep, lambda numbers: encode([images[n] for n in numbers]))

    def knows_tower(self) -> bool:
        """If not, and nothing is to be kept, the test image needn't be encoded."""
        return bool(self.folders) or any(self.root.glob(f"{self.key}-*"))

    def folder_of_tower(self, encode: Encode, mode: Hashable) -> Path | None:
        return self.folder(mode, lambda: self.key, lambda: encode([self.test_image])[0])

    def folder(
        self, mode: Hashable, key: Callable[[], str], test: Callable[[], Features]
    ) -> Path | None:
        """It is found once for each `mode`."""
        if mode not in self.folders:
            self.folders[mode] = self.find_folder(key(), test)
        return self.folders[mode]

    def find_folder(self, key: str, test: Callable[[], Features]) -> Path | None:
        """`key` names the weights. What `test` makes of a fixed input shows any change of code,
        kernel or precision. None if that is random."""
        before, python_state, numpy_state = (
            random_state(self.device),
            random.getstate(),
            np.random.get_state(),
        )
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            features = test()
            is_random = random_state(self.device) != before
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        return None if is_random else self.root / f"{key}-{digest(features.values())}"

    def entries(
        self, files: list[Path], keep: list[bool], compute: Compute, gives_way: bool = False
    ) -> list[Features]:
        """`compute` gets the numbers of the files that are missing. Those to `keep` are written.

        A prefix's keys and values take many times the room of its features, and spare no more
        work. So such an entry `gives_way`: it never evicts this tower's features. They evict it.
        """
        found = [self.read(file) for file in files]
        missing = [number for number, features in enumerate(found) if not features]
        if gives_way:
            self.giving_way |= {f: size_of(one) for f, one in zip(files, found, strict=True) if one}
        if not missing:
            return found

        before = random_state(self.device)
        computed = compute(missing)
        is_repeatable = random_state(self.device) == before
        for number, features in zip(missing, computed, strict=True):
            found[number] = features
            if keep[number] and is_repeatable and self.disk_keeps_up():
                self.add(files[number], features, gives_way)
        return found

    def add(self, file: Path, features: Features, gives_way: bool) -> None:
        size = size_of(features)
        self.evict(self.of_others if gives_way else self.evictable, size)
        while self.room < size and self.giving_way and not gives_way:
            other, freed = self.giving_way.popitem()
            self.writer.submit(other.unlink, missing_ok=True)  # in turn, so after its own write
            self.room += freed
        if self.room < size:
            what = "prefixes are read" if gives_way else "images are encoded"
            self.say_once("The feature cache is full (see --cache-gb)", what)
            return
        self.room -= size
        if gives_way:
            self.giving_way[file] = size
        self.unwritten[file] = cloned(features)
        self.writer.submit(self.write, file)

    def read(self, file: Path) -> Features:
        """Empty for a miss. So is a file that is damaged, say by a power cut."""
        features = self.unwritten.get(file)
        if features is not None:
            return cloned(features)
        with suppress(OSError, SafetensorError), safe_open(file, "pt") as stored:
            features = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
            if stored.metadata() == checksum(features):
                os.utime(file)  # it is in use
                return {name: self.to_device(tensor) for name, tensor in features.items()}
        return {}

    def to_device(self, tensor: Tensor) -> Tensor:
        if self.device.type == "cuda":  # from pinned memory, the copy doesn't wait for the GPU
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.clone()  # it is a view of the file

    def disk_keeps_up(self) -> bool:
        """If not, the image is encoded again when it next comes, and may be kept then."""
        waiting = list(self.unwritten.values())  # at once, since the writer takes entries out
        return sum(t.nbytes for features in waiting for t in features.values()) < MAX_UNWRITTEN

    def evict(self, candidates: list[tuple[Path, int]], size: int) -> None:
        """What has been unused longest, but nothing that was used since this run began.

        Otherwise a dataset larger than the cache would evict each image just before it came again.
        """
        while self.room < size and candidates:
            file, freed = candidates.pop()
            with suppress(OSError):  # another rank was faster
                if file.stat().st_mtime < self.started:
                    file.unlink()
                    self.room += freed
                    file.parent.rmdir()  # if it is empty now

    def say_once(self, cause: str, what: str = "images are encoded") -> None:
        if what not in self.said:
            log.info(f"{cause}, so further {what} each time.")
        self.said.add(what)

    def write(self, file: Path) -> None:
        draft = file.with_name(f".{uuid.uuid4().hex}")
        try:
            features = {name: tensor.cpu() for name, tensor in self.unwritten[file].items()}
            file.parent.mkdir(exist_ok=True)
            save_file(features, draft, checksum(features))
            os.replace(draft, file)
        except Exception as error:  # the pool would keep it to itself
            self.say_once(f"The feature cache can't be written ({named(error)})")
            self.room = -math.inf
            draft.unlink(missing_ok=True)
        finally:
            self.unwritten.pop(file, None)

    def close(self) -> None:
        self.writer.shutdown()


def size_of(features: Features) -> int:
    """In bytes, with the file's header."""
    return sum(tensor.nbytes + 256 for tensor in features.values())


def checksum(features: Features) -> dict[str, str]:
    names = sorted(features)
    return {"checksum": digest([features[name] for name in names], names)}


def cloned(features: Features) -> Features:
    """So that nothing which is done to a batch can change an entry."""
    return {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in features.items()
    }


def age_and_size(file: Path) -> tuple[float, int, Path] | None:
    with suppress(OSError):  # another process may be renaming or removing it
        status = file.stat()
        return status.st_mtime, status.st_size, file
    return None
