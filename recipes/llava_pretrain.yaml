# LLaVA's first stage with Megatron's settings, for a multiple of 4 GPUs. docs/recipes/llava_pretrain.md
task: llava_pretrain
vision_encoder: openai/clip-vit-large-patch14-336
language_model: mistralai/Mistral-7B-Instruct-v0.3
dataset: LLaVA-Pretrain/captions.jsonl  # yours: rows with an image and a caption
prompts_file: data/caption_prompts.txt
freeze: [vision, language]
max_steps: 20000
batch_size: 16
global_batch_size: 256
lr: 1.5e-4
min_lr: 1.0e-5
schedule: cosine
warmup_ratio: 0.01
betas: [0.9, 0.95]
max_grad_norm: 1.0
weight_decay: 0.01
tensor_parallel: 4
parallel: zero
exit_after_minutes: 230
val_metrics: loss
