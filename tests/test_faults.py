"""`make test-slow`: kills at random moments, and a link cut between two hosts."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest
from support import ROOT, argv, assert_same_weights, finish, metrics, start, train, without

from vlm_ddp.parallel import launch
from vlm_ddp.util import checkpoint_format

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
KILLS = 25  # in each of four set-ups


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("mode", [(), ("--use-lora",)], ids=["full", "lora"])
def test_runs_killed_at_random_moments_end_on_the_unbroken_weights(
    tiny, docs, tmp_path, monkeypatch, ranks, mode
):
    """Dropout is on, every step is saved, and each run starts with an empty cache.

    Kills may repeat in a run.
    """
    more = (
        *mode,
        "--dropout",
        0.1,
        "--global-batch-size",
        4,
        "--save-steps",
        1,
        "--epochs",
        3,
        "--eval-steps",
        3,
    )

    def attempt(folder, kill_after=None):
        """(whether it was killed, seconds since its folder was set up)"""
        starts = folder / "starts.jsonl"
        before = starts.stat().st_size if starts.exists() else 0
        with launch.meeting_point():
            processes = start(
                argv(tiny("smolvlm"), docs, folder, *more), ranks, log=tmp_path / "log"
            )
            while processes[0].is_alive() and not (
                starts.exists() and starts.stat().st_size > before
            ):
                time.sleep(0.002)
            began = time.time()
            processes[0].join(kill_after)
            if killed := processes[0].is_alive():
                for process in rng.sample(processes, ranks):
                    process.kill()
            statuses = finish(processes)
        assert killed or statuses == [0] * ranks, (tmp_path / "log").read_text()[-2000:]
        return killed, time.time() - began

    rng, whole = random.Random(ranks + len(mode)), tmp_path / "whole"
    duration = attempt(whole)[1]
    kills = in_saves = runs = 0
    while kills < KILLS:
        runs += 1
        monkeypatch.setenv("VLM_DDP_CACHE", str(tmp_path / f"cache{runs}"))
        folder = tmp_path / f"run{runs}"
        while attempt(folder, rng.uniform(0, duration * 0.6) if kills < KILLS else None)[0]:
            kills, in_saves = (
                kills + 1,
                in_saves + any(draft.is_dir() for draft in folder.glob(".draft-*")),
            )
        assert_same_weights(folder / "epoch_3", whole / "epoch_3")
        assert metrics(folder) == metrics(whole)
    print(f"\n{kills} kills, {in_saves} of them inside a save, in {runs} runs on {ranks} ranks")
    assert in_saves


@contextmanager
def two_hosts():
    """Network namespaces joined by one link. Yields a function that runs `ip` in one of them."""
    names = [f"vlm-ddp-{os.getpid()}-{n}" for n in range(2)]

    def ip(host, *words):
        subprocess.run(["ip", "-n", names[host], *words], check=True)

    try:
        for name in names:
            subprocess.run(["ip", "netns", "add", name], check=True)
        ip(0, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for host in range(2):
            ip(host, "address", "add", f"10.99.0.{host + 1}/24", "dev", "wire")
            ip(host, "link", "set", "wire", "up")
            ip(host, "link", "set", "lo", "up")
        yield names, ip
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.skipif(
    os.geteuid() or not shutil.which("ip"), reason="network namespaces need root and iproute2"
)
def test_a_link_cut_between_two_hosts_gives_a_clear_failure_and_then_an_exact_resume(
    tiny, docs, tmp_path
):
    more = (
        "--use-lora",
        "--global-batch-size",
        4,
        "--epochs",
        30,
        "--timeout-minutes",
        0.2,
        "--val-metrics",
        "loss",
    )
    whole = train(tiny("florence2"), docs, tmp_path / "whole", *more, ranks=2)
    words = argv(tiny("florence2"), docs, folder := tmp_path / "run", *more)
    words = without(words, "--nproc")

    @contextmanager
    def launched():
        """Each host has a cache of its own."""
        processes = [
            subprocess.Popen(
                [
                    *(
                        "ip",
                        "netns",
                        "exec",
                        names[host],
                        sys.executable,
                        "-m",
                        "torch.distributed.run",
                        "--nnodes=2",
                    ),
                    *(
                        f"--node-rank={host}",
                        "--master-addr=10.99.0.1",
                        ROOT / "train_ddp.py",
                        *words,
                    ),
                ],
                env=os.environ | {"VLM_DDP_CACHE": str(tmp_path / f"cache{host}")},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,
            )
            for host in range(2)
        ]
        try:
            yield processes
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)

    with two_hosts() as (names, ip):
        with launched() as processes:
            while not (folder / "epoch_2").exists():
                assert processes[0].poll() is None, processes[0].communicate()[0]
                time.sleep(0.01)
            ip(1, "link", "set", "wire", "down")
            for process in processes:
                output = process.communicate(timeout=120)[0]
                assert process.returncode and "lost contact with the other ranks" in output, output
        assert checkpoint_format.newest(folder).name != "epoch_30"
        ip(1, "link", "set", "wire", "up")
        with launched() as processes:
            for process in processes:
                output = process.communicate(timeout=300)[0]
                assert process.returncode == 0, output
    assert_same_weights(folder / "epoch_30", whole / "epoch_30")
    assert metrics(folder) == metrics(whole)
    assert all(list((tmp_path / f"cache{host}").glob("features/*/*")) for host in range(2))
