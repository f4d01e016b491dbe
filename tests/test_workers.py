"""Loader workers: batches arrive, or the run ends with the cause."""

import os
import resource
import sys
import threading
import time
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import CPU, Parts, argv, finish, run, start
from torch.utils.data import DataLoader, get_worker_info
from tqdm import tqdm

import data
import train_ddp
from vlm_ddp.inputs import MicroBatch
from vlm_ddp.parallel import launch, workers
from vlm_ddp.util import console


def loader_of(dataset, **others):
    options = data.loader_options(1, SimpleNamespace(device=CPU))
    return DataLoader(dataset, batch_size=None, **options, **others)


@given(st.lists(st.integers(0, 2 * workers.DATAGRAM_BYTES), max_size=8))
def test_messages_of_any_size_arrive_whole_and_in_order_and_leave_no_file_open(sizes):
    queue = workers.Queue()
    open_files = psutil.Process().num_fds()
    messages = [bytes([number]) * size for number, size in enumerate(sizes)]
    for message in messages:
        queue.put(message)
    assert [queue.get(timeout=1) for _ in messages] == messages
    assert psutil.Process().num_fds() <= open_files


class WithoutSharedMemory:
    def __init__(self, collator):
        self.collator = collator

    def __getitem__(self, step):
        mapped = {region.path for region in psutil.Process().memory_maps()}
        return self.collator[step], {path for path in mapped if path.startswith("/dev/shm")}


@pytest.mark.parametrize("memfd", [False, True])
def test_batches_travel_without_shared_memory_on_any_build(tiny, docs, monkeypatch, memfd):
    if not memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    elif not hasattr(os, "memfd_create"):
        pytest.skip("this build of Python has no memfd_create")
    parts = Parts(tiny("smolvlm"), docs)
    dataset = WithoutSharedMemory(parts.collator)
    sampler = data.GroupedSampler(parts.examples, 13, 13, 1, 0)
    (((batch,), in_worker),) = loader_of(dataset, sampler=sampler)
    (expected,), in_rank = dataset[next(iter(sampler))]
    assert in_worker <= in_rank
    for got, wanted in (
        (batch.images[0].tensors["pixel_values"], expected.images[0].tensors["pixel_values"]),
        (batch.inputs.ids, expected.inputs.ids),
    ):
        assert torch.equal(got, wanted) and not got.is_shared()


def add_a_lambda(batch):
    batch.extra = lambda: None


def fill_the_disk(batch):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


def use_up_descriptors(batch, pid=0):
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, 3))


def use_up_the_ranks_descriptors(batch):
    use_up_descriptors(batch, os.getppid())


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


def add_what_cannot_be_unpickled(batch):
    batch.extra = Unreadable()


def raise_an_error(batch):
    raise ValueError("my own words")


def raise_what_cannot_be_pickled(batch):
    class LocalError(Exception):
        pass

    raise LocalError("my own words")


def with_fault(fault, words):
    """Strikes in the last rank's worker, at its second step."""
    is_last_rank = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
    collate, steps = data.Collator.collate, []

    def faulty(self, chunk):
        batch = collate(self, chunk)
        if get_worker_info() and is_last_rank:
            steps.append(batch)
            if len(steps) == 2:
                fault(batch)
        return batch

    data.Collator.collate = faulty
    return train_ddp.main(words)


def as_on_a_gpu(fault, words):
    """There a thread of the loader receives the batches, and pins them."""
    options = data.loader_options

    def with_pinning(*arguments):
        torch.accelerator.is_available = lambda: True
        torch.accelerator.current_accelerator = lambda **_: CPU
        torch.accelerator.current_device_index = lambda: 0
        torch.accelerator.set_device_index = lambda _: None
        MicroBatch.pin_memory = lambda batch: batch
        return options(*arguments) | {"pin_memory": True}

    data.loader_options = with_pinning
    train_ddp.train_step = lambda *_: ({"loss": torch.zeros(())}, torch.zeros(()))
    return with_fault(fault, words)


