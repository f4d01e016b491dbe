import os

import pytest
import support
from hypothesis import settings

from vlm_ddp.nets import random_models

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No network, no key, and none of the user's caches."""
    home = tmp_path_factory.mktemp("home")
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        del os.environ[name]
    os.environ.update(
        VLM_DDP_CACHE=str(home / "cache"), NETRC=str(home / "netrc"), WANDB_ERROR_REPORTING="false"
    )


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLM_DDP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("smolvlm") is the folder of a small model of the real class."""
    folder = tmp_path_factory.mktemp("models")

    def model(family):
        if not (folder / family).exists():
            random_models.write(family, folder / family, support.CORPUS)
        return folder / family

    return model


@pytest.fixture(scope="session")
def docs(tmp_path_factory):
    return support.write_documents(tmp_path_factory.mktemp("data") / "docs")
