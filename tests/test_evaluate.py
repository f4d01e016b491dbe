import csv
import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import support
from support import FAMILIES, MAIN_FAMILIES, metrics, read_rows, run, script, train, write_rows

import evaluate
from vlm_ddp.dataset.readers import sheets
from vlm_ddp.inputs.chat import ChatEncoder
from vlm_ddp.scoring import metrics as scoring


@pytest.mark.parametrize(
    ("prediction", "answers", "score"),
    [
        ("  Amber\n WORKS ", ["amber works"], 1),
        ("8.00", ["9.00"], 0.75),
        ("ab", ["ac"], 0.5),
        ("abc", ["axy"], 0),
        ("", [""], 1),
        ("900", ["x", "9.00"], 0.75),
    ],
)
def test_anls_follows_the_challenge(prediction, answers, score):
    assert scoring.anls(prediction, answers) == score
    assert scoring.exact_match(prediction, answers) == (score == 1)


def command(model, *more):
    return [
        str(word)
        for word in (
            "--model",
            model,
            "--precision",
            "fp32",
            "--max-new-tokens",
            4,
            "--nproc",
            1,
            *more,
        )
    ]


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_a_checkpoint_remembers_its_prompt_and_image_size_and_scores_as_in_validation(
    tiny, docs, tmp_path, family
):
    size = ("--image-size", 32) if family == "smolvlm" else ()
    folder = train(
        tiny(family),
        docs,
        tmp_path / "run",
        "--use-lora",
        "--prompt-template",
        "Be brief: {question}",
        *size,
    )
    run(
        command(folder / "epoch_2", "--dataset", docs, "--loss", "--output", tmp_path),
        main=evaluate.main,
    )
    scores, last = json.loads((tmp_path / "metrics.json").read_text()), metrics(folder)[-1]
    assert [scores[key] for key in ("loss", "anls", "exact_match", "count")] == pytest.approx(
        [last[f"docs_val_{key}"] for key in ("loss", "anls", "exact_match", "count")], abs=1e-6
    )
    predictions = read_rows(tmp_path / "predictions.jsonl")
    assert [(p["questionId"], p["question"], p["answers"]) for p in predictions] == [
        (n, row["question"], [row["answer"]])
        for n, row in enumerate(read_rows(docs / "validation.jsonl"), 1)
    ]
    assert (
        scores["cut_off"] == sum(p["cut_off"] for p in predictions)
        and scores["fields"]["What is the total?"]["count"] == 3
    )


def test_the_script_on_two_ranks_writes_what_one_rank_does_and_answers_one_question(
    tiny, docs, tmp_path, capsys
):
    process = script(
        "evaluate.py",
        *command(tiny("smolvlm"), "--dataset", docs, "--output", tmp_path / "two", "--nproc", 2),
    )
    run(
        command(
            tiny("smolvlm"), "--dataset", docs, "--output", tmp_path / "one", "--eval-batch-size", 1
        ),
        main=evaluate.main,
    )
    assert "7 examples, 7 answers cut off" in process.communicate()[0] and process.returncode == 0
    for name in ("metrics.json", "predictions.jsonl"):
        assert (tmp_path / "one" / name).read_text() == (tmp_path / "two" / name).read_text()
    capsys.readouterr()
    row, line = (
        read_rows(docs / "validation.jsonl")[0],
        read_rows(tmp_path / "one/predictions.jsonl")[0],
    )
    run(
        command(tiny("smolvlm"), "--image", docs / row["image"], "--question", row["question"]),
        main=evaluate.main,
    )
    assert capsys.readouterr().out == line["prediction"] + "\n"


