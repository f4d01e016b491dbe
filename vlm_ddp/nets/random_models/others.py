"""Mistral 3, LFM2-VL, GLM-OCR and PaddleOCR-VL."""

from collections.abc import Iterable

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
from vlm_ddp.nets.random_models.qwen import QWEN3_TOKENS, chatml, tower


def mistral3(corpus: Iterable[str]) -> ConfigAndProcessor:
    """As in Ministral 3, queries grow with their position. A token ends each row of an image."""
    specials = ["[IMG]", "[IMG_BREAK]", "[IMG_END]", "[TOOL_CALLS]", "[ARGS]"]
    pairs = ["INST", "SYSTEM_PROMPT", "THINK", "AVAILABLE_TOOLS", "TOOL_RESULTS", "MODEL_SETTINGS"]
    for name in pairs:
        specials += [f"[{name}]", f"[/{name}]"]
    text_tokenizer = tokenizer(corpus, specials, "<s> $A")
    processor = hf.PixtralProcessor(
        hf.PixtralImageProcessor(size={"longest_edge": 96}, patch_size=8),
        text_tokenizer,
        patch_size=8,
        spatial_merge_size=2,
        chat_template="{{ bos_token }}" + turns("[INST]{}[/INST]", "{}</s>", "[IMG]", ""),
    )
    rope = {
        "rope_type": "yarn",
        "rope_theta": 100.0,
        "factor": 64.0,
        "original_max_position_embeddings": 32,
        "llama_4_scaling_beta": 0.1,
    }
    config = hf.Mistral3Config(
        text_config=decoder(
            text_tokenizer, "ministral3", rope_parameters=rope, max_position_embeddings=2048
        ),
        vision_config=vit() | {"model_type": "pixtral", "image_size": 256},
        image_token_index=processor.image_token_id,
    )
    return config, processor


def lfm2_vl(corpus: Iterable[str]) -> ConfigAndProcessor:
    """An image of more than about 70 pixels a side becomes tiles and a thumbnail."""
    specials = ["<|pad|>", "<|startoftext|>", "<|im_start|>", "<|im_end|>"]
    specials += ["<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
    for row in range(1, 11):
        specials += [f"<|img_row_{row}_col_{column}|>" for column in range(1, 11)]
    text_tokenizer = tokenizer(
        corpus,
        specials,
        "<|startoftext|> $A",
        bos_token="<|startoftext|>",
        eos_token="<|im_end|>",
        pad_token="<|pad|>",
    )
    text_tokenizer.add_tokens(["<think>", "</think>", "<|tool_call_start|>", "<|tool_call_end|>"])
    image_processor = hf.Lfm2VlImageProcessor(
        size={"height": 48, "width": 48},
        tile_size=48,
        max_tiles=4,
        encoder_patch_size=8,
        min_image_tokens=4,
        max_image_tokens=9,
    )
    template = "{{ bos_token }}" + chatml("<image>")
    processor = hf.Lfm2VlProcessor(image_processor, text_tokenizer, chat_template=template)
    text = decoder(
        text_tokenizer,
        "lfm2",
        num_hidden_layers=4,
        layer_types=["conv", "full_attention"] * 2,
        head_dim=8,
        block_auto_adjust_ff_dim=False,
    )
    config = hf.Lfm2VlConfig(
        text_config=text,
        vision_config=siglip() | {"model_type": "siglip2_vision_model", "num_patches": 16},
        image_token_id=processor.image_token_id,
        projector_hidden_size=32,
    )
    return config, processor


def glm_ocr(corpus: Iterable[str]) -> ConfigAndProcessor:
    """No token closes a turn: the model stops by opening the user's next one."""
    vision_tokens = {
        "image_token_id": "<|image|>",
        "video_token_id": "<|video|>",
        "image_start_token_id": "<|begin_of_image|>",
        "image_end_token_id": "<|end_of_image|>",
        "video_start_token_id": "<|begin_of_video|>",
        "video_end_token_id": "<|end_of_video|>",
    }
    roles = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
    text_tokenizer = tokenizer(
        corpus,
        ["<|endoftext|>", "[gMASK]", "<sop>", *roles, *vision_tokens.values()],
        bos_token=None,
        eos_token="<|endoftext|>",
        pad_token="<|endoftext|>",
    )
    arguments = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
    text_tokenizer.add_tokens([*QWEN3_TOKENS, *arguments, "/nothink"])
    template = "[gMASK]<sop>" + turns(
        user="<|user|>\n{}",
        assistant="<|assistant|>\n{}",
        image="<|begin_of_image|><|image|><|end_of_image|>",
        prompt="<|assistant|>\n",
        video="<|begin_of_video|><|video|><|end_of_video|>",
    )
    processor = hf.Glm46VProcessor(
        hf.Glm46VImageProcessor(**merged_patches(frames=2)),  # it counts an image as two frames
        text_tokenizer,
        hf.Glm46VVideoProcessor(**merged_patches(frames=2)),
        chat_template=template,
    )
    vocabulary = text_tokenizer.get_vocab()
    text = decoder(
        text_tokenizer,
        "glm_ocr_text",
        rope_parameters=mrope([2, 3, 3]),
        eos_token_id=[vocabulary["<|endoftext|>"], vocabulary["<|user|>"]],
    )
    ids = {name: vocabulary[token] for name, token in vision_tokens.items()}
    return hf.GlmOcrConfig(text_config=text, vision_config=tower(), **ids), processor


def paddleocr_vl(corpus: Iterable[str]) -> ConfigAndProcessor:
    """The roles are plain words, and only an answer ends with a token."""
    vision_tokens = {
        "image_token_id": "<|IMAGE_PLACEHOLDER|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|IMAGE_START|>",
        "vision_end_token_id": "<|IMAGE_END|>",
    }
    text_tokenizer = tokenizer(
        corpus,
        ["<|begin_of_sentence|>", *vision_tokens.values()],
        extra_special_tokens={"image_token": "<|IMAGE_PLACEHOLDER|>"},
    )
    template = "<|begin_of_sentence|>" + turns(
        user="User: {}\n",
        assistant="Assistant: {}</s>",
        image="<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>",
        prompt="Assistant: ",
    )
    processor = hf.PaddleOCRVLProcessor(
        hf.PaddleOCRVLImageProcessor(**merged_patches()), text_tokenizer, chat_template=template
    )
    text = decoder(
        text_tokenizer,
        "paddleocr_vl_text",
        rope_parameters=mrope([2, 3, 3]),
        tie_word_embeddings=False,
    )
    vocabulary = text_tokenizer.get_vocab()
    ids = {name: vocabulary[token] for name, token in vision_tokens.items()}
    config = hf.PaddleOCRVLConfig(
        text_config=text, vision_config=vit(), tie_word_embeddings=False, **ids
    )
    return config, processor
