"""The tokenizers, chat templates and layer sizes that the families have in common."""

from collections.abc import Iterable
from typing import Any

import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

type ConfigAndProcessor = tuple[hf.PreTrainedConfig, hf.ProcessorMixin]


def turns(user: str, assistant: str, image: str, prompt: str, video: str = "") -> str:
    """A chat template. In `user` and `assistant`, {} stands for the content.

    A system turn looks like a user's.
    """

    def output(expression: str) -> str:
        return "{{ " + expression + " }}"

    part = f"c.text if c.type == 'text' else {image!r} if c.type == 'image' else {video!r}"
    content = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for c in m.content %}"
        + output(part)
        + "{% endfor %}{% endif %}"
    )

    def turn(shape: str) -> str:
        return content.join(output(repr(side)) for side in shape.split("{}"))

    return (
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        + turn(assistant)
        + "{% else %}"
        + turn(user)
        + "{% endif %}{% endfor %}{% if add_generation_prompt %}"
        + output(repr(prompt))
        + "{% endif %}"
    )


def tokenizer(
    corpus: Iterable[str], specials: list[str], frame: str = "$A", **named: Any
) -> hf.PreTrainedTokenizerFast:
    """Byte-level BPE learnt from `corpus`, so that similar texts have a realistic length."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    basics = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=basics, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(corpus, trainer)
    core.add_special_tokens(specials)
    framing = ["<s>", "</s>", *(token for token in specials if token in frame.split())]
    core.post_processor = processors.TemplateProcessing(
        single=frame, special_tokens=[(token, core.token_to_id(token)) for token in framing]
    )
    names = {
        "bos_token": "<s>",
        "pad_token": "<pad>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "mask_token": "<mask>",
    }
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **names | named)


def llama(text_tokenizer: hf.PreTrainedTokenizerFast) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "vocab_size": len(text_tokenizer),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.1,
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": text_tokenizer.eos_token_id,
    }


def vit() -> dict[str, Any]:
    return {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 8,
    }


def decoder(
    text_tokenizer: hf.PreTrainedTokenizerFast, model_type: str, **changes: Any
) -> dict[str, Any]:
    """A tiny language model."""
    settings = {
        "model_type": model_type,
        "vocab_size": len(text_tokenizer),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 1024,
        "bos_token_id": text_tokenizer.bos_token_id,
        "pad_token_id": text_tokenizer.pad_token_id,
        "eos_token_id": text_tokenizer.eos_token_id,
    }
    return settings | changes


def siglip() -> dict[str, Any]:
    """A tiny tower of 4 by 4 patches."""
    return vit() | {"model_type": "siglip_vision_model", "vision_use_head": False}


def mrope(section: list[int], **changes: Any) -> dict[str, Any]:
    """3D positions. The base is low so that even the slowest axis turns within a short prompt."""
    return {"rope_type": "default", "rope_theta": 100.0, "mrope_section": section} | changes


def merged_patches(frames: int = 1) -> dict[str, Any]:
    """Processor settings for 4 to 40 tokens an image, each of 2 by 2 patches of 8 pixels."""
    token_area = 16 * 16
    size = {"shortest_edge": 4 * token_area, "longest_edge": frames * 40 * token_area}
    return {"patch_size": 8, "size": size}
