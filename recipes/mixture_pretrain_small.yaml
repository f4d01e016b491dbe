# Pretrained SmolVLM2, with the processor of SmolVLM, on a weighted mixture of drawn captions, questions and text.
dataset: data/mixture_small.yaml
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
processor: HuggingFaceTB/SmolVLM-256M-Instruct
image_fit: pad
max_pixels: 65536
freeze: [vision, projector, language]
unfreeze: ["text_model.layers.2[4-9]"]
batch_size: 16
epochs: 2
lr: 3.0e-4
schedule: cosine
warmup_ratio: 0.03
max_val_item_count: 24
max_new_tokens: 16
temperature: 0.2
top_p: 0.9
