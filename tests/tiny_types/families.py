"""How each family spells an image and a turn, and which tokens its tokenizer names.

The templates are simple stand-ins. A family whose own turns are not listed here gets ChatML's.
"""

from dataclasses import dataclass, field, replace

from vlm_ddp.nets import random_models


@dataclass(frozen=True)
class Token:
    """In a config, the id that this token will get."""

    text: str


@dataclass(frozen=True)
class Chat:
    user: str = ""  # {} stands for the content; empty for a family without a template
    assistant: str = ""
    eos: str = "</s>"


PLAIN = Chat()
CHATML = Chat(
    "<|im_start|>user\n{}<|im_end|>\n", "<|im_start|>assistant\n{}<|im_end|>\n", "<|im_end|>"
)
VICUNA = Chat("USER: {} ", "ASSISTANT: {} ")
MISTRAL = Chat("[INST]{}", "[/INST]{}</s>")
DEEPSEEK = Chat("User: {}\n\n", "Assistant: {}</s>")
GLM = Chat("<|user|>\n{}", "<|assistant|>\n{}")
GEMMA = Chat("<start_of_turn>user\n{}<end_of_turn>\n", "<start_of_turn>model\n{}<end_of_turn>\n")
GEMMA4 = Chat("<|turn>user\n{}<turn|>\n", "<|turn>model\n{}<turn|>\n")
IDEFICS = Chat("User:{}<end_of_utterance>\n", "Assistant: {}<end_of_utterance>\n")
LLAMA = Chat(
    "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>",
    "<|start_header_id|>assistant<|end_header_id|>\n\n{}<|eot_id|>",
    "<|eot_id|>",
)
COHERE = Chat(
    "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>{}<|END_OF_TURN_TOKEN|>",
    "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>{}<|END_OF_TURN_TOKEN|>",
    "<|END_OF_TURN_TOKEN|>",
)


@dataclass(frozen=True)
class Family:
    chat: Chat = PLAIN
    image: str = ""  # what a prompt holds in the place of an image
    named: dict[str, str] = field(default_factory=dict)  # "image" is `tokenizer.image_token`
    unnamed: tuple[str, ...] = ()
    video: str = ""
    frame: str = "$A"  # what the tokenizer puts around a text

    def template(self) -> str | None:
        if self.chat == PLAIN:
            return None
        prompt = self.chat.assistant.split("{}")[0].rstrip(" ")
        return random_models.turns(
            self.chat.user, self.chat.assistant, self.image, prompt, self.video
        )


def single(chat: Chat, image: str, after: str = "", **named: str) -> Family:
    """A family that spells an image, or a clip, as its one token."""
    video = named["video"] + after if "video" in named else ""
    return Family(chat, image + after, {"image": image} | named, video=video)


def fenced(chat: Chat, start: str, image: str, video: str, end: str) -> Family:
    """A family that puts the same two tokens around images and clips."""
    named = {"vision_start": start, "image": image, "video": video, "vision_end": end}
    return Family(chat, start + image + end, named, video=start + video + end)


def paired(chat: Chat, image: list[str], video: list[str]) -> Family:
    """A family with a start, a placeholder and an end for images, and three more for clips."""
    roles = ["image_start", "image", "image_end", "video_start", "video", "video_end"]
    named = dict(zip(roles, image + video, strict=True))
    return Family(chat, "".join(image), named, video="".join(video))


def also(family: Family, **named: str) -> Family:
    return replace(family, named=family.named | named)


