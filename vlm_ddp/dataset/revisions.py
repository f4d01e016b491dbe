"""Which commit of a Hub dataset a command reads, and notes of what the Hub said about each commit.

A commit never changes, so a note about it never goes stale. A command whose answers are all noted
makes one request, for the newest commit, and does without if that fails. A pinned one makes none.
"""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import HfApi, constants
from huggingface_hub.errors import RevisionNotFoundError

from vlm_ddp.util import storage
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import UserError, first_line

pins: dict[str, str] = {}  # by repository: the commits that a resumed run asks for
in_use: dict[str, str] = {}  # those of this command


def pin(revisions: dict[str, str]) -> None:
    """Before loading: read these repositories at these commits, and any other at its newest."""
    in_use.clear()
    pins.clear()
    pins.update(revisions)


def pinned() -> dict[str, str]:
    """The commit of each repository that this process has read."""
    return dict(in_use)


def note_path(*key: Any) -> Path:
    name = xxhash.xxh3_64_hexdigest(repr(key).encode())
    return storage.cache_root() / "hub" / f"{name}.json"


def read_note(*key: Any) -> Any:
    path = note_path(*key)
    return json.loads(path.read_text()) if path.exists() else None


def write_note(answer: Any, *key: Any) -> None:
    storage.write_text(note_path(*key), json.dumps(answer))


def commit_for(repo: str, question: Any) -> str:
    """A command's first question about a repository decides the commit of all the others."""
    if repo not in in_use:
        in_use[repo] = choose_commit(repo, question)
    return in_use[repo]


def choose_commit(repo: str, question: Any) -> str:
    wanted = pins.get(repo)
    if wanted:
        if read_note(repo, wanted, question) is not None:
            return wanted
        if request(repo, lambda: still_exists(repo, wanted)):
            return wanted
        log.warning(f"{repo} no longer has this run's commit {wanted[:8]}. Trying its newest.")

    downloaded = read_note(repo, "downloaded commits") or []
    cached = [commit for commit in downloaded if read_note(repo, commit, question) is not None]
    if not cached:
        return request(repo, lambda: look_up(repo))
    if constants.HF_HUB_OFFLINE:
        return cached[0]
    try:
        return look_up(repo)
    except Exception as error:  # the client raises its HTTP library's own errors too
        log.warning(f"Using the cached copy of {repo}, since the Hub failed: {first_line(error)}")
        return cached[0]


def look_up(repo: str, revision: str | None = None) -> str:
    return str(HfApi().dataset_info(repo, revision=revision, expand=["sha"], timeout=10).sha)


def still_exists(repo: str, commit: str) -> bool:
    """Owners may squash a repository's history."""
    try:
        look_up(repo, commit)
    except RevisionNotFoundError:
        return False
    return True


def mark_downloaded(repo: str) -> None:
    """This command's commit now has data here, so it can serve when the Hub is out of reach."""
    commit = in_use.get(repo)
    known = read_note(repo, "downloaded commits") or []
    if commit and commit not in known:
        write_note([commit, *known], repo, "downloaded commits")


def cannot_load(repo: str, error: Exception) -> str:
    return f"can't load the dataset {repo}: {first_line(error.__cause__ or error)}"


def request(repo: str, ask: Callable[[], Any]) -> Any:
    """Ask the Hub, a second time if need be: it turns away single requests when it is busy."""
    if constants.HF_HUB_OFFLINE:
        raise UserError(f"HF_HUB_OFFLINE is set, and {repo} is not cached with these settings")
    try:
        return ask()
    except Exception:
        time.sleep(1)
    try:
        return ask()
    except Exception as error:  # the clients raise their HTTP library's own errors too
        message = cannot_load(repo, error)
        known = read_note(repo, "downloaded commits")
        if known and in_use.get(repo) not in known and repo not in pins:
            message += " With HF_HUB_OFFLINE=1, an earlier commit in the cache is used."
        raise UserError(message) from None
