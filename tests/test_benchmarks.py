"""The benchmark's driver, on tiny models."""

import sys
import time
from itertools import groupby

import pytest
from support import ROOT, read_rows

from benchmarks import compare, inputs, trainers
from benchmarks.jobs import JOBS, Setup
from benchmarks.scripts import Timed, in_turns


def test_another_checkout_gets_our_flags_and_runs_its_own_script(tmp_path):
    setup = Setup(tmp_path, offline=True, tiny=True, checkout=tmp_path / "old")
    for name, script in {"dpo-4": "train_ddp.py", "evaluate": "evaluate.py"}.items():
        settings = inputs.prepare(name, JOBS[name], setup)
        _, our_script, *our_flags = trainers.command("ours", settings, tmp_path, setup)
        _, its_script, *its_flags = trainers.command("checkout", settings, tmp_path, setup)
        assert (our_script, its_script) == (str(ROOT / script), str(setup.checkout / script))
        assert our_flags == its_flags


def test_a_repeated_seed_replaces_its_earlier_time():
    times = [(0, 90.0), (1, 2.0), (2, 3.0), (0, 1.0)]
    results = [{"trainer": "ours", "seed": seed, "seconds": seconds} for seed, seconds in times]
    assert compare.medians(results) == {"ours": {"seconds": 2.0, "runs": 3}}


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--checkout", "nowhere"], "has no train_ddp.py"), (["--peers", "tlr"], "no peer tlr")],
)
def test_a_wrong_trainer_is_refused_before_any_run(capsys, words, message):
    with pytest.raises(SystemExit):
        compare.main(words)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_trainers_take_turns_and_give_the_same_answers(tmp_path, capsys):
    words = ["--tiny", "--jobs", "evaluate", "--precision", "fp32", "--checkout", str(ROOT)]
    compare.main([*words, "--work", str(tmp_path)])
    results = read_rows(tmp_path / "results.jsonl")
    assert [result["trainer"] for result in results] == ["ours", "checkout", "generate"]
    assert "120 of 120 answers are ours" in capsys.readouterr().out


def test_in_short_turns_only_one_process_runs_and_each_is_charged_its_own_time(tmp_path):
    ticks = "import sys, time\nfor _ in range(60): time.sleep(0.01); print(time.time())"
    runs = [Timed([sys.executable, "-c", ticks], tmp_path / name, tmp_path) for name in "ab"]
    started = time.perf_counter()
    in_turns(runs, 0.2)
    assert sum(run.seconds for run in runs) <= time.perf_counter() - started
    assert all(run.figures["seconds"] >= 0.5 for run in runs)

    events = sorted(
        (float(t), run.log_file) for run in runs for t in run.log_file.read_text().split()
    )
    turns = len(list(groupby(log for _, log in events)))
    assert 2 < turns <= 2 * len(runs) + sum(run.seconds for run in runs) / 0.2
