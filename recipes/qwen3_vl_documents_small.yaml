# A tiny Qwen3-VL with random weights learns to answer questions about drawn shapes.
dataset: demo:questions
model: random:qwen3_vl
batch_size: 16
epochs: 12
lr: 2.0e-3
warmup_ratio: 0.05
max_new_tokens: 16
