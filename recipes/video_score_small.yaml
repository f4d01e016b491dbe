# Pretrained SmolVLM2 learns to grade the blur, flicker and motion of drawn clips.
task: video_score
dataset: demo:graded
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
scores: [blur, flicker, motion]
pooling: mean
video_frames: 4
max_pixels: 65536  # 256 by 256, a quarter of the usual tokens
use_lora: true
lora_dropout: 0
batch_size: 4
epochs: 7
lr: 3.0e-4
schedule: cosine
warmup_ratio: 0.03
weight_decay: 0.01
