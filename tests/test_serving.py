"""A served export gives the answers of evaluate.py."""

import base64
import io
import json
import shutil
import sys
from pathlib import Path

import openai
import pytest
import trl
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from servers import (
    as_on_the_hub,
    blocks,
    card_client,
    coloured,
    evaluated,
    exported,
    memorized,
    plain_request,
    serving,
)
from support import (
    ALL_FAMILIES,
    NO_DROPOUT,
    assert_same_weights,
    noise,
    read_rows,
    train,
    write_rows,
)
from transformers import AutoProcessor, AutoTokenizer, GenerationConfig
from transformers.utils.chat_template_utils import render_jinja_template

import vlm_ddp
from vlm_ddp.inputs import chat_defaults
from vlm_ddp.nets.loading import model_files, pretrained

WORDING = ("--prompt-template", 'Say "briefly": {question}\nNo more.')
IMAGE = {"type": "image"}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """One `transformers serve`, which loads the folder that a request names."""
    command = [Path(sys.executable).with_name("transformers"), "serve", "--device", "cpu"]
    command += ["--model-timeout", 10]  # each model has a process of its own, of 0.8 GB
    with serving(command, tmp_path_factory.mktemp("server") / "log") as address:
        yield address


def answer(url, model, messages, max_tokens=4):
    client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0)
    reply = client.chat.completions.create(
        model=str(model), messages=messages, max_tokens=max_tokens
    )
    return reply.choices[0].message.content.strip()


def test_a_plain_request_gets_the_image_size_and_the_wording_of_training(tiny, url, tmp_path):
    sheet = coloured(tmp_path)
    more = ("--use-lora", "--epochs", 4, "--lr", 0.01, "--no-validation", "--image-size", 32)
    run = train(tiny("smolvlm"), sheet, tmp_path / "run", *WORDING, *more)
    merged = exported(run, tmp_path / "merged")
    expected = evaluated(run, sheet, tmp_path / "results")
    asked = [plain_request(Path(row["image"]), row["question"]) for row in read_rows(sheet)]
    assert [answer(url, merged, messages) for messages in asked] == expected
    assert len(set(expected)) > 2
    # We don't word the prompt a second time, and an export of an export doesn't either.
    assert evaluated(merged, sheet, tmp_path / "of_export") == expected
    again = exported(merged, tmp_path / "again")
    for name in ("chat_template.jinja", "generation_config.json", "vlm_ddp.json"):
        assert (again / name).read_text() == (merged / name).read_text()


@pytest.mark.parametrize(
    "family",
    [
        family if family == "florence2" else pytest.param(family, marks=pytest.mark.slow)
        for family in ALL_FAMILIES
    ],
)
def test_the_cards_client_does_what_a_server_cannot_and_the_export_says_so(
    tiny, url, tmp_path, capsys, family
):
    rows = read_rows(sheet := coloured(tmp_path))
    run = memorized(tiny(family), rows, tmp_path, *WORDING, "--image-fit", "pad")
    capsys.readouterr()
    merged = exported(run, tmp_path / "merged")
    printed = capsys.readouterr().out
    assert "--image-fit pad" in printed and "--image-fit pad" in (merged / "README.md").read_text()

    ask = card_client(merged, url, rows[0]["image"])["ask"]
    wording = "{question}"
    if family in ("florence2", "paligemma"):
        assert "no chat template" in printed
        with pytest.raises(openai.APIStatusError):  # and not an empty answer
            answer(url, merged, plain_request(Path(rows[0]["image"]), "Who?"))
        wording = "Be brief.\n" + WORDING[1]
    served = [ask([Image.open(row["image"])], wording.format(**row)) for row in rows]
    assert served == evaluated(run, sheet, tmp_path / "results")
    assert len(set(served)) > 1


@pytest.mark.parametrize("form", ["questions", pytest.param("json", marks=pytest.mark.slow)])
def test_the_cards_client_extracts_the_records_that_the_checkpoint_does(
    tiny, docs, url, tmp_path, form
):
    labels = [
        {"Who's `it`": "Amber Works", "total": 9.5, "items": [{"n": 2}]},
        {"Who's `it`": None, "total": 1.25, "items": []},
    ]
    pages = [docs / f"images/{n}.png" for n in range(2)]
    rows = [{"image": str(page), "answer": one} for page, one in zip(pages, labels, strict=True)]
    write_rows(tmp_path / "records/train.jsonl", rows * 400)
    write_rows(
        tmp_path / "records/validation.jsonl", [rows[0] | {"image": str(docs / "images/2.png")}]
    )
    more = ("--record-format", form, "--max-new-tokens", 80, "--image-size", 32)
    more += ("--epochs", 1, "--max-steps", 100, "--batch-size", 8, "--lr", 0.01, *NO_DROPOUT)
    train(tiny("smolvlm"), tmp_path / "records", tmp_path / "run", *more)
    merged = exported(tmp_path / "run", tmp_path / "merged")

    remembered = model_files.locate(str(tmp_path / "run")).info.to_json()
    assert {"schemas", "record_format"} <= remembered.keys()
    assert remembered.items() <= model_files.locate(str(merged)).info.to_json().items()
    extract = card_client(merged, url, pages[0])["extract"]
    assert [extract([Image.open(page)]) for page in pages] == labels
    assert [record.values for record in vlm_ddp.load(merged).extract(pages)] == labels
    if form == "json":  # its one question need not be sent
        assert json.loads(answer(url, merged, plain_request(pages[0]), 80)) == labels[0]


