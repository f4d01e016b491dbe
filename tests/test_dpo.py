"""`--task dpo`: its rows, its loss and its reference. test_tasks.py has its ranks and resumes."""

import csv
import json
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from samples import write_pairs
from steps import assert_same_step, reloaded, watch
from support import (
    after_the_check,
    cut_back,
    fail_all_but_single_examples,
    metrics,
    noise,
    plain_inputs,
    read_rows,
    run,
    train,
    write_rows,
)

import evaluate
from vlm_ddp.dataset import Options, sources
from vlm_ddp.dataset.example import IMAGE
from vlm_ddp.nets import image_features
from vlm_ddp.tasklib import preferences
from vlm_ddp.util import checkpoint_format

DPO = ("--task", "dpo")
BETA = 0.3


@pytest.fixture(scope="module")
def pairs(docs, tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("data") / "pairs", docs)


def plain_loss(step):
    """Four forward passes for each pair."""

    def logprob(net, example, answer):
        turns = (*example.turns[:-1], (example.turns[-1][0], answer))
        inputs = plain_inputs(step.processor, replace(example, turns=turns, answers=(answer,)))
        return -net(**inputs, use_cache=False).loss * (inputs["labels"] != -100).sum()

    def log_ratio(net, example):
        return logprob(net, example, example.answers[0]) - logprob(net, example, example.rejected)

    losses = []
    for example in map(step.examples.example, step.indices):
        margin = log_ratio(step.policy, example) - log_ratio(step.reference, example).detach()
        losses.append(-F.logsigmoid(BETA * margin))
    assert abs(sum(losses) / len(losses) - math.log(2)) > 1e-4, "the model has not moved"
    return sum(losses) / len(losses)


@pytest.mark.parametrize(
    "words",
    [
        "smolvlm --use-lora",
        "smolvlm --use-lora --unfreeze projector --sharing features",
        "smolvlm --sharing none",
        "florence2",
        "qwen3_5 --use-lora",
        "gemma3 --freeze vision",
        "paligemma --use-lora",
    ],
)
def test_a_step_equals_the_plain_computation(tiny, pairs, tmp_path, words):
    family, *more = words.split()
    step = watch(tiny(family), pairs, tmp_path / "run", *DPO, "--beta", BETA, *more)
    assert_same_step(step, plain_loss(step), step.policy)


def test_a_model_that_takes_one_sequence_at_a_time(tiny, pairs, tmp_path, monkeypatch):
    fail_all_but_single_examples(monkeypatch)
    step = watch(tiny("smolvlm"), pairs, tmp_path / "run", *DPO, "--beta", BETA)
    assert {len(batch.inputs.ids) for batch in step.batches} == {1}
    assert_same_step(step, plain_loss(step), step.policy)


@pytest.mark.parametrize("more", [("--use-lora",), ()], ids=["adapter", "merged"])
def test_the_reference_is_the_adapter_that_the_run_starts_from(tiny, docs, pairs, tmp_path, more):
    start = train(tiny("smolvlm"), docs, tmp_path / "sft", "--use-lora", "--lr", 0.02)
    step = watch(start, pairs, tmp_path / "run", *DPO, "--beta", BETA, *more)
    assert metrics(tmp_path / "run")[1]["train_loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert_same_step(step, plain_loss(step), step.policy)


def test_a_step_equals_that_of_trl(tiny, pairs, tmp_path):
    import datasets
    import trl

    step = watch(tiny("smolvlm"), pairs, tmp_path / "run", *DPO)
    rows = []
    for example in map(step.examples.example, step.indices):
        content = [{"type": "image"}, {"type": "text", "text": example.question}]
        turn = [{"role": "user", "content": content}]
        row = {"images": [example.images[0].open()]}
        row["prompt"] = step.processor.apply_chat_template(turn, add_generation_prompt=True)
        # As text: from messages, TRL would also train on the newline after the end of the turn.
        row["chosen"] = f" {example.answers[0]}<end_of_utterance>"
        row["rejected"] = f" {example.rejected}<end_of_utterance>"
        rows.append(row)
    trainer = trl.DPOTrainer(
        reloaded(tiny("smolvlm"), step.policy),
        reloaded(tiny("smolvlm"), step.reference),
        trl.DPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to="none"),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=step.processor,
    )
    loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(rows))
    assert_same_step(step, loss, trainer.model)
    logged, theirs = metrics(tmp_path / "run")[-1], trainer._metrics["train"]
    assert logged["train_margin"] == pytest.approx(theirs["rewards/margins"][0], abs=1e-5)
    assert logged["train_accuracy"] == theirs["rewards/accuracies"][0]


