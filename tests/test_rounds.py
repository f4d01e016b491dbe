"""A run has one schema, and a run from a checkpoint inherits that and its held-out documents."""

import json
import shutil

import pytest
from PIL import Image
from samples import write_reward
from support import (
    NO_DROPOUT,
    argv,
    metrics,
    noise,
    read_rows,
    run,
    score,
    train,
    trained_examples,
    write_rows,
)

import vlm_ddp
from vlm_ddp.util import checkpoint_format

QUICK = ("--use-lora", "--max-steps", 1)
SPLIT = ("--split-by", "Company", "--split-ratios", "50,25,25")


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    for n in range(40):
        noise(n, (8, 8)).save(folder / f"{n}.png")
    return folder


def sheet(path, scans, numbers):
    rows = [f"{scans / str(n)}.png,Shop {n % 12},{n}\n" for n in numbers]
    path.write_text("image,Company,Total\n" + "".join(rows))
    return path


def totals(examples):
    """The documents' numbers."""
    return {int(one.answers[0]) for one in examples if one.question == "What is the total?"}


def scored(model, dataset, split, output):
    lines = score(model, output, "--dataset", dataset, "--split", split)
    return {int(line["answers"][0]) for line in lines if line["field"] == "Total"}


@pytest.fixture(scope="module")
def first(tiny, scans, tmp_path_factory):
    """(its folder, its sheet, its validation documents, its test documents)."""
    folder = tmp_path_factory.mktemp("first")
    path = sheet(folder / "receipts.csv", scans, range(24))
    model = train(tiny("smolvlm"), path, folder / "run", *SPLIT, *QUICK)
    validation, test = (scored(model, path, split, folder) for split in ("validation", "test"))
    assert len(validation) > 1 < len(test)
    return model, path, validation, test


@pytest.mark.parametrize("way", ["same sheet", "grpo", "mixture", "renamed", "no validation"])
def test_no_held_out_document_trains_in_a_second_round(first, scans, tmp_path, way):
    model, path, validation, test = first
    dataset, more = path, []
    if way == "grpo":
        more = ["--task", "grpo", "--reward", write_reward(tmp_path)]
    elif way == "mixture":
        new = sheet(tmp_path / "answers.csv", scans, range(16, 40))
        dataset = tmp_path / "both.yaml"
        dataset.write_text(json.dumps({"sources": [str(new), str(path)]}))
    elif way == "renamed":
        moved = shutil.copytree(scans, tmp_path / "moved")
        dataset = sheet(tmp_path / "other.csv", moved, reversed(range(30)))
    elif way == "no validation":
        more = ["--no-validation"]

    trained = totals(trained_examples(model, dataset, *more))
    assert set(range(24)) & trained == set(range(24)) - validation - test
    second = train(model, dataset, tmp_path / "second", *QUICK, *more)
    assert scored(second, path, "test", tmp_path) == test
    assert scored(second, path, "validation", tmp_path) == validation


@pytest.mark.parametrize("more", [(), ("--no-validation",), ("--val-dataset", "demo")])
def test_the_files_of_a_split_are_held_out_from_later_rounds_too(tiny, scans, tmp_path, more):
    (tmp_path / "set").mkdir()
    for name, numbers in {"train": range(4), "validation": (4, 5), "test": (6, 7)}.items():
        sheet(tmp_path / f"set/{name}.csv", scans, numbers)
    model = train(tiny("smolvlm"), tmp_path / "set", tmp_path / "run", *QUICK, *more)
    everything = sheet(tmp_path / "all.csv", scans, range(9))
    assert totals(trained_examples(model, everything, "--no-validation")) == {0, 1, 2, 3, 8}


def test_training_on_held_out_documents_takes_the_flag_that_the_message_names(
    first, scans, tmp_path, capsys
):
    model, _, _, test = first
    only_test = sheet(tmp_path / "test.csv", scans, test)
    for more in ([], ["--no-validation"]):
        train(model, only_test, tmp_path / "run", *QUICK, *more, status=2)
        assert "pass --train-on-held-out" in capsys.readouterr().err
    more = ("--train-on-held-out", "--no-validation")
    second = train(model, only_test, tmp_path / "run", *QUICK, *more)
    score(second, tmp_path, "--dataset", only_test)
    assert json.loads((tmp_path / "metrics.json").read_text())["trained_on"] == 2 * len(test)


