"""Files, workbooks and folders give all that they hold, or say what they leave out."""

import csv
import datetime
import json
import os
import zipfile
from collections import Counter
from decimal import Decimal

import datasets
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vlm_ddp.dataset import documents, sources
from vlm_ddp.dataset.readers import cell_formats, files, sheets
from vlm_ddp.dataset.sources import Options
from vlm_ddp.scoring import Scores, sheet
from vlm_ddp.util.errors import BadRow, UserError

ROW = {"image": "a.png", "question": "Who?", "answer": "007"}
LINE = json.dumps(ROW)
DAY = datetime.datetime(2018, 3, 5)
TEXT = st.text(st.characters(codec="utf-8"), max_size=8)


def values(rows):
    return [rows[n] for n in range(len(rows))]


def tree(folder, contents):
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def read_text(folder, name, text):
    return files.read(tree(folder, {name: text}) / name)


def rows_by_split(folder):
    found = sources.split_files(folder)
    options = Options()
    return {split: sources.from_files(own, options).sources[0].rows for split, own in found.items()}


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def read_book(folder, book):
    book.save(folder / "book.xlsx")
    return files.read(folder / "book.xlsx")


def one_cell(value, form):
    book = workbook(["image", "Value"], ["a.png", value])
    book.active["B2"].number_format = form
    return book


def edited(path, old, new):
    """The workbook as another program would have written it."""
    copy = path.with_name("edited.xlsx")
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b" />", b"/>").replace(old, new))
    return copy


