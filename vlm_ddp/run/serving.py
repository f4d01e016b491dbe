"""Settings that we keep in code or in `vlm_ddp.json`, written where servers look for them.

docs/serving.md says what each server reads.
"""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel

from vlm_ddp.dataset.rows import records
from vlm_ddp.inputs import PromptEncoder, chat_defaults
from vlm_ddp.inputs.chat import ChatEncoder
from vlm_ddp.nets.loading import expert_layout
from vlm_ddp.util.checkpoint_format import read_json
from vlm_ddp.util.checkpoint_info import Info


def state_ties(net: PreTrainedModel) -> None:
    """`transformers` reads this flag from the outer config, and vLLM often from the text's."""
    text_config = net.config.get_text_config(decoder=True)
    head = net.get_output_embeddings()
    if head is None or net.config.is_encoder_decoder:
        return
    for config in (net.config, text_config):
        config.tie_word_embeddings = head.weight is net.get_input_embeddings().weight


def limits(encoder: PromptEncoder, info: Info, dtype: torch.dtype) -> list[str]:
    """What no file of ours can make a server do."""
    found = []
    if not isinstance(encoder, ChatEncoder):
        found.append(
            "This model has no chat template, so servers refuse a plain request. "
            "`transformers serve` answers the client in README.md, which sends one and streams."
        )
    elif lacks_start_token(encoder):
        found.append(
            "vLLM leaves out this model's start token, unless a request has "
            '`extra_body={"add_special_tokens": True}`.'
        )
    if encoder.image_fit:
        found.append(
            f"No server makes images square as in training (--image-fit {encoder.image_fit}). "
            "The client must, as the one in README.md does."
        )
    if encoder.longest_edge:
        found.append(
            f"No server shrinks images to {encoder.longest_edge} pixels as in training. "
            "The client must, as the one in README.md does."
        )
    tile = getattr(encoder.processor.image_processor, "max_image_size", None)
    if isinstance(tile, dict) and tile["longest_edge"] != encoder.config.vision_config.image_size:
        found.append(
            "--max-pixels made this model's tiles smaller, and vLLM and llama.cpp take only "
            "whole ones. Use `transformers serve`."
        )
    elif isinstance(tile, dict) and has_one_tile(encoder.processor.image_processor):
        found.append(
            "llama.cpp puts a blank line before an image of one tile, which changes some answers. "
            f"For llama.cpp, train with --image-size {2 * tile['longest_edge']} or more."
        )
    if any(question.schema for question in records.trained_questions(info)):
        found.append(
            "A server doesn't hold JSON to the trained keys and types, as evaluate.py and "
            "vlm_ddp.load do. Check what it returns."
        )
    if info.edits:
        found.append(f"No server runs the edits that it trained with: {', '.join(info.edits)}.")
    if info.qlora:
        found.append(
            "The adapter trained on 4-bit weights, and these are whole. Answers may differ."
        )
    if dtype != torch.float32:
        found.append("The weights are rounded to 16 bits. Answers may differ.")
    return found


def has_one_tile(image_processor: Any) -> bool:
    is_larger = (
        image_processor.size["longest_edge"] > image_processor.max_image_size["longest_edge"]
    )
    return not (is_larger and image_processor.do_image_splitting)


def lacks_start_token(encoder: ChatEncoder) -> bool:
    """We can't add it to the chat template, or a plain call of the processor would give two."""
    text = encoder.render([{"role": "user", "content": [{"type": "text", "text": "x"}]}])
    return encoder.with_bos(text) != text


