"""Join a vision encoder and a language model into a `transformers` LLaVA model with a new projector."""

from pathlib import Path
from typing import Any

import torch
import transformers as hf

from vlm_ddp.nets import model_files
from vlm_ddp.util import storage
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import UserError, first_line

IMAGE_TOKEN = "<image>"
# A language model's template takes plain strings. This goes in front of it, and flattens each message's parts.
FLATTEN = (
    "{%- set flat = namespace(messages=[]) -%}{%- for m in messages -%}{%- set text -%}"
    "{%- if m.content is string -%}{{ m.content }}{%- else -%}{%- for part in m.content -%}"
    "{{ part.text if part.type == 'text' else '<image>\\n' }}{%- endfor -%}{%- endif -%}{%- endset -%}"
    "{%- set flat.messages = flat.messages + [{'role': m.role, 'content': text}] -%}{%- endfor -%}"
    "{%- set messages = flat.messages -%}"
)
WITHOUT_CHAT = (  # for a base model, which has no template of its own
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)


def llava(
    vision_name: str, language_name: str, side: int | None, seed: int
) -> model_files.ModelFiles:
    """Made once in the cache, so that ranks map it from its files like any other model."""
    vision, language = model_files.locate(vision_name), model_files.locate(language_name)
    vision.download()
    language.download()
    small_files = [
        file
        for part in (vision, language)
        for kind in model_files.SMALL_FILES
        for file in part.folder.glob(kind)
    ]
    key = (
        vision.fingerprint(),
        language.fingerprint(),
        model_files.digest([*sorted(small_files), Path(__file__)]),
        side,
        seed,
    )

    def assemble(folder: Path) -> None:
        log.info(f"Joining {vision_name} and {language_name}.")
        torch.manual_seed(seed)
        write(vision, language, side, folder)

    folder = storage.cached_folder("assembled", repr(key).encode(), assemble)
    return model_files.ModelFiles(
        str(folder),
        folder,
        info={"trained_from": f"{vision.public_name} and {language.public_name}"},
    )


def config_of(vision: Any, text: Any, image_token_id: int, class_tokens: int) -> Any:
    text.tie_word_embeddings = (
        False  # LLaVA's class can only tie embeddings that are named as Llama's are
    )
    strategy = "default" if class_tokens else "full"  # "default" drops the first token
    return hf.LlavaConfig(
        vision_config=vision,
        text_config=text,
        image_token_id=image_token_id,
        vision_feature_select_strategy=strategy,
    )


def write(
    vision: model_files.ModelFiles, language: model_files.ModelFiles, side: int | None, folder: Path
) -> None:
    try:
        pictures = hf.AutoImageProcessor.from_pretrained(vision.folder, trust_remote_code=False)
        words = hf.AutoTokenizer.from_pretrained(language.folder, trust_remote_code=False)
        config = getattr(
            vision.config(), "vision_config", vision.config()
        )  # CLIP's also has a text half
        tower = model_files.load(
            vision, torch.float32, hf.AutoModel, optional=("pooler.",), config=config
        )
        reader = model_files.load(language, kind=hf.AutoModelForCausalLM)
    except (OSError, ValueError) as error:
        raise UserError(
            f"can't join {vision.name} and {language.name}: {first_line(error)}"
        ) from None
    mixers = set(getattr(reader.config, "layer_types", None) or ()) - {
        "full_attention",
        "sliding_attention",
    }
    if mixers or not reader._supports_attention_backend or not tower._supports_attention_backend:
        raise UserError(
            f"{language.name} or {vision.name} mixes tokens by other means than the usual attention"
        )

    side = side or (pictures.crop_size or pictures.size).height or pictures.size.shortest_edge
    class_tokens = count_class_tokens(tower, side, vision.name)
    square = {"height": side, "width": side}
    sizes = (
        {"size": {"shortest_edge": side}, "crop_size": square}
        if pictures.do_center_crop
        else {"size": square}
    )
    pictures = type(pictures).from_dict(pictures.to_dict() | sizes)
    add_image_token(words, reader)

    config = config_of(
        tower.config, reader.config, words.convert_tokens_to_ids(IMAGE_TOKEN), class_tokens
    )
    config.image_seq_length = (side // tower.config.patch_size) ** 2
    with torch.device("meta"):
        net = hf.LlavaForConditionalGeneration(config)
    net.model.vision_tower, net.model.language_model, net.lm_head = (
        tower,
        reader.base_model,
        reader.lm_head,
    )
    net.model.multi_modal_projector = type(net.model.multi_modal_projector)(config)
    net.generation_config.eos_token_id, net.generation_config.pad_token_id = (
        words.eos_token_id,
        words.pad_token_id,
    )
    model_files.save(net, net.to(reader.dtype).state_dict(), folder, {}, reader.dtype)
    hf.LlavaProcessor(
        pictures,
        words,
        patch_size=tower.config.patch_size,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=class_tokens,
        chat_template=FLATTEN
        + (words.get_chat_template() if words.chat_template else WITHOUT_CHAT),
    ).save_pretrained(folder)


@torch.no_grad()
def count_class_tokens(tower: Any, side: int, name: str) -> int:
    try:
        tokens = (
            tower(torch.zeros(1, 3, side, side), output_hidden_states=True)
            .hidden_states[-2]
            .shape[1]
        )
        extra = tokens - (side // tower.config.patch_size) ** 2
    except (ValueError, RuntimeError, TypeError, AttributeError) as error:
        raise UserError(
            f"{name} doesn't turn {side} by {side} pixels into patch tokens: {first_line(error)}"
        ) from None
    if extra not in (0, 1):
        raise UserError(
            f"{name} gives {tokens} tokens, and LLaVA takes one for each patch, after one class token or none"
        )
    return int(extra)


@torch.no_grad()
def add_image_token(words: Any, reader: Any) -> None:
    words.add_tokens([IMAGE_TOKEN], special_tokens=True)
    words.pad_token = words.pad_token or words.unk_token or words.eos_token
    if len(words) > (rows := reader.config.vocab_size):
        reader.resize_token_embeddings(len(words), mean_resizing=False)
        reader.lm_head.weight[rows:] = reader.lm_head.weight[:rows].mean(
            0
        )  # a logit that is never the highest
    reader.lm_head.weight = torch.nn.Parameter(reader.lm_head.weight.clone())
