"""Nothing in a row is dropped, moved or respelt in silence: it is honoured, or refused by name."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Parts, assert_equals_plain, train, write_rows

from vlm_ddp.dataset.example import IMAGE
from vlm_ddp.dataset.rows import formats
from vlm_ddp.dataset.rows.columns import Reading
from vlm_ddp.util.errors import BadRow


def chat(*texts, **more):
    messages = [
        {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)
    ]
    return {"messages": messages, "images": ["a.png"], **more}


def flagged(row, number, **flag):
    row["messages"][number] |= flag
    return row


def shown(row, **options):
    """Each example as a text, with its images' names in place and [brackets] around what trains."""
    texts = []
    for example in formats.parse(row, Reading(**options)):
        text = example.system and f"{example.system}: "
        for turn, (question, answer) in enumerate(example.turns):
            text += question + (f"({answer})" if turn in example.untrained else f"[{answer}]")
        for image in example.images:
            text = text.replace(IMAGE, f"<{image.path}>", 1)
        texts.append(text)
    return " | ".join(texts)


PICTURE, FLAT = {"type": "image"}, {"image": "a.png", "question": "Q?", "answer": "A"}
USER, ASSISTANT = {"role": "user", "content": "Q?"}, {"role": "assistant", "content": "A"}
RECORD = '{"item": "Thé", "total": 9.00, "lines": [{"n": 1}, null]}'


def words(text):
    return {"type": "text", "text": text}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"instruction": "Read.", "input": "Total", "output": "9", "images": ["a.png"]},
            "<a.png>Read.\nTotal[9]",
        ),
        ({"instruction": "Read.", "input": "", "output": "9"}, "Read.[9]"),
        (
            {"instruction": "", "input": "Is <image> red?", "output": "9", "image": "a.png"},
            "Is <a.png> red?[9]",
        ),
        (
            {"query": "B?", "response": "b", "history": [["A?", "a"]], "image": "a.png"},
            "<a.png>A?[a]B?[b]",
        ),
        (flagged(chat("<image>A?", "a", "B?", "b"), 1, loss=False), "<a.png>A?(a)B?[b]"),
        (flagged(chat("<image>A?", "a", "B?", "b"), 3, weight="0"), "<a.png>A?[a]"),
        (flagged(chat("<image>A?", "a"), 1, train=False), ""),
        (chat("<image>A?", "a", label=False), ""),
        (chat("<image>A?", "a", kto_tag=True), "<a.png>A?[a]"),
        ({"prompt": "Q?", "completion": "A", "label": False}, ""),
        ({"prompt": [USER, ASSISTANT, USER], "completion": [ASSISTANT]}, "Q?(A)Q?[A]"),
        ({"messages": [USER], "answer": "A"}, "Q?[A]"),
        (
            chat("Picture 1: <img>b.png</img>\nWho?", "x", images=None),
            "Picture 1: <b.png>\nWho?[x]",
        ),
        (chat("<image>As HTML?", "<img>b.png</img>"), "<a.png>As HTML?[<img>b.png</img>]"),
        (chat("<image> or <image>", "x", images=["a.png", "b.png"]), "<a.png> or <b.png>[x]"),
        (chat("Is RED like <image> at all?", "x"), "Is RED like <a.png> at all?[x]"),
        (chat("Who?<image>", "x"), "Who?<a.png>[x]"),
        (chat([words("Is "), PICTURE, words(" red"), words("?")], "x"), "Is <a.png> red?[x]"),
        (
            {"images": ["a.png", "b.png"], "question": "<image> or <image>?", "answer": "x"},
            "<a.png> or <b.png>?[x]",
        ),
        (
            {"messages": [USER, USER | {"content": [PICTURE]}, ASSISTANT], "image": "a.png"},
            "Q?<a.png>[A]",
        ),
        ({"messages": [USER | {"role": "developer"}, USER, USER, ASSISTANT]}, "Q?: Q?\nQ?[A]"),
        ({"image": "a.png", "prefix": "<OD>", "suffix": "x<loc_1>"}, "<a.png><OD>[x<loc_1>]"),
        ({"imgname": "a.png", "query": "Which?", "label": "[N, S]"}, "<a.png>Which?[[N, S]]"),
        ({"image": "a.png", "question": "True?", "label": False}, "<a.png>True?[false]"),
        (
            {
                "file_name": "a.png",
                "ground_truth": f'{{"gt_parse": {RECORD}, "meta": {{"id": 1}}}}',
            },
            f"<a.png>Extract the fields of this document as JSON.[{RECORD}]",
        ),
        (
            {
                "image": "a.png",
                "ground_truth": json.dumps(
                    {"gt_parses": [{"question": q, "answer": "A"} for q in "PQP"]}
                ),
            },
            "<a.png>P[A] | <a.png>Q[A]",
        ),
    ],
)
def test_what_a_format_says_is_honoured(row, expected):
    assert shown(row) == expected