QWEN = fenced(CHATML, "<|vision_start|>", "<|image_pad|>", "<|video_pad|>", "<|vision_end|>")
MINICPM = single(
    CHATML,
    "<|image_pad|>",
    "\n",
    video="<|video_pad|>",
    image_start="<image>",
    image_end="</image>",
    slice_start="<slice>",
    slice_end="</slice>",
)
MOLMO = single(
    CHATML,
    "<|image|>",
    video="<|video|>",
    image_start="<im_start>",
    image_end="<im_end>",
    image_patch="<im_patch>",
    image_low_res="<im_low>",
    low_res_image_start="<low_res_im_start>",
    frame_start="<frame_start>",
    frame_end="<frame_end>",
)
INKLING = Family(
    CHATML,
    "<|content_image|><|unused_200054|><|end_message|>",
    {"image": "<|unused_200054|>", "image_bos": "<|content_image|>"},
)
GEMMA_TOKENS = {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"}
CHAMELEON_CODES = tuple(
    "IMGIMG" + "".join("ABCDEFGHIJ"[int(digit)] for digit in str(code)) + "Z" for code in range(32)
)
EMU_CODES = tuple(f"<|visual token {code:06}|>" for code in range(32))

# Each key lists model types. The rest have no template, and no image in their prompts.
FAMILIES = {
    "cosmos3_edge cosmos3_omni hy_v4_vl llava_onevision1_5 qwen4 qwen4_exp qwen4_moe": QWEN,
    "qwen2_5_omni_thinker qwen3_omni_moe_thinker": also(
        QWEN, vision_bos="<|vision_start|>", vision_eos="<|vision_end|>"
    ),
    "lfm3_vl": fenced(CHATML, "<|vision_start|>", "<|image|>", "<|video_pad|>", "<|vision_end|>"),
    "exaone4_5": fenced(CHATML, "<vision>", "<|image_pad|>", "<|video_pad|>", "</vision>"),
    "cohere_compass": fenced(
        COHERE, "<|VISION_START|>", "<|IMAGE_PAD|>", "<|VIDEO_PAD|>", "<|VISION_END|>"
    ),
    "kimi_k25": fenced(
        CHATML,
        "<|media_begin|>",
        "<|media_pad|>",
        "<|kimi_k25_video_placeholder|>",
        "<|media_end|>",
    ),
    "glm46v glm4v glm4v_moe glm5_next glmga": paired(
        GLM,
        ["<|begin_of_image|>", "<|image|>", "<|end_of_image|>"],
        ["<|begin_of_video|>", "<|video|>", "<|end_of_video|>"],
    ),
    "ernie4_5_vl_moe": paired(
        DEEPSEEK,
        ["<|IMAGE_START|>", "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_END|>"],
        ["<|VIDEO_START|>", "<|VIDEO_PLACEHOLDER|>", "<|VIDEO_END|>"],
    ),
    "hunyuan_vl hyperclovax_vision_v2": paired(
        CHATML,
        ["<|image_start|>", "<|image_pad|>", "<|image_end|>"],
        ["<|video_start|>", "<|video_pad|>", "<|video_end|>"],
    ),
    "aria": Family(CHATML, "<fim_prefix><|img|><fim_suffix>", {"image": "<|img|>"}),
    "apertus1p5": single(CHATML, "<|image|>"),
    "aya_vision": Family(COHERE, "<image>", {"image": "<|IMG_PATCH|>"}),
    "cohere2_vision": single(COHERE, "<|IMG_PATCH|>"),
    "deepseek_vl deepseek_vl_hybrid janus": single(DEEPSEEK, "<image_placeholder>"),
    "deepseek_ocr2 unlimited_ocr": single(PLAIN, "<image>", "\n"),
    "dots3_note": Family(CHATML, "<|img|><|imgpad|><|endofimg|>"),
    "diffusion_gemma gemma4_unified": also(
        single(GEMMA4, "<|image|>", video="<|video|>", boi="<|image>", eoi="<image|>"),
        audio="<|audio|>",
        boa="<|audio>",
        eoa="<audio|>",
    ),
    "shieldgemma2": Family(GEMMA, "<start_of_image>", GEMMA_TOKENS),
    "t5gemma2": Family(PLAIN, "<start_of_image>", GEMMA_TOKENS),
    "granite4_vision granite_docling nemotron_h_omni": single(CHATML, "<image>", "\n"),
    "idefics2": single(IDEFICS, "<image>"),
    "inkling2 inkling2_loop inkling_mm_model": INKLING,
    "lighton_ocr": single(
        CHATML, "<|image_pad|>", image_break="<|vision_pad|>", image_end="<|vision_end|>"
    ),
    "llama4": Family(LLAMA, "<|image|>", {"image": "<|patch|>"}),
    "mllama": single(LLAMA, "<|image|>"),
    "llava_next vipllava": replace(single(VICUNA, "<image>", "\n"), frame="<s> $A"),
    "llava_next_video": replace(single(VICUNA, "<image>", "\n", video="<video>"), frame="<s> $A"),
    "video_llava": replace(single(PLAIN, "<image>", "\n", video="<video>"), frame="<s> $A"),
    "minicpm_ocr minicpmv4_6 minicpmv4_7": MINICPM,
    "minimax_m3_vl": replace(
        single(CHATML, "]<]image[>[", video="]<]video[>["),
        unnamed=("]<]start of image[>[", "]<]end of image[>["),
    ),
    "mistral_large4": single(MISTRAL, "[IMG]"),
    "molmo2 molmo3": MOLMO,
    "muse_glimmer muse_spark": single(CHATML, "<|patch|>", video="<|video|>"),
    "ovis2": Family(CHATML, "<image>\n", {"image": "<IMG_ATOM>"}),
    "ovis2_5 video_llama_3": single(CHATML, "<|image_pad|>", "\n", video="<|video_pad|>"),
    "qianfan_ocr": Family(
        CHATML,
        "<image>\n",
        {"context_image": "<IMG_CONTEXT>", "start_image": "<img>", "end_image": "</img>"},
    ),
    "step3p7": single(CHATML, "<im_patch>"),
    "pp_chart2table": Family(CHATML, "<img>" + "<imgpad>" * 16 + "</img>\n", {"image": "<imgpad>"}),
    "got_ocr2": Family(PLAIN, "<img><imgpad></img>\n", {"image": "<imgpad>"}),
    "chameleon": replace(single(PLAIN, "<image>", sep="<reserved08706>"), unnamed=CHAMELEON_CODES),
    "emu3": replace(single(VICUNA, "<image>"), unnamed=("<|extra_200|>", *EMU_CODES)),
    "blip git pp_formulanet vision-encoder-decoder": Family(frame="<s> $A </s>"),
    "blip-2 instructblip instructblipvideo kosmos-2": Family(frame="<s> $A"),
    "pix2struct": Family(frame="$A </s>"),
}


def of(model_type: str) -> Family:
    for types, family in FAMILIES.items():
        if model_type in types.split():
            return family
    return Family()
