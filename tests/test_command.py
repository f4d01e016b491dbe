"""The `vlm-ddp` command, and what a run prints."""

import re
import subprocess
import sys

import pytest
from support import ROOT, argv, script

from vlm_ddp import command


def vlm_ddp(*words, cwd=ROOT):
    """Also says which heavy libraries were imported."""
    code = f"""
import atexit, sys
sys.path.append({str(ROOT)!r})
heavy = {{"torch", "numpy"}}
atexit.register(lambda: print("imported", heavy & sys.modules.keys(), file=sys.stderr))
from vlm_ddp.command import main
main()
"""
    return subprocess.run(
        [sys.executable, "-P", "-c", code, *map(str, words)],
        cwd=cwd,
        text=True,
        capture_output=True,
    )


@pytest.mark.parametrize("name", [*command.COMMANDS, "copy"])
def test_help_answers_without_loading_a_heavy_library(name):
    done = vlm_ddp(name, "--help")
    assert done.returncode == 0
    assert f"usage: vlm-ddp {name}" in done.stdout
    assert "imported set()" in done.stderr


def test_help_is_grouped_and_shows_defaults_and_a_tasks_flags():
    text = " ".join(vlm_ddp("train", "--help").stdout.split())
    assert "optimizer: --epochs N passes over the data (default: 10)" in text
    assert "--scores" not in text
    text = " ".join(vlm_ddp("train", "--task", "video_score", "--help").stdout.split())
    assert "video_score: --scores" in text


def test_help_says_that_the_image_size_may_be_an_area():
    text = " ".join(vlm_ddp("train", "--help").stdout.split())
    assert re.search(r"--image-size N [^-]* area", text)


@pytest.mark.parametrize(
    "words", [("fly",), ("train", "--epochs", "many"), ("train", "--config", "absent")], ids=str
)
def test_a_typing_error_gets_one_line_at_once(words):
    done = vlm_ddp(*words)
    assert done.returncode == 2 and re.fullmatch(r"error: .*\nimported set\(\)\n", done.stderr)


def test_a_copy_runs_its_own_edits_and_is_never_overwritten(tiny, docs, tmp_path):
    assert vlm_ddp("copy", tmp_path / "mine").returncode == 0
    file = tmp_path / "mine/models.py"
    file.write_text(file.read_text() + "\nprint('my models')\n")
    assert "exists" in vlm_ddp("copy", tmp_path / "mine").stderr
    words = [
        sys.executable,
        "train_ddp.py",
        *argv(tiny("smolvlm"), docs, tmp_path / "run", "--max-steps", 1),
    ]
    assert "my models" in subprocess.check_output(words, cwd=tmp_path / "mine", text=True)
    assert "my models" in next(tmp_path.glob("run/scripts/*/models.py")).read_text()
    refused = vlm_ddp("train", "--help", cwd=tmp_path / "mine")
    assert refused.returncode == 2 and "Run `python train_ddp.py` instead" in refused.stderr
    for name in ("lessons/no_sync.py", "docs/mask.png", "docs/changes/sgd.diff"):
        assert (tmp_path / "mine" / name).exists()
        assert not list(tmp_path.glob(f"run/scripts/*/{name}"))


def test_a_long_run_fits_on_a_screen_and_its_log_has_the_rest(tiny, docs, tmp_path):
    words = argv(
        tiny("smolvlm"), docs, tmp_path / "run", "--use-lora", "--epochs", 8, "--eval-steps", 1
    )
    output = script("train_ddp.py", *words, "--report-to", "wandb").communicate()[0]
    ours = r" *\d+%\||Run |Parameters |Speed-ups: |Sharing: |The first image |Data: "
    ours += r"|wandb has no key|step \d+, |ANLS on |Finished|  python evaluate"
    lines = [line for line in output.splitlines() if line.strip()]
    assert all(re.match(ours, line) for line in lines), output
    assert len([line for line in lines if "%|" not in line]) <= 22, output
    assert (tmp_path / "run/train.log").read_text().count(", docs: loss") == 33


@pytest.mark.parametrize("script_name", ["train_ddp.py", "evaluate.py"])
@pytest.mark.parametrize(("word", "status"), [("--help", 0), ("--epohcs", 2)])
def test_the_scripts_too_answer_before_they_import_torch(script_name, word, status):
    command = [sys.executable, "-X", "importtime", script_name, word]
    done = subprocess.run(command, cwd=ROOT, text=True, capture_output=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert "argparse" in imported and not imported & {"torch", "numpy", "transformers"}


def test_once_the_flags_are_read_an_edit_to_a_file_no_longer_reaches_the_run():
    program = """
import sys, train_ddp
assert "vlm_ddp.run.closing" not in sys.modules
train_ddp.console.setup()
assert "vlm_ddp.run.closing" in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0
