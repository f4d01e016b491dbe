"""Writing so that a kill or a full disk leaves the old content or the new, never half of it."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash
from filelock import FileLock

from vlm_ddp.util.errors import UserError


def cache_root() -> Path:
    """All of the cache can be made again. It derives from the user's data, so it is private."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vlm-ddp"
    root = Path(os.environ.get("VLM_DDP_CACHE") or default)
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"can't make the cache {root}: {error.strerror}; set VLM_DDP_CACHE to another folder"
        ) from None
    return root


def cached_folder(kind: str, key: bytes, make: Callable[[Path], object]) -> Path:
    """A folder in the cache that `make` fills once for each `key`, however many processes ask."""
    folder = cache_root() / kind / xxhash.xxh3_64_hexdigest(key)
    folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with drafted(folder) as draft:
                draft.mkdir()
                make(draft)
    return folder


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(draft: Path, path: Path) -> None:
    """Give a finished file or folder its name, once all of it is on the disk."""
    for written in [*draft.rglob("*"), draft]:
        if draft.is_dir() and written.is_file():
            # safetensors writes files that only their owner can read.
            written.chmod(draft.stat().st_mode & 0o666)
        flush(written)
    os.replace(draft, path)
    flush(path.parent)


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Yield a hidden path for a file or folder. It becomes `path` unless the block raises."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield draft
        publish(draft, path)
    finally:
        discard(draft)


def write_text(path: Path, text: str) -> None:
    with drafted(path) as draft:
        # A file's name need not be Unicode. Its odd bytes become escapes, which JSON reads back.
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def link(source: str, target: str) -> None:
    """A second name for a file, which takes no space. On another disk it has to be a copy."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def discard(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