def test_the_tower_sees_each_image_once_in_a_whole_run(
    tiny, pairs, tmp_path, monkeypatch, empty_cache
):
    compute, seen = image_features.compute, []

    def counted(net, images):
        if not torch.is_grad_enabled():
            seen.extend(image.key for image in images)
        return compute(net, images)

    after_the_check(monkeypatch, lambda: monkeypatch.setattr(image_features, "compute", counted))
    train(tiny("smolvlm"), pairs, tmp_path / "run", *DPO, "--use-lora")
    pages = [key for key in seen if key]  # the cache's test image has none
    assert len(pages) == len(set(pages)) == 7  # the check has encoded the eighth


def test_pairs_or_plain_rows_validate_and_evaluate(tiny, docs, pairs, tmp_path):
    sets = ("--val-dataset", pairs / "validation.jsonl", docs / "validation.jsonl")
    folder = train(tiny("smolvlm"), pairs, tmp_path / "run", *DPO, *sets, "--use-lora")
    first, *_, last = metrics(folder)
    assert first["pairs_val_loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert first["pairs_val_accuracy"] == 0 and last["pairs_val_margin"] != 0
    assert "docs_val_anls" in last and "docs_val_margin" not in last
    for dataset in (docs, pairs):
        words = ["--model", folder, "--dataset", dataset, "--output", tmp_path / dataset.name]
        run([*map(str, words), "--loss", "--max-new-tokens", "4"], main=evaluate.main)
        scores = json.loads((tmp_path / dataset.name / "metrics.json").read_text())
        assert scores["count"] == 7 and scores["loss"] > 1


def test_a_resume_refuses_what_the_reference_has_not_scored(tiny, pairs, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", read_rows(pairs / "train.jsonl"))
    words = (*DPO, "--val-dataset", pairs / "validation.jsonl", "--use-lora")
    whole = train(tiny("smolvlm"), data, tmp_path / "whole", *words)
    folder = cut_back(whole, tmp_path / "run", 4)
    for change in (("--max-val-item-count", 3), ("--image-size", 32)):
        train(tiny("smolvlm"), data, folder, *words, *change, status=2)
        assert "its reference has scored other" in capsys.readouterr().err
    write_rows(data, [row | {"rejected": "no"} for row in read_rows(data)])
    train(tiny("smolvlm"), data, folder, *words, status=2)
    assert "the dataset was" in capsys.readouterr().err


def test_rows_without_a_usable_pair(tiny, docs, pairs, tmp_path, capsys):
    train(tiny("smolvlm"), docs, tmp_path / "plain", *DPO, status=2)
    assert "needs chosen and rejected answers" in capsys.readouterr().err

    good, same, plain, long = read_rows(pairs / "train.jsonl")[:4]
    same["rejected"] = same["chosen"]
    long["rejected"] = "x y " * 200
    plain = {"image": plain["image"], "question": "Why?", "answer": "So."}
    data = write_rows(tmp_path / "rows.jsonl", [good, same, plain, long])
    words = (*DPO, "--no-validation", "--epochs", 1, "--max-length", 200)
    train(tiny("smolvlm"), data, tmp_path / "run", *words, status=2)
    assert "rows.jsonl, row 3: it has no rejected answer" in capsys.readouterr().err
    folder = train(tiny("smolvlm"), data, tmp_path / "run", *words, "--skip-bad-rows")
    said = capsys.readouterr().out
    assert "1 pairs have the same answer" in said
    assert "2 bad rows were skipped" in said
    assert metrics(folder)[-1]["train_loss"] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize("words", ["florence2", "florence2 --sharing none", "smolvlm"])
def test_a_micro_batch_without_any_pair(tiny, pairs, tmp_path, words):
    family, *more = words.split()
    good, *others = read_rows(pairs / "train.jsonl")[:3]
    rows = [good, *(row | {"rejected": row["chosen"]} for row in others)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    more += ["--val-dataset", data, "--batch-size", 1, "--eval-batch-size", 1, "--epochs", 1]
    last = metrics(train(tiny(family), data, tmp_path / "run", *DPO, *more))[-1]
    assert last["rows_val_count"] == 3 and last["rows_val_accuracy"] == 1


def user(content):
    return {"role": "user", "content": content}


def reply(content):
    return {"role": "assistant", "content": content}


def typed(text):
    return [{"type": "text", "text": text}]


def read(path, **options):
    noise(0).save(path.parent / "a.png")
    return sources.from_files([path], preferences.with_parser(Options(**options)))


ASKED = user("<image>Total?")
FORMATS = {
    "flat": {"question": "Total?", "chosen": "9.00", "rejected": "007"},
    "TRL": {
        "prompt": [user([{"type": "image"}, *typed("Total?")])],
        "chosen": [reply(typed("9.00"))],
        "rejected": [reply(typed("007"))],
    },
    "TRL, with the prompt on both sides": {
        "prompt": "Total?",
        "chosen": [ASKED, reply("9.00")],
        "rejected": [ASKED, reply("007")],
        "chosen_rating": 5,
    },
    "LLaMA-Factory": {
        "conversations": [{"from": "human", "value": "<image>Total?"}],
        "chosen": {"from": "gpt", "value": "9.00"},
        "rejected": {"from": "gpt", "value": "007"},
    },
    "Alpaca": {"instruction": "<image>Total?", "input": "", "chosen": "9.00", "rejected": "007"},
    "ms-swift": {"messages": [ASKED, reply("9.00")], "rejected_response": "007"},
    "ms-swift, with rejected messages": {
        "messages": [ASKED, reply("9.00")],
        "rejected_messages": [ASKED, reply("007")],
        "rejected_images": ["a.png"],
    },
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_pair(tmp_path, name):
    examples = read(write_rows(tmp_path / "rows.jsonl", [FORMATS[name] | {"images": ["a.png"]}]))
    assert not examples.sources[0].faults
    example = examples.example(0)
    assert (example.turns, example.rejected) == (((IMAGE + "Total?", "9.00"),), "007")


@pytest.mark.parametrize("names", [("Chosen", "Rejected"), ("good", "bad")])
def test_a_sheet(tmp_path, names):
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["file", "Question", *names], ["a.png", "Why?", "007", "[7]"]])
    columns = {"chosen": "good", "rejected": "bad"} if "good" in names else {}
    example = read(tmp_path / "pairs.csv", columns=columns).example(0)
    assert (example.question, example.answers, example.rejected) == ("Why?", ("007",), "[7]")


def test_only_the_last_answer_of_a_conversation_is_compared(tmp_path):
    messages = [ASKED, reply("9.00"), user("Sure?"), reply("Yes")]
    row = {"images": ["a.png"], "messages": messages, "rejected_response": "No"}
    example = read(write_rows(tmp_path / "rows.jsonl", [row])).example(0)
    assert (example.untrained, example.answers, example.rejected) == ((0,), ("Yes",), "No")


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        (FORMATS["flat"] | {"rejected": " "}, "no rejected answer"),
        (FORMATS["flat"] | {"chosen": None}, "no chosen answer"),
        (FORMATS["flat"] | {"rejected": ["a", "b"]}, "lists 2 answers"),
        (FORMATS["flat"] | {"rejected_response": "c"}, "both 'rejected' and"),
        (FORMATS["flat"] | {"context": "Read this."}, "belongs in the question"),
        (FORMATS["ms-swift"] | {"chosen": "1.00"}, "ends with another"),
        (FORMATS["ms-swift"] | {"rejected_images": ["b.png"]}, "gives one side another prompt"),
        (
            {"chosen": [ASKED, reply("9.00")], "rejected": [user("<image>Date?"), reply("007")]},
            "may differ only in their last answer",
        ),
    ],
)
def test_a_doubtful_row_is_refused(tmp_path, row, fault):
    examples = read(write_rows(tmp_path / "rows.jsonl", [row | {"images": ["a.png"]}]))
    (found,) = examples.sources[0].bad_rows()
    assert fault in found and "row 1" in found


