"""Every task goes through the one loop, and so gets its guarantees."""

import pytest
from safetensors.torch import load_file
from samples import TASKS, task_words
from support import NO_DROPOUT, assert_same_metrics, assert_same_weights, cut_back, metrics, train
from torch.testing import assert_close

from vlm_ddp.nets.generation import Sampling
from vlm_ddp.util import checkpoint_format

SAME = (
    *NO_DROPOUT,
    "--global-batch-size",
    4,
    "--lr",
    1e-4,
    "--save-steps",
    1,
    "--keep-checkpoints",
    9,
)
LAYOUTS = {
    "ddp": (2, "--batch-size", 1),
    "fsdp": (2, "--parallel", "fsdp", "--eval-batch-size", 1, "--activation-checkpointing"),
    "zero on 2 x 2": (4, "--parallel", "zero", "--tensor-parallel", 2),
}


@pytest.fixture(scope="module", params=TASKS)
def alone(request, tiny, docs, tmp_path_factory):
    """A run on one rank, and a way to start others like it."""
    folder = tmp_path_factory.mktemp(request.param)
    model, dataset, *words = task_words(request.param, folder, tiny, docs)

    def like(output, *more, **options):
        return train(model, dataset, output, *words, *SAME, *more, **options)

    return like(folder / "alone"), like


def assert_same_run(a, b, tolerance):
    assert_same_weights(a / "epoch_2", b / "epoch_2", tolerance)
    assert_same_metrics(a, b, 10 * tolerance)
    for head in a.glob("epoch_2/task_head.safetensors"):
        assert_close(load_file(head), load_file(b / "epoch_2" / head.name), atol=tolerance, rtol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_matches_one_process(alone, tmp_path, layout):
    (one, like), (ranks, *more) = alone, LAYOUTS[layout]
    assert_same_run(one, like(tmp_path / "run", *more, ranks=ranks), 1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_with_activation_checkpointing_stays_close(
    alone, tmp_path, monkeypatch, precision
):
    one, like = alone
    if "reward" in metrics(one)[1]:  # rounding would tip a few of GRPO's draws, so they are blind
        choose = Sampling.choose

        def blindly(sampling, logits, seeds):
            return choose(sampling, logits.masked_fill(logits.isfinite(), 0), seeds)

        monkeypatch.setattr(Sampling, "choose", blindly)
        one = like(tmp_path / "exact")
    more = ("--precision", precision, "--activation-checkpointing", "--num-workers", 1)
    if precision == "fp16":  # its first updates may overflow, until the loss scale has come down
        more += ("--max-steps", 10)
    half = like(tmp_path / "run", *more)
    exact, rounded = metrics(one)[1], metrics(half)[1]
    assert rounded["train_loss"] == pytest.approx(exact["train_loss"], rel=0.05, abs=1e-6)
    # fp16's first step may overflow, and then has no norm. GRPO's loss is about zero.
    if precision == "bf16" or "reward" in exact:
        assert rounded["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.05)


def test_a_resume_is_bit_for_bit(alone, tmp_path):
    one, like = alone
    resumed = like(cut_back(one, tmp_path / "run", 1))
    assert "Resuming" in (resumed / "train.log").read_text()
    assert_same_run(one, resumed, 0)
    assert checkpoint_format.newest(resumed).name == "epoch_2"


@pytest.mark.parametrize("name", ["nothing", "__init__", "..data", "os"])
def test_only_the_files_in_tasks_can_be_named(tiny, docs, tmp_path, capsys, name):
    train(tiny("smolvlm"), docs, tmp_path / "run", "--task", name, status=2)
    assert (
        "tasks/ has dpo, grpo, llava_pretrain, text_to_video, video_score"
        in capsys.readouterr().err
    )
