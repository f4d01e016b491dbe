"""Which files hold a model's weights, fetching those from the Hub, and their checksum."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import xxhash
from huggingface_hub import constants, snapshot_download

from vlm_ddp.dataset import ledger
from vlm_ddp.util import console
from vlm_ddp.util.checkpoint_format import read_json
from vlm_ddp.util.errors import UserError, first_line

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", ledger.FILE]
IN_SUBFOLDERS = ["*/*.json", "*/*.jinja", "*/*.txt", "*/*.model"]  # such as an export to ONNX


def fetch(repo: str, patterns: list[str], revision: str | None = None) -> Path:
    try:
        folder = snapshot_download(
            repo, revision=revision, allow_patterns=patterns, ignore_patterns=IN_SUBFOLDERS
        )
    except Exception as error:  # the client raises its HTTP library's own errors too
        message = f"the model {repo} is not a folder, and the Hub says: {first_line(error)}"
        raise UserError(message) from None
    return Path(folder)


def fetch_weights(repo: str, revision: str | None, folder: Path) -> None:
    """Only the files that will be loaded. A repository may hold its weights in several layouts."""
    for names in layouts(folder):
        if weight_files(folder):
            return
        if not constants.HF_HUB_OFFLINE:
            with suppress(Exception):  # `fetch` names the cause
                plan = snapshot_download(
                    repo, revision=revision, allow_patterns=names, dry_run=True
                )
                if plan:
                    size = console.size(sum(file.file_size or 0 for file in plan))
                    console.log.info(f"Downloading {size} of {repo}.")
        fetch(repo, [*names, "task_*"], revision)


def layouts(folder: Path) -> list[list[str]]:
    """The sets of files that may hold the weights, in the order that `transformers` tries."""
    if (folder / "adapter_config.json").exists():
        return [["adapter_model.safetensors"]]
    found = []
    for name in ("model.safetensors", "pytorch_model.bin"):
        found.append([name])
        index = folder / f"{name}.index.json"
        if index.exists():
            found.append(sorted(set(read_json(index)["weight_map"].values())))
    return found


def weight_files(folder: Path) -> list[Path]:
    for names in layouts(folder):
        if all((folder / name).exists() for name in names):
            return [folder / name for name in names]
    return []


def digest(paths: list[Path]) -> str:
    versions = [(path, path.stat().st_ctime_ns, path.stat().st_size) for path in paths]
    return digest_once(tuple(versions))


@cache
def digest_once(versions: tuple[tuple[Path, int, int], ...]) -> str:
    hasher = xxhash.xxh3_64()
    for path, _, _ in versions:
        with path.open("rb") as file:
            while block := file.read(2**20):
                hasher.update(block)
    return hasher.hexdigest()
