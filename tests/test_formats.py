"""Every row format and file type gives the same examples."""

import csv
import datetime
import io
import json
import shutil
from unittest import mock

import datasets
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Parts, metrics, noise, read_rows, train, write_rows

import data
from vlm_ddp import flags
from vlm_ddp.dataset import catalog
from vlm_ddp.dataset.example import IMAGE
from vlm_ddp.dataset.readers import files
from vlm_ddp.dataset.rows import formats
from vlm_ddp.dataset.rows.columns import Reading, plain
from vlm_ddp.dataset.sources import Options
from vlm_ddp.util.errors import BadRow, UserError

ANSWERS = ["007", "9.00", "N/A", "None", "1/2/2018", 'a, "b"; c\td\né']
FLAT = [
    {"image": f"images/{n // 2}.png", "question": f"Question {n}?", "answer": answer}
    for n, answer in enumerate(ANSWERS)
]


def typed(role, text, image=False):
    return {"role": role, "content": [{"type": "image"}] * image + [{"type": "text", "text": text}]}


SHAPES = {
    "flat": lambda i, q, a: {"image": i, "question": q, "answer": a},
    "answers": lambda i, q, a: {"Image": i, "Question": q, "Answers": [a]},
    "llava": lambda i, q, a: {
        "id": "x",
        "image": i,
        "conversations": [{"from": "human", "value": f"<image>\n{q}"}, {"from": "gpt", "value": a}],
    },
    "marker last": lambda i, q, a: {
        "image": i,
        "conversations": [{"from": "human", "value": f"{q}\n<image>"}, {"from": "gpt", "value": a}],
    },
    "trl": lambda i, q, a: {
        "images": [i],
        "messages": [typed("user", q, True), typed("assistant", a)],
    },
    "trl completion": lambda i, q, a: {
        "image": i,
        "prompt": [typed("user", q, True)],
        "completion": [typed("assistant", a)],
    },
    "trl strings": lambda i, q, a: {"images": [i], "prompt": q, "completion": a},
    "swift, one path": lambda i, q, a: {
        "images": i,
        "messages": [
            {"role": "user", "content": f"<image>{q}"},
            {"role": "assistant", "content": a},
        ],
    },
    "cauldron": lambda i, q, a: {
        "images": [i],
        "texts": [{"user": q, "assistant": a, "source": "x"}],
    },
}


@pytest.fixture
def folder(docs, tmp_path):
    shutil.copytree(docs / "images", tmp_path / "images")
    return tmp_path


