"""Each first-class family has all features, and its real chat template gives the right tokens."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from support import (
    ALL_FAMILIES,
    FAMILIES,
    NO_DROPOUT,
    Parts,
    assert_equals_plain,
    assert_same_metrics,
    assert_same_weights,
    gradients,
    metrics,
    plain_inputs,
    plain_net,
    run,
    train,
)
from test_export import plain_validation
from transformers import AutoModelForImageTextToText

from vlm_ddp import export
from vlm_ddp.dataset.example import IMAGE, Example
from vlm_ddp.dataset.media.images import Picture
from vlm_ddp.nets.loading import model_files, pretrained
from vlm_ddp.parallel import layers

NEWER = [family for family in ALL_FAMILIES if family not in FAMILIES]
# Linear attention with experts, deepstack, windows with shared keys, and a convolution.
ONE_OF_EACH_KIND = ["qwen3_5_moe", "qwen3_vl", "gemma4", "lfm2_vl"]
SHORT = ("--max-steps", 2, "--val-metrics", "loss")


def edited(folder, copy, **text_config):
    shutil.copytree(folder, copy)
    config = json.loads((copy / "config.json").read_text())
    config["text_config"] |= text_config
    (copy / "config.json").write_text(json.dumps(config))
    return copy


@pytest.mark.parametrize("family", NEWER)
def test_a_lora_run_is_checked_cached_and_exported(tiny, docs, tmp_path, empty_cache, family):
    more = ("--use-lora", "--activation-checkpointing", "--lr", 0.01, *SHORT)
    folder = train(tiny(family), docs, tmp_path / "run", *more)
    level = "features" if family == "paligemma" else "prefix"
    assert f"Sharing: {level}, checked" in (folder / "train.log").read_text()
    assert list(empty_cache.glob("features/*/*"))
    run([str(folder / "step_2"), "--output", str(tmp_path / "merged")], main=export.main)
    net = AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")
    _, loss = plain_validation(net, tmp_path / "merged", docs)
    assert loss == pytest.approx(metrics(folder)[-1]["docs_val_loss"], abs=1e-4)


@pytest.mark.parametrize("family", NEWER)
def test_a_projector_trains_alone_with_checkpointed_activations(tiny, docs, family):
    parts = Parts(tiny(family), docs, "--freeze", "vision", "language")
    layers.checkpoint_activations(parts.model)
    assert parts.model.trained == {"projector"}
    assert_equals_plain(parts)


@pytest.mark.parametrize("family", NEWER)
def test_qlora_gives_the_plain_gradients_of_the_4_bit_model(tiny, docs, family):
    parts = Parts(tiny(family), docs, "--qlora")
    weights = parts.model.net.named_parameters()
    in_4_bits = {parts.model.parts.of(name) for name, w in weights if w.dtype == torch.uint8}
    assert in_4_bits == {"language"}
    assert_equals_plain(parts)


@pytest.mark.parametrize("level", ["features", "none"])
@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_the_lower_levels_equal_the_plain_computation_too(tiny, docs, family, level):
    assert_equals_plain(Parts(tiny(family), docs, "--sharing", level))


@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_fsdp_with_tensor_parallelism_matches_one_process(tiny, docs, tmp_path, family):
    same = (*NO_DROPOUT, "--global-batch-size", 4, "--lr", 1e-4, "--max-steps", 2)
    alone = train(tiny(family), docs, tmp_path / "alone", *same)
    more = ("--batch-size", 2, "--parallel", "fsdp", "--tensor-parallel", 2)
    sharded = train(tiny(family), docs, tmp_path / "sharded", *same, *more, ranks=4)
    assert "Sharing: prefix, checked" in (sharded / "train.log").read_text()
    assert_same_weights(alone / "step_2", sharded / "step_2", 2e-5)
    assert_same_metrics(alone, sharded, 1e-4)


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_the_tested_sequences_are_longer_than_the_window(tiny, docs, family):
    parts = Parts(tiny(family), docs)
    (batch,) = parts.batches()
    assert batch.inputs.depths.max() > 2 * parts.model.net.config.text_config.sliding_window


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
def test_the_balancing_loss_is_that_of_the_plain_batch(tiny, docs, tmp_path, family):
    settings = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    model = edited(tiny(family), tmp_path / "model", **settings)
    parts = Parts(model, docs)
    ours = parts.loss_and_gradients()

    processor = parts.encoder.processor
    rows = [plain_inputs(processor, parts.examples.example(n)) for n in range(13)]
    batch = {}
    for name in rows[0]:
        if name in ("pixel_values", "image_grid_thw"):
            batch[name] = torch.cat([row[name] for row in rows])
        else:
            filler = -100 if name == "labels" else 0
            batch[name] = torch.nn.utils.rnn.pad_sequence([r[name][0] for r in rows], True, filler)
    with plain_net(parts.model) as net:
        net.zero_grad()
        output = net(**batch)
        output.loss.backward()
    assert output.aux_loss > 0.5
    torch.testing.assert_close(ours, (output.loss.detach(), gradients(net)), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "size"),
    [
        ("qwen3_vl", 64),
        ("internvl", 32),
        ("mistral3", 32),
        ("llava_onevision", 32),
        ("lfm2_vl", 32),
    ],
)
def test_a_smaller_image_size_gives_fewer_tokens(tiny, family, size):
    def tokens(image_size):
        options = pretrained.PromptOptions(image_size=image_size)
        encoder = pretrained.load_encoder(model_files.locate(str(tiny(family))), options)
        return len(encoder.largest_image.tokens)

    assert tokens(size) < tokens(None)


# TRL ships the chat templates of the released models. Here are the tokens that must train.
REAL_TEMPLATES = [
    ("qwen3_5", "qwen3_5_nothink", "{}<|im_end|>"),
    ("qwen3_5", "qwen3_5_think", "{}<|im_end|>"),
    ("qwen3_5_moe", "qwen3_6", "{}<|im_end|>"),
    ("qwen3_vl", "qwen3_vl", "{}<|im_end|>"),
    ("qwen2_5_vl", "qwen2_5_vl", "{}<|im_end|>"),
    ("gemma4", "gemma4", "{}<turn|>"),
    ("gemma4", "gemma4_v5", "{}<turn|>"),
    ("gemma3", "gemma3", "{}<end_of_turn>"),
    ("mistral3", "mistral_medium_3_5", "{}</s>"),
    ("lfm2_vl", "lfm2_2_5_vl_v2", "{}<|im_end|>"),
    ("smolvlm", "smolvlm", " {}<end_of_utterance>"),
]


@pytest.mark.parametrize(("family", "template", "trained"), REAL_TEMPLATES)
def test_real_templates_give_the_processors_ids(tiny, docs, tmp_path, family, template, trained):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    templates = Path(find_spec("trl").origin).with_name("chat_templates")
    shutil.copy(templates / f"{template}.jinja", folder / "chat_template.jinja")
    encoder = pretrained.load_encoder(model_files.locate(str(folder)), pretrained.PromptOptions())
    first, second = (Picture(str(docs / f"images/{n}.png")) for n in range(2))
    two_turns = ((IMAGE + "Who sent it?", "Amber Works"), (IMAGE + "And this?", "Birch"))
    for example in [
        Example((first,), two_turns[:1], ("Amber Works",)),
        Example((first, second), two_turns, ("Birch",), system="Be brief."),
        Example((), (("What is two and two?", "4"),), ("4",)),
    ]:
        images = [encoder.open(picture, picture.digest()) for picture in example.images]
        (ours,) = encoder.encode(example, images)
        assert (
            ours.ids.tolist() == plain_inputs(encoder.processor, example)["input_ids"][0].tolist()
        )
        expected = "".join(trained.format(answer) for _, answer in example.turns)
        assert encoder.tokenizer.decode(ours.ids[ours.trains]) == expected
        assert ours.ids[-1] in encoder.stop
        prompt = plain_inputs(encoder.processor, example, answered=False)["input_ids"][0]
        assert encoder.prompt(example, images).ids.tolist() == prompt.tolist()
