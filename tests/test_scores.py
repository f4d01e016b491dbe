"""Field F1, boxes, character errors, intervals and confidence, on answers with known scores."""

import json
import math

import numpy as np
import pytest
from scipy import stats

from vlm_ddp.dataset import Example
from vlm_ddp.scoring import boxes, confidence, judging, report, totals


def judged(prediction, answer, document=0, field="", question="Q", schema=None, cut_off=False):
    texts = [one if isinstance(one, str) else json.dumps(one) for one in (prediction, answer)]
    line = {"prediction": texts[0], "document": document, "cut_off": cut_off}
    example = Example((), ((question, texts[1]),), (texts[1],), field=field, schema=schema)
    judging.judge(line, example)
    return line


RECEIPT = {"shop": "Amber Works", "date": "12/03/2018", "total": 9.0, "tax": None}


@pytest.mark.parametrize(
    ("prediction", "f1", "mistakes"),
    [
        (dict(reversed(RECEIPT.items())) | {"shop": "AMBER  works", "total": 9}, 1, (0, 0, 0)),
        (RECEIPT | {"date": "12/08/2018", "total": 8.0}, 1 / 3, (2, 0, 0)),
        (RECEIPT | {"tax": 0}, 6 / 7, (0, 1, 0)),
        (RECEIPT | {"shop": None}, 4 / 5, (0, 0, 1)),
        (RECEIPT | {"total": "9.0"}, 2 / 3, (1, 0, 0)),
        (RECEIPT | {"total": {"net": 9.0}}, 2 / 3, (0, 1, 1)),
        (json.dumps(RECEIPT)[:-1], 0, (0, 0, 3)),
    ],
)
def test_a_value_counts_only_if_it_is_exactly_right(prediction, f1, mistakes):
    lines = [judged(prediction, RECEIPT)]
    scores = totals.metrics(lines)
    assert next(iter(scores)) == "field_f1" and scores["field_f1"] == pytest.approx(f1)
    assert scores["documents_right"] == (f1 == 1)
    assert tuple(totals.mistakes(lines).values()) == mistakes


def test_line_items_are_paired_by_likeness_and_a_price_counts_only_beside_its_item():
    tea, jam, oil = ({"name": name, "price": n} for n, name in enumerate(["tea", "jam", "oil"]))
    table = totals.by_field([judged({"items": [oil, jam]}, {"items": [tea, jam, oil]})])
    assert [table["items.price"][key] for key in ("right", "wrong", "missed")] == [2, 0, 1]
    swapped = [tea | {"price": 1}, jam | {"price": 0}]
    assert judged({"items": swapped}, {"items": [tea, jam]})["field_f1"] == 0.5


def test_fields_asked_one_by_one_add_up_by_document():
    lines = [
        judged("A", "A", 0, "shop"),
        judged("", "", 0, "due"),
        judged("B", "B", 1, "shop"),
        judged("May", "", 1, "due"),
    ]
    scores = totals.metrics(lines)
    assert [scores[f"field_{name}"] for name in ("precision", "recall", "f1")] == [2 / 3, 1, 0.8]
    assert scores["documents_right"] == 0.5
    assert totals.metrics(lines[1:2])["field_f1"] == 1


@pytest.mark.parametrize(
    "spelling",
    [
        "{label}<loc_{0}><loc_{1}><loc_{2}><loc_{3}>",
        "<loc{1:04}><loc{0:04}><loc{3:04}><loc{2:04}> {label} ; ",
        "<|object_ref_start|>{label}<|object_ref_end|><|box_start|>({0},{1}),({2},{3})<|box_end|>",
        "<ref>{label}</ref><box>[[{0}, {1}, {2}, {3}]]</box>",
        "<{label}><loc_{0}><loc_{1}><loc_{2}><loc_{3}>Some words</{label}>",
        '{{"bbox_2d": [{0}, {1}, {2}, {3}], "label": "{label}"}}',
    ],
)
def test_boxes_match_by_label_at_an_iou_of_a_half(spelling):
    def text(*found):
        parts = [spelling.format(*corners, label=label) for label, corners in found]
        return f"[{', '.join(parts)}]" if "bbox" in spelling else "".join(parts)

    expected = text(("cat", (0, 0, 100, 100)), ("dog", (200, 0, 300, 100)))
    half, less = (0, 0, 50, 100), (200, 0, 249, 100)
    line = judged(text(("cat", half), ("cat", half), ("dog", less), ("cat", less)), expected)
    assert line["boxes"] == {"right": 1, "predicted": 4, "expected": 2}
    assert next(iter(totals.metrics([line]).items())) == ("box_f1", 1 / 3)
    assert [box.label.split()[0] for box in boxes.find(expected)] == ["cat", "dog"]


def locations(*numbers):
    return "".join(f"<loc_{number}>" for number in numbers)


TITLE = f"<title>{locations(10, 20, 90, 40)}%s</title>"
QUAD = (10, 20, 90, 20, 90, 40, 10, 40)


