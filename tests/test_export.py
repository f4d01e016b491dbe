"""What we save loads anywhere."""

import json
import shutil
import subprocess
import sys

import fake_hub
import pytest
import torch
from peft import PeftModel
from PIL import Image
from support import (
    FAMILIES,
    MAIN_FAMILIES,
    NO_DROPOUT,
    argv,
    metrics,
    plain_inputs,
    read_rows,
    run,
    script,
    train,
    write_rows,
)
from transformers import AutoModelForImageTextToText, AutoProcessor

import data
import evaluate
from vlm_ddp import export
from vlm_ddp.dataset import sources


def plain_validation(net, folder, docs):
    """(logits of one example, mean loss of all) with nothing but the libraries."""
    examples, processor = (
        data.open_dataset(str(docs), sources.Options()).get("validation"),
        AutoProcessor.from_pretrained(folder),
    )
    inputs = [plain_inputs(processor, examples.example(n)) for n in range(len(examples))]
    with torch.no_grad():
        outputs = [net.eval()(**one) for one in inputs]
    counts = [(one["labels"] != -100).sum() for one in inputs]
    return outputs[0].logits, (
        sum(output.loss * n for output, n in zip(outputs, counts, strict=True)) / sum(counts)
    ).item()


@pytest.mark.parametrize(
    ("family", "more"),
    [
        *((family, ()) for family in FAMILIES),
        ("florence2", ("--lora-targets", "language", "lm_head")),
        ("qwen2_vl", ("--lora-targets", "lm_head")),
        ("qwen2_vl", ("--dora",)),
        ("qwen2_vl", ("--unfreeze", "projector", "embed_tokens")),
        ("smolvlm", ("--unfreeze", "projector", "--image-size", 32)),
    ],
    ids=str,
)
def test_an_adapter_loads_in_peft_and_merges_to_the_same_logits_also_on_a_tied_head(
    tiny, docs, tmp_path, family, more
):
    folder = train(
        tiny(family), docs, tmp_path / "run", "--use-lora", "--epochs", 1, "--lr", 0.01, *more
    )
    adapted = PeftModel.from_pretrained(
        AutoModelForImageTextToText.from_pretrained(tiny(family)), folder / "epoch_1"
    )
    logits, loss = plain_validation(adapted, folder / "epoch_1", docs)
    assert loss == pytest.approx(metrics(folder)[-1]["docs_val_loss"], abs=1e-5)
    assert abs(loss - metrics(folder)[0]["docs_val_loss"]) > 0.01
    run([str(folder), "--output", str(merged := tmp_path / "merged")], main=export.main)
    net, report = AutoModelForImageTextToText.from_pretrained(merged, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    torch.testing.assert_close(plain_validation(net, merged, docs)[0], logits, atol=1e-4, rtol=1e-4)
    assert "trained with vlm-ddp for 4 steps" in (merged / "README.md").read_text()
    assert len({file.stat().st_mode for file in merged.rglob("*") if file.is_file()}) == 1
    run([str(folder), "--output", str(merged)], main=export.main, status=2)


@pytest.mark.parametrize("family", ["florence2", "qwen2_vl"])
def test_a_sharded_run_saves_an_ordinary_folder(tiny, docs, tmp_path, family):
    folder = train(
        tiny(family), docs, tmp_path / "run", "--epochs", 1, "--parallel", "fsdp", ranks=2
    )
    loss = plain_validation(
        AutoModelForImageTextToText.from_pretrained(folder / "epoch_1"), folder / "epoch_1", docs
    )[1]
    assert loss == pytest.approx(metrics(folder)[-1]["docs_val_loss"], abs=1e-5)


def test_a_saved_florence_answers_as_in_validation_whatever_decoding_its_base_asked_for(
    tiny, docs, tmp_path
):
    base = shutil.copytree(tiny("florence2"), tmp_path / "base")
    beams = {
        "num_beams": 3,
        "no_repeat_ngram_size": 1,
        "decoder_start_token_id": 2,
        "eos_token_id": 2,
        "pad_token_id": 1,
    }
    (base / "generation_config.json").write_text(json.dumps(beams))
    folder = train(base, docs, tmp_path / "run", "--lr", 0.003)
    net, processor = (
        kind.from_pretrained(folder / "epoch_2")
        for kind in (AutoModelForImageTextToText, AutoProcessor)
    )
    examples = data.open_dataset(str(docs), sources.Options()).get("validation")
    for line in read_rows(folder / "predictions/docs.latest.jsonl"):
        inputs = plain_inputs(processor, examples.example(line["index"]), answered=False)
        ids = net.generate(**inputs, max_new_tokens=5)[0]  # the forced <s>, and four
        assert processor.decode(ids[ids > 2]).strip() == line["prediction"]  # without <s>, </s>


STRANGER = """
import json, sys
from peft import PeftConfig, PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText as Model, AutoProcessor

for name in sys.argv[2:]:
    processor = AutoProcessor.from_pretrained(name)
    if "lora" in name.split("/")[-2]:
        base = PeftConfig.from_pretrained(name).base_model_name_or_path
        model = PeftModel.from_pretrained(Model.from_pretrained(base), name)
    else:
        model = Model.from_pretrained(name)
    for row in map(json.loads, open(sys.argv[1] + "/validation.jsonl")):
        content = [{"type": "image"}, {"type": "text", "text": row["question"]}]
        turn = [{"role": "user", "content": content}]
        text = processor.apply_chat_template(turn, add_generation_prompt=True)
        image = Image.open(sys.argv[1] + "/" + row["image"])
        inputs = processor(text=text, images=[image], return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=4, do_sample=False)
        ids = ids[0, inputs["input_ids"].shape[1]:]
        print(json.dumps(processor.decode(ids, skip_special_tokens=True).strip()))
"""


def test_a_fresh_process_with_only_the_libraries_gives_the_same_answers(tiny, docs, tmp_path):
    folders = [
        train(tiny("smolvlm"), docs, tmp_path / name, "--image-size", 32, *more)
        for name, more in (("full", ()), ("lora", ("--use-lora",)))
    ]
    command = [
        sys.executable,
        "-I",
        "-c",
        STRANGER,
        docs,
        *(folder / "epoch_2" for folder in folders),
    ]
    output = subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, cwd=tmp_path
    ).stdout
    ours = [
        row["prediction"]
        for folder in folders
        for row in read_rows(folder / "predictions/docs.latest.jsonl")
    ]
    assert list(map(json.loads, output.splitlines())) == ours