@given(
    st.lists(st.fixed_dictionaries({"question": TEXT, "answers": st.lists(TEXT)}), min_size=1),
    st.sampled_from(["data", "annotations", "rows"]),
    st.sampled_from([None, 0, 2]),
    st.booleans(),
)
def test_wrapped_rows_come_back_as_written(tmp_path_factory, rows, key, indent, ascii_only):
    wrapper = {"id": 1, "licenses": [{"name": "]}"}], key: rows, "info": {"data": [{}]}}
    text = json.dumps(wrapper, indent=indent, ensure_ascii=ascii_only)
    found = read_text(tmp_path_factory.getbasetemp(), "wrapped.json", text)
    assert values(found) == rows
    assert "'id', 'licenses', 'info'" in found.notes[0]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": "Hi"}]},
        {"texts": [{"user": "Who?", "assistant": "Me"}]},
        {"image": "a.png", "pairs": [{"question": "Who?", "answer": "Me"}]},
    ],
)
def test_one_row_is_not_taken_for_a_wrapper(tmp_path, row, indent):
    assert values(read_text(tmp_path, "a.jsonl", json.dumps(row, indent=indent))) == [row]


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("a.json", json.dumps({"train": [ROW], "test": [ROW]}), "'train', 'test' all hold rows"),
        ("a.json", f'{{"data": [\n{LINE},\n{{"a": }}]}}', "line 3"),
        ("a.csv", "image,,Total\na.png,,1\nb.png,Acme,2\n", "row 3: column B holds 'Acme'"),
        ("a.csv", "image,Total,\na.png,1,Acme\n", "column C holds 'Acme'"),
        ("a.csv", ",image,Total\n4711,a.png,1\n4712,b.png,2\n", "column A holds '4711'"),
        ("a.csv", "a.png,1\nimage,Total\nz.png,2\n", "row 1: it holds data"),
        ("a.csv", "How?,So\nquestion,answer\nWho?,Me\n", "row 1: it holds data"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(tmp_path, name, text, named):
    with pytest.raises(UserError, match=named):
        read_text(tmp_path, name, text)


def test_a_cut_first_line_and_a_repeated_key_spoil_only_their_rows(tmp_path):
    text = '{"image": "a\n{"m": [{"a": 1, "a": 2}]}\n{"a": 1, "a": 1}\n'
    rows = read_text(tmp_path, "a.jsonl", text)
    with pytest.raises(BadRow, match="not valid JSON"):
        rows[0]
    with pytest.raises(BadRow, match="'a' occurs twice, with '1' and '2'"):
        rows[1]
    assert rows[2] == {"a": "1"}


@pytest.mark.parametrize("name", ["", "Unnamed: 0"])
def test_a_title_and_an_index_are_noted(tmp_path, name):
    rows = read_text(tmp_path, "a.csv", f"Receipts,2018\n{name},image,Total\n0,a.png,1\n1,b.png,\n")
    assert values(rows) == [{"image": "a.png", "Total": "1"}, {"image": "b.png", "Total": ""}]
    assert "'Receipts 2018'" in rows.notes[0] and "numbers the rows" in rows.notes[1]


@pytest.mark.parametrize(
    ("value", "form", "shown"),
    [
        (DAY, "mm-dd-yy", "2018-03-05"),
        (DAY.replace(hour=14), "m/d/yy h:mm", "2018-03-05 14:00"),
        (DAY, "[$-407]d. mmmm yyyy", "2018-03-05"),
        (DAY, "[$-fr-FR]d mmm yyyy", "2018-03-05"),
        (DAY, "d\\.\\ mmmm\\ yyyy", "2018-03-05"),
        (DAY, 'd "de" mmmm', "2018-03-05"),
        (DAY, 'ggge"年"m"月"d"日"', "2018-03-05"),
        (DAY, "[$-F800]dddd\\,\\ mmmm\\ dd\\,\\ yyyy", "2018-03-05"),
        (datetime.time(14, 5, 30), "[$-F400]h:mm:ss AM/PM", "14:05:30"),
        (DAY, "[$-409]mmmm\\ d\\,\\ yyyy;@", "March 5, 2018"),
        (DAY, "dd.mm.yyyy", "05.03.2018"),
        (datetime.time(14, 5), 'h"時"mm"分"', "14時05分"),
        (0.00005, "General", "0.00005"),
        ("a_x000D_\nb", "General", "a\r\nb"),
        (0, '#,##0.00;(#,##0.00);_(* "-"??_)', "-"),
    ],
)
def test_a_cell_reads_the_same_in_every_country(tmp_path, value, form, shown):
    rows = read_book(tmp_path, one_cell(value, form))
    assert rows[0]["Value"] == shown
    assert any("cell B2" in note for note in rows.notes) == shown.startswith(("2018-", "14:"))


def test_a_built_in_japanese_date_is_not_a_number(tmp_path):
    read_book(tmp_path, one_cell(43164, "0.00"))
    path = edited(tmp_path / "book.xlsx", b'numFmtId="2"', b'numFmtId="58"')
    assert files.read(path)[0]["Value"] == "2018-03-05"


@given(st.integers(-(10**14), 10**14), st.integers(-20, 5))
def test_a_plain_number_keeps_its_digits_and_has_no_exponent(digits, exponent):
    typed = Decimal(digits).scaleb(exponent)
    assert cell_formats.number(float(typed), "General") == f"{typed.normalize():f}"


def test_other_sheets_are_named_and_never_stop_the_read(tmp_path):
    book = workbook(["#REF!"], ["image", "Total"], ["a.png", "1"])
    for row in (["Image", "the scan"], ["#DIV/0!", "=1+1", DAY, datetime.timedelta(2)]):
        book.create_sheet("Notes").append(row)
    book.create_sheet("Old").sheet_state = "hidden"
    rows = read_book(tmp_path, book)
    assert values(rows) == [{"image": "a.png", "Total": "1"}]
    assert "'Notes', 'Notes1', 'Old' (hidden)" in rows.notes[-1]
    book.copy_worksheet(book.active)
    with pytest.raises(UserError, match="all hold data"):
        read_book(tmp_path, book)


def test_a_formula_needs_a_saved_result_which_may_be_empty(tmp_path):
    with pytest.raises(UserError, match="cell B2: its formula has no saved result"):
        read_book(tmp_path, one_cell("=1+1", "General"))
    path = tmp_path / "book.xlsx"
    assert files.read(edited(path, b'r="B2"', b'r="B2" t="str"'))[0]["Value"] == ""
    assert files.read(edited(path, b"</f>", b"</f><v>2</v>"))[0]["Value"] == "2"
    with pytest.raises(UserError, match="no saved result"):
        files.read(edited(path, b"</f>", b"</f><v>0</v>"))


def test_a_merged_cell_fills_all_that_it_covers(tmp_path):
    book = workbook(["Bills"], ["image", "Shop", "Tax"], ["a.png", "Acme", "1"], ["b.png"])
    book.active.append(["c.png", "N/A"])
    for cells in ("A1:C1", "B3:B4", "B5:C5"):
        book.active.merge_cells(cells)
    found = [list(row.values())[1:] for row in read_book(tmp_path, book)]
    assert found == [["Acme", "1"], ["Acme", ""], ["N/A", "N/A"]]


def test_split_folders_are_found_and_other_data_files_named(tmp_path):
    names = ["valid/a.jsonl", "test/a.jsonl", "train/a.jsonl", "stats.json", "old/a.jsonl"]
    found = rows_by_split(tree(tmp_path, dict.fromkeys(names, LINE)))
    assert list(found) == ["train", "validation", "test"] and values(found["test"]) == [ROW]
    assert found["train"].notes[0].endswith("no split uses: stats.json, old/a.jsonl.")


def test_a_split_folder_with_two_data_files_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"a\.json, b\.json"):
        sources.split_files(tree(tmp_path, {"train/a.json": LINE, "train/b.json": LINE}))


