"""A run that release 0.1.0 stored goes on under today's flags, with the split that it had.

The checksums and the held-out images here were computed by that release, and never are again.
"""

import json
import re
import shutil

import openpyxl
import pytest
from support import metrics, noise, read_rows, run, train, write_rows

import data
import evaluate
from vlm_ddp import flags
from vlm_ddp.dataset import catalog, migration
from vlm_ddp.dataset.sources import Options

# By a run's flags: its training set, and the rows that it held out, counted from 0.
STORED = {
    "sheet.csv": ("70 questions with checksum cf1b71bc58201bd9", [13, 22]),
    "sheet.csv --split-by vendor --split-ratios 3,1,1": (
        "53 questions with checksum f3ad2d99a6adbc80",
        [0, 6, 7, 13, 14, 20, 21, 27, 28],
    ),
    "rows.jsonl --no-validation": ("8 questions with checksum 93be24a9d5478aaf", []),
    "plain.jsonl": ("28 questions with checksum 9e5e70f24e0ba09a", [13, 22]),
    "chats.jsonl": ("28 questions with checksum 32a3682a6270e729", [13, 22]),
    "gap.jsonl": ("28 questions with checksum fb75d5a38e387bd4", [13, 22]),
    "skipped.jsonl --skip-bad-rows": ("28 questions with checksum 901146fc4cbe287f", [14]),
    "book.xlsx": ("49 questions with checksum ce50dbb7b8c6b754", [13, 22]),
    "pages.jsonl": ("28 questions with checksum 0df01ab4cf6ef331", [13, 22]),
    "set": ("28 questions with checksum 9e5e70f24e0ba09a", [13, 22]),
}


def write_inputs(folder):
    for n in range(30):
        noise(n, (8, 8)).save(folder / f"{n}.png")
    lines = [f"{n}.png,{n},{n}.00,{'May' if n % 2 else ''},v{n % 7}\n" for n in range(30)]
    (folder / "sheet.csv").write_text("file,ID,Total,Due date,Vendor\n" + "".join(lines))

    def chat(first, **more):
        turns = [first, "a", "Again?", "b"]
        return {
            "messages": [
                {"role": ("user", "assistant")[n % 2], "content": t, "loss": False}
                for n, t in enumerate(turns)
            ],
            **more,
        }

    parts = [{"type": "text", "text": "Is "}, {"type": "text", "text": "it"}, {"type": "image"}]
    rows = [
        {
            "instruction": "Read.",
            "input": "Total",
            "output": "9",
            "images": ["0.png"],
            "history": [["a", "b"]],
        },
        chat("<image> or <image>", images=["1.png", "2.png"], label=False),
        chat("Is <image> red?", images=["3.png"], objects={"bbox": [[1, 2, 3, 4]]}),
        chat("<img>4.png</img>Who?"),
        chat(parts, image="5.png"),
        chat(None, image="6.png"),
        {
            "image": "7.png",
            "question": "Who?<image>",
            "prompt": "Other?",
            "answer": "x\ufffc",
            "choices": ["x"],
        },
        {"image": "8.png", "text": "A page.", "label": "x"},
    ]
    write_rows(folder / "rows.jsonl", rows)


