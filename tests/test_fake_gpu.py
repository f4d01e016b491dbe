"""What a step would launch on a GPU, counted without one."""

from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
from support import FORKS, finish, start

from benchmarks import count
from benchmarks.jobs import JOBS


def count_steps(name, folder):
    steps = count.steps(JOBS[name], folder, tiny=True).values()
    return [SimpleNamespace(flops=step.flops, operations=step.operations) for step in steps]


@pytest.mark.parametrize("name", ["gpu-florence", "gpu-qwen3-vl"])
def test_on_a_fake_gpu_a_step_does_less_than_a_plain_one(tmp_path, name):
    finish(start([], 0))  # starts the server that processes are forked from
    with ProcessPoolExecutor(1, FORKS) as process:  # a fake GPU changes PyTorch for good
        first, later, plain = process.submit(count_steps, name, tmp_path).result()
    assert 0 < later.flops < first.flops < plain.flops
    assert later.operations.total() < 0.6 * plain.operations.total()
    assert "_local_scalar_dense" not in later.operations  # reading a value back
    assert ("_flash_attention_backward" in later.operations) == (name == "gpu-qwen3-vl")