@pytest.mark.parametrize(
    ("row", "named"),
    [
        (
            chat("<image>Where is <ref-object>?", "<bbox>", objects={"bbox": [[1, 2, 3, 4]]}),
            "'objects'",
        ),
        (chat("<image>A?", "a", tools='[{"name": "f"}]'), "'tools'"),
        (chat("<image>A?", "a", audios=["a.wav"]), "'audios'"),
        (chat("<image>A?", "a", rejected_response="b"), "'rejected_response'"),
        (chat("<image>A?", "a", label="0"), "'label' is 0"),
        (chat("<image>A?", "a", images=None, img=["a.png"]), "image=img"),
        (flagged(chat("<image>A?", "a"), 1, loss_scale="2.0"), "'loss_scale'"),
        (flagged(chat("<image>A?", "a"), 1, weight="0.5"), "weight 0.5"),
        (flagged(chat("<image>A?", "a"), 1, reasoning_content="so"), "'reasoning_content'"),
        (flagged(chat("<image>A?", "a"), 1, tool_calls=[{"id": "1"}]), "'tool_calls'"),
        (flagged(chat("<image>A?", "a"), 0, loss=True), "only answers can train"),
        (chat(None, "a"), "turn of the user is empty"),
        (chat([PICTURE, words(None)], "a"), "has no text"),
        (chat([PICTURE | {"max_pixels": "99"}], "a"), "'max_pixels'"),
        (chat([PICTURE | {"image": "b.png"}], "a"), "other images"),
        (
            chat(
                [PICTURE | {"index": "1"}, PICTURE | {"index": "0"}], "a", images=["a.png", "b.png"]
            ),
            "index 1",
        ),
        (FLAT | {"choices": ["x", "y"]}, "'choices'"),
        (FLAT | {"A": "x", "B": "y"}, "'A'"),
        (FLAT | {"hint": "Look up."}, "'hint'"),
        (FLAT | {"image_2": "b.png"}, "'image_2'"),
        (FLAT | {"question": "What is in <image 1>?"}, "<image 1>"),
        (FLAT | {"prompt": "Other?"}, "'question' and 'prompt'"),
        (FLAT | {"response": "B"}, "'answer' and 'response'"),
        (FLAT | {"images": ["b.png"]}, "'image' and 'images'"),
        (FLAT | {"answer": f"a{IMAGE}b"}, "U\\+FFFC"),
        ({"question": "<image>Q?", "answer": "A"}, "has no image"),
        ({"image": "a.png", "text": "Is it red?", "label": "yes"}, "may not be a caption"),
        ({"image": "a.png", "text": "Is it red?", "question_id": "1"}, "may not be a caption"),
        ({"image": "a.png", "texts": []}, "'texts'"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(row, named):
    with pytest.raises(BadRow, match=named):
        shown(row)


@pytest.mark.parametrize("name", ["ID", "System", "Pages", "Text", "Output"])
def test_a_field_whose_name_could_be_a_role_is_refused_until_the_user_says_which(name):
    row = {"file": "a.png", "Total": "9", name: "1"}
    with pytest.raises(BadRow, match="--fields"):
        shown(row, sheet=True)
    assert shown(row, sheet=True, fields=(name,)) == f"<a.png>What is the {name.lower()}?[1]"
    assert shown(row, sheet=True, ignored=(name.upper(),)) == "<a.png>What is the total?[9]"


def test_names_that_have_a_role_only_beside_a_partner_are_fields_like_their_neighbours():
    row = {
        "file": "a.png",
        "Prefix": "Dr",
        "Name": "Oak",
        "Suffix": "Jr",
        "Label": "x",
        "Weight": "3",
    }
    assert shown(row, sheet=True).count("What is the") == 5


@given(st.lists(st.sampled_from(["<image>", "word", " ", "\n", "?"]), min_size=1, max_size=8))
def test_images_keep_their_places_among_the_words(pieces):
    text = "".join(["Look ", *pieces, "<image>."])
    row = chat(text, "x", images=["image"] * text.count("<image>"))
    assert shown(row) == text + "[x]"


def test_every_unread_key_is_listed_once_at_the_start(tiny, docs, tmp_path, capsys):
    row = flagged(
        chat("<image>A?", "a", images=[str(docs / "images/0.png")], vendor="v", empty=None),
        1,
        name="n",
    )
    train(
        tiny("smolvlm"),
        write_rows(tmp_path / "r.jsonl", [row] * 3),
        tmp_path / "run",
        "--no-validation",
    )
    assert capsys.readouterr().out.count("Not used: the columns name (in a message), vendor.") == 1


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_vl"])
def test_loss_flags_and_placed_images_give_the_plain_loss_and_gradients(
    tiny, docs, tmp_path, family
):
    images = [str(docs / f"images/{n}.png") for n in range(2)]
    rows = [
        flagged(
            chat("<image>Who?", "x", "Look again.", "Amber Works", images=images[:1]), 1, loss=False
        ),
        chat("<image> is it. And this? <image>", "x", images=images),
        chat("Who sent it?<image>", "x", images=images[:1]),
    ]
    assert_equals_plain(Parts(tiny(family), write_rows(tmp_path / "r.jsonl", rows)))
