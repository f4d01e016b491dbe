sources:
  - {dataset: "demo:captions", weight: 0.5, max_rows: 80}
  - {dataset: "demo:questions", weight: 0.3, max_rows: 96}
  - {dataset: "demo:text", weight: 0.2}
epoch_size: 320