def test_dpo_on_flat_pairs_keeps_the_fields_and_adds_its_question(first, scans, tmp_path, capsys):
    model, _, validation, test = first
    rows = [
        {"image": str(scans / f"{n}.png"), "question": question, "chosen": str(n), "rejected": "x"}
        for n in set(range(24)) - validation - test
        for question in ("What is the total?", "Who signed?")
    ]
    pairs = write_rows(tmp_path / "pairs.jsonl", rows)
    train(model, pairs, tmp_path / "dpo", "--task", "dpo", *QUICK, status=2)
    assert "has trained on its documents before" in capsys.readouterr().err

    tuned = train(model, pairs, tmp_path / "dpo", "--task", "dpo", *QUICK, "--no-validation")
    values = vlm_ddp.load(tuned).extract(scans / "0.png").values
    assert list(values) == ["Company", "Total", "Who signed?"]


def test_another_record_format_keeps_the_same_fields(first, scans, tmp_path):
    model, *_ = first
    path = sheet(tmp_path / "new.csv", scans, range(24, 28))
    path.write_text(path.read_text().replace("Company", "company"))
    as_json = ("--record-format", "json", "--no-validation")
    answer = trained_examples(model, path, *as_json)[0].answers[0]
    assert json.loads(answer) == {"Company": "Shop 0", "Total": "24"}

    second = train(model, path, tmp_path / "second", *as_json, *QUICK)
    back = ("--record-format", "questions", "--no-validation")
    third = train(second, path, tmp_path / "third", *back, *QUICK)
    for one in (second, third):
        assert list(vlm_ddp.load(one).extract(scans / "0.png").values) == ["Company", "Total"]


def test_an_empty_answer_in_the_sheet_with_a_row_for_each_question_trains(first, scans, tmp_path):
    model, *_ = first
    path = tmp_path / "answers.csv"
    rows = [f"{scans / '30.png'},{cells}\n" for cells in ("What is the total?,,", "Read it.,x,")]
    path.write_text("image,question,answer,to check\n" + "".join(rows))
    for flags, answers in {(): [("",), ("x",)], ("--skip-empty-cells",): [("x",)]}.items():
        examples = trained_examples(model, path, "--no-validation", *flags)
        assert [example.answers for example in examples] == answers


def test_a_system_prompt_is_inherited(tiny, scans, tmp_path):
    rows = [{"image": str(scans / f"{n}.png"), "question": "Who?", "answer": "x"} for n in range(3)]
    briefed = write_rows(tmp_path / "a.jsonl", [row | {"system": "Be brief."} for row in rows])
    model = train(tiny("smolvlm"), briefed, tmp_path / "run", *QUICK, "--no-validation")
    plain = write_rows(tmp_path / "b.jsonl", rows)
    assert {one.system for one in trained_examples(model, plain, "--no-validation")} == {
        "Be brief."
    }


@pytest.mark.parametrize("form", ["questions", "json"])
@pytest.mark.parametrize(
    ("cell", "types", "written"),
    [
        ("007", ["integer", "string"], '"007"'),
        ("7", ["integer"], "7"),
        ("7.50", ["number"], "7.50"),
    ],
)
def test_a_sheet_takes_the_types_of_records_where_its_cells_fit(
    tiny, scans, tmp_path, form, cell, types, written
):
    (tmp_path / "sheet.csv").write_text(f"image,Invoice\n{scans}/0.png,{cell}\n")
    rows = [{"image": str(scans / "1.png"), "answer": {"Invoice": 12}}]
    write_rows(tmp_path / "records.jsonl", rows)
    (tmp_path / "both.yaml").write_text("sources: [sheet.csv, records.jsonl]")
    more = ("--record-format", form, "--no-validation")
    examples = trained_examples(tiny("smolvlm"), tmp_path / "both.yaml", *more)
    frame = "%s" if form == "questions" else '{"Invoice": %s}'
    assert [one.answers[0] for one in examples] == [frame % written, frame % 12]
    assert examples[0].schema == examples[1].schema
    kind = examples[0].schema.get("properties", {}).get("Invoice", examples[0].schema)
    assert [name for name in kind["type"] if name != "null"] == types


