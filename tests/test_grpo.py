"""`--task grpo`: its loss, its rewards and its logs. test_tasks.py has its ranks and resumes."""

import json
import re
import shutil
from statistics import fmean
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from samples import write_reward
from steps import assert_same_step, reloaded, watch
from support import (
    ROOT,
    after_the_check,
    argv,
    assert_same_weights,
    fail_all_but_single_examples,
    load_data,
    metrics,
    plain_inputs,
    read_rows,
    run,
    train,
    write_rows,
)
from transformers import AutoTokenizer

import evaluate
from vlm_ddp.dataset import Options, sources
from vlm_ddp.nets import image_features
from vlm_ddp.tasklib import candidates, rewards
from vlm_ddp.util import checkpoint_format

GRPO = ("--task", "grpo", "--candidates", 4)
# The date's candidates all get the same, so a step has groups of both kinds.
MIXED = "return 0 if 'date' in row['question'] else sum(prediction.encode()) % 7"
WHOLE_SET = ("--batch-size", 13)


def watch_grpo(model, dataset, folder, *more):
    """The second step, with its `groups` of candidates."""
    words = (*GRPO, "--reward", write_reward(folder, MIXED), "--batch-size", 7, *more)
    with mock.patch.object(candidates, "record", wraps=candidates.record) as record:
        step = watch(model, dataset, folder / "run", *words)
    step.groups = record.call_args.args[0]
    equal = [len({one.reward for one in group}) == 1 for group in step.groups]
    assert any(equal) and not all(equal)
    return step


def answer_ids(candidate):
    (sequence,) = candidate.encoded.sequences
    return torch.from_numpy(sequence.ids[sequence.trains])


def plain_logprobs(net, step, candidate, temperature):
    example = step.examples.example(candidate.index)
    inputs = plain_inputs(step.processor, example, answered=False)
    ids = answer_ids(candidate)
    if net.config.is_encoder_decoder:  # Florence-2's first token is not sampled
        logits, ids = net(**inputs, labels=ids[None]).logits[0, 1:], ids[1:]
    else:
        is_paligemma = net.config.model_type == "paligemma"
        after = {"input_ids": ids, "attention_mask": 1, "mm_token_type_ids": 0}
        for name, value in (after | {"token_type_ids": int(is_paligemma)}).items():
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], torch.zeros_like(ids)[None] + value], 1)
        logits = net(**inputs, use_cache=False).logits[0, -len(ids) - 1 : -1]
    return (logits / temperature).log_softmax(-1).gather(1, ids[:, None])[:, 0]


def plain_loss(step, beta=0.0, temperature=1.0):
    """A forward pass for each candidate, also for those of a group with equal rewards."""
    losses = []
    for group in step.groups:
        values = torch.tensor([one.reward for one in group])
        for one, advantage in zip(
            group, (values - values.mean()) / (values.std() + 1e-4), strict=True
        ):
            logprobs = plain_logprobs(step.policy, step, one, temperature)
            ratio = (logprobs - logprobs.detach()).exp()
            losses.append(-ratio * advantage)
            if beta:
                gap = plain_logprobs(step.reference, step, one, temperature).detach() - logprobs
                losses[-1] = losses[-1] + beta * ratio * (gap.exp() - gap - 1)
    return torch.cat(losses).mean()


@pytest.mark.parametrize(
    ("words", "beta", "temperature"),
    [
        ("smolvlm --use-lora", 0, 1),
        ("smolvlm --use-lora --unfreeze projector --sharing features", 0.5, 0.7),
        ("smolvlm --sharing none", 0, 1),
        ("florence2", 0.5, 1),
        ("qwen3_5 --use-lora", 0, 1),
        ("gemma3 --freeze vision", 0.5, 1),
        ("paligemma --use-lora", 0, 1),
    ],
)
def test_a_step_equals_the_plain_computation(tiny, docs, tmp_path, words, beta, temperature):
    family, *more = words.split()
    more += ["--beta", beta, "--temperature", temperature]
    step = watch_grpo(tiny(family), docs, tmp_path, *more)
    assert_same_step(step, plain_loss(step, beta, temperature), step.policy)


def test_a_model_that_takes_one_sequence_at_a_time(tiny, docs, tmp_path, monkeypatch):
    fail_all_but_single_examples(monkeypatch)
    step = watch_grpo(tiny("smolvlm"), docs, tmp_path)
    assert {len(batch.inputs.ids) for batch in step.batches} == {1}
    assert_same_step(step, plain_loss(step), step.policy)


