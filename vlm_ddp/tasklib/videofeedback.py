"""TIGER-Lab's VideoFeedback: rows in tables, and frames in a zip file for each config and split."""

import dataclasses
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath

from vlm_ddp.dataset import hub, sources
from vlm_ddp.dataset.example import Example
from vlm_ddp.dataset.index import Examples, Source
from vlm_ddp.dataset.rows import formats
from vlm_ddp.dataset.rows.columns import Reading
from vlm_ddp.util import console, storage
from vlm_ddp.util.errors import UserError, first_line

REPO = "TIGER-Lab/VideoFeedback"
ASPECTS = (
    "visual quality",
    "temporal consistency",
    "dynamic degree",
    "text-to-video alignment",
    "factual consistency",
)


def read(configs: list[str], split: str, options: sources.Options) -> Examples:
    repo = options.repository(REPO)
    assert options.parse  # the task's, which reads the scores
    found = []
    for config in configs:
        rows = hub.read(repo, config, split, options.max_rows)
        folder = frames(repo, config, split)
        reading = dataclasses.replace(
            options.reading(folder), parse=partial(with_frames, options.parse)
        )
        reading.root = str(folder)
        reading.confined = (f"{folder}/",)
        found.append(
            Source(f"VideoFeedback:{config} [{split}]", rows, reading, local=False, lenient=True)
        )
    return sources.indexed(found, options)


def with_frames(
    parse: Callable[[formats.Row, Reading], list[Example]], row: formats.Row, reading: Reading
) -> list[Example]:
    clip = [f"{row['id']}/{name}" for name in row["images"] or ()]
    scores = {name: value for name, value in row.items() if name in ASPECTS}
    return parse({"id": row["id"], "video": clip, "prompt": row["text prompt"], **scores}, reading)


def frames(repo: str, config: str, split: str) -> Path:
    """Unpacked once into the cache, as ID/FILE."""
    archive = hub.download(repo, f"{config}/frames_{config}_{split}.zip", "frames")

    def unpack(folder: Path) -> None:
        with zipfile.ZipFile(archive) as packed:
            members = packed.infolist()
            for member in console.progress(members, desc=f"Unpacking {archive.name}", unit="frame"):
                if not member.is_dir():
                    member.filename = "/".join(PurePosixPath(member.filename).parts[-2:])
                    packed.extract(member, folder)

    try:
        status = archive.stat()
        key = (archive.resolve(), status.st_mtime, status.st_size)
        return storage.cached_folder("frames", repr(key).encode(), unpack)
    except (OSError, zipfile.BadZipFile) as error:
        raise UserError(f"can't unpack {archive}: {first_line(error)}") from None