def test_pushing_is_private_checked_first_and_leaves_the_training_state_at_home(
    tiny, docs, tmp_path
):
    def push(repo, **environment):
        words = argv(
            tiny("smolvlm"),
            docs,
            tmp_path / repo,
            "--use-lora",
            "--epochs",
            1,
            "--push-to-hub",
            repo,
        )
        return script("train_ddp.py", *words, env=hub.environment | environment)

    with fake_hub.serving(tmp_path) as hub:
        hub.private["open"] = False
        processes = {
            "can't write": push("denied", HF_TOKEN="hf_wrong"),
            "is public": push("open"),
            "Uploaded": push("model"),
        }
        for expected, process in processes.items():
            assert expected in (output := process.communicate()[0]), output
    assert [process.returncode for process in processes.values()] == [2, 2, 0]
    assert not (tmp_path / "denied").exists() and not (tmp_path / "open").exists()
    assert hub.private["model"] is True
    assert (
        hub.uploaded["adapter_model.safetensors"]
        == (tmp_path / "model/epoch_1/adapter_model.safetensors").read_bytes()
    )
    assert "README.md" in hub.uploaded and not any(
        name.startswith(("optimizer", "training")) for name in hub.uploaded
    )
    assert not any(
        fake_hub.TOKEN.encode() in file.read_bytes()
        for file in (tmp_path / "model").rglob("*")
        if file.is_file()
    )


@pytest.mark.parametrize("mode", [(), ("--use-lora",)], ids=["full", "lora"])
@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_the_code_on_a_model_card_gives_the_answer_of_evaluate(
    tiny, docs, tmp_path, capsys, family, mode
):
    rows = [
        {
            "image": str(docs / f"images/{n}.png"),
            "question": "Who `sent` it?",
            "answer": answer,
            "system": "Be brief.",
        }
        for n, answer in enumerate(["Amber Works", "9.00"])
    ]
    dataset = write_rows(tmp_path / "rows.jsonl", rows * 2)
    more = (
        "--image-fit",
        "pad",
        "--prompt-template",
        'Say "briefly": {question}',
        "--epochs",
        30,
        "--lr",
        1e-2,
        "--no-validation",
        *mode,
    )
    checkpoint = train(tiny(family), dataset, tmp_path / "run", *more, *NO_DROPOUT) / "epoch_30"
    code = (checkpoint / "README.md").read_text().partition("```python")[2].partition("```")[0]
    capsys.readouterr()
    exec(code, names := {"NAME": checkpoint, "IMAGE": Image.open(image := docs / "images/1.png")})
    assert (
        names["image"].size == (90, 90)
        and "Who `sent` it?" in names["text"]
        and "Be brief." in names["text"]
    )
    plain = capsys.readouterr().out
    words = ["--model", checkpoint, "--image", image, "--precision", "fp32"]
    run(list(map(str, words)), main=evaluate.main)
    assert capsys.readouterr().out == plain != "\n"
