import functools
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support import FAMILIES, NO_DROPOUT, Parts, assert_same_weights, metrics, train, write_rows

import data
from vlm_ddp.nets import image_features
from vlm_ddp.nets.sharing import feature_cache, towers


def entries(cache):
    return sorted(cache.glob("features/*/*"))


@pytest.fixture
def looks(monkeypatch):
    """How often a tower ran on an image of the data, apart from the check's reference."""
    keys, run_frozen_parts = [], towers.run_frozen_parts

    def counted(model, images):
        if model.level != "none":
            keys.extend(image.key for image in images if "noise" not in image.key)
        return run_frozen_parts(model, images)

    monkeypatch.setattr(towers, "run_frozen_parts", counted)
    return keys


@pytest.mark.parametrize(
    "more", [("--use-lora",), ("--freeze", "vision")], ids=["after the projector", "before it"]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_cold_warm_and_no_cache_give_the_same_bits_with_drop_path_on(
    tiny, docs, tmp_path, empty_cache, family, more
):
    more = (*more, "--dropout", 0.3, "--precision", "bf16", "--val-metrics", "loss")
    without = train(tiny(family), docs, tmp_path / "without", *more, "--no-feature-cache")
    assert not entries(empty_cache)
    for name in ("cold", "warm"):
        folder = train(tiny(family), docs, tmp_path / name, *more)
        assert len(entries(empty_cache)) == 8
        assert_same_weights(folder / "epoch_2", without / "epoch_2")
        assert metrics(folder) == metrics(without)


def test_each_image_is_encoded_once(tiny, docs, tmp_path, empty_cache, looks):
    train(tiny("smolvlm"), docs, tmp_path / "cold", "--use-lora", "--epochs", 3, "--batch-size", 3)
    assert len(looks) == 8
    train(tmp_path / "cold", docs, tmp_path / "warm", "--use-lora", ranks=1)
    assert len(looks) == 8


def test_ranks_and_workers_share_it(tiny, docs, tmp_path, empty_cache, looks):
    train(tiny("smolvlm"), docs, tmp_path / "two", "--use-lora", "--num-workers", 1, ranks=2)
    train(tiny("smolvlm"), docs, tmp_path / "one", "--use-lora")
    assert not looks


def test_images_that_will_not_come_again_and_a_tower_that_trains_are_not_cached(
    tiny, docs, tmp_path, empty_cache
):
    rows = [
        {"image": str(docs / f"images/{n}.png"), "question": "Who?", "answer": "x"}
        for n in range(8)
    ]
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
    assert len(entries(empty_cache)) == 1  # the check's image, which training meets again


def test_past_the_budget_training_computes(tiny, docs, tmp_path, empty_cache):
    limited = train(tiny("smolvlm"), docs, tmp_path / "limited", "--use-lora", "--cache-gb", 8e-6)
    assert (
        0 < len(entries(empty_cache)) < 8
        and sum(file.stat().st_size for file in entries(empty_cache)) <= 8000
    )
    assert metrics(limited) == metrics(
        train(tiny("smolvlm"), docs, tmp_path / "whole", "--use-lora")
    )


def test_damaged_entries_are_computed_again(tiny, docs, tmp_path, empty_cache, looks):
    first = train(tiny("smolvlm"), docs, tmp_path / "first", "--use-lora")
    cut, zeroed, empty = entries(empty_cache)[:3]
    cut.write_bytes(cut.read_bytes()[:300])
    zeroed.write_bytes(zeroed.read_bytes()[:-200] + bytes(200))
    empty.write_bytes(b"")
    assert metrics(train(tiny("smolvlm"), docs, tmp_path / "second", "--use-lora")) == metrics(
        first
    )
    assert len(looks) == 8 + 3


def test_entries_that_no_run_has_used_for_longest_make_room(
    tiny, docs, tmp_path, empty_cache, looks
):
    train(tiny("smolvlm"), docs, tmp_path / "old", "--use-lora")
    budget = ("--cache-gb", 1.05e-9 * sum(file.stat().st_size for file in entries(empty_cache)))
    for name in ("cold", "warm"):
        train(tiny("smolvlm"), docs, tmp_path / name, "--use-lora", "--image-size", 32, *budget)
    assert (
        len(looks) == 16
        and sum(file.stat().st_size for file in entries(empty_cache)) <= 1e9 * budget[1]
    )


def test_other_weights_of_the_tower_have_entries_of_their_own(tiny, docs, tmp_path, empty_cache):
    counts = []
    for name in ("", "model.text_model.norm.weight", "model.vision_model.post_layernorm.bias"):
        model = shutil.copytree(tiny("smolvlm"), tmp_path / f"model{name}")
        tensors = load_file(model / "model.safetensors")
        save_file(
            tensors | ({name: tensors[name] + 0.001} if name else {}), model / "model.safetensors"
        )
        train(model, docs, tmp_path / f"run{name}", "--use-lora", "--val-metrics", "loss")
        counts.append(len(entries(empty_cache)))
    assert counts == [8, 8, 16]


def rotate_in_the_collator(monkeypatch):
    def rotated(self, media, epoch):
        angle = random.Random(media.digest() + str(epoch)).uniform(-20, 20)
        return self.encoder.process(media.open().rotate(angle), media.digest())

    monkeypatch.setattr(data.Collator, "load_image", rotated)


def in_the_tower(change):
    def edit(monkeypatch):
        compute = image_features.compute

        def changed(net, images):
            (image,) = images
            pixels = change(net, image.tensors["pixel_values"].float())
            return compute(net, [replace(image, tensors=image.tensors | {"pixel_values": pixels})])

        monkeypatch.setattr(image_features, "compute", changed)

    return edit


EDITS = {
    "rotation in the collator": rotate_in_the_collator,
    "np.random in augment": lambda patch: patch.setattr(
        data, "augment", lambda i, *_: i.rotate(np.random.rand() * 30)
    ),
    "a mirror in the tower": in_the_tower(
        lambda model, pixels: pixels.flip(-1) if model.training else pixels
    ),
    "noise in the tower": in_the_tower(
        lambda model, pixels: pixels + model.training * torch.randn_like(pixels)
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_no_edit_makes_the_cache_serve_the_features_of_other_pixels(
    tiny, docs, tmp_path, empty_cache, monkeypatch, edit
):
    def result(name, *more):
        return metrics(
            train(
                tiny("smolvlm"), docs, tmp_path / name, "--use-lora", "--val-metrics", "loss", *more
            )
        )

    plain = result("plain", "--no-feature-cache")
    with monkeypatch.context() as patch:
        EDITS[edit](patch)
        edited = result("edited", "--no-feature-cache")
        assert result("cold") == edited != plain
    assert result("plain after it") == plain
    EDITS[edit](monkeypatch)
    assert result("warm") == edited


def test_augmentation_is_the_same_on_any_ranks_and_after_a_resume_and_spares_validation(
    tiny, docs, tmp_path
):
    more = (
        "--use-lora",
        *NO_DROPOUT,
        "--global-batch-size",
        4,
        "--lr",
        1e-4,
        "--val-metrics",
        "loss",
    )
    plain = metrics(train(tiny("smolvlm"), docs, tmp_path / "plain", *more))
    one = train(tiny("smolvlm"), docs, tmp_path / "one", *more, "--augment")
    assert metrics(one)[0] == plain[0] and metrics(one)[1] != plain[1]
    two = train(
        tiny("smolvlm"), docs, tmp_path / "two", *more, "--augment", "--num-workers", 1, ranks=2
    )
    assert_same_weights(one / "epoch_2", two / "epoch_2", 1e-5)
    resumed = train(
        tiny("smolvlm"),
        docs,
        tmp_path / "resumed",
        *more,
        "--augment",
        "--resume-from",
        one / "epoch_1",
    )
    assert_same_weights(one / "epoch_2", resumed / "epoch_2")


def test_augmentation_differs_by_epoch_and_does_not_tilt_a_page_whose_answers_hold_boxes(
    tiny, docs, tmp_path
):
    def pixels(answer, epoch):
        rows = write_rows(
            tmp_path / "r.jsonl", [{"image": "grey.png", "question": "Where?", "answer": answer}]
        )
        collator = Parts(tiny("florence2"), rows, "--augment").collator
        return collator[epoch, [0]][0].images[0].tensors_on("cpu")["pixel_values"]

    Image.new("RGB", (200, 200), "grey").save(tmp_path / "grey.png")
    assert not torch.equal(pixels("x", 0), pixels("x", 1))
    assert (
        pixels("x", 0)[0, 0].std() > 0.01 > pixels("x<loc_1><loc_2><loc_3><loc_4>", 0)[0, 0].std()
    )  # white corners


def test_a_write_that_fails_is_reported_and_training_goes_on(
    tiny, docs, tmp_path, empty_cache, monkeypatch, capsys
):
    def fail(*_):
        raise MemoryError("no room for a copy")

    monkeypatch.setattr(feature_cache, "save_file", fail)
    train(tiny("smolvlm"), docs, tmp_path / "run", "--use-lora")
    assert capsys.readouterr().out.count("no room for a copy") == 1


def test_a_hook_that_comes_in_the_middle_of_a_run_is_not_passed_by(tiny, docs, empty_cache):
    parts = Parts(tiny("smolvlm"), docs, "--use-lora")
    towers.use_cache(parts.model, parts.encoder.test_image, None, 1)
    (batch, *_) = parts.batches()
    for image in batch.images:
        image.will_recur = True
    before = parts.loss(batch)

    projector = parts.model.net.get_submodule(parts.model.parts.projectors[0])
    with projector.register_forward_hook(lambda module, inputs, output: -output):
        assert parts.loss(batch) != before
    assert parts.loss(batch) == before


def test_the_check_runs_a_frozen_tower_once_for_its_page_and_once_for_the_test_image(
    tiny, docs, tmp_path, empty_cache, monkeypatch
):
    kind = type(Parts(tiny("smolvlm"), docs).model.part("vision").encoder)
    forward, passes = kind.forward, []

    @functools.wraps(forward)
    def counted(*args, **kwargs):
        passes.append(1)
        return forward(*args, **kwargs)

    monkeypatch.setattr(kind, "forward", counted)
    train(tiny("smolvlm"), docs, tmp_path / "run", "--use-lora")
    assert len(passes) == 8 + 1
