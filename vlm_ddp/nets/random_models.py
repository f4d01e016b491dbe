"""Models of the real classes with random weights, made without a download: real sizes to time, and tiny ones."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from vlm_ddp.synthetic import demo, shapes
from vlm_ddp.util import storage
from vlm_ddp.util.errors import UserError


def turns(user: str, assistant: str, image: str, prompt: str, video: str = "") -> str:
    """A chat template. In `user` and `assistant`, {} stands for the content; a system turn looks like a user's."""
    content = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for c in m.content %}"
        f"{{{{ c.text if c.type == 'text' else {image!r} if c.type == 'image' else {video!r} }}}}"
        "{% endfor %}{% endif %}"
    )

    def turn(shape: str) -> str:
        return content.join(f"{{{{ {side!r} }}}}" for side in shape.split("{}"))

    return (
        f"{{% for m in messages %}}{{% if m.role == 'assistant' %}}{turn(assistant)}"
        f"{{% else %}}{turn(user)}{{% endif %}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{{{{ {prompt!r} }}}}{{% endif %}}"
    )


def tokenizer(corpus: Iterable[str], specials: list[str], frame: str = "$A", **named: Any) -> Any:
    """Byte-level BPE learnt from `corpus`, so that texts like it have about the usual number of tokens."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    basics = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=basics, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(corpus, trainer)
    core.add_special_tokens(specials)
    core.post_processor = processors.TemplateProcessing(
        single=frame, special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    names = {
        "bos_token": "<s>",
        "pad_token": "<pad>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "mask_token": "<mask>",
    }
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **names | named)


def llama(words: Any, tiny: bool) -> dict[str, Any]:
    width, inner, depth, heads, shared = (32, 48, 2, 4, 2) if tiny else (576, 1536, 30, 9, 3)
    return {
        "model_type": "llama",
        "vocab_size": len(words) if tiny else 49280,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": shared,
        "max_position_embeddings": 512 if tiny else 8192,
        "initializer_range": 0.1 if tiny else 0.02,
        **{"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": words.eos_token_id},
    }


def vit(tiny: bool) -> dict[str, Any]:
    names = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "image_size",
        "patch_size",
    )
    return dict(
        zip(names, (16, 32, 2, 2, 32, 8) if tiny else (768, 3072, 12, 12, 512, 16), strict=True)
    )


def smolvlm(corpus: Iterable[str], tiny: bool) -> tuple[Any, Any]:
    """SmolVLM-256M."""
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    specials = [
        "<image>",
        "<fake_token_around_image>",
        "<global-img>",
        "<end_of_utterance>",
        *tiles,
    ]
    words, side = tokenizer(corpus, specials, eos_token="<end_of_utterance>"), 32 if tiny else 512
    pictures = hf.Idefics3ImageProcessor(
        size={"longest_edge": 2 * side}, max_image_size={"longest_edge": side}
    )
    template = turns(
        "User:{}<end_of_utterance>\n", "Assistant: {}<end_of_utterance>\n", "<image>", "Assistant:"
    )
    processor = hf.Idefics3Processor(
        pictures, words, image_seq_len=4 if tiny else 64, chat_template=template
    )
    config = hf.Idefics3Config(
        vision_config=vit(tiny),
        text_config=llama(words, tiny),
        scale_factor=2 if tiny else 4,
        image_token_id=processor.image_token_id,
        pad_token_id=1,
    )
    return config, processor


def smolvlm2(corpus: Iterable[str], tiny: bool) -> tuple[Any, Any]:
    """The same layers, with a processor that takes clips."""
    first, older = smolvlm(corpus, tiny)
    sizes = {name: getattr(older.image_processor, name) for name in ("size", "max_image_size")}
    processor = hf.SmolVLMProcessor(
        hf.SmolVLMImageProcessor(**sizes),
        older.tokenizer,
        hf.SmolVLMVideoProcessor(**dict.fromkeys(sizes, sizes["max_image_size"])),
        image_seq_len=older.image_seq_len,
        chat_template=older.chat_template,
    )
    shared = {
        name: getattr(first, name) for name in ("scale_factor", "image_token_id", "pad_token_id")
    }
    return hf.SmolVLMConfig(
        vision_config=vit(tiny), text_config=first.text_config, **shared
    ), processor


def llava(corpus: Iterable[str], tiny: bool) -> tuple[Any, Any]:
    """As in LLaVA-1.5, the template has no end-of-turn token and the tokenizer adds the first token."""
    words, vision = (
        tokenizer(corpus, ["<image>"], "<s> $A", extra_special_tokens={"image_token": "<image>"}),
        vit(tiny),
    )
    side = vision["image_size"]
    processor = hf.LlavaProcessor(
        hf.CLIPImageProcessor(
            size={"shortest_edge": side}, crop_size={"height": side, "width": side}
        ),
        words,
        patch_size=vision["patch_size"],
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=turns("USER: {} ", "ASSISTANT: {} ", "<image>\n", "ASSISTANT:"),
    )
    vision["model_type"] = "clip_vision_model"
    return hf.LlavaConfig(
        vision_config=vision, text_config=llama(words, tiny), image_token_id=words.image_token_id
    ), processor


def qwen2_vl(corpus: Iterable[str], tiny: bool) -> tuple[Any, Any]:
    """Tiny only. Its embeddings are tied, as in the 2B model."""
    specials = [
        "<|im_start|>",
        "<|im_end|>",
        "<|vision_start|>",
        "<|vision_end|>",
        "<|image_pad|>",
        "<|video_pad|>",
    ]
    words = tokenizer(corpus, specials, eos_token="<|im_end|>")
    start, end, image, video = words.convert_tokens_to_ids(specials[2:])
    user, assistant = (f"<|im_start|>{role}\n{{}}<|im_end|>\n" for role in ("user", "assistant"))
    areas, seen = (
        {"shortest_edge": 28 * 28, "longest_edge": 12 * 28 * 28},
        "<|vision_start|><|{}_pad|><|vision_end|>",
    )
    processor = hf.Qwen2VLProcessor(
        hf.Qwen2VLImageProcessor(size=dict(areas)),
        words,
        hf.Qwen2VLVideoProcessor(size=dict(areas)),
        chat_template=turns(
            user, assistant, seen.format("image"), "<|im_start|>assistant\n", seen.format("video")
        ),
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = hf.Qwen2VLConfig(
        text_config=llama(words, tiny) | {"model_type": "qwen2_vl_text", "rope_parameters": rope},
        vision_config={"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2},
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
        tie_word_embeddings=True,
    )
    return config, processor


def florence2(corpus: Iterable[str], tiny: bool, grown: bool = False) -> tuple[Any, Any]:
    """Florence-2-base, with its dropout and drop path of 0.1. Tiny but `grown`, it is large enough to learn shapes."""
    places = [f"<loc_{n}>" for n in range(10 if tiny and not grown else 1000)]
    words = tokenizer(
        corpus, [*places, "<image>"], "<s> $A </s>", extra_special_tokens={"image_token": "<image>"}
    )
    side, width, depth, heads = (
        (128, 128, 2, 4) if grown else (64, 32, 2, 4) if tiny else (768, 768, 6, 12)
    )
    pictures = hf.CLIPImageProcessor(
        size={"height": side, "width": side},
        do_center_crop=False,
        image_mean=[0.485, 0.456, 0.406],
        image_std=[0.229, 0.224, 0.225],
    )
    pictures.image_seq_length = (side // 32) ** 2 + 1
    text = {
        "model_type": "bart",
        "vocab_size": len(words) if tiny else 51328,
        "d_model": width,
        "max_position_embeddings": 256 if tiny else 1024,
        "init_std": 0.1 if tiny else 0.02,
        **dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0.1),
    }
    for half in ("encoder", "decoder"):
        text |= {
            f"{half}_layers": depth,
            f"{half}_attention_heads": heads,
            f"{half}_ffn_dim": (2 if tiny else 4) * width,
        }
    vision: dict[str, Any] = {"projection_dim": width}
    if tiny:
        vision |= {
            "embed_dim": [8, 8, 16, 16],
            "depths": [1] * 4,
            "num_heads": [2] * 4,
            "num_groups": [2] * 4,
        }
        vision |= {"window_size": 4, "mlp_ratio": 2.0} | (
            {"embed_dim": [16, 32, 64, 128], "initializer_range": 0.1} if grown else {}
        )
    config = hf.Florence2Config(
        text_config=text, vision_config=vision, image_token_id=words.image_token_id
    )
    return config, hf.Florence2Processor(pictures, words)


BUILDERS: dict[str, Any] = {
    builder.__name__: builder for builder in (florence2, smolvlm, smolvlm2, llava, qwen2_vl)
}


def write(
    family: str, folder: Path, corpus: Iterable[str], tiny: bool = False, **options: bool
) -> Path:
    config, processor = BUILDERS[family](corpus, tiny, **options)
    torch.manual_seed(0)
    net = hf.AutoModelForImageTextToText.from_config(config)
    net.to(torch.float32 if tiny else torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def small(family: str) -> Path:
    """`--model random:FAMILY`. Its tokenizer knows the words of the drawn datasets."""
    if family not in BUILDERS:
        raise UserError(f"there is no model random:{family}, only {', '.join(BUILDERS)}")
    words = [*shapes.COLOURS, *shapes.SHAPES, *shapes.CORNERS, *shapes.WORDS, *demo.CITIES.split()]
    corpus = ["What does the image describe? What is the text in the image? A in the corner."]
    corpus += ["Locate the objects with category name in the image. What colour is the shape?"]
    corpus += [lead + word for word in words for lead in ("", " ")]
    options = {"grown": True} if family == "florence2" else {}
    key = repr((family, corpus)).encode() + Path(__file__).read_bytes()
    return storage.cached_folder(
        "new_models", key, lambda folder: write(family, folder, corpus, tiny=True, **options)
    )
