"""vLLM's loaders, and llama.cpp's converter and server. docs/serving.md says how to run these."""

import json
import os
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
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
from support import CHAT_FAMILIES, CORPUS, plain_inputs, read_rows, train
from transformers import AutoModelForImageTextToText, AutoProcessor

import data
from vlm_ddp.dataset.example import IMAGE, Example
from vlm_ddp.dataset.media.images import Picture
from vlm_ddp.nets import random_models
from vlm_ddp.scoring import fields, judging

pytestmark = pytest.mark.slow
WORDING = ("--prompt-template", "Say: {question}")
# vLLM can't build our tiny models of the other two families.
FAMILIES = [family for family in CHAT_FAMILIES if family not in ("lfm2_vl", "glm_ocr")]
CASES = {family: (family, "--use-lora") for family in FAMILIES} | {
    "small images": ("smolvlm", "--use-lora", "--image-size", 32, "--lora-rank", 20),
    "few pixels": ("qwen3_vl", "--use-lora", "--max-pixels", 2048),
    "tower": ("smolvlm", "--use-lora", "--lora-targets", "language", "vision", "projector"),
    "tied head": ("qwen2_vl", "--use-lora", "--unfreeze", "embed_tokens"),
    "untied head": ("qwen2_vl", "--use-lora", "--lora-targets", "lm_head"),
    "dora": ("smolvlm", "--dora"),
    "no adapter": ("gemma3",),
}
NO_COMMAND = ("tied head", "untied head", "dora", "no adapter")


def setting(name):
    if name not in os.environ:
        pytest.skip(f"{name} is not set")
    return os.environ[name]


def command(folder, start, **places):
    """From the model card, with its placeholders filled in."""
    lines = [line for block in blocks(folder, "sh") for line in block.splitlines()]
    found = [shlex.split(line) for line in lines if line.startswith(start)]
    for name, value in places.items():
        found = [[word.replace(name, str(value)) for word in words] for words in found]
    return found


@pytest.fixture(scope="module")
def vllm(tiny, docs, tmp_path_factory):
    """Its reports, by case. One process reads all the folders, since it is slow to start."""
    python, folder = setting("VLM_DDP_TEST_PYTHON"), tmp_path_factory.mktemp("vllm")
    jobs = {}
    for case, (family, *more) in CASES.items():
        base = as_on_the_hub(tiny(family), folder / f"{case} base")
        run = train(base, docs, folder / case, "--epochs", 1, "--no-validation", *WORDING, *more)
        merged = exported(run, run / "merged")
        (words,) = command(merged, "vllm serve", NAME=merged)
        asked = plain_request(docs / "images/0.png", "Who?")
        jobs[f"{case} merged"] = {"words": words[2:], "messages": asked}
        worded = plain_request(docs / "images/0.png", "Say: Who?")
        for words in command(run / "epoch_1", "vllm", NAME=run / "epoch_1", BASE=base):
            jobs[f"{case} adapter"] = {"words": words[2:], "messages": worded}
    for name, job in jobs.items():
        if name.startswith(("gemma3", "no adapter")):  # vLLM needs tokens that the tiny one lacks
            job["messages"] = None
    (folder / "jobs.json").write_text(json.dumps(jobs))
    script = Path(__file__).with_name("vllm_loader.py")
    subprocess.run([python, script, folder / "jobs.json", folder / "reports.json"], check=True)
    return folder, json.loads((folder / "reports.json").read_text())


def our_ids(checkpoint, docs, system=""):
    example = Example(
        (Picture(str(docs / "images/0.png")),), ((IMAGE + "Say: Who?", ""),), (), system
    )
    inputs = plain_inputs(AutoProcessor.from_pretrained(checkpoint), example, answered=False)
    return inputs["input_ids"][0].tolist()


def assert_same_prompt(report, run, docs):
    if CASES[run.name][0] != "gemma3":
        left_out = 1 if run.name == "llava" else 0  # the start token, as the cards say
        assert report["ids"] == our_ids(run / "epoch_1", docs)[left_out:]


@pytest.mark.parametrize("case", CASES)
def test_vllm_loads_an_export_whole_and_words_its_prompt_as_we_do(vllm, docs, case):
    folder, reports = vllm
    report = reports[f"{case} merged"]
    assert not report.get("error")
    head = AutoModelForImageTextToText.from_pretrained(folder / case / "merged").lm_head.weight
    assert report["head"] == pytest.approx(head.double().abs().sum().item())
    assert report["sampling"] == {"temperature": 0, "max_tokens": 4}
    assert_same_prompt(report, folder / case, docs)
    assert ('add_special_tokens": True' in (folder / case / "merged/README.md").read_text()) == (
        case == "llava"
    )


