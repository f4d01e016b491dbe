"""The lessons print what docs/lessons.md says."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
LESSONS = sorted(
    file.stem for file in ROOT.glob("lessons/*.py") if file.stem not in ("__init__", "common")
)


def documented():
    """The page's table, as {lesson: {measure: (wrong, right)}}. The numbers stay text."""
    page = (ROOT / "docs/lessons.md").read_text(encoding="utf-8")
    table = [line for line in page.splitlines() if line.startswith("|")]
    lessons = {}
    for line in table[2:]:
        link, _, measure, wrong, right = (cell.strip() for cell in line.split("|")[1:-1])
        if link:  # an empty cell continues the lesson above
            name = link.split("`")[1]
            lessons[name] = {}
        lessons[name][measure] = (wrong, right)
    return lessons


def printed(name):
    command = [sys.executable, "-m", f"lessons.{name}"]
    output = subprocess.check_output(command, cwd=ROOT, text=True, timeout=120)
    rows = re.findall(r"^(\S.*?) {2,}([\d.]+) +([\d.]+)$", output, re.MULTILINE)
    return {measure: (float(wrong), float(right)) for measure, wrong, right in rows}


def to_its_last_digit(figure):
    """A whole number must match exactly, and 1.65 stands for 1.645 to 1.655."""
    decimals = len(figure.partition(".")[2])
    if decimals == 0:
        return int(figure)
    return pytest.approx(float(figure), abs=0.51 * 10**-decimals)


def test_the_page_lists_every_lesson():
    assert sorted(documented()) == LESSONS


@pytest.mark.parametrize("name", LESSONS)
def test_a_lesson_prints_the_numbers_on_the_page(name):
    expected = {
        measure: (to_its_last_digit(wrong), to_its_last_digit(right))
        for measure, (wrong, right) in documented()[name].items()
    }
    assert printed(name) == expected


ABORTS_AT_THE_END = """
import atexit, os
from lessons.common import on_two_ranks, show

def lesson(rank):
    atexit.register(os.abort)  # as a thread of gloo does, now and then, while Python shuts down
    show({"loss": (1, 2)}, "The moral.")

if __name__ == "__main__":
    on_two_ranks(lesson)
"""


def test_a_lesson_ends_well_whatever_its_ranks_leave_behind(tmp_path, monkeypatch):
    (tmp_path / "lesson.py").write_text(ABORTS_AT_THE_END)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    output = subprocess.check_output([sys.executable, "lesson.py"], cwd=tmp_path, text=True)
    assert output.endswith("The moral.\n")
