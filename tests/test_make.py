"""The Makefile's environment. Nothing is installed here."""

import shutil
import subprocess
import sys

import pytest
from support import ROOT


@pytest.fixture
def make(tmp_path):
    for name in ("Makefile", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)

    def call(python):
        command = ["make", "--no-print-directory", ".venv/pyvenv.cfg", f"PYTHON={python}"]
        return subprocess.run(command, cwd=tmp_path, text=True, capture_output=True)

    return call


def write_old_python(path):
    """This interpreter, which says that it is 3.11."""
    path.parent.mkdir(parents=True, exist_ok=True)
    code = "import sys; sys.version_info = (3, 11, 7); $2"
    path.write_text(f'#!/bin/sh\nexec {sys.executable} -c "{code}"\n')
    path.chmod(0o755)
    return path


def test_an_older_pythons_environment_is_made_anew_and_only_once(make, tmp_path):
    write_old_python(tmp_path / ".venv/bin/python")
    for name in ("pyvenv.cfg", "installed"):
        (tmp_path / ".venv" / name).touch()
    assert make(sys.executable).returncode == 0
    assert not (tmp_path / ".venv/installed").exists()

    (tmp_path / ".venv/installed").touch()
    assert make(write_old_python(tmp_path / "python3")).returncode == 0
    assert (tmp_path / ".venv/installed").exists()


def test_too_old_a_python_is_refused_in_one_line_and_nothing_is_removed(make, tmp_path):
    old = write_old_python(tmp_path / ".venv/bin/python")
    done = make(old)
    assert done.returncode and old.exists()
    (line,) = (done.stdout + done.stderr).splitlines()
    assert "is not Python 3.15 or later" in line
