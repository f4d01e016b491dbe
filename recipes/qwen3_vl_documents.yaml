# Qwen3-VL with LoRA, on questions about documents. docs/recipes/qwen3_vl_documents.md
dataset: docvqa
model: Qwen/Qwen3-VL-2B-Instruct
use_lora: true
max_pixels: 1048576  # about 1,000 tokens a page. The model's own limit is 16,384
epochs: 3
batch_size: 8
lr: 1.0e-4
warmup_ratio: 0.03
activation_checkpointing: true
eval_steps: 1000
max_val_item_count: 1000
