"""The check at the start catches a level that is wrong, and lets a right one pass."""

import pytest
import torch
from support import cut_back, metrics, train, write_rows

from vlm_ddp.nets.check import Check
from vlm_ddp.nets.sharing import prefix

SHORT = ("--use-lora", "--max-steps", 1, "--no-validation")


def ignore_the_window(monkeypatch):
    blocks = prefix.Tree.blocks
    monkeypatch.setattr(prefix.Tree, "blocks", lambda row, *_: blocks(row, torch.ge, False))


def count_positions_as_in_text(monkeypatch):
    monkeypatch.setattr(prefix, "positions", lambda net, packed: packed.depths.expand(3, 1, -1))


def run_recurrent_layers_along_the_row(monkeypatch):
    monkeypatch.setattr(prefix.Tree, "mix", lambda row, mixer, forward, hidden: forward(hidden))


FAULTS = [
    ("gemma3", ignore_the_window, "features"),
    ("qwen3_vl", count_positions_as_in_text, "features"),
    ("qwen3_5", run_recurrent_layers_along_the_row, "features"),
    ("lfm2_vl", run_recurrent_layers_along_the_row, "features"),
]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("family", "spoil", "level"), FAULTS)
def test_a_fault_steps_down_a_level_and_says_why(
    tiny, docs, tmp_path, monkeypatch, capsys, family, spoil, level, precision
):
    more = (*SHORT, "--precision", precision)
    train(tiny(family), docs, tmp_path / "right", *more)
    assert "Sharing: prefix, checked on" in capsys.readouterr().out
    spoil(monkeypatch)
    train(tiny(family), docs, tmp_path / "wrong", *more)
    printed = capsys.readouterr().out
    assert "Sharing: prefix is not exact for this model: " in printed
    assert f"Sharing: {level}, checked on" in printed
    losses = [metrics(tmp_path / name)[-1]["train_loss"] for name in ("right", "wrong")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5 if precision == "fp32" else 0.05)


def test_a_named_level_that_is_wrong_is_refused(tiny, docs, tmp_path, monkeypatch, capsys):
    ignore_the_window(monkeypatch)
    train(tiny("gemma3"), docs, tmp_path / "a", *SHORT, "--sharing", "prefix", status=2)
    assert "--sharing prefix is not exact for this model" in capsys.readouterr().err
    train(tiny("florence2"), docs, tmp_path / "b", *SHORT, "--sharing", "prefix", status=2)
    assert "its image tokens attend to the question" in capsys.readouterr().err


def test_rows_over_the_length_limit_do_not_hide_the_images_from_the_check(tiny, docs, tmp_path):
    row = {"image": str(docs / "images/0.png"), "question": "Who sent it?"}
    rows = [row | {"answer": f"{n} " * 200} for n in range(60)] + [row | {"answer": "x"}]
    dataset = write_rows(tmp_path / "rows.jsonl", rows)
    more = ("--max-length", 100, "--no-validation", "--max-steps", 1, "--skip-bad-rows")
    folder = train(tiny("smolvlm"), dataset, tmp_path / "run", *more)
    assert "Parameters that train: vision 7,824 of 7,824" in (folder / "train.log").read_text()


def test_a_resume_keeps_the_level_without_another_check(tiny, docs, tmp_path, monkeypatch):
    ignore_the_window(monkeypatch)
    more = ("--use-lora", "--max-steps", 2, "--save-steps", 1, "--val-metrics", "loss")
    whole = train(tiny("gemma3"), docs, tmp_path / "whole", *more)
    monkeypatch.delattr(Check, "choose")
    resumed = train(tiny("gemma3"), docs, cut_back(whole, tmp_path / "resumed", 1), *more)
    assert metrics(resumed) == metrics(whole)
