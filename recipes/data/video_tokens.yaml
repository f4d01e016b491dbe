sources:  # yours: files of tokens, or folders of them
  - {dataset: tokens/first.npy, weight: 2}
  - {dataset: tokens/second.npy, weight: 1}