def write(path, rows):
    cells = [
        list(rows[0]),
        *(
            [v if isinstance(v, str) else json.dumps(v, default=str) for v in row.values()]
            for row in rows
        ),
    ]
    if path.suffix == ".jsonl":
        write_rows(path, rows)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2))
    elif path.suffix == ".parquet":
        datasets.Dataset.from_list(rows).to_parquet(path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in cells:
            book.active.append(row)
        book.save(path)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows(cells)
    return path


def read(path, **options):
    examples = data.open_dataset(str(path), Options(**options)).get("train", hold_out=False)
    assert not [fault for source in examples.sources for fault in source.faults]
    found = map(examples.example, range(len(examples)))
    return [
        ([p.digest() for p in e.images], e.turns, int(group))
        for e, group in zip(found, examples.groups, strict=True)
    ]


@pytest.fixture
def clean(folder):
    examples = read(write(folder / "clean.jsonl", FLAT))
    assert [turns for _, turns, _ in examples] == [
        ((IMAGE + row["question"], row["answer"]),) for row in FLAT
    ]
    assert [group for _, _, group in examples] == [0, 0, 1, 1, 2, 2]
    return examples


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet"])
def test_every_row_format_gives_the_same_examples(folder, clean, shape, suffix):
    assert (
        read(write(folder / f"rows{suffix}", [SHAPES[shape](*row.values()) for row in FLAT]))
        == clean
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx"])
def test_sheets_give_the_same_examples(folder, clean, shape, suffix):
    assert (
        read(write(folder / f"rows{suffix}", [SHAPES[shape](*row.values()) for row in FLAT]))
        == clean
    )


def test_embedded_images_image_folders_mappings_and_an_image_root_give_the_same_examples_and_loss(
    tiny, folder, clean
):
    embedded = [
        row | {"image": {"bytes": (folder / row["image"]).read_bytes(), "path": None}}
        for row in FLAT
    ]
    assert read(write(folder / "embedded.parquet", embedded)) == clean
    renamed = [
        {"file_name": row["image"][7:], "question": row["question"], "answer": row["answer"]}
        for row in FLAT
    ]
    assert read(write(folder / "images/metadata.csv", renamed).parent) == clean
    (folder / "elsewhere").mkdir()
    odd = write(
        folder / "elsewhere/odd.csv",
        [dict(zip(("Scan", "Q", "A"), row.values(), strict=True)) for row in FLAT],
    )
    assert (
        read(odd, columns={"image": "scan", "question": "q", "answer": "a"}, image_root=str(folder))
        == clean
    )
    chat = write(folder / "chat.json", [SHAPES["marker last"](*row.values()) for row in FLAT])
    paths = (folder / "clean.jsonl", folder / "embedded.parquet", folder / "images", chat)
    assert len({Parts(tiny("smolvlm"), path).loss_and_gradients()[0].item() for path in paths}) == 1


@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters=f"\r\0{IMAGE}"), min_size=1)
        .map(str.strip)
        .filter(bool),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.sampled_from([[], [["Invoices, 2018"], []], [["Questions"], ["image"], ["", "", ""]]]),
)
def test_a_sheet_saved_in_any_usual_way_keeps_its_text(
    tmp_path_factory, answers, separator, newline, mark, case, title
):
    sheet = io.StringIO()
    writer = csv.writer(sheet, delimiter=separator, lineterminator=newline)
    writer.writerows(
        [
            *title,
            map(case, ("image", "question", "answer")),
            *(row for a in answers for row in (["a.png", "Who?", a], [])),
        ]
    )
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_bytes(
        (mark + sheet.getvalue()).encode()
    )
    assert [
        formats.parse(row, Reading(sheet=True))[0].answers[0] for row in files.read(path)
    ] == answers


@given(
    st.lists(
        st.dictionaries(st.text(max_size=3), st.text(st.characters(codec="utf-8")), max_size=2),
        min_size=1,
        max_size=4,
    ),
    st.booleans(),
    st.booleans(),
)
def test_json_rows_come_back_as_written(tmp_path_factory, rows, as_array, ascii_only):
    lines = [json.dumps(row, ensure_ascii=ascii_only) for row in rows]
    text = "[ " + " ,\n".join(lines) + "\n]" if as_array else "\ufeff\r\n" + "\r\n \r\n".join(lines)
    (path := tmp_path_factory.getbasetemp() / "any.json").write_bytes(text.encode())
    found = files.read(path)
    assert [found[n] for n in range(len(found))] == rows


def test_json_numbers_reach_the_model_as_typed(folder):
    (path := folder / "n.jsonl").write_text(
        "".join(
            f'{{"image": "images/0.png", "question": "Q?", "answer": {a}}}\n'
            for a in ("9.00", "0", "1e3", "false")
        )
    )
    assert [turns[0][1] for _, turns, _ in read(path)] == ["9.00", "0", "1e3", "false"]


DAY = datetime.datetime(2018, 2, 1, 14, 5)


