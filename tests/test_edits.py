"""What you edit is what trains: an edit takes effect, or the run stops and says why."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from support import (
    ALL_FAMILIES,
    NO_DROPOUT,
    Parts,
    argv,
    assert_same_metrics,
    cut_back,
    metrics,
    plain_loss_and_gradients,
    read_rows,
    run,
    train,
    write_rows,
)
from torch import nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import data
import evaluate
import tasks
import train_ddp
import vlm_ddp
from models import VLM
from vlm_ddp import export
from vlm_ddp.nets import edits, generation, stock
from vlm_ddp.nets.speed import gpu
from vlm_ddp.util.errors import UserError

SHORT = ("--use-lora", *NO_DROPOUT, "--max-steps", 2, "--lr", 1e-4)
LEVELS = ("prefix", "features", "none")
FIXED_COUNT = [name for name in ALL_FAMILIES if name.startswith(("qwen", "glm", "paddle"))]


def log_of(folder):
    return (folder / "train.log").read_text()


def first_loss(folder):
    return metrics(folder)[1]["train_loss"]


def zero_half(self, features):
    features[::2] = 0
    return features


def keep_a_third(self, features):
    return features[::3]


def append_two(self, features):
    return torch.cat([features, features[:2] * 2])


def test_the_shipped_steps_are_the_stock_ones(tiny, docs):
    model = Parts(tiny("smolvlm"), docs).model
    assert not edits.in_methods(model) and not edits.in_layers(model)
    assert not edits.is_edited(model, "answer_states")


def test_an_edit_to_encode_images_trains_at_the_highest_level(tiny, docs, tmp_path, monkeypatch):
    encode_images = VLM.encode_images

    def halved(self, images):
        encoded = encode_images(self, images)
        return [
            {name: tensor * (torch.arange(32) % 2) for name, tensor in one.items()}
            for one in encoded
        ]

    plain = train(tiny("smolvlm"), docs, tmp_path / "plain", *SHORT)
    monkeypatch.setattr(VLM, "encode_images", halved)
    edited = train(tiny("smolvlm"), docs, tmp_path / "edited", *SHORT, "--sharing", "prefix")
    assert first_loss(edited) != approx(first_loss(plain), abs=1e-4)
    assert "Edits in effect: encode_images" in log_of(edited)


@pytest.mark.parametrize("edit", [zero_half, keep_a_third, append_two])
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_an_edit_to_the_features_gives_one_result_at_every_level_or_is_refused(
    tiny, docs, monkeypatch, family, edit
):
    parts = Parts(tiny(family), docs, "--max-new-tokens", 3)
    unedited, _ = parts.loss_and_gradients()
    monkeypatch.setattr(VLM, "edit_features", edit)
    if edit is not zero_half and family in FIXED_COUNT:
        gpu.speed_ups(parts.model)  # one of which skips the library's own count
        with pytest.raises(UserError, match="position from the image's rows and columns"):
            parts.loss_and_gradients()
        return

    def result(level):
        parts.model.set_level(level)
        parts.collator.level, parts.collator.generate = level, 3
        (batch,) = parts.batches()
        answers = generation.generate(parts.model, batch, set())
        return *parts.loss_and_gradients(), [answer.logprobs for answer in answers]

    levels = LEVELS[LEVELS.index(parts.model.family.highest_level) :]
    *shared, plain = map(result, levels)
    assert abs(plain[0] - unedited) > 1e-5
    for found in shared:
        torch.testing.assert_close(found, plain, atol=2e-4, rtol=1e-3)


def test_an_edit_to_the_features_equals_the_same_edit_in_plain_transformers(
    tiny, docs, monkeypatch
):
    parts = Parts(tiny("smolvlm"), docs)
    connector = parts.model.net.model.connector
    with connector.register_forward_hook(lambda module, inputs, output: output.tanh() * 3):
        expected = plain_loss_and_gradients(parts)
    monkeypatch.setattr(VLM, "edit_features", lambda self, features: features.tanh() * 3)
    torch.testing.assert_close(parts.loss_and_gradients(), expected, atol=1e-5, rtol=1e-4)


def test_features_of_another_width_are_refused(tiny, docs, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(VLM, "edit_features", lambda self, features: features[:, :5])
    train(tiny("smolvlm"), docs, tmp_path / "run", *SHORT, status=2)
    assert "edit_features must return a tensor of [tokens, 32]" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["smolvlm", "florence2"])
@pytest.mark.parametrize("level", ["auto", "none"])
def test_generation_takes_the_edited_head_and_language_model(
    tiny, docs, monkeypatch, family, level
):
    parts = Parts(tiny(family), docs, "--max-new-tokens", 4, "--sharing", level, generate=True)
    head, language_model, calls = VLM.head, VLM.language_model, []

    def counted(self, **arguments):
        calls.append(1)
        return language_model(self, **arguments)

    def favouring_one_token(self, hidden):
        return head(self, hidden).index_fill(-1, torch.tensor(77), 1e3)

    monkeypatch.setattr(VLM, "language_model", counted)
    monkeypatch.setattr(VLM, "head", favouring_one_token)
    answers = generation.generate(parts.model.eval(), parts.batches()[0], set())
    assert {tuple(answer.ids) for answer in answers} == {(77,) * 4} and len(calls) >= 4


def test_an_edit_that_generation_would_miss_is_refused(tiny, docs, tmp_path, monkeypatch, capsys):
    answer_states = VLM.answer_states
    monkeypatch.setattr(VLM, "answer_states", lambda *pair: answer_states(*pair) * 2)
    train(tiny("smolvlm"), docs, tmp_path / "run", *SHORT, status=2)
    assert "generation doesn't call it" in capsys.readouterr().err


@pytest.mark.parametrize(("factor", "level"), [(1.1, "prefix"), (2, "none")])
def test_a_registered_attention_function_is_called_in_the_step(
    tiny, docs, tmp_path, monkeypatch, factor, level
):
    calls = []

    def scaled(module, *tensors, scaling, **others):
        calls.append(module.training)
        return sdpa_attention_forward(module, *tensors, scaling=factor * scaling, **others)

    def edit_layers(self):
        AttentionInterface.register("scaled", scaled)
        self.net.set_attn_implementation({"text_config": "scaled"})

    monkeypatch.setattr(VLM, "edit_layers", edit_layers)
    folder = train(
        tiny("smolvlm"), docs, tmp_path / "run", *SHORT, "--precision", "bf16", "--sharing", level
    )
    assert calls.count(True) >= 4  # two layers in two steps
    assert "steps aside for the attention function scaled" in log_of(folder)


def after_loading(monkeypatch, action):
    """An edit in the task, which is no method of the model."""
    load_model = tasks.Task.load_model

    def load_and_act(self, *arguments, **options):
        model = load_model(self, *arguments, **options)
        action(model)
        return model

    monkeypatch.setattr(tasks.Task, "load_model", load_and_act)


def adapted_layers(model):
    return [layer for layer in model.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)]


def test_a_hook_on_an_adapter_is_called_in_the_step_and_changes_no_answer(
    tiny, docs, tmp_path, monkeypatch
):
    calls = []

    def watch(model):
        down = adapted_layers(model)[0].lora_A["default"]
        down.register_forward_hook(lambda module, *_: calls.append(module.training))

    with monkeypatch.context() as patch:
        after_loading(patch, watch)
        folder = train(tiny("smolvlm"), docs, tmp_path / "run", *SHORT, "--sharing", "none")
    assert calls.count(True) == 2 and "fused LoRA steps aside for a hook" in log_of(folder)
    run([str(folder), "--output", str(tmp_path / "merged")], main=export.main)


def test_a_second_adapter_gives_the_output_of_peft_also_if_it_comes_late(tiny, docs):
    parts = Parts(tiny("smolvlm"), docs, "--use-lora")
    alone, _ = parts.loss_and_gradients()
    second = peft.LoraConfig(
        target_modules=parts.model.lora.target_modules, init_lora_weights=False
    )
    with pytest.warns(UserWarning, match="peft_config"):
        peft.inject_adapter_in_model(second, parts.model.net, "second")
    for layer in adapted_layers(parts.model):
        layer.set_adapter(["default", "second"])
    found = parts.loss_and_gradients()
    assert abs(found[0] - alone) > 1e-3
    torch.testing.assert_close(found, plain_loss_and_gradients(parts), atol=1e-5, rtol=1e-4)


def test_a_teacher_leaves_nothing_in_the_batch_for_its_student(tiny, docs):
    parts = Parts(tiny("smolvlm"), docs)
    expected = parts.loss_and_gradients()
    teacher = copy.deepcopy(parts.model)
    for weight in teacher.part("vision").parameters():
        weight.data *= 2

    def after_the_teacher(batch, student_loss=parts.loss):
        with torch.no_grad():
            teacher(batch, parts.task.loss)
        return student_loss(batch)

    parts.loss = after_the_teacher
    torch.testing.assert_close(parts.loss_and_gradients(), expected, atol=0, rtol=0)
    teacher.set_level("none")
    with pytest.raises(UserError, match="another level of sharing"):
        parts.loss_and_gradients()


@pytest.mark.parametrize("level", LEVELS)
def test_a_task_can_reach_each_tokens_example(tiny, docs, level):
    parts = Parts(tiny("smolvlm"), docs, "--sharing", level)
    parts.collator.shares_text = False
    (batch,) = parts.batches()
    for index in batch.indices:
        example = parts.examples.example(index)
        own = parts.encoder.decode(batch.inputs.ids[batch.token_examples() == index].tolist())
        assert own.startswith(example.question) and own.endswith(example.answers[0])
        answer = batch.inputs.targets[batch.answer_examples() == index]
        assert parts.encoder.decode(answer.tolist()) == example.answers[0]


def test_text_that_examples_share_belongs_to_none_of_them(tiny, docs):
    parts = Parts(tiny("smolvlm"), docs)
    (batch,) = parts.batches()
    shared = parts.encoder.decode(batch.inputs.ids[batch.token_examples() == -1].tolist())
    assert "What is the" in shared and "total" not in shared


def test_a_task_can_reach_a_rows_own_columns(tiny, docs, tmp_path):
    row = {"image": str(docs / "images/0.png"), "question": "Who?", "answer": "x"}
    rows = write_rows(tmp_path / "rows.jsonl", [row | {"difficulty": n} for n in (3, 5)])
    examples = Parts(tiny("smolvlm"), rows).examples
    assert [float(examples.row(index)["difficulty"]) for index in range(2)] == [3, 5]


def answers_of(model, docs, output, status=0):
    words = ["--model", model, "--dataset", docs, "--output", output, "--precision", "fp32"]
    run(list(map(str, words)), main=evaluate.main, status=status)
    return [] if status else read_rows(output / "predictions.jsonl")


def test_evaluate_the_api_and_the_export_honour_an_edit_or_say_that_they_cannot(
    tiny, docs, tmp_path, monkeypatch, capsys
):
    with monkeypatch.context() as patch:
        patch.setattr(VLM, "edit_features", keep_a_third)
        folder = train(tiny("smolvlm"), docs, tmp_path / "run", *SHORT)
        validated = read_rows(folder / "predictions/docs.latest.jsonl")
        scored = answers_of(folder, docs, tmp_path / "scores")
        assert [line["logprob"] for line in scored] == approx(
            [line["logprob"] for line in validated]
        )

        example = data.open_dataset(str(docs), data.Options()).get("validation").example(0)
        reader = vlm_ddp.load(folder, precision="fp32", model_class=VLM)
        (answer,) = reader.ask(example.images[0].path, example.question)
        assert (answer.text, answer.confidence) == (
            scored[0]["prediction"],
            approx(scored[0]["confidence"]),
        )
    assert "trained with an edited forward pass" in (folder / "step_2/README.md").read_text()

    with pytest.raises(UserError, match=r"edit_features.*model_class=models.VLM"):
        vlm_ddp.load(folder)
    answers_of(folder, docs, tmp_path / "unedited", status=2)
    assert "These scripts lack that edit" in capsys.readouterr().err
    train(tiny("smolvlm"), docs, folder, *SHORT, "--max-steps", 3, status=2)
    (place,) = re.findall(r"A resume needs that edit.* in (scripts/\w+)", capsys.readouterr().err)
    assert (folder / place / "models.py").exists()
    train(folder, docs, tmp_path / "second round", *SHORT)
    assert "This run goes on without that edit" in capsys.readouterr().out
    words = [str(folder), "--output", str(tmp_path / "merged")]
    run(words, main=export.main, status=2)
    assert "--without-edits" in capsys.readouterr().err
    run([*words, "--without-edits"], main=export.main)
    assert "No server runs the edits" in capsys.readouterr().out


def test_an_edit_for_training_alone_leaves_a_plain_model(tiny, docs, tmp_path, monkeypatch):
    def noisy(self, features):
        return features + torch.randn_like(features) if self.training else features

    with monkeypatch.context() as patch:
        patch.setattr(VLM, "edit_features", noisy)
        folder = train(tiny("smolvlm"), docs, tmp_path / "run", *SHORT)
    assert "Sharing: prefix, checked" in log_of(folder)
    assert vlm_ddp.load(folder).ask(docs / "images/0.png", "Who?")


def with_a_gate(words):
    """An edit with weights of its own, which change nothing until they have trained."""

    def edit_layers(self):
        self.gate = nn.Linear(32, 32)
        nn.init.zeros_(self.gate.weight)
        nn.init.zeros_(self.gate.bias)

    VLM.edit_layers = edit_layers
    VLM.edit_features = lambda self, features: features + self.gate(features)
    return train_ddp.main(words)


@pytest.mark.parametrize("more", [("--use-lora",), ("--parallel", "fsdp")], ids=str)
def test_the_weights_that_an_edit_adds_train_resume_and_are_scored(
    tiny, docs, tmp_path, monkeypatch, more
):
    def train_with_gate(folder, ranks):
        words = (*more, *NO_DROPOUT, "--max-steps", 3, "--save-steps", 1, "--global-batch-size", 4)
        run(argv(tiny("smolvlm"), docs, folder, *words), ranks, with_a_gate)
        return folder

    for name in ("edit_layers", "edit_features"):  # so that they are put back
        monkeypatch.setattr(VLM, name, getattr(VLM, name))
    whole = train_with_gate(tmp_path / "whole", ranks=2)
    resumed = train_with_gate(cut_back(whole, tmp_path / "resumed", 1), ranks=1)
    assert_same_metrics(resumed, whole, 1e-4)
    gates = [load_file(folder / "step_3" / edits.FILE) for folder in (whole, resumed)]
    assert gates[0]["gate.weight"].abs().min() > 0
    torch.testing.assert_close(*gates, atol=1e-4, rtol=0)

    validated = read_rows(whole / "predictions/docs.latest.jsonl")
    scored = answers_of(whole / "step_3", docs, tmp_path / "scores")
    assert [line["logprob"] for line in scored] == approx(
        [line["logprob"] for line in validated], abs=0.011
    )


@pytest.mark.parametrize("more", [(), ("--use-lora",)], ids=["full", "lora"])
def test_a_weight_that_no_checkpoint_would_hold_is_refused(
    tiny, docs, tmp_path, monkeypatch, capsys, more
):
    after_loading(monkeypatch, lambda model: model.net.add_module("gate", nn.Linear(2, 2)))
    train(tiny("smolvlm"), docs, tmp_path / "run", *more, status=2)
    assert "gate.weight would train, and no checkpoint would hold it" in capsys.readouterr().err


def wrap_a_layer(self):
    layer = self.net.get_decoder().layers[0]
    layer.mlp = nn.Sequential(layer.mlp, nn.Linear(32, 32))


def drop_a_layer(self):
    del self.net.get_decoder().layers[-1]


def halve_a_weight(self):
    with torch.no_grad():
        self.net.get_decoder().norm.weight.mul_(0.5)


@pytest.mark.parametrize("edit", [wrap_a_layer, drop_a_layer, halve_a_weight])
def test_an_edit_after_which_no_checkpoint_would_load_right_is_refused(
    tiny, docs, tmp_path, monkeypatch, capsys, edit
):
    monkeypatch.setattr(VLM, "edit_layers", edit)
    train(tiny("smolvlm"), docs, tmp_path / "run", status=2)
    assert "`edit_layers` has " in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_another_edit_of_the_same_name_does_not_stand_in_for_trained_weights(
    tiny, docs, tmp_path, monkeypatch, capsys
):
    def with_adapter(self):
        layer = self.net.get_decoder().layers[0]
        layer.adapter = nn.Linear(32, 32)
        layer.mlp.register_forward_hook(lambda module, args, output: layer.adapter(output))

    def halved(self):
        layer = self.net.get_decoder().layers[0]
        layer.mlp.register_forward_hook(lambda module, args, output: output / 2)

    monkeypatch.setattr(VLM, "edit_layers", with_adapter)
    folder = train(tiny("smolvlm"), docs, tmp_path / "run", *SHORT)
    monkeypatch.setattr(VLM, "edit_layers", halved)
    answers_of(folder, docs, tmp_path / "scores", status=2)
    assert edits.OWN_WEIGHTS in capsys.readouterr().err


def test_scoring_says_if_models_py_has_changed(tiny, docs, tmp_path, monkeypatch, capsys):
    folder = train(tiny("smolvlm"), docs, tmp_path / "run", *SHORT)
    monkeypatch.setattr(VLM, "edit_features", keep_a_third)
    answers_of(folder, docs, tmp_path / "scores")
    assert "models.py has changed since this model trained" in capsys.readouterr().out


def test_without_speed_ups_every_layer_is_stock(tiny, docs, tmp_path, monkeypatch):
    loaded = []
    after_loading(monkeypatch, loaded.append)
    more = ("--use-lora", "--max-steps", 1, "--precision", "bf16", "--sharing", "none")
    folder = train(
        tiny("smolvlm"), docs, tmp_path / "run", *more, "--no-speed-ups", "--no-feature-cache"
    )
    net = loaded[0].net
    assert {stock.package_of(type(module)) for module in net.modules()} == {
        "torch",
        "transformers",
        "peft",
    }
    assert net.config.vision_config._attn_implementation == "sdpa"
    assert "Speed-ups: none." in log_of(folder)


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5"])
@pytest.mark.parametrize("level", ["prefix", "features"])
def test_one_model_serves_several_threads(tiny, docs, family, level):
    reader = vlm_ddp.load(tiny(family), max_new_tokens=4, precision="fp32")
    reader.model.set_level(level)

    def ask(number):
        (answer,) = reader.ask(docs / f"images/{number % 5}.png", "Who sent <image>?")
        return answer.text, answer.confidence

    expected = list(map(ask, range(5))) * 12
    assert len(set(expected)) > 1
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ask, range(60))) == expected
