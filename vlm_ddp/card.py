"""The model card in each checkpoint. It holds no text from the dataset and no path."""

from pathlib import Path
from typing import Any

import yaml


def write(info: dict[str, Any], step: int | None, scores: dict[str, float], adapter: bool) -> str:
    base, on_hub = info["trained_from"], info["trained_from"].count("/") == 1
    header = {"library_name": "peft" if adapter else "transformers", "pipeline_tag": "image-text-to-text"}
    header |= {"base_model": base} if on_hub else {}
    loading = (
        "base = AutoModelForImageTextToText.from_pretrained(PeftConfig.from_pretrained(NAME).base_model_name_or_path)\n"
        "model = PeftModel.from_pretrained(base, NAME)"
        if adapter
        else "model = AutoModelForImageTextToText.from_pretrained(NAME)"
    )
    imports = "from peft import PeftConfig, PeftModel\n" * adapter
    results = "".join(f"| {name} | {value:.4g} |\n" for name, value in scores.items())
    return f"""---
{yaml.safe_dump(header | {"tags": ["vlm-ddp"]})}---

# {Path(base).name}, fine-tuned on {info["dataset"]}

{"A LoRA adapter" if adapter else "A model"} trained with vlm-ddp{f" for {step} steps" if step else ""}. \
The licences of the base model and the data apply.

```python
{imports}from transformers import AutoModelForImageTextToText, AutoProcessor

processor = AutoProcessor.from_pretrained(NAME)
{loading}
```

`NAME` is this folder or repository. The processor is set to the image size of training. Put the image first, decode
greedily with no n-gram ban, and word each question as in training:

    {info["prompt_template"]!r}
""" + (f"\n| validation | value |\n| --- | --- |\n{results}" if results else "")
