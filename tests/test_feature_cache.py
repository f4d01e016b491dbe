import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import FAMILIES, Parts, assert_same_weights, metrics, noise, train, write_rows

import models
from vlm_ddp.images import Picture


def entries(cache):
    return sorted(cache.glob("features/*/*"))


@pytest.fixture
def looks(monkeypatch):
    """How often an image was fully decoded for the model, and how often a tower ran."""
    counts, page, tower = {"decoded": 0, "towers": 0}, models.ChatPrompter.page, models.VisionLanguageModel.tower

    def counted(name, function, applies=lambda *_: True):
        def call(*args):
            counts[name] += applies(*args)
            return function(*args)

        return call

    monkeypatch.setattr(models.ChatPrompter, "page", counted("decoded", page, lambda *args: len(args) > 2))
    monkeypatch.setattr(models.VisionLanguageModel, "tower", counted("towers", tower))
    return counts


@pytest.mark.parametrize("more", [("--use-lora",), ("--freeze", "vision")], ids=["after the projector", "before it"])
@pytest.mark.parametrize("family", FAMILIES)
def test_cold_warm_and_no_cache_give_the_same_bits_with_drop_path_on(tiny, docs, tmp_path, empty_cache, family, more):
    more = (*more, "--dropout", 0.3, "--precision", "bf16", "--val-metrics", "loss")
    without = train(tiny(family), docs, tmp_path / "without", *more, "--no-feature-cache")
    assert not entries(empty_cache)
    for name in ("cold", "warm"):
        folder = train(tiny(family), docs, tmp_path / name, *more)
        assert len(entries(empty_cache)) == 8
        assert_same_weights(folder / "epoch_2", without / "epoch_2")
        assert metrics(folder) == metrics(without)


def test_each_image_is_looked_at_once_and_a_hit_skips_decoding(tiny, docs, tmp_path, empty_cache, looks):
    train(tiny("smolvlm"), docs, tmp_path / "cold", "--use-lora", "--epochs", 3, "--batch-size", 3)
    assert looks == {"decoded": 8, "towers": 8}
    train(tmp_path / "cold", docs, tmp_path / "warm", "--use-lora", ranks=1)
    assert looks == {"decoded": 8, "towers": 8}


def test_ranks_and_workers_share_it(tiny, docs, tmp_path, empty_cache, looks):
    train(tiny("smolvlm"), docs, tmp_path / "two", "--use-lora", "--num-workers", 1, ranks=2)
    train(tiny("smolvlm"), docs, tmp_path / "one", "--use-lora")
    assert looks == {"decoded": 0, "towers": 0}


def test_images_that_will_not_come_again_and_a_tower_that_trains_are_not_cached(tiny, docs, tmp_path, empty_cache):
    rows = [{"image": str(docs / f"images/{n}.png"), "question": "Who?", "answer": "x"} for n in range(8)]
    train(
        tiny("smolvlm"),
        write_rows(tmp_path / "r.jsonl", rows),
        tmp_path / "once",
        "--use-lora",
        "--epochs",
        1,
        "--no-validation",
    )
    train(tiny("smolvlm"), docs, tmp_path / "tower", "--use-lora", "--lora-targets", "vision")
    assert not entries(empty_cache)


def test_past_the_budget_training_computes(tiny, docs, tmp_path, empty_cache):
    limited = train(tiny("smolvlm"), docs, tmp_path / "limited", "--use-lora", "--cache-gb", 8e-6)
    assert 0 < len(entries(empty_cache)) < 8 and sum(file.stat().st_size for file in entries(empty_cache)) <= 8000
    assert metrics(limited) == metrics(train(tiny("smolvlm"), docs, tmp_path / "whole", "--use-lora"))


def test_damaged_entries_are_computed_again(tiny, docs, tmp_path, empty_cache, looks):
    first = train(tiny("smolvlm"), docs, tmp_path / "first", "--use-lora")
    cut, zeroed, empty = entries(empty_cache)[:3]
    cut.write_bytes(cut.read_bytes()[:300])
    zeroed.write_bytes(zeroed.read_bytes()[:-200] + bytes(200))
    empty.write_bytes(b"")
    assert metrics(train(tiny("smolvlm"), docs, tmp_path / "second", "--use-lora")) == metrics(first)
    assert looks["towers"] == 8 + 3


def test_the_key_changes_with_weights_preprocessing_precision_and_content(tiny, docs, tmp_path, empty_cache):
    def folder(model, *more, dtype=torch.float32):
        parts = Parts(model, docs, "--use-lora", *more, dtype=dtype)
        parts.model.use_cache(parts.prompter, None, 1)
        return parts.model.cache.folder

    def with_changed(name):
        model = shutil.copytree(tiny("smolvlm"), tmp_path / name)
        tensors = load_file(model / "model.safetensors")
        save_file(tensors | {name: tensors[name] + 0.001}, model / "model.safetensors")
        return model

    usual = folder(tiny("smolvlm"))
    assert folder(with_changed("model.text_model.norm.weight")) == usual
    others = [
        folder(with_changed("model.vision_model.post_layernorm.bias")),
        folder(with_changed("model.connector.modality_projection.proj.weight")),
        folder(tiny("smolvlm"), "--image-size", 32),
        folder(tiny("smolvlm"), "--unfreeze", "projector"),
        folder(tiny("smolvlm"), dtype=torch.bfloat16),
    ]
    assert len({usual, *others}) == 6
    noise(1).save(path := tmp_path / "a.png")
    before = Picture(str(path)).digest()
    assert Picture(str(shutil.copy(path, tmp_path / "b.png"))).digest() == before
    noise(2).save(path)
    assert Picture(str(path)).digest() != before
