"""From records to an extractor: training, the sheet of answers, and the Python API."""

import csv
import json
import os
import re
import shlex
import subprocess
import sys

import openpyxl
import pytest
from PIL import Image
from support import NO_DROPOUT, ROOT, metrics, noise, read_rows, run, score, train, write_rows

import evaluate
import train_ddp
import vlm_ddp
from vlm_ddp import export
from vlm_ddp.dataset import Options, schemas, sources
from vlm_ddp.dataset.media.images import Picture
from vlm_ddp.dataset.rows import records
from vlm_ddp.nets.loading import model_files, pretrained
from vlm_ddp.scoring import grammar
from vlm_ddp.util import checkpoint_format

RECORDS = {
    "red": {"id": "007", "total": 9.5, "items": [{"n": 1, "ok": True}, {"n": 2, "ok": None}]},
    "blue": {"id": None, "total": 3, "items": []},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records") / "set"
    (folder / "scans").mkdir(parents=True)
    rows = []
    for colour, record in RECORDS.items():
        Image.new("RGB", (32, 32), colour).save(folder / f"scans/{colour}.png")
        Image.new("RGB", (32, 32), colour).save(folder / f"{colour}.bmp")
        rows.append({"image": f"scans/{colour}.png", "answer": record})
    write_rows(folder / "validation.jsonl", rows)
    write_rows(
        folder / "train.jsonl", [{"image": f"{c}.bmp", "answer": RECORDS[c]} for c in RECORDS] * 200
    )
    return folder


@pytest.fixture(scope="module", params=["questions", "json"])
def trained(request, tiny, data):
    """A tiny model that knows the two records by heart."""
    more = ("--record-format", request.param, "--max-new-tokens", 100, "--log-steps", 100)
    more += ("--batch-size", 6, "--questions-per-image", 1, "--lr", 0.01, "--max-steps", 200)
    more += ("--image-size", 32, "--epochs", 9)
    return train(tiny("smolvlm"), data, data.parent / request.param, *NO_DROPOUT, *more)


def test_records_are_learnt_and_come_back_with_their_types(trained, data):
    first, last = metrics(trained)[0], metrics(trained)[-1]
    assert first["set_val_field_f1"] < 0.5
    assert last["set_val_field_f1"] == last["set_val_documents_right"] == 1
    reader = vlm_ddp.load(trained, precision="fp32")
    for colour, expected in RECORDS.items():
        record = reader.extract(data / f"scans/{colour}.png")
        assert json.dumps(record.values) == json.dumps(expected)
        assert record.confidence.keys() == expected.keys() and not record.cut_off
        assert all(0.5 < value < 1 for value in record.confidence.values())
    assert "invented" in (trained / "report.html").read_text()


def test_validation_the_command_and_the_api_give_one_calibrated_confidence(trained, data, tmp_path):
    last, _ = checkpoint_format.listed(trained)[-1]
    run([str(last), "--output", str(tmp_path / "merged")], main=export.main)
    lines = score(last, tmp_path, "--dataset", data)
    expected = [line["confidence"] for line in read_rows(trained / "predictions/set.latest.jsonl")]
    assert [line["confidence"] for line in lines] == pytest.approx(expected, abs=1e-3)
    assert checkpoint_format.read_info(last).calibration
    files = [data / f"scans/{colour}.png" for colour in RECORDS]
    by_file = vlm_ddp.load(tmp_path / "merged", precision="fp32").ask(files)
    answers = [answer for of_file in by_file for answer in of_file]
    assert [answer.text for answer in answers] == [line["prediction"] for line in lines]
    assert [answer.confidence for answer in answers] == pytest.approx(expected, abs=1e-3)
    scores = json.loads((tmp_path / "metrics.json").read_text())
    assert (scores["main_metric"], scores["field_f1"], scores["invented"]) == ("field_f1", 1, 0)
    assert scores["fields"]["items.n"]["right"] == 2 and scores["intervals"]["field_f1"] == [1, 1]


def test_the_sheet_trains_as_the_records_did_and_marks_what_to_check(trained, data, tmp_path):
    def examples(path):
        form = checkpoint_format.read_info(checkpoint_format.best(trained)).record_format
        found = sources.from_files([path], Options(record_format=form))
        asked = map(found.example, range(len(found)))
        return sorted((one.images[0].path, one.question, one.answers) for one in asked)

    def marks():
        with (tmp_path / "answers.csv").open(encoding="utf-8-sig", newline="") as file:
            return [row["to check"] for row in csv.DictReader(file)]

    score(trained, tmp_path, "--image", data / "scans", "--min-confidence", 0.5)
    assert marks() == ["", ""]
    for name in ("answers.csv", "answers.xlsx"):
        assert examples(tmp_path / name) == examples(data / "validation.jsonl")

    limit = 36 if trained.name == "json" else 8
    more = ("--min-confidence", 1, "--max-new-tokens", limit)
    score(trained, tmp_path, "--image", data / "scans", *more)
    assert marks()[1] == "id: doubtful; total: doubtful; items: cut off"
    red = openpyxl.load_workbook(tmp_path / "answers.xlsx").active[3]
    assert red[2].value == "007" and len({red[n].fill.fgColor.rgb for n in (0, 2, 4)}) == 3


@pytest.mark.parametrize("family", ["florence2", "qwen3_5", "gemma3"])
@pytest.mark.parametrize("record_format", ["questions", "json"])
def test_an_untrained_model_still_gives_records_that_fit(
    tiny, data, tmp_path, family, record_format
):
    more = ("--record-format", record_format, "--temperature", 2, "--max-new-tokens", 48)
    lines = score(
        tiny(family), tmp_path, "--dataset", data, "--split", "train", "--limit", 9, *more
    )
    cells = [cell for line in lines for cell in line.get("fields", {"": line}).values()]
    assert {cell["field"] for cell in cells} == {"id", "total", "items"}
    kinds = {"id": str, "total": int | float, "items": list}
    for cell in cells:
        assert isinstance(cell.get("value"), kinds[cell["field"]] | None)
    for line in lines:
        if line["field"] != "id" and line["prediction"]:
            json.loads(line["prediction"])


@pytest.mark.parametrize("family", ["florence2", "smolvlm", "llava", "qwen3_5", "paligemma"])
def test_the_grammar_allows_every_token_that_trains(tiny, family):
    encoder = pretrained.load_encoder(model_files.locate(str(tiny(family))))
    record = {
        "Größe €": 'A "b" 日本 \\ <loc_12>\n\x01',
        "n": -9.5,
        "no": None,
        "all": [{"n": 1}, {}],
    }
    record = records.cleaned(record)
    (question,) = records.questions("", schemas.of(record), "json")
    example = question.about((Picture(),), "").answered(schemas.as_json(record))
    (sequence,) = encoder.encode(example, [encoder.blank_image])
    ids = sequence.ids[sequence.trains].tolist()[family == "florence2" :]  # its <s> is forced
    allowed = grammar.Grammars(encoder, [example])
    masks = [allowed(0, ids[:n]) for n in range(len(ids))]
    assert all(mask[token] for mask, token in zip(masks, ids, strict=True))
    assert not any(mask[ids[-1]] for mask in masks[:-1])  # it can't stop early


def test_paths_pdfs_images_and_folders_give_the_same_records_in_any_batch(trained, data, tmp_path):
    red, blue = (Image.new("RGB", (32, 32), colour) for colour in RECORDS)
    red.save(tmp_path / "both.pdf", save_all=True, append_images=[blue])
    inputs = [str(data / "red.bmp"), blue, (data / "red.bmp").read_bytes(), blue.convert("RGBA")]
    for batch_size in (1, 3):
        reader = vlm_ddp.load(trained, precision="fp32", batch_size=batch_size)
        assert [one.values for one in reader.extract(iter(inputs))] == [*RECORDS.values()] * 2
    pages = reader.extract(tmp_path / "both.pdf", by_page=True)
    assert [(one.page, one.values) for one in pages] == [*enumerate(RECORDS.values(), 1)]
    assert (
        reader.extract(tmp_path / "both.pdf", by_page=False).values.keys() == RECORDS["red"].keys()
    )
    assert len(reader.extract([[red, blue]])) == 1 and reader.extract([]) == []
    found = [(one.source, one.values) for one in reader.extract(data / "scans")]
    assert found == [(str(data / f"scans/{c}.png"), RECORDS[c]) for c in ("blue", "red")]


def test_a_model_of_several_pages_gets_whole_files(tiny, tmp_path):
    for n in range(2):
        noise(n).save(tmp_path / f"{n}.pdf", save_all=True, append_images=[noise(n + 2)])
    (tmp_path / "s.csv").write_text("image,Total\n0.pdf,1\n1.pdf,2\n")
    folder = train(tiny("smolvlm"), tmp_path / "s.csv", tmp_path / "run", "--max-steps", 1)
    (line,) = score(folder, tmp_path / "out", "--image", tmp_path / "0.pdf")
    back = sources.from_files([tmp_path / "out/answers.csv"], Options()).example(0)
    assert ([page.page for page in back.images], back.field) == ([1, 2], "Total")
    record = vlm_ddp.load(folder, precision="fp32").extract(tmp_path / "0.pdf")
    assert record.values == {"Total": line["prediction"]}
    assert len(score(folder, tmp_path / "out", "--image", tmp_path / "0.pdf", "--by-page")) == 2


def test_bad_input_to_the_api_is_named(tiny, tmp_path):
    reader = vlm_ddp.load(tiny("florence2"), max_new_tokens=2)
    (tmp_path / "text.png").write_text("no image")
    noise(0).save(tmp_path / "two.pdf", save_all=True, append_images=[noise(1)])
    for document, questions, cause in [
        (tmp_path / "gone.png", "Who?", "gone.png doesn't exist"),
        (tmp_path / "text.png", "Who?", "text.png is not a PDF or an image"),
        (tmp_path / "two.pdf", "Who?", "pass by_page=True"),
        (7, "Who?", "not int"),
        (noise(0), [" "], "none of them empty"),
        (noise(0), "Who? " * 2000, "over the model's limit"),
        (noise(0), None, "no fields or questions of its own"),
    ]:
        with pytest.raises(vlm_ddp.UserError, match=cause):
            reader.ask(document, questions)


UNCHANGED = """
import logging, os, random, signal, sys, warnings
import bitsandbytes, numpy, peft, torch, transformers
from PIL import Image

def settings():
    return repr([
        dict(os.environ), sys.stdout, sys.path, logging.root.handlers, random.getstate(),
        [one for one in warnings.filters if "bomb" in repr(one).lower()], Image.MAX_IMAGE_PIXELS,
        signal.getsignal(signal.SIGINT), numpy.random.get_state(), torch.get_rng_state().tolist(),
        torch.get_num_threads(), torch.is_grad_enabled(), torch.distributed.is_initialized(),
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cuda.cudnn_sdp_enabled(),
        transformers.logging.get_verbosity(), sys.modules.get("kernels", "") is None,
    ])

before = settings()
import vlm_ddp
print(vlm_ddp.load(sys.argv[1]).ask(sys.argv[2], ["Who?"])[0].confidence)
assert settings() == before
assert not {"data", "models", "tasks", "evaluate"} & set(sys.modules)
"""


def test_the_api_changes_no_global_setting_and_needs_none_of_the_scripts(tiny, docs, tmp_path):
    folder = train(tiny("smolvlm"), docs, tmp_path / "run", "--use-lora", "--max-steps", 1)
    command = [sys.executable, "-c", UNCHANGED, folder, docs / "images/0.png"]
    environment = {key: value for key, value in os.environ.items() if key != "USE_HUB_KERNELS"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 0 <= float(done.stdout) <= 1


def test_the_page_of_the_docs_runs_from_its_sheet_to_an_export(tiny, tmp_path, monkeypatch, capsys):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/extraction.md").read_text(), re.S)
    monkeypatch.chdir(tmp_path)
    rows = dict(blocks)["csv"].splitlines()
    rows += [f"scans/{n}.png,Shop {n},,{n}.00," for n in range(6)]
    (tmp_path / "receipts.csv").write_text("\n".join(rows))
    for folder in ("scans", "inbox"):
        (tmp_path / folder).mkdir()
    for n, name in enumerate(
        [row.split(",")[0] for row in rows[1:]] + ["inbox/a.png", "inbox/b.pdf"]
    ):
        noise(n).save(name)

    quick = [
        "--max-steps",
        "1",
        "--max-new-tokens",
        "4",
        "--image-size",
        "32",
        "--report-to",
        "none",
    ]
    mains = {
        "train_ddp.py": train_ddp.main,
        "evaluate.py": evaluate.main,
        "vlm_ddp.export": export.main,
    }
    commands = [line for kind, text in blocks if kind == "sh" for line in text.splitlines()]
    for command in commands[: commands.index("transformers serve merged")]:  # see test_serving.py
        script, *words = [word for word in shlex.split(command)[1:] if word != "-m"]
        if script == "train_ddp.py":
            words += quick if "--model" in words else [*quick, "--model", str(tiny("smolvlm"))]
        run(words, main=mains[script])
    assert "field_f1" in json.loads((tmp_path / "results/metrics.json").read_text())
    for model in ("merged", "model_checkpoints/receipts-2"):
        fields = vlm_ddp.load(model).extract("inbox/a.png").values
        assert list(fields) == ["Company", "Date", "Total", "Due date"]

    capsys.readouterr()
    exec(dict(blocks)["python"], {})
    assert "inbox/b.pdf ['Company', 'Date', 'Total', 'Due date']" in capsys.readouterr().out


def test_json_that_was_trained_as_text_is_scored_and_extracted_as_a_record(tiny, docs, tmp_path):
    truth = json.dumps({"gt_parse": {"total": "9.00"}})
    rows = [{"image": str(docs / f"images/{n}.png"), "ground_truth": truth} for n in range(4)]
    dataset = write_rows(tmp_path / "donut.jsonl", rows * 10)
    more = ("--lr", 0.01, "--max-steps", 60, "--max-new-tokens", 24, "--image-size", 32)
    folder = train(tiny("smolvlm"), dataset, tmp_path / "run", *NO_DROPOUT, *more)
    assert metrics(folder)[-1]["donut_val_field_f1"] == 1
    assert vlm_ddp.load(folder).extract(noise(0)).values == {"total": "9.00"}
    assert vlm_ddp.load(folder, max_new_tokens=2).extract(noise(0)).values == {}
    score(folder, tmp_path, "--image", docs / "images/0.png")
    assert sources.from_files([tmp_path / "answers.csv"], Options()).example(0).field == "total"
