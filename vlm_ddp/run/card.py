"""The model card in each checkpoint. Of the dataset it holds only fields and usual questions."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import jinja2

from vlm_ddp.dataset.rows import records
from vlm_ddp.nets import families
from vlm_ddp.nets.loading.trainable import PROJECTORS, TOWERS
from vlm_ddp.util.checkpoint_format import read_json
from vlm_ddp.util.checkpoint_info import Info

# The settings of an image processor that `inputs/resolution.py` changes.
SIZES = ("size", "max_image_size", "max_soft_tokens", "min_patches", "max_patches")
VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values of its --max-lora-rank


def write(folder: Path, info: Info, step: int | None, scores: dict[str, float]) -> None:
    def has(pattern: str) -> bool:
        return any(folder.glob(pattern))

    def worded(question: str) -> str:
        text = (info.prompt_template or "{question}").replace("{question}", question, 1)
        if info.system and not has("chat_template.*"):
            return f"{info.system}\n{text}"
        return text

    sees = has("*processor_config.json")
    question = (info.questions or ["What is the total?"])[0]
    values = {
        "adapter": has("adapter_config.json"),
        "sees": sees,
        "answers": sees and not has("task_*"),
        "chats": has("chat_template.*"),
        "auto": "AutoModelForImageTextToText" if sees else "AutoModelForCausalLM",
        "two_stacks": not has("chat_template.*"),
        "question": question,
        "prompt": worded(question),
        "worded": worded,
        "trained_questions": records.trained_questions(info),
        "max_new_tokens": 128,
    }
    if values["answers"] and has("processor_config.json"):
        values |= for_servers(folder, info)
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    environment.filters["python"] = as_python
    values |= info.to_json()
    text = environment.get_template("card.txt").render(
        values, edits=info.edits, step=step, scores=scores
    )
    (folder / "README.md").write_text(text, encoding="utf-8")


def for_servers(folder: Path, info: Info) -> dict[str, Any]:
    """What a client or a server's command line has to repeat from the files."""
    images = read_json(folder / "processor_config.json").get("image_processor", {})
    size = images.get("size") or {}
    values: dict[str, Any] = {}
    if info.image_fit == "pad":
        values["grey"] = tuple(int(255 * value) for value in images["image_mean"])
    if (folder / "adapter_config.json").exists():
        adapter = read_json(folder / "adapter_config.json")
        return values | {"vllm_flags": vllm_flags(adapter, images, vllm_dtype("float32", info))}

    values["dtype"] = vllm_dtype(read_json(folder / "config.json")["dtype"], info)
    if isinstance(images.get("max_image_size"), dict):
        values["tile"] = images["max_image_size"]["longest_edge"]
        values["edge"] = size.get("longest_edge", values["tile"])
    elif "merge_size" in images and {"shortest_edge", "longest_edge"} <= size.keys():  # areas
        area = (images["patch_size"] * images["merge_size"]) ** 2
        values["image_tokens"] = (size["shortest_edge"] // area, size["longest_edge"] // area)
    return values


def vllm_dtype(stored: str, info: Info) -> str:
    """vLLM's kernels for the delta rule refuse float32, and some families overflow in float16."""
    if info.model_type.startswith("qwen3_5"):
        return "bfloat16"
    if stored == "float16" and info.model_type in families.OVERFLOW_FP16:
        return "bfloat16"
    return stored


def vllm_flags(adapter: dict[str, Any], images: dict[str, Any], dtype: str) -> str | None:
    """None if vLLM would refuse the adapter, or leave a part of it out."""
    names = re.findall(r"\w+", str(adapter["target_modules"]))
    if adapter.get("use_dora") or adapter.get("modules_to_save") or "lm_head" in names:
        return None
    rank = min((rank for rank in VLLM_RANKS if rank >= adapter["r"]), default=adapter["r"])
    flags = ["--enable-lora", "--max-lora-rank", str(rank), "--dtype", dtype]
    if adapter.get("revision"):
        flags += ["--revision", adapter["revision"]]
    if any(TOWERS.search(name) or PROJECTORS.search(name) for name in names):
        flags.append("--enable-tower-connector-lora")  # or it leaves those layers out
    sizes = {name: images[name] for name in SIZES if images.get(name)}
    return shlex.join([*flags, "--mm-processor-kwargs", json.dumps(sizes)])


def as_python(value: Any) -> str:
    """A literal that can't end the block of code that it stands in."""
    return repr(value).replace("`", "\\x60")
