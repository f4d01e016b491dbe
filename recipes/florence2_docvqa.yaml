# The settings of the original Florence-2 fine-tuning script. docs/recipes/florence2_docvqa.md
dataset: docvqa
model: florence-community/Florence-2-large-ft
prompt_template: "<VQA>{question}"
batch_size: 6
epochs: 10
lr: 1.0e-6
schedule: linear
max_grad_norm: 0
eval_steps: 1000
max_val_item_count: 1000
# Only with --use-lora. The original also lists o_proj, linear and Conv2d, which match nothing.
# fc2 is in the vision tower too, so the tower trains and its features can't be cached.
lora_targets: [q_proj, k_proj, v_proj, lm_head, fc2]
