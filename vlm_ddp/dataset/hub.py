"""Hugging Face Hub datasets, or local copies of their repositories, as memory-mapped tables."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    RepoFile,
    constants,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.file_download import repo_folder_name

from vlm_ddp.dataset import revisions
from vlm_ddp.dataset.readers.files import SUFFIXES, Rows, from_dataset
from vlm_ddp.util import console
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import UserError


def downloads() -> list[Path]:
    """Where downloaded files lie, and where `datasets` unpacks archives."""
    import datasets

    return [Path(constants.HF_HUB_CACHE), Path(datasets.config.HF_DATASETS_CACHE)]


def remembered(
    repo: str, question: Any, ask: Callable[[str | None], Any], usable: Callable[[Any], bool] = bool
) -> Any:
    """The answer for this command's commit: a note if it is `usable`, or else `ask(commit)`.

    `datasets` can't find a split's files without the Hub, so this is what works offline.
    """
    if Path(repo).exists():
        try:
            return ask(None)
        except Exception as error:  # `datasets` has many kinds
            raise UserError(revisions.cannot_load(repo, error)) from None
    commit = revisions.commit_for(repo, question)
    answer = revisions.read_note(repo, commit, question)
    if answer is not None and usable(answer):
        return answer
    answer = revisions.request(repo, lambda: ask(commit))
    revisions.write_note(answer, repo, commit, question)
    return answer


def all_exist(files: list[str] | None) -> bool:
    """Users delete downloads to make room."""
    return files is not None and all(Path(file).exists() for file in files)


@cache
def builder(repo: str, commit: str | None, config: str | None) -> Any:
    import datasets

    source = datasets.load_dataset_builder(repo, config, revision=commit)
    # After a failed request, `datasets` offers whatever commit it has cached.
    if source.config.data_files is None:
        raise ConnectionError("the Hub did not list its files")
    return source


@cache
def listing(repo: str, commit: str) -> dict[str, RepoFile]:
    """The files of a commit, by the addresses that `datasets` gives them."""
    entries = HfApi().list_repo_tree(repo, repo_type="dataset", revision=commit, recursive=True)
    files = [entry for entry in entries if isinstance(entry, RepoFile)]
    return {f"hf://datasets/{repo}@{commit}/{file.path}": file for file in files}


def configs(repo: str) -> list[str]:
    import datasets

    return remembered(
        repo, "configs", lambda commit: datasets.get_dataset_config_names(repo, revision=commit)
    )


def splits(repo: str, config: str | None) -> list[str]:
    def ask(commit: str | None) -> list[str]:
        return [str(split) for split in builder(repo, commit, config).config.data_files]

    return remembered(repo, ("splits", config), ask)


def announce(repo: str, names: Sequence[str | None], split: str, max_rows: int | None) -> None:
    """Say how large a download is before it starts. `splits` has been asked before."""
    commit = revisions.pinned().get(repo)
    if not commit or constants.HF_HUB_OFFLINE:
        return
    needed: dict[str, RepoFile] = {}
    with suppress(Exception):  # if the Hub keeps failing, the download itself says so
        for config in names:
            if is_cached(repo, commit, config, split, max_rows):
                continue
            source = builder(repo, commit, config)
            files = listing(repo, commit)
            if source.name == "parquet":
                shards = source.config.data_files[split]
                if max_rows:
                    shards = shards[:1]
                needed |= {url: files[url] for url in shards}
            else:  # its rows may name any file of the repository
                needed |= files
                max_rows = None
    total = sum(file.size for file in needed.values() if not is_downloaded(repo, file))
    if total:
        message = f"Downloading {console.size(total)} of {repo} [{split}]"
        if max_rows:
            message += f", and more only if --max-rows {max_rows:,} needs it"
        else:
            message += " (--max-rows fetches less)"
        log.info(f"{message}. Unpacked, it takes as much again.")


def is_cached(repo: str, commit: str, config: str | None, split: str, max_rows: int | None) -> bool:
    for question in [("files", config, split), ("rows", config, split, max_rows)]:
        files = revisions.read_note(repo, commit, question)
        if files and all_exist(files):
            return True
    return False


def is_downloaded(repo: str, file: RepoFile) -> bool:
    """The Hub's cache names a file after its content, so all commits share it."""
    folder = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="dataset"))
    return (folder / "blobs" / (file.lfs.sha256 if file.lfs else file.blob_id)).exists()


def download(repo: str, name: str, what: str) -> Path:
    """One archive of a repository whose rows have been read, from the same commit."""
    if Path(repo).exists():
        return Path(repo, name)
    commit = revisions.pinned().get(repo)
    cached = try_to_load_from_cache(repo, name, revision=commit, repo_type="dataset")
    if isinstance(cached, str):
        return Path(cached)

    def fetch() -> str:
        plan = hf_hub_download(repo, name, repo_type="dataset", revision=commit, dry_run=True)
        if plan.will_download:
            size = console.size(plan.file_size or 0)
            log.info(f"Downloading {size} of {what}. Unpacked, they take as much again.")
        return hf_hub_download(repo, name, repo_type="dataset", revision=commit)

    return Path(revisions.request(repo, fetch))


def text_files(repo: str, config: str | None, split: str) -> list[Path]:
    """Download all of a repository of JSON, sheets or image folders. Lists the split's files."""

    def fetch(commit: str | None) -> list[str]:
        source = builder(repo, commit, config)
        urls = source.config.data_files[split]
        listed = [url for url in urls if Path(url).suffix.lower() in SUFFIXES]
        if source.name == "parquet" or not listed or commit is None:
            return []
        folder = Path(snapshot_download(repo, repo_type="dataset", revision=commit))
        return [str(folder / url.partition(f"@{commit}/")[2]) for url in listed]

    files = remembered(repo, ("files", config, split), fetch, all_exist)
    if files:
        revisions.mark_downloaded(repo)
    return [Path(file) for file in files]


def arrow_files(dataset: Any) -> list[str]:
    return [file["filename"] for file in dataset.cache_files]


def read(repo: str, config: str | None, split: str, max_rows: int | None) -> Rows:
    """One split. Parquet comes shard by shard, so that a row limit fetches only what it needs."""
    import datasets

    def fetch(commit: str | None) -> list[str]:
        source = builder(repo, commit, config)
        urls = source.config.data_files[split]
        if source.name != "parquet":
            return arrow_files(datasets.load_dataset(repo, config, split=split, revision=commit))
        files = []
        rows = 0
        for url in console.progress(urls, desc=f"{repo} {config or ''}", unit="shard"):
            shard = datasets.Dataset.from_parquet(url)
            files += arrow_files(shard)
            rows += len(shard)
            if max_rows and rows >= max_rows:
                break
        return files

    datasets.disable_progress_bars()
    files = remembered(repo, ("rows", config, split, max_rows), fetch, all_exist)
    revisions.mark_downloaded(repo)
    whole = datasets.concatenate_datasets([datasets.Dataset.from_file(file) for file in files])
    return from_dataset(whole)
