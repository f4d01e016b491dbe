"""Faster ways to compute the same. Each replaces only what it recognises, and can be turned off."""

from collections import Counter

from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.speed import cpu, fused_lora, gpu, idle


def speed_up(model: Backbone, kernel: str = "auto", split_layers: bool = False) -> None:
    """For a model on its device. `kernel` is --attention. Tensor parallelism has `split_layers`."""
    model.set_level(model.level)  # which notices an attention function of someone's own
    found = []
    if model.device.type == "cpu":
        found += cpu.speed_ups(model, kernel)
    if model.device.type == "cuda":
        found += gpu.speed_ups(model)
    if not split_layers:
        found.append(fused_lora.speed_up(model))
        found.append(idle.speed_up(model))
    model.speed_ups += [one for one in found if one.changes or one.spared]
    model.set_level(model.level)


def describe(model: Backbone) -> list[str]:
    """For the log: what has been replaced, and what was left alone."""
    replaced, lines = [], []
    for one in model.speed_ups:
        layers = sum(change.name in ("__class__", "forward") for change in one.changes)
        if one.is_on and one.changes:
            replaced.append(f"{one.name} ({layers} layers)" if layers > 1 else one.name)
        for reason, count in Counter(one.spared).items():
            where = f" in {count} layers" if count > 1 else ""
            lines.append(f"Speed-ups: {one.name} steps aside{where} for {reason}.")
    return [f"Speed-ups: {', '.join(replaced) or 'none'}.", *lines]