def test_a_field_of_text_stays_text_and_no_source_is_asked_for_a_field_that_it_lacks(
    first, scans, tmp_path
):
    rows = [{"image": str(scans / "30.png"), "answer": {"total": 12, "paid": True}}]
    path = write_rows(tmp_path / "records.jsonl", rows)
    examples = trained_examples(first[0], path, "--no-validation")
    found = [(one.field, one.answers[0], bool(one.schema)) for one in examples]
    assert found == [("Total", "12", False), ("paid", "true", True)]


def test_what_a_mixture_has_scored_is_what_it_extracts(tiny, tmp_path):
    for name, size in (("train", 32), ("validation", 31)):
        for colour in ("red", "blue"):
            Image.new("RGB", (size, size), colour).save(tmp_path / f"{colour}-{name}.png")
        copies = 100 if name == "train" else 1
        (tmp_path / "sheet").mkdir(exist_ok=True)
        text = "image,Invoice\n" + f"../red-{name}.png,007\n" * copies
        (tmp_path / f"sheet/{name}.csv").write_text(text)
        row = {"image": f"../blue-{name}.png", "answer": {"Invoice": 12}}
        write_rows(tmp_path / f"records/{name}.jsonl", [row] * copies)
    (tmp_path / "both.yaml").write_text("sources: [sheet, records]")
    more = ("--max-steps", 66, "--batch-size", 6, "--questions-per-image", 1, "--lr", 0.01)
    more += ("--max-new-tokens", 8, "--image-size", 32, "--log-steps", 100)
    model = train(tiny("smolvlm"), tmp_path / "both.yaml", tmp_path / "run", *NO_DROPOUT, *more)
    last = metrics(model)[-1]
    assert last["sheet_val_field_f1"] == last["records_val_field_f1"] == 1

    images = [tmp_path / f"{colour}-validation.png" for colour in ("red", "blue")]
    records = vlm_ddp.load(model, precision="fp32").extract(images)
    assert [record.values for record in records] == [{"Invoice": "007"}, {"Invoice": 12}]
    (line,) = score(model, tmp_path / "out", "--dataset", tmp_path / "sheet")
    assert line["correct"] and line["value"] == "007"


def test_the_api_reads_pages_as_the_model_has_learnt_or_asks(first, tmp_path):
    (tmp_path / "inbox").mkdir()
    file = tmp_path / "inbox/three.pdf"
    noise(0).save(file, save_all=True, append_images=[noise(1), noise(2)])
    reader = vlm_ddp.load(first[0], precision="fp32")
    with pytest.raises(vlm_ddp.UserError, match=r"3 pages.*by_page=True"):
        reader.extract(file)
    lines = score(first[0], tmp_path, "--image", file)
    for records in (reader.extract(file, by_page=True), reader.extract(file.parent)):
        assert [record.page for record in records] == [1, 2, 3]
        values = [value or "" for record in records for value in record.values.values()]
        assert values == [line["prediction"] for line in lines]
    assert reader.extract(file, by_page=False).page is None


def test_a_grpo_resume_needs_its_reward_though_the_file_may_move(tiny, docs, tmp_path, capsys):
    words = argv(tiny("smolvlm"), docs, tmp_path / "run", "--task", "grpo", "--no-validation")
    run([*words, "--max-steps", "1", "--reward", write_reward(tmp_path)])
    run([*words, "--max-steps", "2"], status=2)
    assert "reward.py:reward and is not given" in capsys.readouterr().err
    (tmp_path / "moved").mkdir()
    run([*words, "--max-steps", "2", "--reward", write_reward(tmp_path / "moved")])
    assert read_rows(tmp_path / "run/metrics.jsonl")[-1]["step"] == 2


def test_a_finished_run_with_another_rate_says_that_nothing_ran(tiny, docs, tmp_path, capsys):
    words = (tiny("smolvlm"), docs, tmp_path / "run", *QUICK, "--no-validation")
    train(*words)
    train(*words, "--log-steps", 7)
    assert "nothing ran" in capsys.readouterr().out
    train(*words, "--lr", 0.5, status=2)
    assert "nothing ran, though --lr was 0.001 and is 0.5" in capsys.readouterr().err
    train(*words, "--lr", 0.5, "--overwrite")
    newest = checkpoint_format.newest(tmp_path / "run")
    assert checkpoint_format.read_state(newest)["settings"]["lr"] == 0.5
