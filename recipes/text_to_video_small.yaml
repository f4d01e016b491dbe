# Drawn clips become tokens, and a new transformer learns to move shapes the way that their captions say.
task: text_to_video
dataset: data/video_tokens_small.yaml
layout: [8, 72, 328]  # five frames of 8 by 8 tokens
layers: 3
width: 96
heads: 2
split_ratios: 949,50,1
batch_size: 8
epochs: 8
lr: 3.0e-3
schedule: cosine
warmup_ratio: 0.02
betas: [0.9, 0.95]
