"""Answers that are finished survive Ctrl-C, a kill and a bad file."""

import csv
import io
import json
import os
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor

import openpyxl
import pytest
import torch
from PIL import Image
from support import FAMILIES, finish, noise, run, score, start, train, write_rows

import evaluate
import tasks
import vlm_ddp
from vlm_ddp.dataset import Options, sources
from vlm_ddp.dataset.readers import xlsx
from vlm_ddp.parallel import launch
from vlm_ddp.scoring import sheet, unfinished

FILES = 12


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("extractor")
    rows = []
    for n in range(3):
        noise(100 + n).save(folder / f"{n}.png")
        rows.append({"image": f"{n}.png", "answer": {"shop": f"Shop {n}", "count": n}})
    path = write_rows(folder / "rows.jsonl", rows)
    return train(tiny("smolvlm"), path, folder / "run", "--max-steps", 2, "--no-validation")


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    for n in range(FILES):
        noise(n).save(tmp_path / f"inbox/{n:02}.png")
    return tmp_path / "inbox"


def rows_of(output):
    with (output / "answers.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def answered(output):
    return [row for row in rows_of(output) if not row["to check"].startswith("not answered")]


def signalled(words):
    """`evaluate.py`, with a signal as the first rank starts its third micro-batch."""
    name, *words = words
    predict, calls = tasks.Task.predict, []

    def counted(*arguments):
        calls.append(1)
        if len(calls) == 3 and launch.is_first():
            os.kill(os.getpid(), signal.Signals[name])
        return predict(*arguments)

    tasks.Task.predict = counted
    unfinished.SHEET_SECONDS = 0 if name == "SIGKILL" else 1000
    return evaluate.main(words)


def stop(model, output, name, *more, ranks=1):
    words = [name, "--model", model, "--output", output, "--precision", "fp32", *more]
    with launch.meeting_point():
        processes = start(list(map(str, words)), ranks, signalled, output.with_suffix(".log"))
        assert finish(processes) == [-9 if name == "SIGKILL" else 75] * ranks


@pytest.mark.parametrize(("name", "ranks"), [("SIGINT", 1), ("SIGTERM", 2), ("SIGKILL", 1)])
def test_a_stopped_folder_has_its_sheet_and_the_same_command_does_the_rest(
    model, inbox, tmp_path, monkeypatch, name, ranks
):
    words, output = ("--image", inbox, "--eval-batch-size", 3), tmp_path / "out"
    score(model, tmp_path / "whole", *words)
    stop(model, output, name, *words, ranks=ranks)
    so_far = answered(output)
    assert 0 < len(so_far) < FILES == len(rows_of(output))
    assert all(row in rows_of(tmp_path / "whole") for row in so_far)
    assert len(sources.from_files([output / "answers.xlsx"], Options())) == 2 * len(so_far)
    if name != "SIGKILL":
        assert "The same command does the rest" in output.with_suffix(".log").read_text()

    predict, asked = tasks.Task.predict, []

    def counted(task, model, batch, *others):
        asked.extend(batch.indices)
        return predict(task, model, batch, *others)

    monkeypatch.setattr(tasks.Task, "predict", counted)
    score(model, output, *words)
    assert len(asked) <= 2 * (FILES - len(so_far))
    assert rows_of(output) == rows_of(tmp_path / "whole")
    assert sorted(os.listdir(output)) == sorted(os.listdir(tmp_path / "whole"))


def test_files_may_change_between_two_tries_and_a_corrected_sheet_is_kept(model, inbox, tmp_path):
    words, output = ("--image", inbox, "--eval-batch-size", 2), tmp_path / "out"
    stop(model, output, "SIGINT", *words)
    (output / "answers.csv").write_text("corrected")
    (inbox / "00.png").rename(inbox / "last.png")
    noise(50, (20, 70)).save(inbox / "01.png")
    lines = [score(model, folder, *words) for folder in (output, tmp_path / "whole")]
    assert lines[0] == lines[1]
    assert [file.read_text() for file in output.glob("earlier-*/*")] == ["corrected"]


def test_other_settings_take_none_of_the_earlier_answers(model, inbox, tmp_path):
    words, output = ("--image", inbox, "--eval-batch-size", 2), tmp_path / "out"
    stop(model, output, "SIGINT", *words)
    words += ("--max-new-tokens", 1)
    assert score(model, output, *words) == score(model, tmp_path / "whole", *words)


def test_stopped_scoring_ends_on_the_scores_of_a_whole_one(model, docs, tmp_path):
    words = ("--dataset", docs / "train.jsonl", "--eval-batch-size", 2, "--loss")
    stop(model, tmp_path / "out", "SIGINT", *words)
    found = []
    for output in (tmp_path / "out", tmp_path / "whole"):
        score(model, output, *words)
        scores = json.loads((output / "metrics.json").read_text())
        found.append({name: scores[name] for name in ("loss", "anls", "count")})
    assert found[0] == pytest.approx(found[1])


def test_a_bad_file_is_named_in_the_sheet_and_the_report_and_the_rest_is_answered(
    model, inbox, tmp_path, capsys
):
    (inbox / "05.png").write_bytes(b"")
    score(model, tmp_path, "--image", inbox)
    assert len(answered(tmp_path)) == FILES - 1
    assert rows_of(tmp_path)[5]["image"] == "05.png"
    assert rows_of(tmp_path)[5]["to check"].startswith("not answered: ")
    assert "05.png" in (tmp_path / "report.html").read_text().partition("Left out")[2][:500]
    train(model, tmp_path / "answers.xlsx", tmp_path / "second", "--max-steps", 1)

    noise(5).save(inbox / "05.png")
    score(model, tmp_path, "--image", inbox)
    assert f"Going on: {2 * FILES - 2} of {2 * FILES} answers" in capsys.readouterr().out
    assert len(answered(tmp_path)) == FILES and not list(tmp_path.glob(".unfinished*"))

    for file in inbox.iterdir():
        file.write_bytes(b"")
    run(
        ["--model", str(model), "--image", str(inbox), "--output", str(tmp_path)],
        1,
        evaluate.main,
        2,
    )
    assert f"nothing could be answered. {FILES} bad rows" in capsys.readouterr().err


@pytest.mark.parametrize("family", [*FAMILIES, "gemma4", "internvl"])
def test_a_sliver_spoils_no_other_document(tiny, tmp_path, family):
    (inbox := tmp_path / "inbox").mkdir()
    for name, size in {"a": (64, 48), "b": (3000, 2), "c": (1, 1000)}.items():
        noise(0, size).save(inbox / f"{name}.png")
    asking = ("--question", "Who?", "--max-new-tokens", 2)
    score(tiny(family), tmp_path / "out", "--image", inbox, *asking)
    assert [row["image"] for row in rows_of(tmp_path / "out")] == ["a.png", "b.png", "c.png"]

    answers = vlm_ddp.load(tiny(family), max_new_tokens=2).ask(inbox, "Who?")
    errors = [answer.error for (answer,) in answers]
    assert errors.count(None) == len(answered(tmp_path / "out")) > 0
    if family == "qwen2_vl":
        assert "b.png is too thin for this model, at 3,000 by 2" in errors[1]


def test_a_pil_image_of_several_pages_loses_none_in_silence(model, tmp_path):
    noise(0).save(tmp_path / "two.tiff", save_all=True, append_images=[noise(1)])
    reader = vlm_ddp.load(model)
    with Image.open(tmp_path / "two.tiff") as image:
        with pytest.raises(vlm_ddp.UserError, match=r"has 2 pages.*image\.copy\(\)"):
            reader.extract(image, by_page=True)
        assert reader.extract(image.copy()) == reader.extract(noise(0))


def test_the_api_names_a_bad_file_beside_the_good_results(model, inbox):
    reader = vlm_ddp.load(model, precision="fp32", batch_size=2)
    expected = [record.values for record in reader.extract(inbox)]
    (inbox / "05.png").write_bytes(b"")
    records = reader.extract(inbox)
    assert [record.values for record in records] == [*expected[:5], {}, *expected[6:]]
    assert [n for n, record in enumerate(records) if record.error] == [5]
    (gone,), (there,) = reader.ask([inbox / "gone.png", inbox / "00.png"], "Who?")
    assert "doesn't exist" in gone.error and there.error is None


@pytest.mark.parametrize(("error", "count"), [(KeyboardInterrupt, 6), (OSError, 7)])
def test_the_api_yields_what_it_has_before_an_interruption(model, inbox, error, count):
    def files():
        yield from sorted(inbox.iterdir())[:7]
        raise error

    kept = []
    with pytest.raises(error):
        kept.extend(vlm_ddp.load(model, batch_size=2).extract_each(files()))
    assert len(kept) == count


def test_a_bad_device_or_a_truncated_image_is_a_user_error(model):
    for device in ("gpu", "cuda:99"):
        with pytest.raises(vlm_ddp.UserError, match="can't use the device"):
            vlm_ddp.load(model, device=device)
    noise(0).save(file := io.BytesIO(), "JPEG")
    with pytest.raises(vlm_ddp.UserError, match="truncated"):
        vlm_ddp.load(model, device=torch.device("cpu")).extract(
            Image.open(io.BytesIO(file.getvalue()[:1000]))
        )


@pytest.mark.parametrize("calls", [48, pytest.param(1000, marks=pytest.mark.slow)])
def test_calls_from_eight_threads_equal_those_of_one(model, inbox, calls):
    reader, files = vlm_ddp.load(model, precision="fp32"), sorted(inbox.iterdir())
    expected = list(map(reader.extract, files))
    assert len({str(record.confidence) for record in expected}) > 1
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(lambda n: reader.extract(files[n % FILES]), range(calls)))
    assert found == [expected[n % FILES] for n in range(calls)]


