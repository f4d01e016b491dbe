"""Figures that come from counting: how near a LoRA step is to the machine's limit, and what
fits which GPUs.

python -m benchmarks.counted --data RECEIPTS
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode

import data
import models
import train_ddp
from benchmarks.workloads import SMOLVLM
from vlm_ddp import flags
from vlm_ddp.parallel import launch, layers
from vlm_ddp.util import console


def rate(work: Callable[[], Any], device: torch.device) -> float:
    """GFLOP/s of matrix products, at the best of three."""
    with FlopCounterMode(display=False) as counter:
        work()
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return counter.get_total_flops() / min(times) / 1e9


def utilisation(dataset: str) -> None:
    args = flags.parse_train(
        ["--dataset", dataset, "--model", SMOLVLM, "--use-lora", "--image-size", "512"]
    )
    task, stored, examples, _ = train_ddp.load_data(args)
    device = launch.take_place(0, 1).device
    stored.download()
    model = models.load_for_training(stored, args, torch.bfloat16, device).place(device)
    (batch,) = data.Collator(examples, task.encoder, args, 8)[
        next(iter(data.GroupedSampler(examples, 8, 8, 1, 0, 0, 4)))
    ].batches
    square, seen = torch.randn(2048, 2048, device=device).bfloat16(), batch.to(device)
    peak = rate(lambda: square @ square, device)
    with torch.autocast(device.type, torch.bfloat16):
        tower = rate(lambda: model.look(batch.to(device).pages), device)
        model.look(seen.pages)
        language = rate(lambda: model(seen).backward(), device)
    print(
        f"Of {peak:.0f} GFLOP/s in bf16, the tower gets {tower / peak:.0%} and a language "
        f"step {language / peak:.0%}."
    )


class Geometry(NamedTuple):
    config: Any
    image_tokens: int
    tower_tokens: list[int]  # in each of the tower's layers


def geometries() -> dict[str, Geometry]:
    halves = {
        f"{half}_{name}": n
        for half in ("encoder", "decoder")
        for name, n in (("layers", 12), ("attention_heads", 16), ("ffn_dim", 4096))
    }
    florence = hf.Florence2Config(
        vision_config={
            "embed_dim": [256, 512, 1024, 2048],
            "num_heads": [8, 16, 32, 64],
            "num_groups": [8, 16, 32, 64],
        },
        text_config={"model_type": "bart", "d_model": 1024, "vocab_size": 51328, **halves},
    )
    text = {
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
    }
    qwen = hf.Qwen2VLConfig(
        text_config=text | {"num_key_value_heads": 4, "vocab_size": 152064},
        vision_config={"hidden_size": 3584},
    )
    return {
        "Florence-2-large": Geometry(florence, 577, [192**2, 96**2, *[48**2] * 9, 24**2]),
        "Qwen2-VL-7B": Geometry(qwen, 1280, [4 * 1280] * 32),
    }


def costs(layer: torch.nn.Module) -> tuple[int, int, int, int]:
    """For one token: (weights multiplied, bytes kept for the backward pass, bytes of input,
    LoRA weights of rank 8)."""
    linear = [module for module in layer.modules() if isinstance(module, torch.nn.Linear)]
    widths = sum(module.in_features + module.out_features for module in linear)
    return (
        sum(module.weight.numel() for module in linear),
        3 * widths,
        4 * linear[0].in_features,
        8 * widths,
    )


def estimate(geometry: Geometry, options: str, gpus: int) -> tuple[float, float]:
    """(GB on each GPU, TFLOP) for one pass of 8 questions of 32 tokens on 2 images."""
    with torch.device("meta"):
        net = hf.AutoModelForImageTextToText.from_config(geometry.config)
    model, lora = models.family(geometry.config)(net, torch.bfloat16), "lora" in options
    tokens = (
        8 * (geometry.image_tokens + 32)
        if geometry.config.is_encoder_decoder
        else 2 * geometry.image_tokens + 8 * 32
    )
    language = [
        (layer, 8 * 32 if hasattr(layer, "encoder_attn") else tokens)
        for layer in layers.find(model.part("language"))
    ]
    blocks = [layer for layer in layers.find(model.part("vision")) if not hasattr(layer, "conv")]
    tower = [(layer, 2 * count) for layer, count in zip(blocks, geometry.tower_tokens, strict=True)]
    layers = [(costs(layer), count) for layer, count in language + ([] if lora else tower)]
    recompute = "checkpointing" in options
    kept = [cost[1] * count for cost, count in layers]
    activations = (
        max(kept) + sum(cost[2] * count for cost, count in layers) if recompute else sum(kept)
    )
    flops = 2 * ((2 if lora else 3) + recompute) * sum(cost[0] * count for cost, count in layers)

    total, seeing = (
        net.num_parameters(),
        sum(parameter.numel() for parameter in model.part("vision").parameters()),
    )
    trained = sum(cost[3] for cost, _ in layers) if lora else total
    packed = sum(cost[0] for cost, _ in layers) if "qlora" in options else 0
    shards, zero = (gpus if name in options else 1 for name in ("fsdp", "zero"))
    frozen = (
        (2 * seeing + (2 * (total - seeing - packed) + 0.5625 * packed) / shards) if lora else 0
    )
    # float32 weights, gradients and two moments; and the bf16 copy that autocast keeps, or that
    # FSDP gathers
    working = (
        2 * (2 * max(cost[0] for cost, _ in layers) + 2 * net.lm_head.weight.numel())
        if "fsdp" in options
        else 2 * trained
    )
    return (frozen + trained * (8 + 8 / zero) / shards + working + activations) / 1e9, flops / 1e12


def fits() -> None:
    print("| model | flags | GB on 1 GPU | on 8 | on 64 | TFLOP a pass |\n" + "| --- " * 6 + "|")
    saving = "--activation-checkpointing"
    choices = [
        "--use-lora",
        f"--qlora {saving}",
        "",
        "--parallel zero",
        f"--parallel fsdp {saving}",
    ]
    for name, geometry in geometries().items():
        for options in choices:
            sizes, flops = zip(
                *(estimate(geometry, options, gpus) for gpus in (1, 8, 64)), strict=True
            )
            cells = [
                name,
                f"`{options}`" if options else "none",
                *(f"{size:.0f}" for size in sizes),
                f"{flops[0]:.0f}",
            ]
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", default="demo")
    console.setup()
    utilisation(parser.parse_args().data)
    fits()
