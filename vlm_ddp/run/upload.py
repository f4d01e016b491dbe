"""Uploading a model to the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub import HfApi

from vlm_ddp.util.checkpoint_format import OPTIMIZER, STATE
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import RunFailed, UserError, first_line


def check_access(repo: str, public: bool) -> str:
    """Create the repository before any training is spent. Returns its full name."""
    try:
        repo = HfApi().create_repo(repo, private=not public, exist_ok=True).repo_id
        HfApi().auth_check(repo, write=True)
        private = HfApi().model_info(repo).private
    except Exception as error:  # the client raises its HTTP library's own errors too
        raise UserError(
            f"can't write to {repo} on the Hub ({first_line(error)}); "
            "run `hf auth login` with a write token"
        ) from None
    if not private and not public:
        raise UserError(
            f"{repo} exists and is public; pass --public to upload there, or choose another name"
        )
    return repo


def push(folder: Path, repo: str) -> None:
    """The model, its processor and its card; not the optimizer's state or the run's settings."""
    try:
        left_out = [f"{OPTIMIZER}/*", STATE]
        HfApi().upload_folder(repo_id=repo, folder_path=folder, ignore_patterns=left_out)
    except Exception as error:
        raise RunFailed(
            f"the upload failed ({first_line(error)}); {folder} is safe, "
            "and the same command tries again"
        ) from None
    log.info(f"Uploaded {folder} to {repo}.")