@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_a_step_equals_that_of_trl_on_the_same_candidates(tiny, docs, tmp_path, beta):
    import datasets
    import trl

    step = watch_grpo(tiny("smolvlm"), docs, tmp_path, "--beta", beta)
    ours = [one for group in step.groups for one in group]
    rows = []
    for example in (step.examples.example(one.index) for one in ours):
        prompt = [{"role": "user", "content": example.question}]
        rows.append({"prompt": prompt, "image": example.images[0].open()})
    options = {"use_cpu": True, "bf16": False, "report_to": "none", "beta": beta}
    options |= {"num_generations": 4, "per_device_train_batch_size": len(rows)}
    trainer = trl.GRPOTrainer(
        reloaded(tiny("smolvlm"), step.policy),  # its reference comes from this folder
        lambda **_: [one.reward for one in ours],
        trl.GRPOConfig(tmp_path / "trl", **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=step.processor,
    )
    drawn = [answer_ids(one).tolist() for one in ours]
    trainer._generate_single_turn = lambda *_: (drawn, None, None)
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    loss = trainer.compute_loss(trainer.model, trainer._generate_and_score_completions(rows))
    assert_same_step(step, loss, trainer.model)


def test_groups_with_equal_rewards_count_but_are_not_computed(tiny, docs, tmp_path):
    step = watch_grpo(tiny("smolvlm"), docs, tmp_path, "--use-lora")
    unequal = [group for group in step.groups if len({one.reward for one in group}) > 1]
    (batch,) = step.batches
    assert len(batch.inputs.targets) == sum(len(one.sampled) for group in unequal for one in group)
    assert batch.count == sum(len(one.sampled) for group in step.groups for one in group)
    assert len(batch.inputs.image_order) == len(batch.images)  # each image stands once in the row


def test_a_step_encodes_an_image_once_even_without_the_cache(tiny, docs, tmp_path, monkeypatch):
    compute = mock.Mock(wraps=image_features.compute)
    after_the_check(monkeypatch, lambda: monkeypatch.setattr(image_features, "compute", compute))
    words = (*GRPO, *WHOLE_SET, "--reward", write_reward(tmp_path), "--beta", 0.1, "--use-lora")
    more = ("--max-steps", 1, "--no-validation", "--no-feature-cache")
    train(tiny("smolvlm"), docs, tmp_path / "run", *words, *more)
    assert compute.call_count == 5


def test_the_log_and_the_report_show_the_candidates(tiny, docs, tmp_path):
    words = (*GRPO, *WHOLE_SET, "--reward", write_reward(tmp_path, MIXED), "--lr", 1e-30)
    folder = train(tiny("smolvlm"), docs, tmp_path / "run", *words)
    groups = read_rows(folder / "predictions/candidates.jsonl")
    shown = [one for group in groups for one in group["candidates"]]
    before, first, last = metrics(folder)
    assert len(shown) == 13 * 4 and len({one["prediction"] for one in shown}) > 40
    assert last["reward"] == pytest.approx(fmean(one["reward"] for one in shown))
    assert last["answer_length"] == pytest.approx(fmean(one["tokens"] for one in shown))
    assert last["equal_groups"] == 4 / 13 and last["reward_std"] > 0
    assert first["reward"] != last["reward"]  # the same weights, and other draws
    assert before["docs_val_reward"] == last["docs_val_reward"]  # validation is greedy
    page = (folder / "report.html").read_text()
    assert "Candidates of step 2" in page and page.count('class="candidate"') == len(shown)


def test_no_candidate_holds_an_image_token(tiny, docs, tmp_path):
    words = ("--temperature", 100, "--max-new-tokens", 64, "--use-lora")
    step = watch_grpo(tiny("smolvlm"), docs, tmp_path, *words)
    drawn = torch.cat([answer_ids(one) for group in step.groups for one in group]).tolist()
    encoder = step.job.task.encoder
    assert len(drawn) > 1000 and not set(drawn) & (encoder.control - encoder.stop)


def test_a_reward_gets_the_row_and_needs_no_answer(tiny, docs, tmp_path):
    rows = [{"image": str(docs / f"images/{n}.png"), "prompt": "Why?", "n": n} for n in range(4)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    reward = write_reward(tmp_path, "return row['n'] + 10 * (row['question'] == 'Why?')")
    words = (*GRPO, "--reward", reward, "--val-dataset", data)
    folder = train(tiny("smolvlm"), data, tmp_path / "run", *words, status=1)  # all are equal
    *_, last = (row for row in metrics(folder) if "reward" in row)
    assert last["reward"] == last["rows_val_reward"] == 11.5
    assert last["grad_norm"] == 0


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (None, [0.75, 0.5]),
        ("anls", [0.75, 15 / 17]),
        ("exact_match", [0, 0]),
        ("field_f1", [0, 0.5]),
    ],
)
def test_the_named_rewards(tmp_path, name, expected):
    rows = [{"question": "Why?", "answer": answer} for answer in ("9.00", '{"a":"x","b":"y"}')]
    examples = sources.from_files([write_rows(tmp_path / "rows.jsonl", rows)], Options())
    reward = rewards.Reward(name)
    found = [reward("9.01", examples, 0), reward('{"a":"x","c":"z"}', examples, 1)]
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("fault", "said", "ranks"),
    [
        ("1 / 0", "raised ZeroDivisionError: division by zero (reward.py, line 2)", 2),
        ("float('nan')", "returned nan, which is not a finite number", 1),
        ("None", "returned None", 1),
    ],
)
def test_a_failing_reward_stops_the_run_after_a_save(
    tiny, docs, tmp_path, capfd, fault, said, ranks
):
    rows = [row | {"image": str(docs / row["image"])} for row in read_rows(docs / "train.jsonl")]
    data = write_rows(tmp_path / "rows.jsonl", [row | {"n": n} for n, row in enumerate(rows, 1)])
    words = (*GRPO, "--no-validation", "--epochs", 1, "--global-batch-size", 4, "--use-lora")
    words += ("--reward", write_reward(tmp_path))
    whole = train(tiny("smolvlm"), data, tmp_path / "whole", *words)
    (last,) = read_rows(whole / "predictions/candidates.jsonl")

    write_reward(
        tmp_path, f"return {fault} if row['n'] == {last['questionId']} else len(prediction) % 3"
    )
    log = tmp_path / "log"
    log.touch()
    run(argv(tiny("smolvlm"), data, tmp_path / "run", *words), ranks, status=2, log=log)
    output = capfd.readouterr().err + log.read_text()
    assert f"{last['where']}: for the answer" in output and said in output
    assert checkpoint_format.newest(tmp_path / "run").name == "step_3"

    write_reward(tmp_path)
    resumed = train(tiny("smolvlm"), data, tmp_path / "run", *words)
    assert_same_weights(whole / "epoch_1", resumed / "epoch_1", 1e-5 * (ranks - 1))


