# A small Florence-2 with random weights learns <VQA>, <CAPTION>, <OCR> and <OD> on drawn shapes.
dataset: demo:florence
model: random:florence2
batch_size: 16
epochs: 12
lr: 5.0e-4
warmup_ratio: 0.05
dropout: 0
max_new_tokens: 16