def test_an_export_stops_where_we_do_and_keeps_the_models_markup(tiny, tmp_path):
    base = shutil.copytree(tiny("qwen2_vl"), tmp_path / "base")
    processor = AutoProcessor.from_pretrained(base)
    processor.tokenizer.add_special_tokens({"extra_special_tokens": ["<mask>", "<unk>"]})
    processor.tokenizer.mask_token = (
        None  # now it is a special token without a role, as <doctag> is
    )
    processor.save_pretrained(base)
    GenerationConfig(do_sample=True, temperature=0.7, eos_token_id=2).save_pretrained(base)

    merged = exported(base, tmp_path / "merged")
    encoder = pretrained.load_encoder(model_files.locate(str(base)))
    ids = encoder.tokenizer("9.00<mask> , x<|im_end|>")["input_ids"]
    assert encoder.tokenizer.decode(ids, skip_special_tokens=True) == "9.00 , x"
    served = AutoTokenizer.from_pretrained(merged)
    assert served("9.00<mask> , x<|im_end|>")["input_ids"] == ids
    assert served.decode(ids, skip_special_tokens=True) == encoder.decode(ids) == "9.00<mask> , x"
    assert pretrained.load_encoder(model_files.locate(str(merged))).control == encoder.control

    decoding = json.loads((merged / "generation_config.json").read_text())
    assert decoding["eos_token_id"] == [ids[-1]]
    assert decoding["temperature"] == 0 and not decoding["do_sample"]


def test_an_export_keeps_the_published_layout_of_qwens_experts(tiny, tmp_path):
    base = as_on_the_hub(tiny("qwen3_vl_moe"), tmp_path / "base")
    assert_same_weights(exported(base, tmp_path / "merged"), base)


def text(words):
    return {"type": "text", "text": words}


def turn(role, *parts):
    return {"role": role, "content": list(parts)}


def rendered(template, *messages, **options):
    options |= {"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>"}
    return render_jinja_template([list(messages)], chat_template=template, **options)[0][0]


def real_template(name):
    return (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()


@pytest.mark.parametrize(
    "name", ["smolvlm", "idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5_think", "gemma3", "gemma4"]
)
def test_a_real_chat_template_words_each_kind_of_request_as_in_training(name):
    own = real_template(name)
    served = chat_defaults.added(own, "Say: {question} Now.", "Be brief.", "Who?")

    def assert_becomes(request, *messages):
        assert rendered(served, *request) == rendered(own, *messages, enable_thinking=False)

    system, worded = turn("system", text("Be brief.")), turn("user", IMAGE, text("Say: Who? Now."))
    assert_becomes([turn("user", IMAGE, text("Who?"))], system, worded)
    assert_becomes([turn("user", IMAGE)], system, worded)
    assert_becomes([worded], system, worded)
    other = turn("system", text("Be long."))
    assert_becomes([other, turn("user", IMAGE, text("Who?"))], other, worded)
    reply = turn("assistant", text("Amber"))
    later = [worded, reply, {"role": "user", "content": "When?"}]
    assert_becomes(later, system, worded, reply, turn("user", text("Say: When? Now.")))
    between = turn("user", text("Say: Is"), IMAGE, text("like"), IMAGE, text(" Now."))
    assert_becomes([turn("user", text("Is"), IMAGE, text("like"), IMAGE)], system, between)
    marks = "<__media_x__>" * 2  # of llama.cpp
    from_llama = {"role": "user", "content": marks + "Who?"}
    assert_becomes([from_llama], system, turn("user", text(marks + "Say: Who? Now.")))


WORDS = st.lists(st.sampled_from(["{{ 1 }}", "%}", "#}", chat_defaults.END]) | st.text()).map(
    "".join
)


@settings(max_examples=20)
@given(WORDS, WORDS)
def test_users_text_stays_text_in_a_chat_template_and_comes_off_again(system, before):
    own = "\n{% for m in messages %}[{{ m.content[-1].text }}]{% endfor %}"
    served = chat_defaults.added(own, f"<{before}{{question}}", "S" + system, "")
    assert rendered(served, turn("user", text("?"))) == f"\n[S{system}][<{before}?]"
    assert chat_defaults.removed(served) == own


def test_the_client_for_llama_cpp_sends_the_pixels_of_the_processors_tiles(tiny, docs, tmp_path):
    run = train(tiny("smolvlm"), docs, tmp_path / "run", "--max-steps", 1, "--image-size", 64)
    merged = exported(run, tmp_path / "merged")
    processor = AutoProcessor.from_pretrained(merged).image_processor
    client = {"URL": "unused"}
    exec(blocks(merged, "python")[0].partition("def ask(")[0], client)
    client["LLAMA_CPP"] = True

    def tiles(image):
        """Without the last, which shows the whole image."""
        pixels = processor(image, do_rescale=False, do_normalize=False, return_tensors="pt")
        return pixels["pixel_values"][0, :-1].float()

    @given(st.integers(20, 200), st.integers(20, 200))
    def check(width, height):
        image = noise(0, (width, height))
        url = client["as_part"](image)["image_url"]["url"]
        sent = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
        assert (tiles(sent) - tiles(image)).abs().mean() < 2  # of 255: the libraries round apart

    check()
