# A new projector joins pretrained DINOv2-small and DistilGPT2, and learns to caption drawn shapes.
task: llava_pretrain
vision_encoder: facebook/dinov2-small
language_model: distilbert/distilgpt2
image_size: 112
dataset: demo:captions
prompts_file: data/caption_prompts.txt
freeze: [vision, language]
epochs: 6
batch_size: 8
lr: 2.0e-3
min_lr: 1.0e-5
schedule: cosine
warmup_ratio: 0.01
betas: [0.9, 0.95]
weight_decay: 0.01
dropout: 0
val_metrics: loss
