"""A run that release 0.1.0 stored goes on with the examples and the split that it had.

The checksums here were computed by that release. They are never computed again.
"""

import json

import pytest
from support import metrics, noise, read_rows, run, train, write_rows

import data
import evaluate
from vlm_ddp import flags
from vlm_ddp.dataset import catalog
from vlm_ddp.dataset.sources import Options

SHEET_CHECKSUM = "70 questions with checksum cf1b71bc58201bd9"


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


@pytest.mark.parametrize(
    ("words", "identity"),
    [
        ("sheet.csv", SHEET_CHECKSUM),
        (
            "sheet.csv --split-by vendor --split-ratios 3,1,1",
            "53 questions with checksum f3ad2d99a6adbc80",
        ),
        ("rows.jsonl --no-validation", "8 questions with checksum 93be24a9d5478aaf"),
    ],
)
def test_its_rows_are_read_and_split_as_they_were(tmp_path, monkeypatch, words, identity):
    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    args = flags.parse_train(["--dataset", *words.split()])
    assert (
        catalog.load(args, data.open_dataset, Options.of(args, format_1=True))[0].identity()
        == identity
    )


def test_it_resumes_on_them_and_is_never_scored_on_them(tiny, tmp_path, capsys):
    write_inputs(tmp_path)
    sheet, more = tmp_path / "sheet.csv", ("--use-lora", "--fields", "Total", "Due date", "Vendor")
    folder = train(tiny("smolvlm"), sheet, tmp_path / "run", *more, "--max-steps", 1)
    # Make of it what release 0.1.0 would have stored.
    state, info = (
        json.loads((folder / "step_1" / name).read_text())
        for name in ("training.json", "vlm_ddp.json")
    )
    del (
        state["data_format"],
        state["optimizer"],
        state["progress"]["validation"],
        state["progress"]["merit"],
    )
    state["identity"]["dataset"] = SHEET_CHECKSUM
    (folder / "step_1/training.json").write_text(json.dumps(state))
    (folder / "step_1/vlm_ddp.json").write_text(
        json.dumps({"format": 1} | {k: info[k] for k in ("trained_from", "dataset")})
    )
    (folder / "step_1/data/images.safetensors").unlink()

    def held_out(status=0):
        words = [
            "--model",
            folder / "step_1",
            "--dataset",
            sheet,
            "--split",
            "validation",
            "--output",
            tmp_path / "e",
        ]
        run(
            list(map(str, [*words, *more[1:], "--max-new-tokens", 1])),
            main=evaluate.main,
            status=status,
        )
        return {
            line["answers"][0]
            for line in read_rows(tmp_path / "e/predictions.jsonl")
            if line["field"] == "Total"
        }

    scored = held_out()
    for steps in (2, 3):  # the second resumes from a checkpoint of today's format
        train(tiny("smolvlm"), sheet, folder, *more, "--max-steps", steps)
    assert metrics(folder)[-1]["step"] == 3
    lines = read_rows(folder / "predictions/sheet.latest.jsonl")
    assert (
        scored == {line["answers"][0] for line in lines if line["field"] == "Total"}
        and len(scored) == 2
    )
    sheet.write_text(sheet.read_text().replace("0.png,0,0.00,,v0\n", ""))
    held_out(status=2)
    assert "doesn't know its training images" in capsys.readouterr().err
