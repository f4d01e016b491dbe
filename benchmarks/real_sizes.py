"""The configs of published models, to time them with random weights and no download.

Each has the tokenizer and the chat template of its tiny model in `vlm_ddp/nets/random_models`.
"""

from collections.abc import Iterable
from typing import Any

import transformers as hf

from vlm_ddp.nets.random_models import classic, parts, qwen
from vlm_ddp.nets.random_models.parts import ConfigAndProcessor


def smolvlm(corpus: Iterable[str]) -> ConfigAndProcessor:
    """SmolVLM-256M."""
    _, tiny = classic.smolvlm(corpus)
    images = hf.Idefics3ImageProcessor(
        size={"longest_edge": 1024}, max_image_size={"longest_edge": 512}
    )
    processor = hf.Idefics3Processor(
        images, tiny.tokenizer, image_seq_len=64, chat_template=tiny.chat_template
    )
    text = parts.llama(processor.tokenizer) | {
        "vocab_size": 49280,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 8192,
        "initializer_range": 0.02,
    }
    vision = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 512,
        "patch_size": 16,
    }
    config = hf.Idefics3Config(
        vision_config=vision,
        text_config=text,
        scale_factor=4,
        image_token_id=processor.image_token_id,
        pad_token_id=1,
    )
    return config, processor


def florence2(corpus: Iterable[str], large: bool = False) -> ConfigAndProcessor:
    """Florence-2-base, or `large`."""
    processor = classic.florence2_processor(corpus, side=768, locations=1000)
    width, depth, heads = (1024, 12, 16) if large else (768, 6, 12)
    text = classic.bart(width, depth, heads, mlp_width=4 * width) | {"vocab_size": 51328}
    vision: dict[str, Any] = {"projection_dim": width}
    if large:
        widths = [256, 512, 1024, 2048]
        vision |= {"embed_dim": widths, "num_heads": [8, 16, 32, 64], "num_groups": [8, 16, 32, 64]}
    config = hf.Florence2Config(
        text_config=text, vision_config=vision, image_token_id=processor.tokenizer.image_token_id
    )
    return config, processor


def qwen3_vl(corpus: Iterable[str]) -> ConfigAndProcessor:
    """Qwen3-VL-2B-Instruct."""
    _, tiny = qwen.qwen3_vl(corpus)
    text = {
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_parameters": parts.mrope([24, 20, 20], mrope_interleaved=True, rope_theta=5e6),
    }
    vision = {
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_heads": 16,
        "out_hidden_size": 2048,
        "deepstack_visual_indexes": [5, 11, 17],
    }
    return qwen3("qwen3_vl", text, vision, tiny)


def qwen3_5(corpus: Iterable[str]) -> ConfigAndProcessor:
    """Qwen3.5-0.8B."""
    _, tiny = qwen.qwen3_5(corpus)
    text = {
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,  # every fourth has full attention
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
        "rope_parameters": parts.mrope(
            [11, 11, 10], mrope_interleaved=True, partial_rotary_factor=0.25, rope_theta=1e7
        ),
    }
    vision = {
        "depth": 12,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_heads": 12,
        "out_hidden_size": 1024,
    }
    return qwen3("qwen3_5", text, vision, tiny)


def qwen3(
    model_type: str, text: dict[str, Any], vision: dict[str, Any], tiny: hf.Qwen3VLProcessor
) -> ConfigAndProcessor:
    images = {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}}
    videos = {"patch_size": 16, "size": {"shortest_edge": 4096, "longest_edge": 25165824}}
    processor = hf.Qwen3VLProcessor(
        hf.Qwen2VLImageProcessor(image_mean=[0.5] * 3, image_std=[0.5] * 3, **images),
        tiny.tokenizer,
        hf.Qwen3VLVideoProcessor(**videos),
        chat_template=tiny.chat_template,
    )
    defaults = parts.decoder(tiny.tokenizer, f"{model_type}_text", max_position_embeddings=262144)
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=defaults | text,
        vision_config=vision,
        tie_word_embeddings=True,
        **qwen.vision_ids(tiny.tokenizer),
    )
    return config, processor


def build(family: str, corpus: Iterable[str], large: bool = False) -> ConfigAndProcessor:
    if family == "florence2":
        return florence2(corpus, large)
    return {"smolvlm": smolvlm, "qwen3_vl": qwen3_vl, "qwen3_5": qwen3_5}[family](corpus)