@pytest.mark.parametrize(
    ("value", "form", "shown"),
    [
        (9, "0.00", "9.00"),
        (7, "000", "007"),
        (9.5, "General", "9.5"),
        (12, "General", "12"),
        (0.1 + 0.2, "General", "0.3"),
        (1234.5, '"$"#,##0.00', "$1,234.50"),
        (-3, "#,##0.00_);[Red](#,##0.00)", "(3.00)"),
        (0.125, "0.0%", "12.5%"),
        (2.675, "0.00 [$€-407]", "2.68 €"),
        (DAY, "d/m/yyyy", "1/2/2018"),
        (DAY, "dd-mmm-yy hh:mm", "01-Feb-18 14:05"),
        (DAY, "yyyy\\-mm\\-dd", "2018-02-01"),
        (DAY, "mm-dd-yy", "2018-02-01 14:05"),
        ("#DIV/0!", "General", None),
    ],
)
def test_a_workbook_cell_is_what_excel_shows_or_an_error_that_names_it(
    tmp_path, value, form, shown
):
    book = openpyxl.Workbook()
    for row in (["Receipts"], [], ["Image", "Total"], ["a.png", value]):
        book.active.append(row)
    book.active["B4"].number_format = form
    book.save(path := tmp_path / "book.xlsx")
    if shown:
        assert files.read(path)[0]["Total"] == shown
    else:
        with pytest.raises(UserError, match="cell B4"):
            files.read(path)


def test_a_sheet_with_a_column_per_field_asks_for_each_and_an_empty_cell_means_none(
    tiny, folder, capsys
):
    (path := folder / "fields.csv").write_text(
        "File;Invoice_Date;Total;Who paid?\nimages/0.png;1/2/2018;9,00;N/A\nimages/1.png;;007;\n"
    )
    assert [(turns[0][0][1:], turns[0][1], group) for _, turns, group in read(path)] == [
        ("What is the invoice date?", "1/2/2018", 0),
        ("What is the total?", "9,00", 0),
        ("Who paid?", "N/A", 0),
        ("What is the invoice date?", "", 1),
        ("What is the total?", "007", 1),
        ("Who paid?", "", 1),
    ]
    assert len(read(path, fields=("total",))) == 2
    assert len(read(path, skip_empty_cells=True)) == 4
    more = (
        "--val-dataset",
        path,
        "--max-steps",
        40,
        "--lr",
        0.01,
        "--batch-size",
        6,
        "--eval-steps",
        99,
    )
    (folder / "same.yaml").write_text(f"sources: [{{dataset: {path}, size: 240}}]")
    run = train(tiny("smolvlm"), folder / "same.yaml", folder / "run", *more)
    assert "1 empty cells under 'Who paid?'" in capsys.readouterr().out
    lines = read_rows(run / "predictions/fields.latest.jsonl")
    assert [(line["prediction"], line["anls"]) for line in lines if line["answers"] == [""]] == [
        ("", 1)
    ] * 2
    assert [line["anls"] for line in read_rows(run / "predictions/fields.before.jsonl")][3] == 0


def test_captions_draw_their_prompts_from_a_file(folder):
    (prompts := folder / "prompts.txt").write_text("\ufeffDescribe it.\r\n\r\nWhat is this?\r\n")
    path = write(
        folder / "c.jsonl", [{"image": "images/0.png", "caption": f"page {n}"} for n in range(20)]
    )
    assert {turns[0][0][1:] for _, turns, _ in read(path, prompts_file=str(prompts))} == {
        "Describe it.",
        "What is this?",
    }


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.csv", b"image,question,answer\na.png,Total?,1,000.00\n", "row 2: 4 values under 3"),
        ("a.csv", b'image,question,answer\na.png,Size?,"12 inch\nb.png,Who?,x\n', "quote"),
        ("a.csv", b"a.png,Who?,x\n", "found no header"),
        ("a.csv", b"image,answer,Answer\n", "twice"),
        ("a.csv", "image,question,answer\na.png,Qui?,é\n".encode("cp1252"), "not UTF-8"),
        ("a.json", b'[{"a": 1},\n{"a": }]', "line 2"),
        ("a.json", b'[{"a": 1},', "not valid JSON"),
        ("a.parquet", b"text", "Parquet"),
        ("a.xlsx", b"text", "not an xlsx"),
        ("a.docx", b"text", "can't read .docx"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(tmp_path, name, content, named):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=named):
        files.read(tmp_path / name)


