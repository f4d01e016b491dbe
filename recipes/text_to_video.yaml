# A transformer of the size of CogVideo's first stage. docs/recipes/text_to_video.md
# Add --model CHECKPOINT to start from one, and not from scratch.
task: text_to_video
dataset: data/video_tokens.yaml
layout: [64, 464, 2064]
layers: 48
width: 3072
heads: 48
vocab_size: 150010
split_ratios: 949,50,1
precision: fp16
activation_checkpointing: true
parallel: fsdp
batch_size: 4
max_steps: 100000
lr: 2.0e-4
schedule: cosine
warmup_ratio: 0.001
betas: [0.9, 0.95]
weight_decay: 0.01
val_metrics: loss
