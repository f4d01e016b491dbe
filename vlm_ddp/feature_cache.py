"""A frozen vision tower's output, kept on disk: one file for each image, shared by ranks, workers and runs."""

import os
import shutil
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from vlm_ddp import images, storage, video
from vlm_ddp.prompts import Page

MAX_BYTES = 50 * 10**9


def key(model: Any, preprocessing: object) -> str:
    """Names everything but the image that the features depend on, down to the code that decodes it."""
    before_cut = ["vision"] if "projector" in model.trained else ["vision", "projector"]
    tensors = [tensor for name, tensor in model.net.state_dict().items() if model.parts.of(name) in before_cut]
    config = model.net.config.to_dict()
    for part in (config, config["vision_config"]):  # a checkpoint shares the features of its base model
        for name in ("text_config", "_name_or_path", "architectures", "dtype"):
            part.pop(name, None)
    computing = (before_cut, model.dtype, tensors[0].device.type, model.net.config._attn_implementation)
    settings = (config, preprocessing, computing)
    libraries = [version(name) for name in ("torch", "torchvision", "transformers", "pillow", "pypdfium2")]
    decoders = Path(images.__file__).read_bytes() + Path(video.__file__).read_bytes()
    hasher = xxhash.xxh3_128(repr((settings, libraries)).encode() + decoders)
    for tensor in tensors:
        hasher.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()


class FeatureCache:
    def __init__(self, key: str, gigabytes: float | None = None, writers: int = 1) -> None:
        """The budget covers the features of all models. Each of a machine's `writers` may fill its share."""
        root = storage.cache_root() / "features"
        self.folder = root / key
        self.folder.mkdir(parents=True, exist_ok=True)
        used = sum(map(size_after_tidying, root.glob("*/*")))
        budget = min(MAX_BYTES, (shutil.disk_usage(root).free + used) / 2) if gigabytes is None else gigabytes * 1e9
        self.room = (budget - used) / writers
        self.unwritten: dict[str, Tensor] = {}
        self.writer = ThreadPoolExecutor(1)  # the copy from a GPU waits for it, and the training loop must not

    def __getstate__(self) -> dict[str, Path]:
        return {"folder": self.folder}  # loader workers only read

    def read(self, image: str) -> Page | None:
        """A file that is damaged, say by a power cut, fails its checksum and is a miss."""
        with suppress(OSError, SafetensorError):
            content = (self.folder / image).read_bytes()
            if xxhash.xxh3_64_digest(content[8:]) == content[:8]:
                entry = load(content[8:])
                return Page(image, entry["tokens"].tolist(), entry["grid"].tolist(), features=entry["features"])
        return None

    def features(self, image: str) -> Tensor | None:
        """For an image that a worker prepared while an earlier step was still computing it."""
        if (features := self.unwritten.get(image)) is not None:
            return features
        page = self.read(image)
        return page.features if page else None

    def add(self, page: Page, features: Tensor) -> None:
        size = features.nbytes + 4 * len(page.tokens) + 512
        if size <= self.room:
            self.room -= size
            self.unwritten[page.key] = features
            self.writer.submit(self.write, page.key, page.tokens, page.grid)

    def write(self, image: str, tokens: list[int], grid: list[int]) -> None:
        numbers = {
            name: torch.tensor(values, dtype=torch.int32) for name, values in (("tokens", tokens), ("grid", grid))
        }
        draft = self.folder / f".{uuid.uuid4().hex}"
        try:
            content = save({"features": self.unwritten[image].cpu().contiguous(), **numbers})
            draft.write_bytes(xxhash.xxh3_64_digest(content) + content)
            os.replace(draft, self.folder / image)
        except OSError:  # a full disk: training goes on and computes
            self.room = 0
            draft.unlink(missing_ok=True)
        finally:
            self.unwritten.pop(image, None)

    def wait(self) -> None:
        self.writer.submit(int).result()


def size_after_tidying(file: Path) -> int:
    """Drafts that a kill left behind are removed."""
    with suppress(OSError):  # another process may be renaming or removing it
        status = file.stat()
        if not file.name.startswith(".") or time.time() - status.st_mtime < 3600:
            return status.st_size
        file.unlink()
    return 0