@pytest.mark.parametrize("case", CASES)
def test_vllm_applies_all_of_an_adapter_with_the_command_on_its_card(vllm, docs, case):
    folder, reports = vllm
    if case.endswith("_moe"):
        pytest.skip("vLLM makes the LoRA layers of a mixture of experts only on a GPU")
    if case in NO_COMMAND:
        assert f"{case} adapter" not in reports
        return
    report, checkpoint = reports[f"{case} adapter"], folder / case / "epoch_1"
    if case == "llava_onevision":
        assert "LoRA is not supported" in report["error"]
        return
    assert not report.get("error")
    tensors = load_file(checkpoint / "adapter_model.safetensors")
    config = json.loads((checkpoint / "adapter_config.json").read_text())
    scale = config["lora_alpha"] / config["r"] ** 0.5
    changes = [
        (scale * tensors[name.replace("lora_A", "lora_B")] @ a).abs().sum()
        for name, a in tensors.items()
        if "lora_A" in name
    ]
    assert report["changes"] == pytest.approx(torch.stack(changes).sum().item(), rel=1e-4)
    assert_same_prompt(report, folder / case, docs)


# The converter knows published tokenizers by a checksum. The tiny one splits words as GPT-2's does.
WITH_OUR_TOKENIZER = """
import os, runpy, sys
sys.argv.pop(0)
sys.path.insert(0, os.path.dirname(sys.argv[0]))
if "convert" in sys.argv[0]:
    from conversion.base import TextModel
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def llama_server(merged, folder, runner=None):
    """Converted and served by the commands on the export's card."""
    python, source = setting("VLM_DDP_TEST_PYTHON"), Path(setting("VLM_DDP_TEST_LLAMA_CPP"))
    (folder / "llama.cpp").symlink_to(source.resolve())
    start = [python, "-c", runner] if runner else [python]
    for _, *words in command(merged, "python", NAME=merged):
        subprocess.run([*start, *words], cwd=folder, check=True)
    files = {name: folder / name for name in ("model.gguf", "images.gguf")}
    (words,) = command(merged, "llama-server", **files)
    return serving(words[: words.index("--port")], folder / "log")


@pytest.mark.timeout(0)
@pytest.mark.parametrize("server", ["transformers", "llama.cpp"])
def test_a_real_model_scores_in_a_server_as_in_evaluate(tmp_path, monkeypatch, server):
    """It takes an export, its records, and the output of `evaluate.py` on their test split."""
    merged = Path(setting("VLM_DDP_TEST_EXPORT")).resolve()
    examples = data.open_dataset(setting("VLM_DDP_TEST_RECORDS"), data.Options()).get("test")
    asked = [examples.example(n) for n in range(len(examples))]
    lines = read_rows(Path(setting("VLM_DDP_TEST_SCORES"), "predictions.jsonl"))
    assert [line["answers"] for line in lines] == [list(one.answers) for one in asked]
    ours = [line["prediction"] for line in lines]

    monkeypatch.delenv("OMP_NUM_THREADS")  # a real model needs every core
    if server == "llama.cpp":
        running = llama_server(merged, tmp_path)
    else:
        words = [Path(sys.executable).with_name("transformers"), "serve", merged]
        running = serving(words, tmp_path / "log")

    with running as url:
        names = card_client(merged, url, asked[0].images[0].path)
        names["LLAMA_CPP"] = server == "llama.cpp"
        served = [names["ask"]([Image.open(one.images[0].path)], one.question) for one in asked]

    def f1(texts):
        return fields.f1(sum(map(judging.compare, texts, asked), Counter()))

    equal = sum(map(str.__eq__, served, ours))
    print(f"\n{server}: field F1 {f1(served):.3f} against {f1(ours):.3f}; {equal} answers equal")
    assert f1(served) == pytest.approx(f1(ours), abs=0.02)


@pytest.mark.parametrize("size", [32, 64], ids=["one tile", "several"])
def test_llama_cpp_converts_and_serves_an_export_with_the_commands_on_its_card(
    docs, tmp_path, size
):
    setting("VLM_DDP_TEST_LLAMA_CPP")
    base = random_models.write("smolvlm", tmp_path / "base", [*CORPUS, *["\n\n"] * 9])
    rows = read_rows(sheet := coloured(tmp_path))
    base = as_on_the_hub(base, tmp_path / "published")
    run = memorized(base, rows, tmp_path, *WORDING, "--image-size", size, "--lr", 0.015)
    merged = exported(run, tmp_path / "merged")
    with llama_server(merged, tmp_path, WITH_OUR_TOKENIZER) as url:
        names = card_client(merged, url, rows[0]["image"])
        names["LLAMA_CPP"] = True
        served = [names["ask"]([Image.open(row["image"])], row["question"]) for row in rows]
        messages = plain_request(docs / "images/0.png", "Who?")
        reply = names["client"].chat.completions.create(model="", messages=messages, max_tokens=1)
    assert served == evaluated(run, sheet, tmp_path / "results")
    assert len(set(served)) > 2
    ours = len(our_ids(run / "step_80", docs, "Be brief."))
    assert reply.usage.prompt_tokens == ours + (size == 32)  # it puts a blank line before one tile
