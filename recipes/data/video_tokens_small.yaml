sources:
  - {dataset: "demo:squares", weight: 2}
  - {dataset: "demo:discs", weight: 1}