def test_a_folder_of_documents_becomes_a_sheet_without_formulas(tiny, docs, tmp_path, monkeypatch):
    (scans := tmp_path / "scans").mkdir()
    shutil.copy(docs / "images/0.png", scans / "=cmd.PNG")
    shutil.copy(docs / "images/1.png", scans / "b.png")
    (scans / "notes.txt").write_text("Who?\n\n+Total?\n")
    monkeypatch.setattr(ChatEncoder, "decode", lambda *_: '=HYPERLINK("x";"y")')
    run(
        command(
            tiny("smolvlm"),
            "--image",
            scans,
            "--questions-file",
            scans / "notes.txt",
            "--output",
            tmp_path,
        ),
        main=evaluate.main,
    )
    with (tmp_path / "answers.csv").open(encoding="utf-8-sig", newline="") as file:
        answers = ['\'=HYPERLINK("x";"y")'] * 2
        answers += ["Who?: cut off; +Total?: cut off", str(scans)]
        assert list(csv.reader(file)) == [
            ["image", "page", "Who?", "'+Total?", "to check", "image folder"],
            ["'=cmd.PNG", "1", *answers],
            ["b.png", "1", *answers],
        ]
    assert list(map(sheets.inert, ["-9.00", "-9+1", " @a", "9.00"])) == [
        "-9.00",
        "'-9+1",
        "' @a",
        "9.00",
    ]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text, self.marked = [], [], "", []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag == "mark":
            self.marked.append([])
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_endtag(self, tag):
        self.tags.append(f"/{tag}")

    def handle_data(self, text):
        self.text += text
        if self.tags.count("mark") > self.tags.count("/mark"):
            self.marked[-1].append(text)


HOSTILE = '<script>alert(1)</script><img src="x"> {{ 7 * 7 }}'


@pytest.fixture
def hostile(docs, tmp_path):
    rows = [
        {"image": str(docs / f"images/{n}.png"), "question": HOSTILE, "answer": f"</td><u>{n}"}
        for n in range(3)
    ]
    return write_rows(tmp_path / "<u>.jsonl", rows)


def assert_text_stays_text(page):
    assert HOSTILE in page.text and not {"script", "u"} & set(page.tags)
    assert page.sources and all(source.startswith("data:image/") for source in page.sources)


def test_the_report_is_self_contained_shows_before_and_after_and_puts_the_worst_first(
    tiny, hostile, tmp_path, monkeypatch
):
    monkeypatch.setattr(scoring, "anls", lambda _, answers: [0.9, 0.0, 0.6][int(answers[0][-1])])
    page = Page(
        train(tiny("smolvlm"), hostile, tmp_path / "run", "--val-dataset", hostile) / "report.html"
    )
    assert_text_stays_text(page)
    assert page.tags.count("svg") == 2 and "before" in page.text and "0.500 → 0.500" in page.text
    assert sorted(range(3), key=lambda n: page.text.index(f"</td><u>{n}")) == [1, 2, 0]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_preview_counts_and_marks_the_trained_tokens_without_loading_weights(
    tiny, hostile, tmp_path, capsys, family
):
    model = shutil.copytree(
        tiny(family), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    train(model, hostile, tmp_path / "run", "--preview", tmp_path / "p.html", "--no-validation")
    assert "3 questions on 3 images" in capsys.readouterr().out and not (tmp_path / "run").exists()
    assert_text_stays_text(page := Page(tmp_path / "p.html"))
    assert len(marked := page.marked[1:]) == 3  # the first is the legend
    assert all(
        "</td><u>" in "".join(tokens) and "script" not in "".join(tokens) for tokens in marked
    )
    assert all({"<", "/"} < set(tokens) for tokens in marked)  # each token stands apart


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_real_browser_users_text_stays_text(tiny, hostile, tmp_path):
    folder = train(
        tiny("smolvlm"), hostile, tmp_path / "run", "--val-dataset", hostile, "--max-steps", 1
    )
    train(tiny("smolvlm"), hostile, folder, "--no-validation", "--preview", folder / "preview.html")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    browser = [
        "chromium",
        "--headless",
        "--no-first-run",
        f"--user-data-dir={tmp_path / 'browser'}",
    ]
    browser += [f"--disable-{name}" for name in quiet] + ["--no-sandbox"] * (os.geteuid() == 0)
    for name in ("report.html", "preview.html"):
        with (tmp_path / "built.html").open("w") as file:
            subprocess.run(
                [*browser, "--dump-dom", (folder / name).as_uri()],
                stdout=file,
                check=True,
                timeout=120,
            )
        assert_text_stays_text(Page(tmp_path / "built.html"))


def test_a_model_from_a_task_that_these_scripts_lack_is_scored_as_usual(tiny, docs, tmp_path):
    checkpoint = train(tiny("smolvlm"), docs, tmp_path / "run", "--max-steps", 1) / "step_1"
    expected = support.score(checkpoint, tmp_path, "--dataset", docs)
    info = json.loads((checkpoint / "vlm_ddp.json").read_text())
    (checkpoint / "vlm_ddp.json").write_text(json.dumps(info | {"task": "mine"}))
    assert support.score(checkpoint, tmp_path, "--dataset", docs) == expected
