"""The loss that keeps a mixture of experts from using only a few of them."""

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


def needs_balance(net: PreTrainedModel) -> bool:
    return net.training and getattr(net.config.get_text_config(), "output_router_logits", False)


def with_balance(net: PreTrainedModel, count: int, work: Callable[[], Any]) -> Any:
    """What `work` returns. If that is a task's sums, this loss is added, for `count` terms."""
    losses: list[Tensor] = []
    thread = threading.get_ident()

    def note(_: nn.Module, __: Any, arguments: dict[str, Any], output: Any) -> None:
        is_ours = threading.get_ident() == thread and torch.is_grad_enabled()
        if is_ours and getattr(output, "router_logits", None):
            losses.append(balancing_loss(net, output.router_logits, arguments))

    with net.base_model.register_forward_hook(note, with_kwargs=True):
        sums = work()
    if losses and isinstance(sums, dict):
        weight = net.config.get_text_config().router_aux_loss_coef
        sums["balance"] = torch.stack(losses).mean() * count
        sums["loss"] = sums["loss"] + weight * sums["balance"]
    return sums


def balancing_loss(
    net: PreTrainedModel, router_logits: tuple[Tensor, ...], arguments: dict[str, Any]
) -> Tensor:
    """That of the plain batch, where a shared token would occur once for each sequence."""
    weights = arguments["attention_mask"]
    if "row" in arguments:
        weights = arguments["row"].token_counts()
    function = sys.modules[type(net.base_model).__module__].load_balancing_loss_func
    experts = router_logits[0].shape[-1]
    top_k = net.config.get_text_config().num_experts_per_tok
    return function(router_logits, experts, top_k, weights)