@pytest.mark.parametrize(
    ("prediction", "answer", "question", "right"),
    [
        ({"table": [[9.5, 2], [4, 1]]}, {"table": [[2, 9.5], [1, 4]]}, "Q", False),
        ({"table": [[1, 4], [2, 9.5]]}, {"table": [[2, 9.5], [1, 4]]}, "Q", True),
        ({"mailbox": [1, 2, 30, 41]}, {"mailbox": [1, 2, 30, 40]}, "Q", False),
        (TITLE % "Other words", TITLE % "Invoice", "Q", False),
        (TITLE % "invoice", TITLE % "Invoice", "Q", True),
        ("[10, 20, 33, 45]", "[10, 20, 30, 40]", "What are the prices?", False),
        ("[10, 20, 31, 41]", "[10, 20, 30, 40]", "Give the bounding box of the stamp.", True),
        ("It is at [1, 2, 30, 40] and red", "It is at [1, 2, 30, 40] and blue", "Where?", False),
        ("TOTAL" + locations(*(n + 1 for n in QUAD)), "TOTAL" + locations(*QUAD), "Q", True),
        ("TOTAL" + locations(*(n + 40 for n in QUAD)), "TOTAL" + locations(*QUAD), "Q", False),
        (
            "car" + locations(0, 0, 9, 9, 20, 20, 29, 29),
            "car" + locations(0, 0, 29, 29),
            "Q",
            False,
        ),
        ("Mu\u0308ller", "M\u00fcller", "Q", True),
    ],
)
def test_a_score_calls_no_wrong_answer_right_and_no_right_one_wrong(
    prediction, answer, question, right
):
    line = judged(prediction, answer, question=question)
    assert line["correct"] == right
    if line["suited_metric"] != "anls" and "blue" not in answer:
        assert (totals.metrics([line])[line["suited_metric"]] == 1) == right


@pytest.mark.parametrize("text", ["asdf", "[1, ", "NaN"])
@pytest.mark.parametrize(("field", "answer"), [("n", ""), ("", '{"n": null}')])
def test_what_does_not_parse_is_wrong_also_where_the_label_is_empty(text, field, answer):
    example = Example((), (("Q", answer),), (answer,), field=field, schema={"type": ["integer"]})
    assert judging.field_f1(text, example) == 0
    assert judging.field_f1(answer, example) == 1


def test_a_value_that_was_cut_off_is_not_rightly_absent():
    line = judged("", "", field="n", schema={"type": ["array"]}, cut_off=True)
    assert line["counts"] == {"n": {"invented": 1}}
    assert not line["correct"] and line["anls"] == line["exact_match"] == 0


def test_long_text_gets_a_character_error_rate_but_a_caption_does_not():
    page = "word " * 39 + "words"
    lines = [judged(page.replace("words", "Words"), page), judged("", page[:99] + "s", 1)]
    assert next(iter(totals.metrics(lines).items())) == ("cer", 101 / 300)
    assert totals.suited_metric([judged("", page, question="Describe this image.")]) == "anls"


def test_the_interval_is_resampled_by_document():
    right = np.arange(30) < 21
    lines = [judged("a", "a" if ok else "b", n, f) for n, ok in enumerate(right) for f in "wxyz"]
    expected = stats.binom.ppf([0.025, 0.975], 30, 0.7) / 30  # of 30 draws, not of 120
    assert totals.intervals(lines)["field_f1"] == pytest.approx(expected, abs=0.035)
    assert totals.intervals(lines[:4]) == {}


def overconfident(count, seed):
    """Answers whose field "hard" is right less often than "easy" at the same probability."""
    rng = np.random.default_rng(seed)
    lines = []
    for n, sureness in enumerate(rng.normal(3, 2.5, count)):
        chance = confidence.sigmoid(0.7 * sureness - 2 * (n % 2))
        line = {"field": ("easy", "hard")[n % 2], "logprob": -math.exp(-sureness)}
        lines.append(line | {"cut_off": False, "correct": bool(rng.random() < chance)})
    return lines


def test_calibration_holds_on_other_answers_and_so_does_its_threshold():
    validation, test = overconfident(3000, 0), overconfident(3000, 1)
    confidence.assign(test, None)
    assert confidence.calibration_error(test) > 0.1
    confidence.assign(validation + test, confidence.fit(validation))
    assert confidence.calibration_error(test) < 0.03
    threshold = confidence.thresholds(validation)["0.95"]["threshold"]
    accepted = [line["correct"] for line in test if line["confidence"] >= threshold]
    assert len(accepted) > 300 and np.mean(accepted) > 0.945


@pytest.mark.parametrize(("count", "supported"), [(30, 0), (60, 1), (300, 2)])
def test_few_right_answers_support_no_threshold_and_no_certainty(count, supported):
    lines = [line | {"correct": True} for line in overconfident(count, 0)]
    confidence.assign(lines, confidence.fit(lines))
    assert sum(map(bool, confidence.thresholds(lines).values())) == supported
    assert all(0 < line["confidence"] < 1 for line in lines)


def test_the_report_marks_only_the_characters_that_differ():
    expected, answer = report.differences("Total 12.50", "TOTAL 17.5")
    assert [text for text, differs in expected if differs] == ["2", "0"]
    assert [text for text, differs in answer if differs and text] == ["7"]
    assert "".join(text for text, _ in answer) == "TOTAL 17.5"