def write_more_inputs(folder):
    def flat(n):
        return {"image": f"{n}.png", "question": "Which?", "answer": f"a{n}"}

    plain = [flat(n) for n in range(30)]
    write_rows(folder / "plain.jsonl", plain)
    chats = []
    for n in range(30):
        turns = [("user", "Is <image> red?"), ("assistant", f"a{n}")]
        messages = [{"role": role, "content": text, "weight": 0} for role, text in turns]
        chats.append({"image": f"{n}.png", "messages": messages, "label": n % 2 == 0})
    write_rows(folder / "chats.jsonl", chats)

    lines = [json.dumps(row) for row in plain]
    lines[1] = lines[1].replace('"a1"', '"a1", "answer": "b"')
    lines[2] = lines[2].replace("a2", "a\\ufffc")  # bad today, and so it leaves a gap
    (folder / "gap.jsonl").write_text("\n".join(lines))
    write_rows(folder / "skipped.jsonl", [flat(0) | {"question": ""}, *plain[1:]])

    book = openpyxl.Workbook()
    book.active.append(["image", "Total", "Shop", None, "Note"])
    for n in range(30):
        book.active.append([f"{n}.png", n, "Acme", "stray", "=1+1"])
    book.active.merge_cells("C2:C9")
    book.save(folder / "book.xlsx")

    pages = [noise(n, (8, 8)) for n in range(30)]
    pages[0].save(folder / "all.tif", save_all=True, append_images=pages[1:])
    write_rows(
        folder / "pages.jsonl", [flat(n) | {"image": "all.tif", "page": n + 1} for n in range(30)]
    )

    (folder / "set/train").mkdir(parents=True)
    write_rows(folder / "set/rows.jsonl", [flat(n) | {"image": f"../{n}.png"} for n in range(30)])
    write_rows(folder / "set/train/other.jsonl", [flat(0) | {"image": "../../0.png"}])


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    write_inputs(tmp_path)
    write_more_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)


def parsed(words):
    return flags.parse_train(["--dataset", *words.split()])


def stored_run(folder, words):
    """As much of a checkpoint as the data's migration reads."""
    (folder / "run/step_1").mkdir(parents=True)
    state = {"settings": flags.settings(parsed(words)), "identity": {"dataset": STORED[words][0]}}
    (folder / "run/step_1/training.json").write_text(json.dumps(state))
    (folder / "run/step_1/vlm_ddp.json").write_text('{"format": 1}')
    return folder / "run/step_1"


def rows_of(examples):
    return set(examples.index["row"].tolist())


@pytest.mark.parametrize("words", STORED)
def test_it_keeps_its_split_however_its_rows_read_now(tmp_path, words):
    identity, held_out = STORED[words]
    checkpoint, args = stored_run(tmp_path, words), parsed(words)
    found = migration.find(args, checkpoint, data.open_dataset)
    migration.add_flags(args, found.flags)
    options = Options.of(args, migrated=True, ledger=found.ledger)
    train_set, val_sets = catalog.load(args, data.open_dataset, options)

    (source,) = train_set.sources
    assert rows_of(train_set) == rows_of_all(source) - set(held_out)
    for examples in val_sets.values():
        assert set() < rows_of(examples) <= set(held_out)
    reads_differently = words.split()[0] in ("rows.jsonl", "chats.jsonl", "gap.jsonl", "book.xlsx")
    assert (train_set.identity() != identity) == reads_differently
    bad_rows = {"rows.jsonl": 2, "gap.jsonl": 1, "skipped.jsonl": 1}.get(args.dataset, 0)
    assert len(source.faults) == bad_rows
    assert args.skip_bad_rows or not bad_rows


def rows_of_all(source):
    return set(source.index()["row"].tolist())


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("plain.jsonl", lambda rows: rows[1:]),
        ("plain.jsonl", lambda rows: rows[::-1]),
        ("plain.jsonl", lambda rows: [rows[0] | {"answer": "other"}, *rows[1:]]),
        ("chats.jsonl", lambda rows: rows[1:]),
        ("chats.jsonl", lambda rows: rows[::-1]),  # only its predictions tell
    ],
)
def test_other_data_is_refused(tmp_path, name, change):
    checkpoint = stored_run(tmp_path, name)
    (tmp_path / "run/predictions").mkdir()
    lines = [{"question": "Is  red?", "answers": [f"a{row}"]} for row in STORED[name][1]]
    write_rows(tmp_path / "run/predictions/set.latest.jsonl", lines)
    assert migration.find(parsed(name), checkpoint, data.open_dataset)
    write_rows(tmp_path / name, change(read_rows(tmp_path / name)))
    assert migration.find(parsed(name), checkpoint, data.open_dataset) is None


