# Five scores for a generated clip, after VideoScore. docs/recipes/video_score.md
# For adapters, add --use-lora, or --qlora --dora --parallel ddp.
task: video_score
dataset: videofeedback:annotated,real
model: Qwen/Qwen2-VL-7B-Instruct
scores: [visual quality, temporal consistency, dynamic degree, text-to-video alignment, factual consistency]
prompt_template: "This clip was made from the prompt: {question}\nJudge its visual quality, temporal consistency, dynamic degree, alignment with the prompt and factual consistency."
video_frames: 24
min_pixels: 200704  # 256 tokens of 784 pixels
max_pixels: 501760  # 640 tokens
max_length: 12288
batch_size: 1
global_batch_size: 64
epochs: 1
lr: 1.0e-5
schedule: cosine
warmup_ratio: 0.03
weight_decay: 0.01
parallel: fsdp
activation_checkpointing: true
