"""Load a written folder, and take one training step's gradients in plain `transformers`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from PIL import Image

from tiny_types import families

QUESTION = "What colour is the shape?"
TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


def trial(model_type: str, folder: Path) -> str:
    """Describe the model in a line, or raise if it does not learn from an image."""
    processor = hf.AutoProcessor.from_pretrained(folder)
    net, loading = hf.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    if loading["missing_keys"]:
        raise ValueError(f"{len(loading['missing_keys'])} weights did not load")
    inputs = example(model_type, processor, "Red.", seed=0)
    loss = loss_of(net, inputs)
    loss.backward()
    gradients = [weight.grad for weight in net.parameters() if weight.grad is not None]
    if not all(tensor.isfinite().all() for tensor in [loss, *gradients]):
        raise ValueError("the loss or a gradient is not finite")
    with torch.no_grad():
        other_loss = loss_of(net, example(model_type, processor, "Red.", seed=1))
    change = abs(other_loss.item() - loss.item())
    if change < 1e-5:
        raise ValueError("the image does not change the loss")
    longer = example(model_type, processor, "A blue square in the corner.", seed=0)
    from_text = [
        name for name in inputs if name not in TOKEN_INPUTS and differ(inputs[name], longer[name])
    ]
    line = f"{net.num_parameters():,} parameters, {labels_of(inputs).shape[-1]} tokens"
    line += f", another image moves the loss by {change:.0e}"
    if from_text:
        line += f", the text shapes {' '.join(from_text)}"
    return line


def example(model_type: str, processor: hf.ProcessorMixin, answer: str, seed: int) -> Any:
    colours = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    image = Image.fromarray(colours).resize((64, 48))
    if getattr(processor, "chat_template", None):
        messages = [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]},
            {"role": "assistant", "content": [{"type": "text", "text": answer}]},
        ]
        text = processor.apply_chat_template(messages, tokenize=False)
    else:
        text = f"{families.of(model_type).image}{QUESTION} {answer}"
    images = [[image] * 4] if model_type == "instructblipvideo" else [image]  # it takes clips only
    # This model needs the token types, which its processor leaves out by default.
    options = {"return_mm_token_type_ids": True} if model_type == "cosmos3_edge" else {}
    inputs = processor(text=[text], images=images, return_tensors="pt", **options)
    if model_type == "pp_formulanet":  # its processor ignores the text
        inputs["input_ids"] = processor.tokenizer([text], return_tensors="pt").input_ids
    return inputs.to(torch.float32)  # Llama 4's pixels come in bfloat16


def labels_of(inputs: Any) -> torch.Tensor:
    name = next(name for name in ("labels", "input_ids", "decoder_input_ids") if name in inputs)
    return inputs[name].clone()


def loss_of(net: hf.PreTrainedModel, inputs: Any) -> torch.Tensor:
    labels = labels_of(inputs)
    # Some models have no logit for their image token.
    if image_token_id := getattr(net.config, "image_token_id", None):
        labels[labels == image_token_id] = -100
    loss = net(**{**inputs, "labels": labels}).loss
    if loss is None:
        raise ValueError("the model's forward returns no loss")
    return loss


def differ(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor):
        return not torch.equal(one, other)
    return repr(one) != repr(other)
