"""The table of jobs. compare.py times them whole, gpu.py times steps, and count.py counts one."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from benchmarks.scripts import WORK

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM_500M = "HuggingFaceTB/SmolVLM-500M-Instruct"
type Sizes = tuple[tuple[int, int], ...]
PAGE: Sizes = ((896, 1152),)  # 1,008 tokens in Qwen
MIXED: Sizes = ((1024, 1024), (1024, 480), (720, 1024), (400, 1024))


@dataclass(frozen=True)
class Job:
    title: str
    images: int = 0  # to train on; validation has an eighth as many
    kind: Literal["sft", "evaluate", "dpo", "grpo", "recipe"] = "sft"
    epochs: int | None = 1  # None for as many as the recipe says
    lora: bool = True
    # In sft, the questions of a peer's micro-batch, as memory allows: a step always has 8.
    # In DPO and GRPO, the pairs or questions of a step.
    batch: int = 8

    family: str = "smolvlm"  # it has pretrained weights, and the others have random ones
    weights: str = SMOLVLM
    large: bool = False  # of Florence-2
    image_size: int = 512  # of SmolVLM
    needs_download: bool = False  # it has no stand-in with random weights

    questions: int = 4  # for each image
    long_answers: bool = False
    sizes: Sizes = ()  # the images take these in turn; by default they keep their own


@dataclass(frozen=True)
class Setup:
    """What holds for every job and trainer of one comparison."""

    work: Path
    data: Path | None = None  # None for drawn pages
    offline: bool = False  # random weights, and no peer is installed
    tiny: bool = False
    scale: int = 1  # multiplies the number of images
    precision: str = "bf16"
    checkpointing: bool = False
    checkout: Path | None = None  # of the trainer "checkout"
    peer_workers: int = 4  # at most
    environments: Path = WORK / "environments"  # of the peers


def recipe(name: str, needs_download: bool = False) -> Job:
    """Its model, its data and its settings are those of recipes/NAME_small.yaml."""
    title = f"The small recipe {name}"
    return Job(title, kind="recipe", epochs=None, lora=False, needs_download=needs_download)


FLORENCE = Job("", 6, family="florence2")
QWEN = Job("", 2, epochs=3, batch=1, sizes=PAGE)
ON_A_GPU = Job("", 48, epochs=3, sizes=PAGE)

JOBS = {
    "lora-1": Job("SmolVLM-256M, LoRA, 1 epoch", 32),
    "lora-3": Job("SmolVLM-256M, LoRA, 3 epochs", 24, epochs=3),
    "full": Job("SmolVLM-256M, full fine-tune", 12, lora=False),
    "florence-lora": replace(FLORENCE, title="Florence-2 base, LoRA, 3 epochs", epochs=3, batch=4),
    "florence-full": replace(FLORENCE, title="Florence-2 base, full", lora=False, batch=2),
    "qwen3.5": replace(QWEN, title="Qwen3.5-0.8B, LoRA, 3 epochs", family="qwen3_5"),
    "qwen3-vl": replace(QWEN, title="Qwen3-VL-2B, LoRA, 3 epochs", family="qwen3_vl"),
    "unshared": Job("One question an image", 16, image_size=1024, questions=1, sizes=MIXED),
    "evaluate": Job("evaluate.py against batched generate", 240, "evaluate"),
    # Nothing was tuned to these five.
    "tiles-1024": Job("Tiled pages at 1024 pixels", 4, image_size=1024),
    "tiles-2048": Job("Tiled pages at 2048 pixels", 2, image_size=2048, batch=2),
    "500m": Job(
        "SmolVLM-500M", 4, image_size=1024, batch=4, weights=SMOLVLM_500M, needs_download=True
    ),
    "long-answers": Job("Long answers", 6, long_answers=True),
    "sixteen": Job("16 questions an image", 3, questions=16),
    # Neither trainer validates in these three.
    "dpo-4": Job("DPO, four pairs an image, 3 epochs", 2, "dpo", epochs=3),
    "dpo-1": Job("DPO, one pair an image, 1 epoch", 8, "dpo", questions=1),
    "grpo": Job("GRPO, 8 candidates, four questions an image", 1, "grpo", batch=4),
    "florence2_docvqa": recipe("florence2_docvqa"),
    "llava_pretrain": recipe("llava_pretrain", needs_download=True),
    "mixture_pretrain": recipe("mixture_pretrain", needs_download=True),
    "text_to_video": recipe("text_to_video"),
    "video_score": recipe("video_score", needs_download=True),
    # Too large for a CPU, so compare.py runs these only by name.
    "gpu-florence": replace(ON_A_GPU, title="Florence-2-large", family="florence2", large=True),
    "gpu-qwen3-vl": replace(ON_A_GPU, title="Qwen3-VL-2B", family="qwen3_vl"),
    "gpu-qwen3.5": replace(ON_A_GPU, title="Qwen3.5-0.8B", family="qwen3_5"),
}
GPU_JOBS = [name for name in JOBS if name.startswith("gpu-")]
