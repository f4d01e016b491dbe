"""`make test-wheel`: install into another environment, and use the command from an empty folder.

That environment has no extra, and it has Hugging Face's `evaluate`.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT, metrics

pytestmark = [pytest.mark.wheel, pytest.mark.timeout(2400)]  # the first test installs torch
SHIPPED = ("train_ddp.py", "data.py", "models.py", "evaluate.py", "tasks", "recipes", "vlm_ddp")
SHIPPED += ("lessons", "docs/changes", "docs/mask.png")
SHIPPED += ("docs/extending.md", "docs/lessons.md", "docs/walkthrough.md")


def call(*words, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, words)), cwd=cwd, env=environment, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The `bin` folder of a new environment."""
    folder = tmp_path_factory.mktemp("environment")
    call(sys.executable, "-m", "venv", folder, cwd=folder)
    call(folder / "bin/pip", "install", "evaluate", cwd=folder)
    yield folder / "bin"
    shutil.rmtree(folder)  # it has several gigabytes


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, programs, tmp_path_factory):
    source = tmp_path_factory.mktemp("source") / "vlm-ddp"
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "model_checkpoints"),
    )
    shutil.copy(ROOT / ".gitignore", source)
    if request.param == "wheel":
        # This builds a source archive, and the wheel from that.
        call(sys.executable, "-m", "build", "--outdir", source / "dist", cwd=source)
        (package,) = source.glob("dist/*.whl")
    else:
        for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
            call(
                "git", "-c", "user.name=test", "-c", "user.email=test@localhost", *words, cwd=source
            )
        package = f"git+file://{source}"
    call(programs / "pip", "uninstall", "-y", "vlm-ddp", cwd=source.parent)
    call(programs / "pip", "install", package, cwd=source.parent)
    shutil.rmtree(source)
    return programs / "vlm-ddp"


def test_the_command_trains_and_evaluates_on_two_ranks_beside_the_evaluate_package(
    installed, tmp_path
):
    assert "site-packages" in call(
        installed.parent / "python", "-c", "import evaluate; print(evaluate.__file__)", cwd=tmp_path
    )
    words = [
        *("--dataset", "demo", "--max-rows", 16),
        *("--nproc", 2, "--max-new-tokens", 3, "--precision", "fp32"),
    ]
    training = ["--model", "random:smolvlm", "--use-lora", "--epochs", 1]
    output = call(installed, "train", *words, *training, cwd=tmp_path)
    (folder,) = tmp_path.glob("model_checkpoints/[!.]*")
    assert "on 2 ranks" in output
    assert output.splitlines()[-1].startswith("  vlm-ddp evaluate --model")

    call(installed, "evaluate", *words, "--model", folder, "--loss", cwd=tmp_path)
    scores = json.loads((tmp_path / "evaluation/metrics.json").read_text())
    assert scores["loss"] == pytest.approx(metrics(folder)[-1]["demo_val_loss"], abs=1e-5)
    assert scores["count"] == 16

    call(installed, "export", folder, "--output", "merged", cwd=tmp_path)
    assert (tmp_path / "merged/model.safetensors").exists()
    program = """
import vlm_ddp
from PIL import Image
print(len(vlm_ddp.load("merged").extract(Image.new("RGB", (64, 64))).confidence))
"""
    assert call(installed.parent / "python", "-c", program, cwd=tmp_path) == "4\n"


def test_recipes_and_tasks_ship_and_a_copy_is_whole(installed, tmp_path):
    words = ["--config", "recipes/text_to_video_small.yaml"]
    words += ["--max-steps", 2, "--max-val-item-count", 1]
    assert "Finished" in call(installed, "train", *words, "--report-to", "none", cwd=tmp_path)
    call(installed, "copy", "mine", cwd=tmp_path)
    files = [file for file in (tmp_path / "mine").rglob("*") if file.is_file()]
    copied = {file.relative_to(tmp_path / "mine").as_posix() for file in files}
    in_git = call(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", *SHIPPED, cwd=ROOT
    )
    assert copied == set(in_git.splitlines())

    flags = tmp_path / "mine/vlm_ddp/flags.py"
    flags.write_text(flags.read_text().replace("passes over the data", "my own words"))
    assert "my own words" in call(
        installed.parent / "python", "train_ddp.py", "--help", cwd=tmp_path / "mine"
    )
