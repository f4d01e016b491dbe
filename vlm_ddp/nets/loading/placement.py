"""Where a model's weights go: the device, the precision of each, and what is sharded."""

from functools import partial

import torch
from torch import nn

from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.parallel import layers, sharding


def place(model: Backbone, device: torch.device, module: nn.Module | None = None) -> None:
    """Move the model, or one `module` of it, to the device and into its precision."""
    for layer in (module or model).modules():
        for parameter in layer.parameters(recurse=False):
            if type(parameter) is nn.Parameter:  # not quantized, and not sharded already
                parameter.data = parameter.data.to(device, dtype_for(model, layer, parameter))
        for name, buffer in layer.named_buffers(recurse=False):
            dtype = torch.float32 if buffer.is_floating_point() else None
            setattr(layer, name, buffer.to(device, dtype))


def dtype_for(model: Backbone, layer: nn.Module, parameter: nn.Parameter) -> torch.dtype:
    """float32 for what trains. A frozen weight takes the compute precision if it may."""
    if parameter.requires_grad or isinstance(layer, nn.LayerNorm):
        return torch.float32
    will_be_saved = model.lora is None and model.trained
    if will_be_saved and not torch.equal(parameter.to(model.dtype).to(parameter), parameter):
        return torch.float32
    return model.dtype


def sharding_plan(model: Backbone) -> sharding.Plan:
    """A sharded module must run equally often on all ranks, and the vision tower doesn't. So a
    frozen one stays whole, and one that trains is gathered once, with the embeddings."""
    plan = sharding.Plan(partial(place, model), layers.find(model.part("language")))
    plan.split_styles = model.net.config.get_text_config().base_model_tp_plan or {}
    if "vision" not in model.trained:
        frozen = {"vision", "projector"} - model.trained
        for name, parameter in model.net.named_parameters():
            if model.parts.of(name) in frozen:
                plan.kept_whole.add(parameter)
    return plan
