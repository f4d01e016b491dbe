"""Join a vision encoder and a language model into a LLaVA model with a new projector."""

from pathlib import Path

import torch
import transformers as hf

from vlm_ddp.nets.loading import downloads, model_files
from vlm_ddp.util import storage
from vlm_ddp.util.checkpoint_info import Info
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import UserError, first_line

IMAGE_TOKEN = "<image>"
# A language model's template takes strings. This goes before it, and joins each message's parts.
FLATTEN = (
    "{%- set flat = namespace(messages=[]) -%}{%- for m in messages -%}{%- set text -%}"
    "{%- if m.content is string -%}{{ m.content }}{%- else -%}{%- for part in m.content -%}"
    "{{ part.text if part.type == 'text' else '<image>\\n' }}"
    "{%- endfor -%}{%- endif -%}{%- endset -%}"
    "{%- set flat.messages = flat.messages + [{'role': m.role, 'content': text}] -%}{%- endfor -%}"
    "{%- set messages = flat.messages -%}"
)
WITHOUT_CHAT = (  # for a base model, which has no template of its own
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)


def llava(
    vision_name: str, language_name: str, side: int | None, seed: int
) -> model_files.ModelFiles:
    """Made once in the cache, so that ranks map it from its files like any other model."""
    vision = model_files.locate(vision_name)
    language = model_files.locate(language_name)
    vision.download()
    language.download()
    small_files: list[Path] = []
    for pattern in downloads.SMALL_FILES:
        small_files += vision.folder.glob(pattern)
        small_files += language.folder.glob(pattern)
    key = (
        vision.fingerprint(),
        language.fingerprint(),
        downloads.digest([*sorted(small_files), Path(__file__)]),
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
        info=Info(trained_from=f"{vision.public_name} and {language.public_name}"),
    )


def config_of(
    vision: hf.PreTrainedConfig, text: hf.PreTrainedConfig, image_token_id: int, class_tokens: int
) -> hf.LlavaConfig:
    # LLaVA's class can only tie embeddings that are named as Llama's are.
    text.tie_word_embeddings = False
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
        image_processor = hf.AutoImageProcessor.from_pretrained(
            vision.folder, trust_remote_code=False
        )
        tokenizer = hf.AutoTokenizer.from_pretrained(language.folder, trust_remote_code=False)
        config = vision.config()
        config = getattr(config, "vision_config", config)  # CLIP's also has a text half
        tower = model_files.load(
            vision, torch.float32, hf.AutoModel, optional=("pooler.",), config=config
        )
        language_model = model_files.load(language, kind=hf.AutoModelForCausalLM)
    except (OSError, ValueError) as error:
        raise UserError(
            f"can't join {vision.name} and {language.name}: {first_line(error)}"
        ) from None
    if not has_plain_attention(language_model) or not tower._supports_attention_backend:
        raise UserError(
            f"{language.name} or {vision.name} mixes tokens by other means than the usual attention"
        )

    side = side or default_side(image_processor)
    class_tokens = count_class_tokens(tower, side, vision.name)
    image_processor = resized(image_processor, side)
    add_image_token(tokenizer, language_model)

    image_token_id = tokenizer.convert_tokens_to_ids(IMAGE_TOKEN)
    config = config_of(tower.config, language_model.config, image_token_id, class_tokens)
    config.image_seq_length = (side // tower.config.patch_size) ** 2
    with torch.device("meta"):
        net = hf.LlavaForConditionalGeneration(config)
    net.model.vision_tower = tower
    net.model.language_model = language_model.base_model
    net.lm_head = language_model.lm_head
    projector_class = type(net.model.multi_modal_projector)
    net.model.multi_modal_projector = projector_class(config)  # the only new weights
    net.generation_config.eos_token_id = tokenizer.eos_token_id
    net.generation_config.pad_token_id = tokenizer.pad_token_id
    net.to(language_model.dtype)
    model_files.save(net, net.state_dict(), folder, Info(), language_model.dtype)

    template = tokenizer.get_chat_template() if tokenizer.chat_template else WITHOUT_CHAT
    hf.LlavaProcessor(
        image_processor,
        tokenizer,
        patch_size=tower.config.patch_size,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=class_tokens,
        chat_template=FLATTEN + template,
    ).save_pretrained(folder)


def has_plain_attention(language_model: hf.PreTrainedModel) -> bool:
    layer_types = set(getattr(language_model.config, "layer_types", None) or ())
    only_attention = layer_types <= {"full_attention", "sliding_attention"}
    return only_attention and language_model._supports_attention_backend


def default_side(image_processor: hf.BaseImageProcessor) -> int:
    size = image_processor.crop_size or image_processor.size
    return size.height or image_processor.size.shortest_edge


def resized(image_processor: hf.BaseImageProcessor, side: int) -> hf.BaseImageProcessor:
    """A copy that makes squares of `side` pixels."""
    settings = image_processor.to_dict()
    square = {"height": side, "width": side}
    if image_processor.do_center_crop:
        settings["size"] = {"shortest_edge": side}
        settings["crop_size"] = square
    else:
        settings["size"] = square
    return type(image_processor).from_dict(settings)


@torch.no_grad()
def count_class_tokens(tower: hf.PreTrainedModel, side: int, name: str) -> int:
    try:
        output = tower(torch.zeros(1, 3, side, side), output_hidden_states=True)
        tokens = output.hidden_states[-2].shape[1]
        extra = tokens - (side // tower.config.patch_size) ** 2
    except (ValueError, RuntimeError, TypeError, AttributeError) as error:
        raise UserError(
            f"{name} doesn't turn {side} by {side} pixels into patch tokens: {first_line(error)}"
        ) from None
    if extra not in (0, 1):
        raise UserError(
            f"{name} gives {tokens} tokens, and LLaVA takes one for each patch, "
            "after one class token or none"
        )
    return int(extra)


@torch.no_grad()
def add_image_token(
    tokenizer: hf.PreTrainedTokenizerBase, language_model: hf.PreTrainedModel
) -> None:
    tokenizer.add_tokens([IMAGE_TOKEN], special_tokens=True)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.unk_token or tokenizer.eos_token
    rows = language_model.config.vocab_size
    if len(tokenizer) > rows:
        language_model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        # The mean row gives the mean logit, which is never the highest.
        language_model.lm_head.weight[rows:] = language_model.lm_head.weight[:rows].mean(0)
    # The copy unties the output layer from the embeddings.
    language_model.lm_head.weight = torch.nn.Parameter(language_model.lm_head.weight.clone())