@pytest.mark.parametrize("flag", ["--no-validation", "--split-ratios 99,1", "--max-rows 20"])
def test_flags_that_would_move_its_split_are_refused(tmp_path, flag):
    checkpoint = stored_run(tmp_path, "book.xlsx")
    assert migration.find(parsed(f"book.xlsx {flag}"), checkpoint, data.open_dataset) is None


def as_stored_by(release, checkpoint, dataset):
    """Make of a checkpoint what that release would have stored of a run that began in 0.1.0."""
    found = migration.find(
        parsed(dataset), stored_run(checkpoint.parents[1] / "old", dataset), data.open_dataset
    )
    found.ledger.write(checkpoint)
    state = json.loads((checkpoint / "training.json").read_text())
    state["settings"]["dataset"] = dataset
    state["identity"]["dataset"] = STORED[dataset][0]
    state["data_format"] = 1
    del state["migrated_flags"]
    if release == "0.1.0":
        del state["data_format"], state["optimizer"]
        del state["progress"]["validation"], state["progress"]["merit"]
        del state["settings"]["skip_empty_cells"], state["settings"]["ignore_columns"]
        (checkpoint / "vlm_ddp.json").write_text(json.dumps({"format": 1, "dataset": dataset}))
        shutil.rmtree(checkpoint / "data")
    (checkpoint / "training.json").write_text(json.dumps(state))
    shutil.rmtree(checkpoint.parent / "predictions")


@pytest.mark.parametrize("release", ["0.1.0", "0.4.0"])
@pytest.mark.parametrize("dataset", ["chats.jsonl", "gap.jsonl", "pages.jsonl"])
def test_every_resume_holds_out_the_same_images(tiny, tmp_path, dataset, release):
    model, folder = tiny("smolvlm"), tmp_path / "run"
    train(model, "plain.jsonl", folder, "--use-lora", "--max-steps", 1)
    as_stored_by(release, folder / "step_1", dataset)
    for steps in (2, 3):  # the second resumes from a checkpoint of today's format
        train(model, dataset, folder, "--use-lora", "--max-steps", steps)
        assert metrics(folder)[-1]["step"] == steps
        (predictions,) = folder.glob("predictions/*.latest.jsonl")
        scored = {line["answers"][0] for line in read_rows(predictions)}
        assert scored == {f"a{row}" for row in STORED[dataset][1]}
    log = (folder / "train.log").read_text()
    assert log.count("began in format 1") == 2
    assert log.count("now read differently") == (dataset != "pages.jsonl")
    train(model, dataset, folder, "--use-lora", "--max-steps", 4, "--no-validation")
    sizes = re.findall(r"Data: (\d+) questions", (folder / "train.log").read_text())
    assert sizes[-1] == sizes[-2]  # what was held out still is


def test_it_is_never_scored_on_what_it_trained_on(tiny, tmp_path, capsys):
    model, folder, more = tiny("smolvlm"), tmp_path / "run", ("--use-lora", "--keep-checkpoints", 9)
    train(model, "plain.jsonl", folder, *more, "--max-steps", 1)
    as_stored_by("0.1.0", folder / "step_1", "sheet.csv")
    train(model, "sheet.csv", folder, *more, "--max-steps", 2)

    def scored(checkpoint, status=0):
        words = ["--model", f"run/{checkpoint}", "--dataset", "sheet.csv", "--split", "validation"]
        words += ["--fields", "Total", "--max-new-tokens", "1"]
        run(words, main=evaluate.main, status=status)
        return {line["answers"][0] for line in read_rows("evaluation/predictions.jsonl")}

    held_out = {f"{row}.00" for row in STORED["sheet.csv"][1]}
    assert scored("step_1") == scored("step_2") == held_out
    sheet = tmp_path / "sheet.csv"
    sheet.write_text(sheet.read_text().replace("0.png,0,0.00,,v0\n", ""))
    assert scored("step_2") == held_out
    scored("step_1", status=2)
    assert "doesn't know its training images" in capsys.readouterr().err
    train(model, "sheet.csv", tmp_path / "branch", *more, "--resume-from", "run/step_1", status=2)
    assert "has other rows now" in capsys.readouterr().err
