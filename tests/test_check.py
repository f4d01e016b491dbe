"""The check at the start catches a level that is wrong, and lets a right one pass."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
from support import NO_DROPOUT, Parts, cut_back, metrics, run, train, write_rows
from transformers import AutoConfig, AutoModelForImageTextToText

import evaluate
import models
import vlm_ddp
from vlm_ddp.nets import image_features
from vlm_ddp.nets.check import Check
from vlm_ddp.nets.check.sample import Sample
from vlm_ddp.nets.sharing import prefix
from vlm_ddp.nets.sharing.feature_cache import FeatureCache
from vlm_ddp.nets.speed import fused_lora
from vlm_ddp.util import scripts_folder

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
    more += ("--global-batch-size", len(rows))
    folder = train(tiny("smolvlm"), dataset, tmp_path / "run", *more)
    assert "Parameters that train: vision 7,824 of 7,824" in (folder / "train.log").read_text()


def test_a_resume_keeps_the_level_without_another_check(tiny, docs, tmp_path, monkeypatch):
    ignore_the_window(monkeypatch)
    more = ("--use-lora", "--max-steps", 2, "--save-steps", 1, "--val-metrics", "loss")
    whole = train(tiny("gemma3"), docs, tmp_path / "whole", *more)
    monkeypatch.delattr(Check, "choose")
    resumed = train(tiny("gemma3"), docs, cut_back(whole, tmp_path / "resumed", 1), *more)
    assert metrics(resumed) == metrics(whole)


def test_a_verdict_holds_only_for_its_code_and_its_libraries(tiny, docs, tmp_path, monkeypatch):
    folder = train(tiny("smolvlm"), docs, tmp_path / "run", *SHORT)
    checks, choose = [], Check.choose
    monkeypatch.setattr(Check, "choose", lambda *words: checks.append(1) or choose(*words))

    def checks_when_loading():
        checks.clear()
        vlm_ddp.load(folder, precision="fp32")
        words = ["--model", folder, "--image", docs / "images/0.png", "--question", "Who?"]
        run([*map(str, words), "--precision", "fp32"], main=evaluate.main)
        return len(checks)

    assert checks_when_loading() == 0
    with monkeypatch.context() as patch:
        patch.setattr(peft, "__version__", "99.0")
        assert checks_when_loading() == 2
    sources = scripts_folder.sources() | {Path("more.py"): Path(__file__)}
    monkeypatch.setattr(scripts_folder, "sources", lambda *_, **__: sources)
    assert checks_when_loading() == 2


def test_the_api_steps_down_from_a_level_that_is_wrong(tiny, monkeypatch):
    assert vlm_ddp.load(tiny("qwen3_5"), precision="fp32").model.level == "prefix"
    run_recurrent_layers_along_the_row(monkeypatch)
    assert vlm_ddp.load(tiny("qwen3_5"), precision="fp32").model.level == "features"


def test_a_change_to_the_package_is_kept_and_named(tiny, docs, tmp_path, monkeypatch, capsys):
    compute = image_features.compute

    def without_deepstack(net, images):
        features = compute(net, images).items()
        return {name: tensor * ("deepstack" not in name) for name, tensor in features}

    monkeypatch.setattr(image_features, "compute", without_deepstack)
    train(tiny("qwen3_vl"), docs, tmp_path / "run", *SHORT)
    printed = capsys.readouterr().out
    assert "Sharing: prefix, checked" in printed and "in effect: the code in vlm_ddp/" in printed


def spoil_fused_lora(monkeypatch):
    product = fused_lora.scaled_product
    monkeypatch.setattr(fused_lora, "scaled_product", lambda a, b, scale: product(a, b, 2 * scale))


def spoil_the_cache(monkeypatch):
    features = FeatureCache.features

    def mirrored(*arguments):
        return [{name: t.flip(-1) for name, t in one.items()} for one in features(*arguments)]

    monkeypatch.setattr(FeatureCache, "features", mirrored)


def spoil_the_compiler(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("no compiler here")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: fail)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("spoil", "name", "with_it", "without_it"),
    [
        (spoil_fused_lora, "fused LoRA", (), ("--no-speed-ups",)),
        (spoil_the_cache, "the feature cache", (), ("--no-feature-cache",)),
        (spoil_the_compiler, "compiling", ("--compile",), ()),
    ],
    ids=["lora", "cache", "compile"],
)
def test_a_speed_up_that_fails_is_left_out_alone(
    tiny, docs, tmp_path, monkeypatch, capsys, spoil, name, with_it, without_it, precision
):
    more = (*SHORT, *NO_DROPOUT, "--precision", precision)
    right = train(tiny("smolvlm"), docs, tmp_path / "right", *more, *without_it)
    spoil(monkeypatch)
    capsys.readouterr()
    folder = train(tiny("smolvlm"), docs, tmp_path / "run", *more, *with_it)
    printed = capsys.readouterr().out
    assert f"Speed-ups: {name} is left out" in printed and printed.count("left out") == 1
    assert "Sharing: prefix, checked" in printed
    norms = [metrics(one)[-1]["grad_norm"] for one in (right, folder)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4 if precision == "fp32" else 0.02)


@pytest.fixture(scope="module")
def deep_gemma(tiny, tmp_path_factory):
    """Deep enough that bf16 moves its gradients by more than any fault may."""
    folder = shutil.copytree(tiny("gemma4"), tmp_path_factory.mktemp("deep") / "model")
    config = AutoConfig.from_pretrained(folder).to_dict()
    config["text_config"]["layer_types"] *= 9
    config["text_config"]["num_hidden_layers"] *= 9
    config["text_config"].pop("per_layer_config", None)
    torch.manual_seed(0)
    config = type(AutoConfig.from_pretrained(folder)).from_dict(config)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


def test_rounding_is_no_failure_and_hides_no_fault(deep_gemma, docs, tmp_path, monkeypatch, capsys):
    more = (*SHORT, "--precision", "bf16")
    train(deep_gemma, docs, tmp_path / "right", *more)
    printed = capsys.readouterr().out
    assert "Sharing: prefix, checked" in printed and "since 16 bits round too much" in printed
    assert "left out" not in printed
    ignore_the_window(monkeypatch)
    train(deep_gemma, docs, tmp_path / "wrong", *more)
    assert "Sharing: features, checked" in capsys.readouterr().out


def test_the_check_never_makes_all_logits_of_a_long_answer(tiny, docs, tmp_path, monkeypatch):
    row = {"image": str(docs / "images/0.png"), "question": "Who?", "answer": "a b " * 100}
    parts = Parts(tiny("smolvlm"), write_rows(tmp_path / "rows.jsonl", [row]), "--use-lora")
    head, rows = parts.model.net.lm_head, []
    head.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[:-1].numel()))
    monkeypatch.setattr(models, "LOGITS_AT_ONCE", 20 * head.out_features)
    monkeypatch.setattr(Sample, "short", lambda sample: sample.chunk)  # as in a rare family
    Check(parts.model).on_prompts(Sample(parts.model, parts.encoder, parts.examples))
    assert max(rows) == 20
