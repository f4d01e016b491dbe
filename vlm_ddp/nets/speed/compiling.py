"""`--compile`: each repeated layer is compiled once, and on a GPU is replayed as a CUDA graph.

A CUDA graph launches all of a layer's kernels in one call, but only for the shapes that it was
recorded with. So the collator pads training batches to a few sizes. Validation and generation have
too many shapes, and run uncompiled.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.changes import Change, SpeedUp
from vlm_ddp.nets.sharing import attention, recurrent
from vlm_ddp.nets.speed import idle
from vlm_ddp.parallel import layers

NAME = "compiling"


def compile_layers(model: Backbone, sharded: bool, backend: Any = "inductor") -> None:
    torch._dynamo.config.optimize_ddp = False  # it would cut layers up, to overlap all-reduces
    torch._dynamo.config.specialize_float = True  # or a scale would be an input, on the CPU
    torch._dynamo.config.recompile_limit = 32  # the check compiles each layer without dropout too
    torch._dynamo.config.skip_nnmodule_hook_guards = False  # or a later hook would not be called
    # A graph needs its weights to stay at one address, which FSDP's don't.
    replays = model.device.type == "cuda" and not sharded
    mode = "reduce-overhead" if replays else None
    model.set_level(model.level)  # which notices an attention function of someone's own
    changes, spared = [], []
    for layer in layers.find(model.part("language")):
        if model.own_attention:
            spared.append(f"the attention function {model.own_attention}")
        elif model.prefix:  # the shapes of its two calls change with every batch
            spared.append(f"--prefix {model.prefix.mode}")
        elif not recurrent.mixers(layer):  # how often a mixer runs changes with every batch
            compiled = torch.compile(layer.forward, dynamic=True, mode=mode, backend=backend)
            forward = partial(language_layer, model, layer, layer.forward, compiled)
            changes.append(Change(layer, "forward", forward))
    if changes:  # the number of answer tokens would be one more shape
        idle.leave_out(model)
    if "vision" in model.trained:  # images come in any size, so there are no graphs for these
        for layer in layers.find(model.part("vision")):
            compiled = torch.compile(layer.forward, dynamic=True, backend=backend)
            changes.append(Change(layer, "forward", partial(vision_layer, layer.forward, compiled)))
    speed_up = SpeedUp(NAME, changes, spared)
    model.speed_ups.append(speed_up)
    if replays:
        model.register_forward_pre_hook(partial(before_micro_batch, speed_up))


def before_micro_batch(speed_up: SpeedUp, model: nn.Module, _: Any) -> None:
    """Tell the graphs that they may overwrite what they made for the last one."""
    if not speed_up.is_on:
        return
    torch.compiler.cudagraph_mark_step_begin()
    for weight in model.parameters():  # so gradients must add up elsewhere
        if weight.requires_grad and weight.grad is None:
            weight.grad = torch.zeros_like(weight)


def language_layer(
    model: Backbone,
    layer: nn.Module,
    plain: Callable[..., Any],
    compiled: Callable[..., Any],
    hidden: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not torch.is_grad_enabled():
        return plain(hidden, *args, **kwargs)
    if not hidden.requires_grad:  # or the first layer would need a graph of its own
        hidden = hidden.detach().requires_grad_()
    module = getattr(layer, "self_attn", None)
    if module and "row" in kwargs and "attention_mask" in kwargs:
        group = getattr(module, "num_key_value_groups", 1)
        row, carrier = kwargs["row"], kwargs["attention_mask"]
        kwargs["row"] = attention.plan_for(model.kernel, module, row, carrier, model.dtype, group)
        kwargs["attention_mask"] = None
    return compiled(hidden, *args, **kwargs)


def vision_layer(
    plain: Callable[..., Any], compiled: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    return compiled(*args, **kwargs) if torch.is_grad_enabled() else plain(*args, **kwargs)
