# Captions, questions and plain text in one run, after PaddleMIX. docs/recipes/mixture_pretrain.md
dataset: data/mixture.yaml
model: llava-hf/llava-1.5-7b-hf
processor: llava-hf/llava-1.5-7b-hf  # any folder with a processor for this model
image_fit: pad
freeze: [vision, language]  # what to freeze...
unfreeze: ["language_model.layers.2[4-9]", "language_model.layers.3?"]  # ...and what to leave out of that
max_length: 2048
pack_tokens: 8192
batch_size: 16
global_batch_size: 256
epochs: 1
lr: 2.0e-5
schedule: cosine
warmup_ratio: 0.03
parallel: zero
activation_checkpointing: true
skip_bad_rows: true
max_new_tokens: 128
temperature: 0.2
top_p: 0.9