ODD_TEXTS = ["a\rb", "a_x000D_b", "_x005F_", "a\x01\x1fb", "_x0041\x02", "x005F_ 😀\uffff"]


@pytest.mark.parametrize("saved_by_excel", [False, True])
def test_any_text_comes_back_from_the_workbook(tmp_path, saved_by_excel):
    path = tmp_path / "answers.xlsx"
    sheet.write_workbook(path, [[text] for text in ODD_TEXTS], [[None]] * len(ODD_TEXTS))
    if saved_by_excel:  # which keeps the texts in a table of their own
        with zipfile.ZipFile(path) as book:
            parts = {name: book.read(name).decode() for name in book.namelist()}
        items = "".join(f"<si><t>{xlsx.escaped(text)}</t></si>" for text in ODD_TEXTS)
        space = openpyxl.xml.constants.SHEET_MAIN_NS
        cells = "".join(
            f'<row r="{n + 1}"><c r="A{n + 1}" t="s"><v>{n}</v></c></row>'
            for n in range(len(ODD_TEXTS))
        )
        parts["xl/sharedStrings.xml"] = f'<sst xmlns="{space}">{items}</sst>'
        parts["xl/worksheets/sheet1.xml"] = (
            f'<worksheet xmlns="{space}"><sheetData>{cells}</sheetData></worksheet>'
        )
        with zipfile.ZipFile(path, "w") as book:
            for name, text in parts.items():
                book.writestr(name, text)
    assert xlsx.read(path)[0].rows == [[text] for text in ODD_TEXTS]
