"""What the general rules get wrong, and what a default config leaves to its checkpoints."""

from typing import Any

from tiny_types.families import Token

type Table = dict[str, dict[str, Any]]

IMPOSSIBLE = {
    "evolla": "it reads proteins, not images",
    "mistral4": "it is a text model, with no vision tower and no processor",
    "pi0": "it predicts a robot's actions, not text",
    "pi05": "it predicts a robot's actions, not text",
    "udop": "its processor needs a box for each word, or the optional package pytesseract",
    "fast_vlm": "its vision tower comes from timm, which is not among our dependencies",
    "gemma3n": "its vision tower comes from timm, which is not among our dependencies",
    "perception_lm": "its vision tower comes from timm, which is not among our dependencies",
}

WHISPER = {"feature_extractor": "WhisperFeatureExtractor"}
QWEN_PIXELS = {
    "image_processor": "Qwen2VLImageProcessor",
    "video_processor": "Qwen2VLVideoProcessor",
}
GLM_PIXELS = {"image_processor": "Glm4vImageProcessor", "video_processor": "Glm4vVideoProcessor"}

# The classes that the library's registries do not list.
CLASSES: dict[str, dict[str, str]] = {
    "apertus1p5": {"feature_extractor": "WavTokenizerFeatureExtractor"},
    "cosmos3_omni": {"processor": "Qwen3VLProcessor"},
    "diffusion_gemma": {
        "image_processor": "Gemma4ImageProcessor",
        "video_processor": "Gemma4VideoProcessor",
        "feature_extractor": "Gemma4AudioFeatureExtractor",
    },
    "dots3_note": {"feature_extractor": "Dots3NoteFeatureExtractor"},
    "gemma4_unified": {"feature_extractor": "Gemma4UnifiedAudioFeatureExtractor"},
    "glm4v_moe": GLM_PIXELS,
    "glmga": {"processor": "Glm46VProcessor"},
    "inkling_mm_model": {"feature_extractor": "InklingFeatureExtractor"},
    "kosmos-2": {"processor": "Kosmos2Processor"},
    "kosmos-2.5": {"processor": "Kosmos2_5Processor"},
    "muse_spark": {"feature_extractor": "MuseSparkFeatureExtractor"},
    "nemotron_h_omni": {"feature_extractor": "ParakeetFeatureExtractor"},
    "qwen2_5_omni_thinker": {"processor": "Qwen2_5OmniProcessor"} | QWEN_PIXELS | WHISPER,
    "qwen3_omni_moe_thinker": {"processor": "Qwen3OmniMoeProcessor"} | QWEN_PIXELS | WHISPER,
    "vision-encoder-decoder": {
        "processor": "TrOCRProcessor",
        "image_processor": "ViTImageProcessor",
    },
}

WHOLE_HEAD = "cosmos3_edge cosmos3_omni ernie4_5_vl_moe glm46v glm4v glmga"
WHOLE_HEAD += " qwen2_5_omni_thinker qwen3_omni_moe_thinker"
HALF_HEAD = "glm4v_moe hy_v4_vl minicpm_ocr minicpmv4_6 minicpmv4_7 qwen4 qwen4_exp qwen4_moe"
MROPE_SECTIONS = {
    **{model_type: [3, 3, 2] for model_type in WHOLE_HEAD.split()},
    **{model_type: [2, 1, 1] for model_type in HALF_HEAD.split()},
    "hunyuan_vl": [2, 2, 2, 2],
}

GRID = {"image_grid_pinpoints": [[56, 112], [112, 56]]}
MINICPM = {"insert_layer_id": 0, "vision_config.insert_layer_id": 0}
MOLMO = {"adapter_config.vision_feature_layer": [1, 0]}
SAM = {"vision_config.sam_config.downsample_channels": [32, 64]}
OMNI = {"vision_start_token_id": Token("<|vision_start|>")}
INKLING = {"text_config.n_layers_per_attn_res_block": 1, "text_config.rel_extent": 16}

