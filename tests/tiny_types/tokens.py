"""A small tokenizer for a processor, and a config's token ids in it."""

import inspect
import re
import string
from typing import Any

import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tiny_types import families
from vlm_ddp.nets import random_models

CORPUS = [
    "What does the image describe? What is the text in the image? What colour is the shape?",
    "A red circle in the top left corner. A blue square in the bottom right corner.",
    "system user assistant USER: ASSISTANT: User: Assistant:",
]
# Such as <image>, <|im_end|>, </img> and [IMG_END].
SPECIAL = re.compile(r"<[|/]?[A-Za-z][\w:]+\|?>|<turn\|>|\[/?[A-Z][A-Z_]+\]")
SMALL_VOCABULARY = 2000  # a size up to this was set on purpose, and stays
TOKEN_ID = re.compile(r"(\w+?)(_token_id|_token_index|_id)")


def tokenizer(model_type: str, processor_class: type) -> hf.PreTrainedTokenizerFast:
    """It has the tokens that the processor's source spells out, or reads from a tokenizer."""
    if model_type == "fuyu":
        return fuyu_tokenizer()
    family = families.of(model_type)
    source = inspect.getsource(processor_class)
    spelt = SPECIAL.findall(source + (family.template() or ""))
    named = {f"{name}_token": token for name, token in family.named.items()}
    optional = re.findall(r'attr\(tokenizer, "(\w+_token)', source)
    for name in re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source):
        if name not in optional + hf.PreTrainedTokenizerFast.SPECIAL_TOKENS_ATTRIBUTES:
            named.setdefault(name, f"<{name}>")
    specials = list(dict.fromkeys([*spelt, *named.values(), *family.unnamed]))
    return random_models.tokenizer(
        CORPUS, specials, family.frame, eos_token=family.chat.eos, extra_special_tokens=named
    )


def fuyu_tokenizer() -> hf.PreTrainedTokenizerFast:
    """Fuyu's processor drops the first token, the word start that SentencePiece puts there."""
    pieces = ["<pad>", "<unk>", "▁", "|SPEAKER|", "|NEWLINE|", *string.printable]
    pieces += [f"<0x0{number}>" for number in range(5)]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=1))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.decoder = decoders.Metaspace()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        unk_token="<unk>",
        mask_token="<mask>",
    )


def point_at_tokens(settings: dict[str, Any], processor: hf.ProcessorMixin) -> None:
    """Set the token ids and vocabulary sizes of a config and of its parts."""
    for name, value in settings.items():
        if isinstance(value, dict) and "model_type" in value:
            point_at_tokens(value, processor)
        elif isinstance(value, families.Token):
            settings[name] = processor.tokenizer.convert_tokens_to_ids(value.text)
        elif isinstance(value, list) and value and isinstance(value[0], families.Token):
            settings[name] = processor.tokenizer.convert_tokens_to_ids([t.text for t in value])
        elif name == "vocabulary_map":
            settings[name] = processor.tokenizer.get_vocab()
        elif name in ("vocab_size", "unpadded_vocab_size", "vocab_size_per_layer_input"):
            if value and value > SMALL_VOCABULARY:
                settings[name] = len(processor.tokenizer)
        elif (match := TOKEN_ID.fullmatch(name)) and "layer" not in name:
            settings[name] = token_id(match[1], processor)


def token_id(role: str, processor: hf.ProcessorMixin) -> int:
    """The id of the token for a role such as "image", or of one that no prompt holds."""
    tokenizer = processor.tokenizer
    role = {"decoder_start": "bos", "forced_eos": "eos", "sep": "eos"}.get(role, role)
    for owner in (tokenizer, processor):
        if token := getattr(owner, f"{role}_token", None):
            return tokenizer.convert_tokens_to_ids(str(token))
    return tokenizer.mask_token_id
