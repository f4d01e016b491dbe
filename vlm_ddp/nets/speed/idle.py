"""Skipping what feeds nothing.

Tokens reach each other only through keys, values and recurrent states. After the last layer that
makes any, a token's own state matters only if it predicts an answer. So from there on the MLPs run
on those tokens alone. That is the last layer in most models, and 21 of 35 in Gemma 4 E2B.
"""

from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from vlm_ddp.nets import edits, placing, stock
from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.changes import Change, SpeedUp
from vlm_ddp.parallel import layers

NAME = "the last MLP at answers only"


def speed_up(model: Backbone) -> SpeedUp:
    if not model.family.tested or model.family.highest_level != "prefix":
        return SpeedUp(NAME, [])
    changes = []
    for layer in last_layers(model):
        mlp: Any = getattr(layer, "mlp", None)
        is_dense = type(mlp).__name__.endswith("MLP")  # a router's statistics count every token
        if is_dense and stock.package_of(mlp.forward) == "transformers":
            changes.append(Change(mlp, "__class__", at_needed_tokens(type(mlp))))  # type: ignore[arg-type]
    if changes:
        changes.append(Change(model, "may_skip", partial(nobody_looks, model)))
    return SpeedUp(NAME, changes)


def leave_out(model: Backbone) -> None:
    for one in list(model.speed_ups):
        if one.name == NAME:
            one.turn(False)
            model.speed_ups.remove(one)


def last_layers(model: Backbone) -> list[nn.Module]:
    """From the last one that makes keys of its own."""
    found = layers.find(model.part("language"))
    first = len(found) - 1
    while getattr(getattr(found[first], "self_attn", None), "is_kv_shared_layer", False):
        first -= 1
    return found[first:]


def nobody_looks(model: Backbone) -> bool:
    """An edit may read the state of any token. This is asked at every call, for a later edit."""
    if edits.is_edited(model, "language_model") or edits.is_edited(model, "answer_states"):
        return False
    language = model.part("language")
    earlier = set(layers.find(language)) - set(last_layers(model))
    return not stock.edits_of(model.net.base_model) and not stock.edits_in(language, but=earlier)


@cache
def at_needed_tokens(kind: Any) -> type:
    def forward(mlp: nn.Module, hidden: Tensor) -> Tensor:
        places = placing.NEEDED.get()
        if places is None:
            return kind.forward(mlp, hidden)
        if not len(places):  # even then each weight needs a gradient, or DDP would wait for it
            places = places.new_zeros(1)
        computed = kind.forward(mlp, hidden.index_select(1, places))
        return computed.new_zeros(hidden.shape).index_copy(1, places, computed)

    return type(f"{kind.__name__}AtAnswers", (kind,), {"forward": forward})