def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_BYTES", 100)
    with pytest.raises(BadRow, match="over the limit"):
        files.read(write_rows(tmp_path / "a.jsonl", [{"question": "x" * 200}]))[0]
    with pytest.raises(UserError, match="field larger"):
        files.read(write(tmp_path / "a.csv", [{"question": "x" * 200, "answer": "y"}]))


def test_a_hub_row_cannot_name_a_file_of_the_user():
    with pytest.raises(BadRow, match="outside the download"):
        formats.parse(
            {"image": "../private.png", "question": "Q?"},
            Reading("/downloads", confined=("/downloads/",)),
        )


def test_one_message_lists_every_bad_row_and_skipping_is_counted(tiny, folder, capsys):
    noise(0, (300, 300)).save(folder / "cut.jpg")
    (folder / "cut.jpg").write_bytes(
        (content := (folder / "cut.jpg").read_bytes())[: len(content) // 2]
    )
    good = FLAT[0]
    faults = {
        "cut.jpg is damaged": good | {"image": "cut.jpg"},
        "gone.png: No such file": good | {"image": "gone.png"},
        "there is no answer": good | {"answer": " "},
        "the question is empty": good | {"question": None},
        "--columns image=scan": {"scan": "images/0.png", "question": "Q?", "answer": "x"},
        "no known format": {"a": 1},
        "2 image markers": SHAPES["llava"]("images/0.png", "<image> Q?", "x"),
        "must alternate": {"messages": [typed("assistant", "x")]},
        "is a URL": good | {"image": "https://example.com/a.png"},
        "over the limit of 1,000,000": good | {"question": "x" * 1_000_001},
        "an answer but no question": {"image": "images/0.png", "answer": "x"},
        "surrogates": good | {"question": "\ud800"},
    }
    path = write_rows(folder / "rows.jsonl", [*faults.values(), *FLAT])
    path.write_text("\n" + path.read_text() + "{broken\n")
    train(tiny("smolvlm"), path, folder / "run", "--no-validation", status=2)
    lines = capsys.readouterr().err.splitlines()
    for row, cause in [*enumerate(faults, 2), (20, "not valid JSON")]:
        assert any(f"rows.jsonl, row {row}: " in line and cause in line for line in lines), (
            cause,
            lines,
        )
    train(
        tiny("smolvlm"), path, folder / "run", "--no-validation", "--skip-bad-rows", "--epochs", 1
    )
    assert "Skipping 13 bad rows" in capsys.readouterr().out


def load(*words):
    args = flags.parse_train(list(map(str, words)))
    return catalog.load(args, data.open_dataset, Options.of(args))


def images_of(examples):
    return {
        picture.digest() for n in range(len(examples)) for picture in examples.example(n).images
    }


@pytest.fixture
def many(tmp_path):
    """40 different images under 80 names, from 8 vendors."""
    for n in range(80):
        noise(n % 40, (8, 8)).save(tmp_path / f"{n}.png")
    rows = [
        {"image": f"{n}.png", "question": f"Q{k}?", "answer": "x", "Vendor": f"v{n % 8}"}
        for k in range(2)
        for n in range(80)
    ]
    return write_rows(tmp_path / "many.jsonl", rows)


def test_a_split_that_we_make_keeps_copies_of_an_image_together_whatever_the_seed(many):
    (train_set, sets), (_, other) = load("--dataset", many), load("--dataset", many, "--seed", 1)
    assert len(train_set) + len(sets["many"]) == 160 and 0 < len(sets["many"]) <= 24
    assert not images_of(train_set) & images_of(sets["many"])
    assert (
        images_of(other["many"])
        == images_of(sets["many"])
        == images_of(data.open_dataset(str(many), Options()).for_scoring("validation"))
    )
    assert (
        len(load("--dataset", many, "--no-validation")[0])
        == len(data.open_dataset(str(many), Options()).for_scoring())
        == 160
    )


def test_a_split_by_column_reads_a_wide_row_no_more_often_than_a_narrow_one(tmp_path):
    def cells_read(columns):
        rows = []
        for n in range(8):
            noise(n, (8, 8)).save(tmp_path / f"{n}.png")
            fields = {f"field {column}": "x" for column in range(columns)}
            rows.append(",".join([f"{n}.png", f"Shop {n}", *fields.values()]))
        sheet = tmp_path / f"{columns}.csv"
        sheet.write_text("\n".join([",".join(["image", "vendor", *fields]), *rows]))
        options = Options(split_ratios=(2, 1, 1), split_by="vendor")
        with mock.patch("vlm_ddp.dataset.splits.plain", wraps=plain) as names:
            assert len(data.open_dataset(str(sheet), options).get("validation"))
        return names.call_count

    assert 0 < cells_read(100) <= 10 * cells_read(10)


def test_a_split_by_column_keeps_each_value_in_one_part(many):
    splits = data.open_dataset(str(many), Options(split_ratios=(5, 2, 1), split_by="vendor"))
    vendors = [
        {int(row) % 8 for row in splits.get(name).index["row"]}
        for name in ("train", "validation", "test")
    ]
    assert all(vendors) and sum(map(len, vendors)) == len(set().union(*vendors)) == 8


def test_images_in_both_training_and_validation_are_reported(tiny, many, capsys):
    rows = [{"image": f"{n}.png", "question": "Q?", "answer": "x"} for n in range(80)]
    own, held = (
        write_rows(many.parent / "own.jsonl", rows[:10]),
        write_rows(many.parent / "held.jsonl", rows[47:55]),
    )
    train(tiny("smolvlm"), own, many.parent / "run", "--val-dataset", held, "--max-steps", 1)
    assert (
        "3 images of the validation set held are in the training set too" in capsys.readouterr().out
    )


def test_a_mixture_has_its_proportions_and_validation_sets_and_does_not_depend_on_ranks_or_a_resume(
    tiny, docs, many
):
    (path := many.parent / "mix.yaml").write_text(
        f"sources:\n- {{dataset: {docs}, weight: 3}}\n"
        "- {dataset: many.jsonl, weight: 1, max-rows: 10}\n"
        f"epoch_size: 20\nvalidation: {{pages: {docs}, held: {docs / 'test.jsonl'}}}\n"
    )
    train_set, sets = load("--dataset", path)
    assert (train_set.quotas, {name: len(own) for name, own in sets.items()}) == (
        [15, 5],
        {"pages": 7, "held": 2},
    )
    one = train(tiny("smolvlm"), path, many.parent / "one", "--save-steps", 7)
    two = train(tiny("smolvlm"), path, many.parent / "two", "--global-batch-size", 4, ranks=2)
    assert [row["train_loss"] for row in metrics(two)[1:]] == pytest.approx(
        [row["train_loss"] for row in metrics(one)[1:]], abs=1e-4
    )
    assert metrics(
        train(tiny("smolvlm"), path, many.parent / "resumed", "--resume-from", one / "step_7")
    ) == metrics(one)


@pytest.mark.parametrize(
    "sources",
    [
        "[]",
        "[{dataset: demo, weight: -1}]",
        "[{dataset: demo, wieght: 1}]",
        "[demo, {dataset: demo, weight: 1}]",
    ],
)
def test_a_faulty_mixture_is_refused(tmp_path, sources):
    (path := tmp_path / "mix.yaml").write_text(f"sources: {sources}")
    with pytest.raises(UserError, match=r"mix\.yaml"):
        load("--dataset", path)


def test_the_demo_has_three_splits_of_different_pages():
    parts = [
        data.open_dataset("demo", Options()).get(name) for name in ("train", "validation", "test")
    ]
    assert len(set().union(*map(images_of, parts))) * 4 == sum(map(len, parts))
    assert len({answer for _, answer, _ in parts[1]}) > len(parts[1]) * 0.8