# Changes to the shrunk config, by dotted path.
CONFIG: Table = {
    "apertus1p5": {
        "vision_config.channel_multiplier": [1, 1, 1, 1, 1],
        "audio_config.num_filters": 4,
        "audio_config.codebook_dim": 64,
        "image_token_offset": 600,
        "audio_token_offset": 632,
        "text_config.vocab_size": 664,
        "text_config.output_vocab_size": 600,
    },
    "aria": {
        "vision_config.image_size": 980,  # the processor insists on it
        "vision_config.patch_size": 70,
        "projector_patch_to_query_dict": {49: 4, 196: 8},
    },
    "chameleon": {"vq_config.channel_multiplier": [1, 1, 1, 1, 1], "vq_config.resolution": 64},
    "cohere_compass": {
        "text_config.layer_types": ["sliding_attention", "full_attention"],
        "text_config.rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2]}
            for kind in ("sliding_attention", "full_attention")
        },
    },
    "deepseek_ocr2": SAM
    | {
        "vision_config.sam_config.image_size": 768,
        "text_config.num_experts_per_tok": 2,
        "text_config.mlp_layer_types": ["dense", "sparse"],
    },
    "diffusion_gemma": {
        "text_config.num_experts": 4,
        "text_config.top_k_experts": 2,
        "text_config.moe_intermediate_size": 32,
        "vision_config.position_embedding_size": 64,
        "canvas_length": 8,
    },
    "dots3_note": {
        "text_config.per_layer_config": {2: {"head_dim": 16}},
        "vision_config.num_key_value_heads": 4,
    },
    "emu3": {"vq_config.channel_multiplier": [1, 1, 1, 1], "vq_config.hidden_size": 32},
    "ernie4_5_vl_moe": {"text_config.moe_intermediate_size": [32, 16]},
    "gemma4_unified": {
        "vision_config": {"mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 64}
    },
    # The processor always writes 256 tokens, which takes 64 x 64 patches.
    "got_ocr2": {
        "vision_config.image_size": 128,
        "vision_config.patch_size": 2,
        "vision_config.window_size": 8,
        "vision_config.global_attn_indexes": [],
    },
    "granite_docling": {"vision_config.scale_factor": 2},
    "hunyuan_vl": {
        "text_config.head_dim": 16,
        "im_start_id": Token("<|image_start|>"),
        "im_end_id": Token("<|image_end|>"),
    },
    "granite4_vision": {
        "image_grid_pinpoints": [[128, 256], [256, 128]],
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [1],
    },
    "inkling2": INKLING,
    "inkling2_loop": INKLING
    | {
        "text_config.num_hidden_layers": 3,
        "text_config.layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"],
        "text_config.loop_layer_index_start": 1,
        "text_config.loop_layer_index_end": 2,
    },
    "inkling_mm_model": {
        "vision_config.patch_size": 20,
        "vision_config.num_hidden_layers": 2,
        "audio_config.mel_vocab_size": 16,
        "text_config.rel_extent": 16,
    },
    "kosmos-2": {"latent_query_num": 64},  # the processor always writes 64 tokens
    # The processor always makes 4,096 patches.
    "kosmos-2.5": {"vision_config.num_hidden_layers": 1, "vision_config.num_attention_heads": 1},
    "llama4": {"vision_config.intermediate_size": 256, "vision_config.vision_output_dim": 64},
    "llava_next": GRID,
    "llava_next_video": GRID,
    "minicpm_ocr": MINICPM,
    "minicpmv4_6": MINICPM,
    "minicpmv4_7": MINICPM | {"newline_id": Token("Ċ")},  # a newline, in byte-level BPE
    "mllama": {
        "vision_config.intermediate_layers_indices": [0],
        "vision_config.vision_output_dim": 128,
        "text_config.num_hidden_layers": 3,
    },
    "molmo2": MOLMO,
    "molmo3": MOLMO | {"point_query_dims": [16, 16, 16]},
    "muse_glimmer": {"out_hidden_size": 256},
    "muse_spark": {
        "out_hidden_size": 256,
        "audio_config.num_hidden_layers": 4,
        "audio_config.patch_sizes": [16, 6, 5, 4],
        "audio_config.hidden_sizes": [8] * 4,
        "audio_config.depths": [1] * 4,
    },
    "ovis2": {
        "vision_config.num_visual_indicator_tokens": 5,
        "visual_indicator_token_ids": [
            Token(f"<IMG_{name}>") for name in ("START", "GRID", "COL", "ROW", "END")
        ],
    },
    "pp_chart2table": {"vision_config.image_size": 256},
    "qwen2_5_omni_thinker": OMNI,
    "qwen3_omni_moe_thinker": OMNI,
    "qwen4_exp": {
        "text_config.indexer_n_heads": 4,
        "text_config.indexer_kv_heads": 1,
        "text_config.indexer_head_dim": 16,
        "text_config.indexer_budget": 8,
        "text_config.indexer_compress_ratio": 4,
    },
    "step3p7": {
        "text_config.layer_types": ["full_attention", "sliding_attention"],
        "text_config.sliding_window": 8,
    },
    "unlimited_ocr": SAM,
    "vipllava": {"vision_feature_layer": [-2, -1]},
    "vision-encoder-decoder": {
        "decoder.is_decoder": True,
        "decoder.add_cross_attention": True,
        "decoder_start_token_id": Token("<s>"),
        "pad_token_id": Token("<pad>"),
    },
}

INKLING_TILE = {"size": {"height": 40, "width": 40}}

# Options of the image and video processors.
PIXELS: Table = {
    "apertus1p5": {"size": {"min_pixels": 32 * 32, "max_pixels": 64 * 64}},
    "cohere2_vision": {"patch_size": 2},  # tokens along the side of a tile
    "deepseek_vl_hybrid": {"high_res_size": {"height": 64, "width": 64}},
    "diffusion_gemma": {"max_soft_tokens": 70},
    "emu3": {"min_pixels": 32 * 32, "max_pixels": 48 * 48},
    "ernie4_5_vl_moe": {"draw_on_frames": False},  # or it needs a font file
    "fuyu": {"size": {"height": 120, "width": 120}},
    "gemma4_unified": {"max_soft_tokens": 70},
    "inkling_mm_model": {"size": {"height": 20, "width": 20}},
    "kimi_k25": {"max_patches": 48},
    "inkling2": INKLING_TILE,
    "inkling2_loop": INKLING_TILE,
    "molmo2": {"overlap_margins": [1, 1]},
    "molmo3": {"overlap_margins": [1, 1]},
    "nemotron_h_omni": {"min_num_patches": 4, "max_num_patches": 48},
    "step3p7": {"patch_size": 56},
}

# Arguments of the processor.
PROCESSOR: Table = {
    "aria": {"size_conversion": {490: 4, 980: 8}},
    "aya_vision": {"patch_size": 28, "img_size": 56},
    "chameleon": {"image_seq_length": 16},
    "kosmos-2.5": {"num_image_tokens": 4},
    "ovis2": {"image_seq_length": 16},
    "vipllava": {"vision_feature_select_strategy": "default"},
}
