"""Gemma 3, Gemma 4 and PaliGemma."""

from collections.abc import Iterable
from typing import Any

import transformers as hf

from vlm_ddp.nets.random_models.parts import ConfigAndProcessor, decoder, siglip, tokenizer, turns


def gemma_tokenizer(
    corpus: Iterable[str], specials: list[str], frame: str, named: dict[str, str]
) -> hf.PreTrainedTokenizerFast:
    text_tokenizer = tokenizer(
        corpus,
        ["<bos>", "<eos>", *specials, *named.values()],
        frame,
        bos_token="<bos>",
        eos_token="<eos>",
        extra_special_tokens=named,
    )
    text_tokenizer.add_tokens(["\n\n", "\n\n\n"])
    return text_tokenizer


def sliding_decoder(
    text_tokenizer: hf.PreTrainedTokenizerFast, model_type: str, end_of_turn: str
) -> dict[str, Any]:
    """Only the model's configuration says that the end of a turn stops generation."""
    return decoder(
        text_tokenizer,
        model_type,
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=8,
        eos_token_id=text_tokenizer.convert_tokens_to_ids(["<eos>", end_of_turn]),
    )


def gemma3(corpus: Iterable[str]) -> ConfigAndProcessor:
    """An image is 16 tokens, twice the window. The template and the tokenizer each add a BOS."""
    named = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    specials = ["<start_of_turn>", "<end_of_turn>"]
    text_tokenizer = gemma_tokenizer(corpus, specials, "<bos> $A", named)
    template = "{{ bos_token }}" + turns(
        user="<start_of_turn>user\n{}<end_of_turn>\n",
        assistant="<start_of_turn>model\n{}<end_of_turn>\n",
        image="<start_of_image>",
        prompt="<start_of_turn>model\n",
    )
    processor = hf.Gemma3Processor(
        hf.Gemma3ImageProcessor(size={"height": 64, "width": 64}),
        text_tokenizer,
        chat_template=template,
        image_seq_length=16,
    )
    text = sliding_decoder(text_tokenizer, "gemma3_text", "<end_of_turn>")
    config = hf.Gemma3Config(
        text_config=text | {"query_pre_attn_scalar": 16},
        vision_config=siglip() | {"image_size": 64},
        mm_tokens_per_image=16,
        boi_token_index=text_tokenizer.boi_token_id,
        eoi_token_index=text_tokenizer.eoi_token_id,
        image_token_index=text_tokenizer.image_token_id,
    )
    return config, processor


def gemma4(corpus: Iterable[str]) -> ConfigAndProcessor:
    """The small models' per-layer inputs and shared keys, with the large ones' two-way images.

    Every image is scaled to nearly 70 tokens, the lowest limit that the processor accepts.
    There is no audio tower.
    """
    named = {
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "image_token": "<|image|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
        "audio_token": "<|audio|>",
    }
    specials = ["<|video|>", "<|think|>", '<|"|>']
    for name in ("turn", "channel", "tool", "tool_call", "tool_response"):
        specials += [f"<|{name}>", f"<{name}|>"]
    text_tokenizer = gemma_tokenizer(corpus, specials, "$A", named)
    template = "{{ bos_token }}" + turns(
        user="<|turn>user\n{}<turn|>\n",
        assistant="<|turn>model\n{}<turn|>\n",
        image="<|image|>",
        prompt="<|turn>model\n",
        video="<|video|>",
    )
    patches: dict[str, Any] = {"patch_size": 4, "pooling_kernel_size": 2}
    processor = hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(),
        hf.Gemma4ImageProcessor(max_soft_tokens=70, **patches),
        text_tokenizer,
        hf.Gemma4VideoProcessor(max_soft_tokens=70, num_frames=2, **patches),
        chat_template=template,
        image_seq_length=70,
    )
    text = sliding_decoder(text_tokenizer, "gemma4_text", "<turn|>") | {
        "global_head_dim": 32,
        "vocab_size_per_layer_input": len(text_tokenizer),
        "hidden_size_per_layer_input": 8,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 3.0,
        "use_bidirectional_attention": "vision",
    }
    vision = patches | {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "position_embedding_size": 280,
        "use_clipped_linears": True,
    }
    config = hf.Gemma4Config(
        text_config=text,
        vision_config=vision,
        boi_token_id=text_tokenizer.boi_token_id,
        eoi_token_id=text_tokenizer.eoi_token_id,
        image_token_id=text_tokenizer.image_token_id,
        video_token_id=processor.video_token_id,
        boa_token_id=text_tokenizer.boa_token_id,
        eoa_token_index=text_tokenizer.eoa_token_id,
        audio_token_id=text_tokenizer.audio_token_id,
    )
    return config, processor


def paligemma(corpus: Iterable[str]) -> ConfigAndProcessor:
    """It has no chat template: the processor takes the answer as `suffix`."""
    text_tokenizer = gemma_tokenizer(corpus, [], "<bos> $A", {"image_token": "<image>"})
    image_processor = hf.SiglipImageProcessor(size={"height": 32, "width": 32})
    image_processor.image_seq_length = 16
    # This adds 1,152 tokens for boxes and masks, so it comes before the vocabulary is counted.
    processor = hf.PaliGemmaProcessor(image_processor, text_tokenizer)
    config = hf.PaliGemmaConfig(
        text_config=decoder(text_tokenizer, "gemma"),
        vision_config=siglip(),
        image_token_index=processor.image_token_id,
        vocab_size=len(text_tokenizer),
        projection_dim=32,
        hidden_size=32,
    )
    return config, processor
