"""An object as the answer: how it is read, and what it trains as."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import noise, write_rows

from vlm_ddp.dataset import Options, catalog, schemas, sources
from vlm_ddp.dataset.readers.json_rows import AS_TYPED
from vlm_ddp.dataset.rows import records
from vlm_ddp.util.errors import UserError

LINES = [
    '{"image": "a.png", "answer": {"Shop": " 007 ", "total": 9.00, "items": [{"n": 2}]}}',
    '{"image": "b.png", "answer": {"items": [{"paid": false, "n": 1}], "Shop": "", "due": "May"}}',
]


def read(path, **options):
    examples = sources.from_files([path], Options(**options))
    assert not examples.sources[0].faults
    return [examples.example(n) for n in range(len(examples))]


def said(examples):
    return [(example.question, *example.answers) for example in examples]


@pytest.fixture
def lines(tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(LINES))
    return tmp_path / "rows.jsonl"


def test_every_record_is_asked_for_the_fields_of_all(lines):
    questions = [f"What is the {name}?" for name in ("shop", "total", "items", "due")]
    answers = ["007", "9.00", '[{"n": 2}]', "", "", "", '[{"n": 1, "paid": false}]', "May"]
    examples = read(lines)
    assert said(examples) == list(zip(questions * 2, answers, strict=True))
    assert [example.schema and example.schema["type"] for example in examples[:4]] == [
        None,
        ["number"],
        ["array"],
        None,
    ]
    assert len(read(lines, skip_empty_cells=True)) == 5


def test_one_json_answer_has_every_field_in_one_order_and_numbers_as_typed(lines):
    assert [example.answers[0] for example in read(lines, record_format="json")] == [
        '{"Shop": "007", "total": 9.00, "items": [{"n": 2}], "due": null}',
        '{"Shop": null, "total": null, "items": [{"n": 1, "paid": false}], "due": "May"}',
    ]


@pytest.mark.parametrize("record_format", ["questions", "json"])
def test_json_parquet_and_a_sheet_give_the_same_examples(tmp_path, record_format):
    first = {"id": "x", "total": 9.5, "items": [{"n": 2, "paid": True}, {"n": 3}]}
    rows = [{"image": "a.png", "answer": first}, {"image": "b.png", "answer": {"id": "y"}}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    (tmp_path / "rows.tsv").write_text(
        "image\tid (field)\ttotal (JSON)\titems (json)\tTo Check\n"
        f"a.png\tx\t9.5\t{json.dumps(first['items'])}\nb.png\ty\t\t\n"
    )
    expected = said(read(write_rows(tmp_path / "rows.jsonl", rows), record_format=record_format))
    for name in ("rows.parquet", "rows.tsv"):
        assert said(read(tmp_path / name, record_format=record_format)) == expected


def test_a_rows_own_question_is_kept_and_has_its_own_fields(tmp_path):
    rows = [
        {"image": "a.png", "question": "Head", "answer": {"shop": "A"}},
        {"image": "a.png", "question": "Lines", "answer": [{"n": 1}, {"n": 2}]},
        {"image": "b.png", "question": "Head", "answers": [{"day": 3}]},
        {"image": "b.png", "question": "Who?", "answer": "Me"},
    ]
    assert said(read(write_rows(tmp_path / "rows.jsonl", rows))) == [
        ("Head", '{"shop": "A", "day": null}'),
        ("Lines", '[{"n": 1}, {"n": 2}]'),
        ("Head", '{"shop": null, "day": 3}'),
        ("Who?", "Me"),
    ]


def test_validation_is_asked_for_the_fields_of_training_in_their_types(tmp_path):
    write_rows(tmp_path / "train.jsonl", [{"image": "a.png", "answer": {"a": "x", "b": "y"}}])
    write_rows(tmp_path / "validation.jsonl", [{"image": "b.png", "answer": {"c": "z", "b": 5}}])
    splits = catalog.of_files("set", tmp_path, Options())
    train_set, val_set = splits.get("train"), splits.get("validation")
    asked = [val_set.example(n) for n in range(len(val_set))]
    assert [(one.field, one.answers, one.schema) for one in asked] == [
        ("a", ("",), None),
        ("b", ("5",), None),
        ("c", ("z",), None),
    ]
    assert [train_set.example(n).field for n in range(len(train_set))] == ["a", "b"]


@pytest.mark.parametrize(
    ("page", "pages"), [(None, [1, 2, 3]), ("All", [1, 2, 3]), (2, [2]), ([3, 1], [3, 1])]
)
def test_a_record_is_about_all_pages_unless_it_names_some(tmp_path, page, pages):
    noise(0).save(tmp_path / "a.pdf", save_all=True, append_images=[noise(1), noise(2)])
    row = {"image": "a.pdf", "page": page, "answer": {"total": "1"}}
    (tmp_path / "rows.csv").write_text(f'image,page,total\na.pdf,"{page or ""}",1\n')
    for path in (write_rows(tmp_path / "rows.jsonl", [row]), tmp_path / "rows.csv"):
        (example,) = read(path)
        assert [image.page for image in example.images] == pages


def test_a_book_is_refused_before_any_page_is_drawn(tmp_path):
    noise(0).save(tmp_path / "a.pdf", save_all=True, append_images=[noise(1)] * 64)
    path = write_rows(tmp_path / "rows.jsonl", [{"image": "a.pdf", "answer": {"total": 1}}])
    (fault,) = sources.from_files([path], Options()).sources[0].bad_rows()
    assert "65 pages, over the limit of 64" in fault


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"answer": {"total": float("nan")}}, "NaN, which is no number"),
        ({"answer": {" ": 1}}, "a key without a name"),
        ({"answer": [{"n": 1}]}, "a list needs a question"),
        ({"answers": [{"n": 1}, {"n": 2}]}, "several records"),
        ({"answer": json.loads('{"a":' * 30 + "1" + "}" * 30)}, "nested more than 16"),
    ],
)
def test_a_bad_record_is_named_once_and_the_others_stay(tmp_path, row, cause):
    rows = [{"image": "a.png", "answer": {"total": 1}}, {"image": "b.png", **row}]
    examples = sources.from_files([write_rows(tmp_path / "rows.jsonl", rows)], Options())
    (fault,) = examples.sources[0].bad_rows()
    assert "row 2" in fault and cause in fault and len(examples) == 1


@pytest.mark.parametrize(
    ("answers", "options", "cause"),
    [
        ([{"Total": 1}, {"total": 2}], {}, "spell them alike"),
        ([{f"item {n}": 1} for n in range(600)], {}, "over 500 different keys"),
        ([{}], {}, "all the records are empty"),
        ([{"a": 1}], {"record_format": "json", "skip_empty_cells": True}, "can't leave out"),
    ],
)
def test_records_that_cannot_train_together_are_refused(tmp_path, answers, options, cause):
    rows = [{"image": "a.png", "answer": answer} for answer in answers]
    with pytest.raises(UserError, match=cause):
        read(write_rows(tmp_path / "rows.jsonl", rows), **options)


SINGLE = st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.text('a"\\é', min_size=1)
KEYS = st.sampled_from("abc")
VALUES = st.recursive(
    SINGLE, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=8
)


@given(st.lists(st.dictionaries(KEYS, VALUES), min_size=1, max_size=3))
def test_what_trains_reads_back_as_the_record_with_its_types(given_records):
    cleaned = [records.cleaned(AS_TYPED.decode(json.dumps(one))) for one in given_records]
    schema = {}
    for record in cleaned:
        schema = schemas.merged(schema, schemas.of(record))
    for original, record in zip(given_records, cleaned, strict=True):
        text = schemas.as_json(schemas.as_trained(record, schemas.with_every_field(schema)))
        back = schemas.completed(schemas.parse(text), schema)
        assert json.dumps(back) == json.dumps(schemas.completed(original, schema))