@pytest.mark.parametrize(("inside", "split"), [(".", "all"), ("train", "train")])
def test_texts_beside_images_are_captions_and_the_unpaired_are_named(tmp_path, inside, split):
    pairs = {"a.jpg": "", "a.txt": "\ufeff007\n", "more/b.png": "", "more/b.png.TXT": "é"}
    tree(tmp_path / inside, pairs | {"c.jpg": "", "d.txt": "x"})
    rows = rows_by_split(tmp_path)[split]
    assert values(rows) == [
        {"image": "a.jpg", "caption": "007"},
        {"image": "more/b.png", "caption": "é"},
    ]
    assert "1 image without a text: c.jpg" in rows.notes[1]
    assert "1 text without an image: d.txt" in rows.notes[2]


def test_saved_datasets_and_parquet_give_their_rows_with_the_names_of_classes(tmp_path):
    plain = datasets.Dataset.from_list([ROW | {"answer": n} for n in (1, 0, -1)])
    dataset = plain.cast_column("answer", datasets.ClassLabel(names=["cat", "dog"]))
    dataset.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(train=dataset, dev=dataset, extra=dataset).save_to_disk(tmp_path / "dict")
    dataset.to_parquet(tmp_path / "a.parquet")
    found = rows_by_split(tmp_path / "dict")
    assert list(found) == ["train", "validation"] and found["train"].notes[0].endswith(": extra.")
    parquet = files.read(tmp_path / "a.parquet")
    for rows in (found["train"], rows_by_split(tmp_path / "one")["all"], parquet):
        assert [row["answer"] for row in rows] == ["dog", "cat", None]


@given(st.text("'=+-@ \t1.a", max_size=5))
def test_the_apostrophe_before_a_formula_comes_off_again(text):
    assert sheets.restored(sheets.inert(text)) == text
    assert not sheets.inert(text).startswith(("=", "@"))


@pytest.mark.parametrize("questions", [["Who?", "+Total?"], ["Total", "page"], ["Who?", "who?"]])
def test_a_sheet_of_answers_reads_back_as_it_was(tmp_path, questions):
    for name in ("=a.png", os.fsdecode(b"caf\xe9.png"), "z.png"):
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    asked = documents.ask(tmp_path, {"texts": [{"user": question} for question in questions]})
    answers = ["=1+1", "'=1", "- milk\n- tea", "'tis", '-9.00; "a"', "007"]
    before = [asked.example(n) for n in range(len(asked))]
    table = [
        {"index": n, "question": questions[n % 2], "prediction": answer}
        | {"field": "", "cut_off": n == 1, "confidence": n / 5}
        for n, answer in enumerate(answers)
    ]
    sheet.write(tmp_path, Scores({}, "", True, table, Counter(), asked, {}), 0.5, by_question=True)
    with (tmp_path / "answers.csv").open(encoding="utf-8-sig", newline="") as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)
    back = sources.from_files([tmp_path / "answers.csv"], Options())
    after = [back.example(n) for n in range(len(back))]
    assert [(e.images, e.question) for e in after] == [(e.images, e.question) for e in before]
    assert [e.answers[0] for e in after] == answers
