"""The model card in each checkpoint. It holds no text from the dataset and no path."""

from pathlib import Path
from typing import Any

import jinja2

CARD = """---
library_name: {{ "peft" if adapter else "transformers" }}
{% if answers %}
pipeline_tag: image-text-to-text
{% endif %}
{% if "/" in trained_from %}
base_model: {{ trained_from }}
{% endif %}
tags:
- vlm-ddp
---

# {{ trained_from }}, fine-tuned{{ " on " ~ dataset if dataset }}

{{ "A LoRA adapter" if adapter else "A model" }}{{ " trained with vlm-ddp for %s steps" % step if step }}.
The licences of the base model and of the data apply.

With `NAME` as this folder or repository{{ ", and `IMAGE` as a picture from Pillow" if answers }}:

```python
{% if adapter %}
from peft import PeftConfig, PeftModel
{% endif %}
from transformers import {{ auto }}{{ ", AutoProcessor" if sees }}

{% if adapter %}
base = PeftConfig.from_pretrained(NAME).base_model_name_or_path
model = PeftModel.from_pretrained({{ auto }}.from_pretrained(base), NAME)
{% else %}
model = {{ auto }}.from_pretrained(NAME)
{% endif %}
{% if sees %}
processor = AutoProcessor.from_pretrained(NAME)  # set to the image size of training
{% endif %}
{% if answers %}

text = {{ question }}
{% if chats %}
turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}
text = processor.apply_chat_template([turn], add_generation_prompt=True)
{% endif %}
inputs = processor(text=text, images=[IMAGE], return_tensors="pt").to(model.dtype)
ids = model.generate(**inputs, max_new_tokens=128, do_sample=False, num_beams=1, no_repeat_ngram_size=0)
print(processor.decode(ids[0{{ ', inputs["input_ids"].shape[1] :' if chats }}], skip_special_tokens=True).strip())
{% endif %}
```
{% if image_fit %}

Make each image square first: {{ image_fit }} it.
{% endif %}
{% if task %}

It was trained for the task `{{ task }}`. `evaluate.py` of vlm-ddp runs that, with any `task_*` files here.
{% endif %}
{% if scores %}

| validation | value |
| --- | --- |
{% for name, value in scores.items() %}
| {{ name }} | {{ "%.4g" | format(value) }} |
{% endfor %}
{% endif %}
"""


def write(folder: Path, info: dict[str, Any], step: int | None, scores: dict[str, float]) -> None:
    def has(pattern: str) -> bool:
        return any(folder.glob(pattern))

    sees = has("*processor_config.json")
    kind = {
        "adapter": has("adapter_config.json"),
        "sees": sees,
        "answers": sees and not has("task_*"),
        "chats": has("chat_template.*"),
        "auto": "AutoModelForImageTextToText" if sees else "AutoModelForCausalLM",
        "question": repr(info.get("prompt_template", "{question}").replace("{question}", "What is the total?")),
    }
    text = jinja2.Template(CARD, trim_blocks=True).render(**info, **kind, step=step, scores=scores)
    (folder / "README.md").write_text(text, encoding="utf-8")
