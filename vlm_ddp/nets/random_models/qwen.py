"""Qwen's families since Qwen2.5-VL, and those that are built on its language models."""

from collections.abc import Iterable
from typing import Any

import transformers as hf

from vlm_ddp.nets.random_models.parts import (
    ConfigAndProcessor,
    decoder,
    merged_patches,
    mrope,
    siglip,
    tokenizer,
    turns,
    vit,
)

CHAT_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
TOOL_TOKENS = ["<tool_call>", "</tool_call>"]
QWEN3_TOKENS = [*TOOL_TOKENS, "<tool_response>", "</tool_response>", "<think>", "</think>"]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def chatml(image: str, video: str = "", thought: str = "") -> str:
    """`thought` opens the last answer only: a thinking template drops it from earlier ones."""
    header = "<|im_start|>assistant\n"
    user = "<|im_start|>user\n{}<|im_end|>\n"
    template = turns(user, header + "{}<|im_end|>\n", image, header + thought, video)
    if not thought:
        return template
    last_header = f"{header!r} + ({thought!r} if loop.last else '')"
    return template.replace(repr(header), last_header)


def qwen_tokenizer(
    corpus: Iterable[str], specials: Iterable[str], ordinary: list[str], **named: Any
) -> hf.PreTrainedTokenizerFast:
    """It has no BOS. The `ordinary` tokens are never split, but decoding keeps them."""
    blank_lines = ["\n\n"] * 100  # one token, so "<think>\n" is no prefix of "<think>\n\n"
    text_tokenizer = tokenizer(
        [*corpus, *blank_lines],
        [*CHAT_TOKENS, *specials],
        bos_token=None,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        **named,
    )
    text_tokenizer.add_tokens(ordinary)
    return text_tokenizer


def vision_ids(text_tokenizer: hf.PreTrainedTokenizerFast) -> dict[str, Any]:
    vocabulary = text_tokenizer.get_vocab()
    return {name: vocabulary[token] for name, token in VISION_TOKENS.items()}


def qwen2_5_vl(corpus: Iterable[str]) -> ConfigAndProcessor:
    """The tower's first layer sees windows of 2 by 2 tokens."""
    text_tokenizer = qwen_tokenizer(corpus, VISION_TOKENS.values(), TOOL_TOKENS)
    processor = hf.Qwen2_5_VLProcessor(
        hf.Qwen2VLImageProcessor(**merged_patches()),
        text_tokenizer,
        hf.Qwen2VLVideoProcessor(**merged_patches()),
        chat_template=chatml(IMAGE, VIDEO),
    )
    text = decoder(text_tokenizer, "qwen2_5_vl_text", head_dim=8, rope_parameters=mrope([2, 1, 1]))
    vision = tower() | {"window_size": 32, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    config = hf.Qwen2_5_VLConfig(
        text_config=text,
        vision_config=vision,
        tie_word_embeddings=True,
        **vision_ids(text_tokenizer),
    )
    return config, processor


def tower() -> dict[str, Any]:
    return {
        "depth": 2,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_heads": 2,
        "patch_size": 8,
        "out_hidden_size": 32,
    }


def qwen3_processor(corpus: Iterable[str], thought: str = "") -> hf.Qwen3VLProcessor:
    return hf.Qwen3VLProcessor(
        hf.Qwen2VLImageProcessor(image_mean=[0.5] * 3, image_std=[0.5] * 3, **merged_patches()),
        qwen_tokenizer(corpus, VISION_TOKENS.values(), QWEN3_TOKENS),
        hf.Qwen3VLVideoProcessor(**merged_patches(frames=2)),  # the limit is on the whole clip
        chat_template=chatml(IMAGE, VIDEO, thought),
    )


def qwen3_vl(corpus: Iterable[str], moe: bool = False) -> ConfigAndProcessor:
    processor = qwen3_processor(corpus)
    model_type = "qwen3_vl_moe" if moe else "qwen3_vl"
    text = decoder(processor.tokenizer, f"{model_type}_text")
    text |= {
        "num_hidden_layers": 3,
        "rope_parameters": mrope([4, 2, 2], mrope_interleaved=True),
    }
    vision = tower() | {
        "depth": 3,
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [0, 1],
    }
    if moe:
        text |= EXPERTS | {"tie_word_embeddings": False}
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config=vision,
        tie_word_embeddings=not moe,
        **vision_ids(processor.tokenizer),
    )
    return config, processor


