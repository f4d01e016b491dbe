"""The library's `forward`, from the last hidden state on, or whole."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlm_ddp.inputs.padding import Padded
from vlm_ddp.nets import image_features, placing, views


def logits(net: PreTrainedModel, hidden: Tensor) -> Tensor:
    """[tokens, vocabulary]. Some models scale or cap them, so `lm_head` alone would be wrong.

    So the model's own `forward` runs, in a view whose layers have "already" given `hidden`.
    """
    view = views.of(net)
    vars(view)[net.base_model_prefix] = Computed(net.base_model, hidden[None])
    any_ids = hidden.new_zeros(1, len(hidden), dtype=torch.long)
    return view(input_ids=any_ids).logits[0]


class Computed:
    """Stands in for a base model."""

    def __init__(self, base_model: nn.Module, hidden: Tensor) -> None:
        self.base_model = base_model
        self.hidden = hidden

    def __call__(self, *_: Any, **__: Any) -> "HiddenOnly":
        return HiddenOnly(self.hidden)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.base_model, name)


class HiddenOnly:
    """Stands in for a base model's output. All its other fields are None."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return [self.last_hidden_state][index]

    def __getattr__(self, name: str) -> None:
        return None


def whole_forward(net: PreTrainedModel, inputs: Padded) -> Tensor:
    """[answer tokens, vocabulary], from the processor's tensors. This is the level `whole`."""
    arguments = placing.with_pixels(net, inputs)
    arguments |= image_features.taken_by(net.forward, {"logits_to_keep": inputs.tail})
    width = inputs.ids.shape[1]
    if inputs.decoder_ids is not None:
        arguments["decoder_input_ids"] = inputs.decoder_ids
        width = inputs.decoder_ids.shape[1]
    output = net(**arguments, use_cache=False)  # a cache would break checkpointing
    # Counted from the right, since a model may put its image in front of the ids.
    return output.logits[inputs.answer_at // width, inputs.answer_at % width - width]
