"""Florence-2, SmolVLM, LLaVA and Qwen2-VL."""

from collections.abc import Iterable
from typing import Any

import transformers as hf

from vlm_ddp.nets.random_models.parts import ConfigAndProcessor, llama, tokenizer, turns, vit


def smolvlm(corpus: Iterable[str]) -> ConfigAndProcessor:
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    specials = [
        "<image>",
        "<fake_token_around_image>",
        "<global-img>",
        "<end_of_utterance>",
        *tiles,
    ]
    text_tokenizer = tokenizer(corpus, specials, eos_token="<end_of_utterance>")
    image_processor = hf.Idefics3ImageProcessor(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    template = turns(
        "User:{}<end_of_utterance>\n", "Assistant: {}<end_of_utterance>\n", "<image>", "Assistant:"
    )
    processor = hf.Idefics3Processor(
        image_processor, text_tokenizer, image_seq_len=4, chat_template=template
    )
    config = hf.Idefics3Config(
        vision_config=vit(),
        text_config=llama(text_tokenizer),
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=1,
    )
    return config, processor


def smolvlm2(corpus: Iterable[str]) -> ConfigAndProcessor:
    """The same layers, with a processor that takes clips."""
    base_config, base_processor = smolvlm(corpus)
    size = base_processor.image_processor.size
    tile_size = base_processor.image_processor.max_image_size
    processor = hf.SmolVLMProcessor(
        hf.SmolVLMImageProcessor(size=size, max_image_size=tile_size),
        base_processor.tokenizer,
        hf.SmolVLMVideoProcessor(size=tile_size, max_image_size=tile_size),
        image_seq_len=base_processor.image_seq_len,
        chat_template=base_processor.chat_template,
    )
    config = hf.SmolVLMConfig(
        vision_config=vit(),
        text_config=base_config.text_config,
        scale_factor=base_config.scale_factor,
        image_token_id=base_config.image_token_id,
        pad_token_id=base_config.pad_token_id,
    )
    return config, processor


def llava(corpus: Iterable[str]) -> ConfigAndProcessor:
    """As in LLaVA-1.5, no token ends a turn, and the tokenizer adds the first token."""
    text_tokenizer = tokenizer(
        corpus, ["<image>"], "<s> $A", extra_special_tokens={"image_token": "<image>"}
    )
    vision = vit()
    side = vision["image_size"]
    processor = hf.LlavaProcessor(
        hf.CLIPImageProcessor(
            size={"shortest_edge": side}, crop_size={"height": side, "width": side}
        ),
        text_tokenizer,
        patch_size=vision["patch_size"],
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=turns("USER: {} ", "ASSISTANT: {} ", "<image>\n", "ASSISTANT:"),
    )
    vision["model_type"] = "clip_vision_model"
    config = hf.LlavaConfig(
        vision_config=vision,
        text_config=llama(text_tokenizer),
        image_token_id=text_tokenizer.image_token_id,
    )
    return config, processor


def qwen2_vl(corpus: Iterable[str]) -> ConfigAndProcessor:
    """Its embeddings are tied, as in the 2B model."""
    specials = [
        "<|im_start|>",
        "<|im_end|>",
        "<|vision_start|>",
        "<|vision_end|>",
        "<|image_pad|>",
        "<|video_pad|>",
    ]
    text_tokenizer = tokenizer(corpus, specials, eos_token="<|im_end|>")
    start, end, image, video = text_tokenizer.convert_tokens_to_ids(specials[2:])
    template = turns(
        user="<|im_start|>user\n{}<|im_end|>\n",
        assistant="<|im_start|>assistant\n{}<|im_end|>\n",
        image="<|vision_start|><|image_pad|><|vision_end|>",
        prompt="<|im_start|>assistant\n",
        video="<|vision_start|><|video_pad|><|vision_end|>",
    )
    areas = {"shortest_edge": 28 * 28, "longest_edge": 12 * 28 * 28}
    processor = hf.Qwen2VLProcessor(
        hf.Qwen2VLImageProcessor(size=dict(areas)),
        text_tokenizer,
        hf.Qwen2VLVideoProcessor(size=dict(areas)),
        chat_template=template,
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = hf.Qwen2VLConfig(
        text_config=llama(text_tokenizer)
        | {"model_type": "qwen2_vl_text", "rope_parameters": rope},
        vision_config={"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2},
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
        tie_word_embeddings=True,
    )
    return config, processor


def florence2_processor(corpus: Iterable[str], side: int, locations: int) -> hf.Florence2Processor:
    places = [f"<loc_{n}>" for n in range(locations)]
    text_tokenizer = tokenizer(
        corpus, [*places, "<image>"], "<s> $A </s>", extra_special_tokens={"image_token": "<image>"}
    )
    image_processor = hf.CLIPImageProcessor(
        size={"height": side, "width": side},
        do_center_crop=False,
        image_mean=[0.485, 0.456, 0.406],
        image_std=[0.229, 0.224, 0.225],
    )
    image_processor.image_seq_length = (side // 32) ** 2 + 1
    return hf.Florence2Processor(image_processor, text_tokenizer)


def bart(width: int, depth: int, heads: int, mlp_width: int) -> dict[str, Any]:
    """Florence-2's language model, with its dropout."""
    text = {
        "model_type": "bart",
        "d_model": width,
        "dropout": 0.1,
        "attention_dropout": 0.1,
        "activation_dropout": 0.1,
    }
    for half in ("encoder", "decoder"):
        text |= {
            f"{half}_layers": depth,
            f"{half}_attention_heads": heads,
            f"{half}_ffn_dim": mlp_width,
        }
    return text


def florence2(corpus: Iterable[str], grown: bool = False) -> ConfigAndProcessor:
    """It has the real one's dropout and drop path of 0.1.

    `grown` makes it just large enough to learn the drawn shapes.
    """
    side, width, locations = (128, 128, 1000) if grown else (64, 32, 10)
    processor = florence2_processor(corpus, side, locations)
    text = bart(width, depth=2, heads=4, mlp_width=2 * width)
    text |= {
        "vocab_size": len(processor.tokenizer),
        "max_position_embeddings": 256,
        "init_std": 0.1,
    }
    vision = {
        "projection_dim": width,
        "embed_dim": [8, 8, 16, 16],
        "depths": [1] * 4,
        "num_heads": [2] * 4,
        "num_groups": [2] * 4,
        "window_size": 4,
        "mlp_ratio": 2.0,
    }
    if grown:
        vision |= {"embed_dim": [16, 32, 64, 128], "initializer_range": 0.1}
    config = hf.Florence2Config(
        text_config=text, vision_config=vision, image_token_id=processor.tokenizer.image_token_id
    )
    return config, processor