def qwen3_vl_moe(corpus: Iterable[str]) -> ConfigAndProcessor:
    return qwen3_vl(corpus, moe=True)


def qwen3_5(corpus: Iterable[str], moe: bool = False) -> ConfigAndProcessor:
    """Its template opens an answer with an empty thought."""
    processor = qwen3_processor(corpus, thought="<think>\n\n</think>\n\n")
    model_type = "qwen3_5_moe" if moe else "qwen3_5"
    text = decoder(processor.tokenizer, f"{model_type}_text", tie_word_embeddings=not moe)
    text |= {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "rope_parameters": mrope([2, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.5),
    }
    vision = tower() | {"num_position_embeddings": 16}
    if moe:
        del text["intermediate_size"]
        text |= EXPERTS | {"shared_expert_intermediate_size": 16}
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config=vision,
        tie_word_embeddings=not moe,
        **vision_ids(processor.tokenizer),
    )
    return config, processor


def qwen3_5_moe(corpus: Iterable[str]) -> ConfigAndProcessor:
    return qwen3_5(corpus, moe=True)


def internvl(corpus: Iterable[str]) -> ConfigAndProcessor:
    """Up to 4 tiles and a thumbnail, of 4 tokens each. A clip's frames are single tiles."""
    named = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
        "video_token": "<video>",
    }
    text_tokenizer = qwen_tokenizer(corpus, named.values(), TOOL_TOKENS, extra_special_tokens=named)
    tile = {"height": 32, "width": 32}
    processor = hf.InternVLProcessor(
        hf.GotOcr2ImageProcessor(size=tile, max_patches=4),
        text_tokenizer,
        hf.InternVLVideoProcessor(size=tile),
        image_seq_length=4,
        chat_template=chatml("<IMG_CONTEXT>\n", "<video>\n"),
    )
    config = hf.InternVLConfig(
        text_config=decoder(text_tokenizer, "qwen2"),
        vision_config=vit() | {"attention_bias": True},
        image_token_id=processor.image_token_id,
        image_seq_length=4,
        tie_word_embeddings=False,
    )
    return config, processor


def llava_onevision(corpus: Iterable[str]) -> ConfigAndProcessor:
    """A thumbnail and up to 2 by 2 tiles, of 4 tokens each, less padding, plus one a row."""
    text_tokenizer = qwen_tokenizer(corpus, ["<image>", "<video>"], [])
    tile = {"height": 32, "width": 32}
    grids = [[32, 32], [32, 64], [64, 32], [64, 64]]
    template = turns(
        user="<|im_start|>user {}<|im_end|>",
        assistant="<|im_start|>assistant\n{}<|im_end|>",
        image="<image>\n",
        prompt="<|im_start|>assistant\n",
        video="<video>\n",
    )
    processor = hf.LlavaOnevisionProcessor(
        hf.LlavaOnevisionImageProcessor(size=tile, image_grid_pinpoints=grids),
        text_tokenizer,
        hf.LlavaOnevisionVideoProcessor(size=tile),
        num_image_tokens=4,
        vision_feature_select_strategy="full",
        chat_template=template,
    )
    config = hf.LlavaOnevisionConfig(
        text_config=decoder(text_tokenizer, "qwen2", tie_word_embeddings=True),
        vision_config=siglip() | {"patch_size": 16},
        image_token_index=processor.image_token_id,
        video_token_index=processor.video_token_id,
        image_grid_pinpoints=grids,
    )
    return config, processor
