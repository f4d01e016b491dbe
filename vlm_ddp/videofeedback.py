"""TIGER-Lab's VideoFeedback: rows in tables, and their frames in one zip file for each config and split."""

import dataclasses
import zipfile
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import constants, hf_hub_download

from vlm_ddp import console, formats, hub, sources, storage
from vlm_ddp.console import log
from vlm_ddp.errors import UserError, first_line
from vlm_ddp.example import Example
from vlm_ddp.index import Examples, Source

REPO = "TIGER-Lab/VideoFeedback"
ASPECTS = ("visual quality", "temporal consistency", "dynamic degree", "text-to-video alignment", "factual consistency")


def read(configs: list[str], split: str, options: sources.Options) -> Examples:
    repo, found = options.repository(REPO), []
    for config in configs:
        rows, folder = hub.read(repo, config, split, options.max_rows), frames(repo, config, split)
        reading = dataclasses.replace(options.reading(folder), parse=partial(with_frames, options.parse))
        reading.root, reading.confined = str(folder), (f"{folder}/",)
        found.append(Source(f"VideoFeedback:{config} [{split}]", rows, reading, local=False, lenient=True))
    return sources.indexed(found, options)


def with_frames(parse: Any, row: formats.Row, reading: formats.Reading) -> list[Example]:
    clip = [f"{row['id']}/{name}" for name in row["images"] or ()]
    scores = {name: value for name, value in row.items() if name in ASPECTS}
    return parse({"id": row["id"], "video": clip, "prompt": row["text prompt"], **scores}, reading)


def frames(repo: str, config: str, split: str) -> Path:
    """Unpacked once into the cache, as ID/FILE."""
    archive = fetch(repo, f"{config}/frames_{config}_{split}.zip")

    def unpack(folder: Path) -> None:
        with zipfile.ZipFile(archive) as packed:
            for member in console.progress(packed.infolist(), desc=f"Unpacking {archive.name}", unit="frame"):
                if not member.is_dir():
                    member.filename = "/".join(PurePosixPath(member.filename).parts[-2:])
                    packed.extract(member, folder)

    try:
        status = archive.stat()
        return storage.cached_folder(
            "frames", repr((archive.resolve(), status.st_mtime, status.st_size)).encode(), unpack
        )
    except (OSError, zipfile.BadZipFile) as error:
        raise UserError(f"can't unpack {archive}: {first_line(error)}") from None


def fetch(repo: str, name: str) -> Path:
    if Path(repo).exists():
        return Path(repo, name)
    try:
        if not constants.HF_HUB_OFFLINE:
            plan = hf_hub_download(repo, name, repo_type="dataset", dry_run=True)
            if plan.will_download:
                log.info(
                    f"Downloading {console.size(plan.file_size or 0)} of frames. Unpacked, they take as much again."
                )
        return Path(hf_hub_download(repo, name, repo_type="dataset"))
    except Exception as error:  # the client raises its HTTP library's own errors too
        raise UserError(f"can't download {name} of {repo}: {first_line(error)}") from None
