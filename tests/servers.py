"""Real servers on loopback, and the client that an export's model card shows."""

import base64
import json
import re
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import requests
from PIL import Image
from safetensors.torch import load_file, save_file
from support import ANSWERS, NO_DROPOUT, QUESTIONS, read_rows, run, train, write_rows

import evaluate
from vlm_ddp import export


@contextmanager
def serving(command, log):
    """Yields the address of the server's API."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with open(log, "w") as output:
        server = psutil.Popen(words, stdout=output, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + 300
        while not is_up(port):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                process.kill()
        server.wait()


def is_up(port):
    with suppress(requests.ConnectionError):
        return requests.get(f"http://127.0.0.1:{port}/health", timeout=60).ok
    return False


def as_on_the_hub(model, copy):
    """Our tiny models are saved anew, and servers expect some things of the published files."""
    shutil.copytree(model, copy)
    config = json.loads((copy / "config.json").read_text())
    if config["model_type"] == "gemma4":
        config["vision_config"]["default_output_length"] = 280
    elif config["model_type"] == "qwen3_vl_moe":
        config["text_config"] |= {"norm_topk_prob": True, "moe_intermediate_size": 8}
        tensors = load_file(model / "model.safetensors")
        for name, tensor in tensors.items():  # half as wide, so that none is square; inputs first
            if name.endswith("experts.gate_up_proj"):
                tensors[name] = tensor[:, :16].mT.contiguous()
            elif name.endswith("experts.down_proj"):
                tensors[name] = tensor[:, :, :8].mT.contiguous()
        save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    elif config["model_type"] == "idefics3":
        config["text_config"]["architectures"] = ["LlamaForCausalLM"]
        template, speaker = copy / "chat_template.jinja", "{{ 'User:' }}"
        space = "{{ ' ' if m.content is string or m.content[0].type == 'text' else '' }}"
        template.write_text(template.read_text().replace(speaker, speaker + space))
    elif config["vision_config"]["model_type"].startswith(("clip", "siglip")):
        tensors = load_file(model / "model.safetensors")
        inside = {
            re.sub(r"vision_tower\.", r"\g<0>vision_model.", k): v for k, v in tensors.items()
        }
        save_file(inside, copy / "model.safetensors", {"format": "pt"})
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def memorized(model, rows, folder, *more):
    """A run long enough for a tiny model's answers to depend on the image and the question."""
    dataset = write_rows(folder / "train.jsonl", rows * (800 // len(rows)))
    steps = ("--epochs", 1, "--max-steps", 80, "--batch-size", 8, "--lr", 0.003)
    return train(model, dataset, folder / "run", *steps, "--no-validation", *NO_DROPOUT, *more)


def coloured(folder):
    """A file of rows with a system prompt. Their images are plain, and quick to tell apart."""
    rows = []
    for n, (colour, size) in enumerate(
        {"red": (64, 48), "green": (30, 90), "blue": (99, 99)}.items()
    ):
        Image.new("RGB", size, colour).save(image := folder / f"{colour}.png")
        for question, answer in zip(QUESTIONS[:2], ANSWERS[n:], strict=False):
            row = {"image": str(image), "question": question, "answer": answer}
            rows.append(row | {"system": "Be brief."})
    return write_rows(folder / "rows.jsonl", rows)


def exported(checkpoint, output, *more):
    run([str(checkpoint), "--output", str(output), *more], main=export.main)
    return output


def evaluated(model, dataset, output):
    """The predictions, in the order of the rows."""
    words = ["--model", model, "--dataset", dataset, "--output", output, "--precision", "fp32"]
    run([*map(str, words), "--nproc", "1"], main=evaluate.main)
    return [line["prediction"] for line in read_rows(output / "predictions.jsonl")]


def plain_request(image, question=None):
    """The messages of someone who knows nothing of how the model was trained."""
    url = "data:image/png;base64," + base64.b64encode(image.read_bytes()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}]
    if question is not None:
        content.append({"type": "text", "text": question})
    return [{"role": "user", "content": content}]


def blocks(folder, language):
    """The code in a model card's section on serving."""
    section = (folder / "README.md").read_text().partition("## Serving")[2]
    return [block.partition("```")[0] for block in section.split(f"```{language}\n")[1:]]


def card_client(folder, url, image):
    """The names that the card's code defines."""
    names = {"NAME": folder, "URL": url, "IMAGE": Image.open(image)}
    for code in blocks(folder, "python"):
        exec(code, names)
    return names
