"""Shrink a default config by rules on the names of its attributes.

Every tower gets the same width, so that the projections between them fit without further rules.
"""

import copy
import re
from typing import Any

import transformers as hf

from tiny_types.special_cases import CONFIG, MROPE_SECTIONS

type Settings = dict[str, Any]

WIDTH = 64
HEADS = 4
HEAD_DIM = 16
WINDOW = 8
PATCHES_PER_SIDE = 4
QUERIES = 4
WEIGHT_STD = 0.1

# An integer whose whole name matches a pattern gets its value. The first match counts.
SIZES = {
    r"sliding_window(_size)?|attention_chunk_size|chunk_size|index_topk|indexer_budget": WINDOW,
    r"qk_(no|ro)pe_head_dim|rotary_dim|ssm_state_size": HEAD_DIM // 2,
    r".*head_dim|.*dim_head|d_kv|query_pre_attn_scalar": HEAD_DIM,
    r".*_rank|hc_lowrank|hidden_size_per_layer_input": 16,
    r".*num_key_value_heads|linear_num_key_heads": HEADS // 2,
    r".*(attention|num|_n|resampler|value)_heads": HEADS,
    r"(moe|shared)_.*intermediate_size|share_expert_dim": 32,
    r".*intermediate_size.*|.*ffn_dim|mlp_dim|d_ff": 96,
    r"patch_embed_hidden_size": 768,  # the pixels of a patch
    r".*hidden_(size|dim)|.*embed_dim|d_model|projection_dim|word_embed_proj_dim": WIDTH,
    r"output_(dim|channels)|adapter_(in_dim|out_dim|input_size)|projector_.*put_dim": WIDTH,
    r"post_conv_.*_channels|pooler_output_size": WIDTH,
    r"(base|latent)_channels": 32,  # in 32 groups
    r"codebook_size|num_embeddings": 32,
    r"num_experts_per_tok|moe_topk|moe_k|top_k_experts": 2,
    r"(num|num_local|n_routed|moe_num)_experts": 4,
    r"n_groups?|topk_group|first_k_dense_replace|num_res_blocks|num_lstm_layers": 1,
    r"num_nextn_predict_layers": 0,
    r"(en|de)coder_layers|num_(decoder|global)_layers|resampler_depth|index_kpool": 2,
    r"num_query_tokens|latent_query_num|resampler_n_latents|mm_tokens_per_image": QUERIES,
    r"pos_emb_(height|width)|posemb_grid_size": PATCHES_PER_SIDE,
    r"num_position_embeddings": PATCHES_PER_SIDE**2,
    r"image_seq_length": PATCHES_PER_SIDE**2,
}
DEPTHS = ("num_hidden_layers", "depth", "num_layers", "layers", "n_layers")
# Lists of layer numbers that name every layer.
ALL_LAYERS = ("moe_layers", "kv_source_layers", "rope_scaling_layers")
# Lists of the layers that differ from the rest.
SOME_LAYERS = ("global_attn_indexes", "fullatt_block_indexes", "cross_attention_layers")


def tiny_settings(model_type: str) -> Settings:
    """The arguments of the type's config class, apart from token ids and vocabulary sizes."""
    settings = shrunk(hf.AutoConfig.for_model(model_type))
    if model_type in MROPE_SECTIONS:
        add_mrope(settings["text_config"], MROPE_SECTIONS[model_type])
    for path, value in CONFIG.get(model_type, {}).items():
        *parents, name = path.split(".")
        part = settings
        for parent in parents:
            part = part[parent]
        part[name] = copy.deepcopy(value)
    return settings


def shrunk(config: hf.PreTrainedConfig) -> Settings:
    settings = config.to_dict()
    for name, value in vars(config).items():
        if isinstance(value, hf.PreTrainedConfig):
            settings[name] = shrunk(value)
    if settings.pop("per_layer_config", None):
        settings["per_layer_config"] = {}
    shrink_sizes(settings)
    shrink_depth(settings)
    shrink_image(settings)
    return settings


def shrink_sizes(settings: Settings) -> None:
    for name, value in settings.items():
        if name in ("initializer_range", "init_std"):
            settings[name] = WEIGHT_STD
        if type(value) is not int or value == 0:
            continue
        for pattern, size in SIZES.items():
            if re.fullmatch(pattern, name):
                settings[name] = size
                break
    # Latent attention has one key for each query head.
    if "num_key_value_heads" in settings and "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = HEADS
    if settings.get("qk_rope_head_dim") and "head_dim" in settings:
        settings["head_dim"] = settings["qk_rope_head_dim"]


def shrink_depth(settings: Settings) -> None:
    """Keep the first layer of each kind, and at least two layers."""
    depth_name = next((name for name in DEPTHS if settings.get(name)), None)
    if depth_name is None:
        return
    depth = settings[depth_name]
    per_layer = [
        name
        for name, value in settings.items()
        if isinstance(value, list) and len(value) == depth and name not in ALL_LAYERS
    ]
    kinds = [[settings[name][layer] for name in per_layer] for layer in range(depth)]
    kept = [layer for layer, kind in enumerate(kinds) if kinds.index(kind) == layer]
    if len(kept) == 1:
        kept = [0, 0]
    settings[depth_name] = len(kept)
    for name in per_layer:
        settings[name] = [settings[name][layer] for layer in kept]
    for name in ALL_LAYERS:
        if settings.get(name):
            settings[name] = list(range(len(kept)))
    for name in SOME_LAYERS:
        if settings.get(name):
            settings[name] = [1]
    if settings.get("deepstack_visual_indexes"):
        settings["deepstack_visual_indexes"] = [0]


def shrink_image(settings: Settings) -> None:
    if not settings.get("image_size") or not settings.get("patch_size"):
        return
    side = PATCHES_PER_SIDE * first(settings["patch_size"])
    settings["image_size"] = side if isinstance(settings["image_size"], int) else [side, side]
    if "global_attn_indexes" in settings:  # SAM's windows are counted in patches
        settings["window_size"] = 2


def add_mrope(text: Settings, sections: list[int]) -> None:
    """Share out the rotary frequencies of a head among time, height and width."""
    rope = text["rope_parameters"]
    rope["mrope_section"] = list(sections)
    rope["rope_theta"] = 100.0  # or the slow frequencies would barely turn in a short sequence
    if "partial_rotary_factor" in rope:
        rope["partial_rotary_factor"] = 2 * sum(sections) / HEAD_DIM
        text.pop("partial_rotary_factor", None)


def first(size: int | list[int]) -> int:
    return size if isinstance(size, int) else size[0]