@pytest.mark.parametrize("record_format", ["questions", "json"])
def test_a_model_trained_on_pairs_of_records_still_knows_its_fields(
    tiny, docs, tmp_path, record_format
):
    chosen, rejected = {"total": "9.00", "date": "1/2"}, {"total": "9.80", "date": None}
    rows = [
        {"image": str(docs / f"images/{n}.png"), "chosen": chosen, "rejected": rejected}
        for n in range(2)
    ]
    words = (*DPO, "--record-format", record_format)
    step = watch(
        tiny("smolvlm"), write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run", *words
    )
    first = step.examples.example(0)
    if record_format == "json":
        assert (json.loads(first.answers[0]), json.loads(first.rejected)) == (chosen, rejected)
    else:
        assert (first.answers, first.rejected) == (("9.00",), "9.80")
        assert step.examples.example(1).rejected == ""
    info = checkpoint_format.read_info(checkpoint_format.newest(tmp_path / "run")).to_json()
    assert list(info["schemas"][""]["properties"]) == ["total", "date"]


@pytest.mark.parametrize("preview", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rejected": "word " * 3000}, "row 2: on its rejected side"),
        ({"rejected": None, "chosen": None, "answer": "x"}, "row 2: it has no rejected answer"),
    ],
)
def test_a_bad_pair_is_found_before_the_model_loads_and_by_the_preview(
    tiny, docs, tmp_path, capsys, preview, change, cause
):
    rows = read_rows(write_pairs(tmp_path / "pairs", docs) / "train.jsonl")
    rows[1] = {name: value for name, value in (rows[1] | change).items() if value}
    words = (tiny("florence2"), write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run")
    words += ("--task", "dpo", "--no-validation", "--max-steps", 1)
    words += ("--preview", tmp_path / "preview.html") if preview else ()
    train(*words, status=2)
    assert cause in capsys.readouterr().err and not (tmp_path / "run").exists()
    train(*words, "--skip-bad-rows")
