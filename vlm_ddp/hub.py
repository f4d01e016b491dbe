"""Datasets on the Hugging Face Hub, or in a local copy of their repository, as memory-mapped tables."""

import json
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import HfFileSystem, constants, snapshot_download, try_to_load_from_cache

from vlm_ddp import console, storage
from vlm_ddp.console import log
from vlm_ddp.errors import UserError, first_line
from vlm_ddp.files import SUFFIXES, Rows


def offline(repo: str) -> bool:
    return bool(constants.HF_HUB_OFFLINE) and not Path(repo).exists()


def downloads() -> list[Path]:
    """Where downloaded files lie, and where `datasets` unpacks archives."""
    import datasets

    return [Path(constants.HF_HUB_CACHE), Path(datasets.config.HF_DATASETS_CACHE)]


def remembered(repo: str, question: Any, ask: Callable[[], Any]) -> Any:
    """What the Hub said, kept so that the same command works under HF_HUB_OFFLINE."""
    note = storage.cache_root() / "hub" / f"{xxhash.xxh3_64_hexdigest(repr((repo, question)).encode())}.json"
    if offline(repo):
        if not note.exists():
            raise UserError(f"HF_HUB_OFFLINE is set, and {repo} has not been downloaded with these settings")
        return json.loads(note.read_text())
    try:
        answer = ask()
    except Exception as error:  # the clients raise their HTTP library's own errors too
        raise UserError(f"can't load the dataset {repo}: {first_line(error.__cause__ or error)}") from None
    storage.write_text(note, json.dumps(answer))
    return answer


@cache
def builder(repo: str, config: str | None) -> Any:
    import datasets

    return datasets.load_dataset_builder(repo, config)


def configs(repo: str) -> list[str]:
    import datasets

    return remembered(repo, "configs", lambda: datasets.get_dataset_config_names(repo))


def splits(repo: str, config: str | None) -> list[str]:
    return remembered(repo, ("splits", config), lambda: list(map(str, builder(repo, config).config.data_files)))


def announce(repo: str, names: Sequence[str | None], split: str, max_rows: int | None) -> None:
    """Say how large a download is before it starts."""
    if Path(repo).exists() or offline(repo):
        return
    files, total = HfFileSystem(), 0
    for config in names:
        shards = builder(repo, config).config.data_files[split]
        if builder(repo, config).name != "parquet":  # its rows may name any file of the repository
            shards, max_rows = files.find(f"datasets/{repo}"), None
        for url in shards[:1] if max_rows else shards:
            place: Any = files.resolve_path(url)
            if not try_to_load_from_cache(repo, place.path_in_repo, revision=place.revision, repo_type="dataset"):
                total += files.size(url)
    if total:
        more = f", and more only if --max-rows {max_rows:,} needs it" if max_rows else " (--max-rows fetches less)"
        log.info(f"Downloading {console.size(total)} of {repo} [{split}]{more}. Unpacked, it takes as much again.")


def text_files(repo: str, config: str | None, split: str) -> list[Path]:
    """For a repository of JSON or sheets, image folders included: download all of it, and list the split's files."""

    def fetch() -> list[str]:
        source = builder(repo, config)
        listed = [url for url in source.config.data_files[split] if Path(url).suffix.lower() in SUFFIXES]
        if source.name == "parquet" or not listed or Path(repo).exists():
            return []
        folder = Path(snapshot_download(repo, repo_type="dataset"))
        places: list[Any] = [HfFileSystem().resolve_path(url) for url in listed]
        return [str(folder / place.path_in_repo) for place in places]

    return list(map(Path, remembered(repo, ("files", config, split), fetch)))


def read(repo: str, config: str | None, split: str, max_rows: int | None) -> Rows:
    """One split. Parquet comes shard by shard, so that a row limit fetches only what it needs."""
    import datasets

    def fetch() -> list[str]:
        source = builder(repo, config)
        if source.name != "parquet":
            whole = datasets.load_dataset(repo, config, split=split)
            return [file["filename"] for file in whole.cache_files]
        files, rows = [], 0
        for shard in console.progress(source.config.data_files[split], desc=f"{repo} {config or ''}", unit="shard"):
            part = datasets.Dataset.from_parquet(shard)
            files += [file["filename"] for file in part.cache_files]
            rows += len(part)
            if max_rows and rows >= max_rows:
                break
        return files

    datasets.disable_progress_bars()
    files = remembered(repo, ("rows", config, split, max_rows), fetch)
    if not all(Path(file).exists() for file in files):
        raise UserError(f"HF_HUB_OFFLINE is set, and the download of {repo} has been deleted")
    whole = datasets.concatenate_datasets([datasets.Dataset.from_file(file) for file in files])
    return Rows(whole.data)