def test_skip_bad_rows_leaves_out_a_group_without_rewards(tiny, docs, tmp_path, capsys):
    reward = write_reward(tmp_path, "return len(prediction) / ('date' not in row['question'])")
    words = (*GRPO, *WHOLE_SET, "--epochs", 1, "--reward", reward, "--skip-bad-rows")
    assert metrics(train(tiny("smolvlm"), docs, tmp_path / "run", *words))[-1]["reward"] > 1
    assert "4 bad rows were skipped" in capsys.readouterr().out


def test_a_row_that_samples_from_nan_is_named_and_can_be_skipped(tiny, docs, tmp_path, capsys):
    """Only the word "~" reaches the broken embedding."""
    model = shutil.copytree(tiny("smolvlm"), tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    word = AutoTokenizer.from_pretrained(model).vocab["~"]
    tensors["model.text_model.embed_tokens.weight"][word] = torch.inf
    save_file(tensors, model / "model.safetensors")
    asked = enumerate(["Who is it?", "~", "Why is it?"])
    rows = [{"image": str(docs / f"images/{n}.png"), "question": text} for n, text in asked]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    words = (
        *GRPO,
        "--reward",
        write_reward(tmp_path, "return sum(prediction.encode())"),
        "--use-lora",
    )
    words += ("--no-validation", "--max-new-tokens", 1, "--epochs", 1)
    train(model, data, tmp_path / "run", *words, status=1)
    assert "rows.jsonl, row 2." in capsys.readouterr().err
    folder = train(model, data, tmp_path / "skipping", *words, "--skip-bad-rows")
    assert len(read_rows(folder / "predictions/candidates.jsonl")) == 2


def test_a_checkpoint_cannot_name_code(tiny, docs, tmp_path):
    training = (*GRPO, "--reward", write_reward(tmp_path))
    folder = train(tiny("smolvlm"), docs, tmp_path / "run", *training, "--max-steps", 1)
    (tmp_path / "other.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nreward = len")
    for name, key in (("vlm_ddp.json", "task_flags"), ("training.json", "settings")):
        content = json.loads((folder / "step_1" / name).read_text())
        content[key]["reward"] = f"{tmp_path / 'other.py'}:reward"
        (folder / "step_1" / name).write_text(json.dumps(content))
    words = ["--model", folder, "--dataset", docs, "--output", tmp_path / "scores"]
    run(list(map(str, words)), main=evaluate.main)
    train(tiny("smolvlm"), docs, folder, *GRPO, "--max-steps", 2, status=2)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--reward bleu", "FILE.py:FUNCTION"),
        ("--reward missing.py:f", "there is no file missing.py"),
        ("--reward reward.py:other", "has no function 'other'"),
        ("--candidates 1", "a whole number from 2"),
        ("--temperature 0", "all candidates would be the same"),
    ],
)
def test_bad_flags(tiny, docs, tmp_path, monkeypatch, capsys, words, said):
    monkeypatch.chdir(tmp_path)
    write_reward(tmp_path)
    train(tiny("smolvlm"), docs, tmp_path / "run", *GRPO, *words.split(), status=2)
    assert said in capsys.readouterr().err


def test_the_reward_of_the_docs_takes_records(tiny, docs, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/grpo.md").read_text(), re.S)
    (tmp_path / "rewards.py").write_text(code)
    row = {"image": str(docs / "images/0.png"), "answer": {"total": 9.5, "shop": "A", "due": None}}
    _, _, examples = load_data(
        tiny("smolvlm"), write_rows(tmp_path / "r.jsonl", [row]), "--no-validation"
    )
    reward = rewards.Reward(f"{tmp_path / 'rewards.py'}:close_total")
    assert [reward.compute("9.25", examples, n) for n in range(3)] == [-0.25, -1, -1]