def write_defaults(folder: Path, encoder: PromptEncoder, info: Info) -> None:
    """Change the files of a saved model and processor."""
    # Without a temperature, vLLM and llama.cpp sample. `GenerationConfig` won't save one of 0.
    greedy = {"do_sample": False, "temperature": 0.0, "use_cache": True}
    update(folder / "generation_config.json", greedy | {"eos_token_id": sorted(encoder.stop)})
    write_tokenizer(folder, markup_of(encoder), without_embedding(folder, encoder))
    if encoder.config.model_type == expert_layout.MODEL_TYPE:
        for file in folder.glob("model*.safetensors"):
            expert_layout.transpose(file, file)
    drop_absent_layers(folder)
    vision = read_json(folder / "config.json").get("vision_config") or {}
    if "default_output_length" in vision:  # vLLM sizes Gemma 4's images by this
        vision["default_output_length"] = encoder.processor.image_processor.max_soft_tokens
        update(folder / "config.json", {"vision_config": vision})
    if isinstance(encoder, ChatEncoder):
        questions = records.trained_questions(info)
        only_question = questions[0].text if len(questions) == 1 else ""
        file = folder / "chat_template.jinja"
        own = file.read_text(encoding="utf-8")
        speaker = speaker_before_images(encoder)
        worded = chat_defaults.added(own, encoder.template, info.system, only_question, speaker)
        file.write_text(worded, encoding="utf-8")


def speaker_before_images(encoder: ChatEncoder) -> str:
    """Such as "User:", if a space follows it before text but not before an image."""
    text = {"type": "text", "text": "\0"}
    before_text, _, _ = encoder.render([{"role": "user", "content": [text]}]).partition("\0")
    with_image = encoder.render([{"role": "user", "content": [{"type": "image"}, text]}])
    without_space = before_text.removesuffix(" ")
    if with_image.startswith(before_text) or not with_image.startswith(without_space):
        return ""
    return re.split(r"[\s>]", without_space)[-1]


def markup_of(encoder: PromptEncoder) -> set[str]:
    """Servers drop every special token from an answer, even a model's words such as <loc_12>.

    So only the tokens that frame a turn or have a role may stay special. These are the others.
    """
    tokenizer = encoder.tokenizer
    with_a_role = set(tokenizer.special_tokens_map.values())
    markup = set()
    for number, token in tokenizer.added_tokens_decoder.items():
        if token.special and number not in encoder.control and token.content not in with_a_role:
            markup.add(token.content)
    return markup


def without_embedding(folder: Path, encoder: PromptEncoder) -> set[str]:
    """Whenever it loads, SmolVLM's processor adds that model's end of a turn to the tokenizer.
    granite-docling has no embedding for it, and llama.cpp's converter refuses such a token."""
    end = getattr(encoder.processor, "end_of_utterance_token", None)
    if not end or encoder.tokenizer.convert_tokens_to_ids(end) != len(encoder.tokenizer) - 1:
        return set()
    if len(encoder.tokenizer) <= read_json(folder / "config.json")["text_config"]["vocab_size"]:
        return set()
    return {end}


def write_tokenizer(folder: Path, markup: set[str], dropped: set[str]) -> None:
    """The `markup` is no longer special, and the `dropped` tokens are gone. No other id changes."""
    listed = read_json(folder / "tokenizer_config.json").get("extra_special_tokens")
    changes: dict[str, Any] = {"clean_up_tokenization_spaces": False}
    if isinstance(listed, list):
        not_special = markup | dropped
        changes["extra_special_tokens"] = [token for token in listed if token not in not_special]
    update(folder / "tokenizer_config.json", changes)
    if not markup and not dropped:
        return

    tokens = read_json(folder / "tokenizer.json")["added_tokens"]
    for token in tokens:
        if token["content"] in markup:
            token["special"] = False
    kept = [token for token in tokens if token["content"] not in dropped]
    update(folder / "tokenizer.json", {"added_tokens": kept})


def drop_absent_layers(folder: Path) -> None:
    """A config may count a layer for speculative decoding whose tensors are gone. llama.cpp would
    refuse the model for that."""
    text_config = read_json(folder / "config.json").get("text_config") or {}
    if not text_config.get("mtp_num_hidden_layers"):
        return
    for file in folder.glob("model*.safetensors"):
        with safe_open(file, "pt") as stored:
            if any(name.startswith("mtp.") for name in stored.keys()):  # noqa: SIM118
                return
    update(folder / "config.json", {"text_config": text_config | {"mtp_num_hidden_layers": 0}})


def update(file: Path, changes: dict[str, Any]) -> None:
    text = json.dumps(read_json(file) | changes, indent=2, ensure_ascii=False)
    file.write_text(text + "\n", encoding="utf-8")