def errors_of(main, ranks, tiny, docs, tmp_path):
    words = argv(tiny("smolvlm"), docs, tmp_path / "run", "--num-workers", 1, "--no-validation")
    with launch.meeting_point():
        statuses = finish(start(words, ranks, main, log=tmp_path / "log"), timeout=30)
    output = (tmp_path / "log").read_text()
    assert statuses == [1] * ranks, output
    return "\n".join(line for line in output.splitlines() if "error: " in line)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (add_a_lambda, "<lambda>"),
        (fill_the_disk, "File too large"),
        (use_up_descriptors, "Too many open files"),
        (use_up_the_ranks_descriptors, "Too many open files"),
        (add_what_cannot_be_unpickled, "not a number"),
        (raise_an_error, "ValueError: my own words"),
        (raise_what_cannot_be_pickled, "LocalError: my own words"),
    ],
)
def test_a_batch_that_cannot_travel_stops_every_rank_with_the_cause_on_top(
    tiny, docs, tmp_path, fault, cause
):
    assert cause in errors_of(partial(with_fault, fault), 2, tiny, docs, tmp_path)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(add_a_lambda, "<lambda>"), (add_what_cannot_be_unpickled, "not a number")],
)
def test_the_cause_gets_past_the_thread_that_pins_memory(tiny, docs, tmp_path, fault, cause):
    assert cause in errors_of(partial(as_on_a_gpu, fault), 1, tiny, docs, tmp_path)


def test_a_step_that_cannot_be_sent_to_a_worker_is_an_error(
    tiny, docs, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(data.GroupedSampler, "__iter__", lambda _: iter([(0, lambda: None)]))
    words = argv(tiny("smolvlm"), docs, tmp_path / "run", "--num-workers", 1, "--no-validation")
    run(words, status=1)
    assert "can't send a step to a loader worker" in capsys.readouterr().err


@pytest.mark.parametrize("count", [0, 1])
def test_a_stray_stop_iteration_is_not_taken_for_the_end_of_an_epoch(
    tiny, docs, tmp_path, monkeypatch, capsys, count
):
    monkeypatch.setattr(data, "augment", lambda *_: next(iter([])))
    run(argv(tiny("smolvlm"), docs, tmp_path / "run", "--num-workers", count), status=1)
    assert (
        "a `next` found nothing" in capsys.readouterr().err.partition("error: ")[2].splitlines()[0]
    )


class Logging:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        console.log.info("from the worker")
        return "done"


def test_a_worker_can_log_though_it_was_started_while_another_thread_did():
    console.setup()
    is_writing = threading.Event()

    def write_slowly():
        with tqdm.get_lock():
            is_writing.set()
            time.sleep(0.5)

    threading.Thread(target=write_slowly).start()
    is_writing.wait()
    assert list(loader_of(Logging(), timeout=30)) == ["done"]


def noting_imports(file, words):
    """Notes the package of each module that a worker imports, or a thread of the rank."""
    rank = os.getpid()

    def find_spec(name, *_):
        with open(file, "a") as notes:
            if os.getpid() != rank:
                print("worker", name.partition(".")[0], file=notes)
            elif threading.current_thread() is not threading.main_thread():
                print("thread", name.partition(".")[0], file=notes)

    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))
    return train_ddp.main(words)


def test_a_worker_imports_no_package_that_a_thread_may_be_importing_at_the_fork(
    tiny, docs, tmp_path
):
    more = ("--num-workers", 1, "--use-lora", "--augment", "--log-predictions", "--max-steps", 2)
    words = argv(tiny("smolvlm"), docs, tmp_path / "run", *more, "--report-to", "wandb")
    with launch.meeting_point():
        assert finish(start(words, 1, partial(noting_imports, tmp_path / "imports"))) == [0]
    packages = {"worker": set(), "thread": set()}
    for line in (tmp_path / "imports").read_text().splitlines():
        who, package = line.split()
        packages[who].add(package)
    assert packages["thread"] and not packages["thread"] & packages["worker"]
