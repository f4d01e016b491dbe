sources:
  - {dataset: "cauldron:localized_narratives", weight: 0.5}  # captions
  - {dataset: "cauldron:vqav2", weight: 0.3}  # questions
  - {dataset: "HuggingFaceTB/smoltalk:openhermes-100k", weight: 0.2}  # text alone
epoch_size: 500000
