"""--prefix detached and frozen have the gradient that they state, in every setting."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from support import (
    CHAT_FAMILIES,
    NO_DROPOUT,
    Parts,
    as_on_a_gpu,
    assert_same_metrics,
    assert_same_weights,
    gradients,
    metrics,
    plain_inputs,
    plain_net,
    read_rows,
    score,
    train,
    write_chats,
    write_rows,
)
from torch.autograd.graph import allow_mutation_on_saved_tensors
from torch.utils.flop_counter import FlopCounterMode

import models
import tasks
from vlm_ddp.inputs.tokens import TOKEN_TYPES
from vlm_ddp.nets.detaching import packed
from vlm_ddp.nets.detaching.detached import Detached
from vlm_ddp.parallel import layers

MODES = ["detached", "frozen"]
FROZEN = ("--prefix", "frozen", "--use-lora", "--val-metrics", "loss")


def moved(parts):
    """As after some training, so that the current weights are not the starting ones."""
    with torch.no_grad():
        for weight in parts.model.parameters():
            if weight.requires_grad:
                weight += 0.01 * torch.randn_like(weight)
    return parts


def sequence_of(parts, number):
    (sequence,) = parts.batches([number])[0].inputs.sequences
    return sequence


def by_the_librarys_cache(parts, first_net, net):
    """`first_net` reads each prefix into a cache, with no gradient, and `net` goes on from it."""
    total, count = 0, 0
    net.zero_grad()
    for number in range(len(parts.examples)):
        inputs = plain_inputs(parts.encoder.processor, parts.examples.example(number))
        labels = inputs.pop("labels")
        length = sequence_of(parts, number).before_question
        of_tokens = {"input_ids", "attention_mask", *TOKEN_TYPES} & set(inputs)
        with torch.no_grad():
            start = {name: inputs[name][:, :length] for name in of_tokens}
            cache = first_net(**inputs | start, use_cache=True).cache
        if hasattr(net.model, "rope_deltas"):
            net.model.rope_deltas = first_net.model.rope_deltas
        with allow_mutation_on_saved_tensors():  # the cache overwrites a recurrent state
            logits = net(input_ids=inputs["input_ids"][:, length:], cache=cache).logits
            loss = F.cross_entropy(logits[0, :-1], labels[0, length + 1 :], reduction="sum")
            loss.backward()
        total, count = total + loss.detach(), count + int((labels != -100).sum())
    return total / count, {name: value / count for name, value in gradients(net).items()}


def assert_close(parts, ours, plain):
    assert sum(gradient.abs().sum() for gradient in plain[1].values()) > 0
    atol = 1e-4 if parts.model.net.config.model_type == "gemma4" else 1e-5
    torch.testing.assert_close(ours, plain, atol=atol, rtol=1e-4)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", CHAT_FAMILIES)
def test_the_gradient_is_that_of_going_on_from_the_librarys_own_cache(tiny, docs, family, mode):
    parts = Parts(tiny(family), docs / "validation.jsonl", "--prefix", mode)
    with plain_net(parts.model) as net:
        at_start = copy.deepcopy(net.state_dict())
    ours = moved(parts).loss_and_gradients()

    other = Parts(tiny(family), docs / "validation.jsonl", "--sharing", "none", speed_up=False)
    other.model.net.load_state_dict(at_start if mode == "frozen" else net.state_dict())
    with plain_net(parts.model) as net:
        assert_close(parts, ours, by_the_librarys_cache(parts, other.model.net, net))


def assert_same_as_without_sharing(parts):
    ours = parts.loss_and_gradients()
    with plain_net(parts.model):
        parts.collator.level = "none"
        assert_close(parts, ours, parts.loss_and_gradients())


@pytest.mark.parametrize("family", CHAT_FAMILIES)
def test_conversations_images_in_any_place_and_text_alone(tiny, docs, tmp_path, family):
    assert_same_as_without_sharing(Parts(tiny(family), write_chats(docs, tmp_path), *FROZEN))


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_the_runs_that_a_gpu_attends_in(tiny, docs, tmp_path, monkeypatch, family):
    flash = as_on_a_gpu(monkeypatch)
    for dataset in (docs, write_chats(docs, tmp_path)):
        assert_same_as_without_sharing(Parts(tiny(family), dataset, *FROZEN))
    assert flash.called


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_activation_checkpointing_changes_nothing(tiny, docs, family):
    parts = Parts(tiny(family), docs, *FROZEN)
    kept = parts.loss_and_gradients()
    layers.checkpoint_activations(parts.model)
    assert_close(parts, parts.loss_and_gradients(), kept)


def test_the_prefix_is_the_system_prompt_and_the_leading_images(tiny, docs, tmp_path):
    parts = Parts(tiny("qwen2_vl"), write_chats(docs, tmp_path), *FROZEN)
    sequences = [sequence_of(parts, number) for number in range(6)]
    prefixes = [sequence.split(sequence.before_question)[0] for sequence in sequences]
    assert [len(prefix.images) for prefix in prefixes] == [1, 1, 0, 1, 2, 0]
    texts = [parts.encoder.tokenizer.decode(prefix.ids) for prefix in prefixes]
    assert "Be brief." in texts[0] and "Who" not in texts[0]
    assert texts[0].endswith("<|vision_end|>") and texts[2] == texts[5] == ""


def test_detaching_keeps_the_loss_and_spares_the_prefixs_backward_pass(tiny, docs):
    losses, flops = {}, {}
    for mode in ("trained", "detached"):
        parts = Parts(tiny("smolvlm"), docs, "--use-lora", "--prefix", mode, "--image-size", 128)
        (batch,) = parts.batches([0])
        losses[mode] = parts.loss(batch)
        with FlopCounterMode(display=False) as counter:
            losses[mode].backward()
        flops[mode] = counter.get_total_flops()
    torch.testing.assert_close(losses["detached"], losses["trained"])
    sequence = sequence_of(parts, 0)
    rest = 1 - sequence.before_question / len(sequence.ids)
    assert rest < 0.6 and flops["detached"] < (rest + 0.1) * flops["trained"]


# Whole runs.


@pytest.fixture
def reads(monkeypatch):
    """The prefixes of the data that the language model has read in a packed row."""
    keys, read = [], Detached.read

    def counted(self, prefixes, *others):
        keys.extend(one.images[0].key for one in prefixes if "noise" not in one.images[0].key)
        return read(self, prefixes, *others)

    monkeypatch.setattr(Detached, "read", counted)
    return keys


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5"])
def test_a_frozen_prefix_is_read_once_and_the_cache_changes_no_bit(
    tiny, docs, tmp_path, empty_cache, reads, family
):
    more = (*FROZEN, "--precision", "bf16", "--dropout", 0.3)
    cold = train(tiny(family), docs, tmp_path / "cold", *more)
    assert len(reads) == 5
    train(tiny(family), docs, tmp_path / "other", *more, "--seed", 1, "--lora-rank", 2)
    assert len(reads) == 5

    without = train(tiny(family), docs, tmp_path / "without", *more, "--no-feature-cache")
    assert len(reads) > 15
    assert_same_weights(cold / "epoch_2", without / "epoch_2")
    assert metrics(cold) == metrics(without)


def test_in_a_small_budget_the_features_come_first_and_the_result_is_the_same(
    tiny, docs, tmp_path, empty_cache
):
    def sizes():
        return sorted(file.stat().st_size for file in empty_cache.glob("features/*/*"))

    whole = train(tiny("smolvlm"), docs, tmp_path / "whole", *FROZEN)
    features, prefixes = sizes()[:8], sizes()[8:]
    assert len(prefixes) == 5
    for file in empty_cache.glob("features/*/*"):
        file.unlink()

    budget = sum(features) + 3 * prefixes[-1]
    small = train(tiny("smolvlm"), docs, tmp_path / "small", *FROZEN, "--cache-gb", budget / 1e9)
    assert sizes()[:8] == features and 8 < len(sizes()) < 13 and sum(sizes()) <= budget
    assert metrics(small) == metrics(whole)


def test_prefixes_never_evict_the_features_of_an_earlier_run(tiny, docs, tmp_path, empty_cache):
    train(tiny("smolvlm"), docs, tmp_path / "first", "--use-lora", "--val-metrics", "loss")
    features = {file: file.stat().st_ino for file in empty_cache.glob("features/*/*")}
    budget = 1.1e-9 * sum(file.stat().st_size for file in features)
    run = train(tiny("smolvlm"), docs, tmp_path / "run", *FROZEN, "--cache-gb", budget)
    assert {file: file.stat().st_ino for file in empty_cache.glob("features/*/*")} == features
    assert "images are encoded each time" not in (run / "train.log").read_text()


def test_a_weight_that_a_hook_holds_is_frozen_on_the_prefix_too(
    tiny, docs, tmp_path, empty_cache, monkeypatch
):
    def scale_a_layer(model):
        scale = model.scale = torch.nn.Parameter(torch.ones(()))
        layer = layers.find(model.part("language"))[0]
        layer.register_forward_hook(lambda module, inputs, output: scale * output)

    monkeypatch.setattr(models.VLM, "edit_layers", scale_a_layer)
    words = (*FROZEN, "--lr", 0.03)
    cached = train(tiny("smolvlm"), docs, tmp_path / "cached", *words)
    without = train(tiny("smolvlm"), docs, tmp_path / "without", *words, "--no-feature-cache")
    assert metrics(cached) == metrics(without)


def test_no_other_weights_prompt_pixels_or_edit_get_an_entry(
    tiny, docs, tmp_path, empty_cache, monkeypatch
):
    first = train(tiny("smolvlm"), docs, tmp_path / "first", *FROZEN)

    def assert_cache_changes_nothing(name, model=None, dataset=docs, *more):
        words = (*FROZEN, "--max-steps", 2, *more)
        model = model or tiny("smolvlm")
        cached = train(model, dataset, tmp_path / name, *words)
        without = train(model, dataset, tmp_path / f"{name}-without", *words, "--no-feature-cache")
        assert metrics(cached) == metrics(without)

    assert_cache_changes_nothing("weights", first)
    assert_cache_changes_nothing("pixels", None, docs, "--augment")
    rows = read_rows(docs / "train.jsonl")
    rows = [row | {"image": str(docs / row["image"]), "system": "Who?"} for row in rows]
    assert_cache_changes_nothing("prompt", None, write_rows(tmp_path / "r.jsonl", rows))

    def hook_on_a_layer(model):
        layer = layers.find(model.part("language"))[0]
        layer.register_forward_hook(lambda module, inputs, output: 2 * output)

    with monkeypatch.context() as patch:
        patch.setattr(models.VLM, "edit_layers", hook_on_a_layer)
        assert_cache_changes_nothing("hook")
    monkeypatch.setattr(models.VLM, "edit_features", lambda self, features: features[::2])
    assert_cache_changes_nothing("features")


@pytest.mark.parametrize(
    "more",
    [
        ("--prefix", "detached", "--use-lora"),
        ("--prefix", "frozen", "--use-lora"),
        ("--prefix", "frozen"),
        ("--prefix", "frozen", "--use-lora", "--parallel", "fsdp"),
        ("--prefix", "detached", "--parallel", "fsdp"),
    ],
    ids=" ".join,
)
def test_two_ranks_and_a_resume_end_as_one_rank_does(tiny, docs, tmp_path, more):
    dataset = write_rows(
        tmp_path / "rows.jsonl",
        [
            *(row | {"image": str(docs / row["image"])} for row in read_rows(docs / "train.jsonl")),
            *({"question": "Who sent it?", "answer": answer} for answer in "abcdefgh"),
        ],
    )
    words = (*NO_DROPOUT, "--global-batch-size", 4, "--lr", 3e-4, "--no-validation", *more)
    on_one = (*words, "--parallel", "ddp", "--save-steps", 4, "--keep-checkpoints", 9)
    one = train(tiny("smolvlm"), dataset, tmp_path / "one", *on_one)
    two = train(tiny("smolvlm"), dataset, tmp_path / "two", *words, ranks=2)
    assert_same_weights(one / "epoch_2", two / "epoch_2", 2e-5)
    assert_same_metrics(one, two, 1e-4)

    start = ("--resume-from", one / "step_4")
    resumed = train(tiny("smolvlm"), dataset, tmp_path / "resumed", *on_one, *start)
    assert_same_weights(one / "epoch_2", resumed / "epoch_2")


def test_a_second_run_freezes_the_prefix_at_the_first_runs_adapter_also_after_a_resume(
    tiny, docs, tmp_path
):
    first = train(tiny("smolvlm"), docs, tmp_path / "first", "--use-lora", "--lr", 1e-2)
    words = (*FROZEN, *NO_DROPOUT)
    frozen = train(first, docs, tmp_path / "frozen", *words)
    exact = train(first, docs, tmp_path / "exact", *words, "--prefix", "trained")
    losses = [[row["train_loss"] for row in metrics(run)[1:]] for run in (frozen, exact)]
    assert losses[0][0] == pytest.approx(losses[1][0], abs=1e-5) and losses[0][1] != losses[1][1]

    state = json.loads((frozen / "epoch_1" / "vlm_ddp.json").read_text())
    del state["sharing"]  # as after an upgrade: the check runs before the starting weights are read
    (frozen / "epoch_1" / "vlm_ddp.json").write_text(json.dumps(state))
    resumed = train(first, docs, tmp_path / "resumed", *words, "--resume-from", frozen / "epoch_1")
    assert_same_weights(frozen / "epoch_2", resumed / "epoch_2")


def test_validation_scores_the_ordinary_adapter(tiny, docs, tmp_path):
    run = train(tiny("smolvlm"), docs, tmp_path / "run", *FROZEN, "--lr", 1e-2)
    score(
        run / "epoch_2", tmp_path / "scores", "--dataset", docs, "--split", "validation", "--loss"
    )
    loss = json.loads((tmp_path / "scores" / "metrics.json").read_text())["loss"]
    assert metrics(run)[-1]["docs_val_loss"] == pytest.approx(loss, abs=1e-5)


def test_dpo_reads_each_frozen_prefix_once_in_its_reference_pass(
    tiny, docs, tmp_path, empty_cache, reads
):
    pairs = [
        {"image": str(docs / row["image"]), "question": row["question"]}
        | {"chosen": row["answer"], "rejected": "Who"}
        for row in read_rows(docs / "train.jsonl")
    ]
    dataset = write_rows(tmp_path / "pairs.jsonl", pairs)
    words = (*FROZEN, "--task", "dpo", "--no-validation", "--global-batch-size", 4)
    one = train(tiny("smolvlm"), dataset, tmp_path / "one", *words)
    assert len(reads) == 5
    assert metrics(one)[1]["train_margin"] == pytest.approx(0, abs=1e-6)
    assert metrics(one)[-1]["train_margin"] > 0
    two = train(tiny("smolvlm"), dataset, tmp_path / "two", *words, "--sharing", "none", ranks=2)
    assert_same_weights(one / "epoch_2", two / "epoch_2", 1e-4)


@pytest.mark.parametrize("mode", MODES)
def test_grpo_trains_as_without_sharing(tiny, docs, tmp_path, mode):
    (tmp_path / "reward.py").write_text("def length(answer, row):\n    return len(answer)\n")
    words = ("--task", "grpo", "--use-lora", "--prefix", mode, "--beta", 0.1, "--candidates", 3)
    words += ("--reward", f"{tmp_path}/reward.py:length", "--no-validation", "--epochs", 1)
    shared = train(tiny("smolvlm"), docs, tmp_path / "shared", *words)
    plain = train(tiny("smolvlm"), docs, tmp_path / "plain", *words, "--sharing", "none")
    assert all(row["grad_norm"] > 0 for row in metrics(shared)[1:])
    assert_same_weights(shared / "epoch_1", plain / "epoch_1", 1e-4)


def test_the_check_notices_a_wrong_first_call_and_the_run_goes_on_plainly(
    tiny, docs, tmp_path, empty_cache, monkeypatch, capsys
):
    words = (*FROZEN, *NO_DROPOUT, "--epochs", 1)
    right = train(tiny("smolvlm"), docs, tmp_path / "right", *words)
    assert "Prefix: frozen, which is" in capsys.readouterr().out
    entries = packed.Reading.entries

    def doubled(row):
        return [{name: 2 * tensor for name, tensor in one.items()} for one in entries(row)]

    monkeypatch.setattr(packed.Reading, "entries", doubled)
    wrong = train(tiny("smolvlm"), docs, tmp_path / "wrong", *words)
    assert "Sharing: prefix is not exact" in capsys.readouterr().out
    assert_same_weights(right / "epoch_1", wrong / "epoch_1", 1e-4)


REFUSALS = {
    "florence2": ("florence2", (), "its image tokens attend to the question"),
    "paligemma": ("paligemma", (), "its image tokens attend to the question"),
    "tower": ("smolvlm", ("--lora-targets", "vision"), "no gradient reaches the vision tower"),
    "projector": ("smolvlm", ("--unfreeze", "projector"), "no gradient reaches the vision tower"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_what_cannot_train_this_way_is_refused_with_the_reason(tiny, docs, tmp_path, capsys, case):
    family, more, reason = REFUSALS[case]
    train(tiny(family), docs, tmp_path / "run", *FROZEN, *more, status=2)
    assert reason in capsys.readouterr().err


def test_an_edits_weight_that_only_the_prefix_would_train_is_refused(
    tiny, docs, tmp_path, monkeypatch, capsys
):
    def add_a_gate(model):
        model.gate = torch.nn.Parameter(torch.ones(()))

    monkeypatch.setattr(models.VLM, "edit_layers", add_a_gate)
    monkeypatch.setattr(models.VLM, "edit_features", lambda self, features: self.gate * features)
    train(tiny("smolvlm"), docs, tmp_path / "run", *FROZEN, status=2)
    assert "no gradient would reach what an edit has added: gate" in capsys.readouterr().err


def test_a_hook_for_the_whole_row_is_told_why_it_fails_and_the_advice_leads_to_a_run(
    tiny, docs, tmp_path, monkeypatch, capsys
):
    def loss(task, model, batch):
        def halve_the_text(module, inputs, embeddings):
            is_text = (batch.token_examples() >= 0).view(*embeddings.shape[:2], 1)
            return torch.where(is_text, embeddings / 2, embeddings)

        with model.net.get_input_embeddings().register_forward_hook(halve_the_text):
            return {"loss": -model.token_logprobs(batch).sum()}

    monkeypatch.setattr(tasks.Task, "loss", loss)
    train(tiny("smolvlm"), docs, tmp_path / "packed", *FROZEN, status=2)
    assert "With --sharing features it gets whole sequences" in capsys.readouterr().err
    train(tiny("smolvlm"), docs, tmp_path / "whole", *FROZEN, "--sharing", "features")


@pytest.mark.parametrize(
    "more", [("--dora",), ("--qlora",), ("--unfreeze", "embed_tokens")], ids=" ".join
)
def test_each_kind_of_adapter_starts_from_the_exact_loss_and_resumes(tiny, docs, tmp_path, more):
    words = (*FROZEN, *NO_DROPOUT, *more)
    frozen = train(tiny("smolvlm"), docs, tmp_path / "frozen", *words)
    exact = train(tiny("smolvlm"), docs, tmp_path / "exact", *words, "--prefix", "trained")
    assert metrics(frozen)[1]["train_loss"] == pytest.approx(metrics(exact)[1]["train_loss"])
    start = ("--resume-from", frozen / "epoch_1")
    resumed = train(tiny("smolvlm"), docs, tmp_path / "resumed", *words, *start)
    assert_same_weights(frozen / "epoch_2", resumed / "epoch_2")


def families_and_modes():
    """The quick suite has those with more than plain attention."""
    for family in CHAT_FAMILIES:
        for mode in MODES:
            is_special = family in ("qwen3_5", "qwen3_vl_moe", "gemma4", "lfm2_vl")
            marks = [] if is_special and mode == "frozen" else [pytest.mark.slow]
            yield pytest.param(family, mode, marks=marks)


@pytest.mark.parametrize(("family", "mode"), list(families_and_modes()))
def test_two_ranks_end_as_one_does_in_each_family(tiny, docs, tmp_path, family, mode):
    words = (*FROZEN, *NO_DROPOUT, "--global-batch-size", 4, "--lr", 1e-4, "--epochs", 1)
    words += ("--prefix", mode)
    one = train(tiny(family), docs, tmp_path / "one", *words)
    two = train(tiny(family), docs, tmp_path / "two", *words, ranks=2)
    assert "Sharing: prefix," in (two / "train.log").read_text()
    assert_same_weights(one / "epoch_1", two / "epoch_1", 2e-5)


def test_a_resume_keeps_its_mode(tiny, docs, tmp_path, capsys):
    run = train(tiny("smolvlm"), docs, tmp_path / "run", *FROZEN, "--max-steps", 1)
    train(tiny("smolvlm"), docs, run, *FROZEN, "--prefix", "trained", status=2)
    assert "--prefix was frozen and is trained" in capsys.readouterr().err
