"""The model card in each checkpoint. It holds no text from the dataset and no path."""

from pathlib import Path
from typing import Any

import jinja2

CARD = """---
library_name: {{ "peft" if adapter else "transformers" }}
{% if sees %}pipeline_tag: image-text-to-text
{% endif -%}
{% if "/" in trained_from %}base_model: {{ trained_from }}
{% endif %}tags:
- vlm-ddp
---

# {{ trained_from }}, fine-tuned{% if dataset %} on {{ dataset }}{% endif %}

{{ "A LoRA adapter" if adapter else "A model" }}{% if step %} trained with vlm-ddp for {{ step }} steps{% endif %}.
The licences of the base model and of the data apply.

```python
{% if adapter %}from peft import PeftConfig, PeftModel
{% endif %}from transformers import {{ auto }}{% if sees %}, AutoProcessor

processor = AutoProcessor.from_pretrained(NAME){% else %}
{% endif %}
{% if adapter %}base = PeftConfig.from_pretrained(NAME).base_model_name_or_path
model = PeftModel.from_pretrained({{ auto }}.from_pretrained(base), NAME)
{% else %}model = {{ auto }}.from_pretrained(NAME)
{% endif %}```

`NAME` is this folder or repository.{% if task %} The model was trained for the task `{{ task }}`, which `evaluate.py`
of vlm-ddp runs, with any `task_*` files here.{% endif %}{% if sees %} The processor is set to the image size of
training. Put the image first, and decode greedily with no n-gram ban.{% endif %}
{%- if image_fit %} Make each image square first: {{ image_fit }} it.{% endif %}
{%- if prompt_template %} Word each question as in training:

    {{ prompt_template | indent(4) }}{% endif %}
{% if scores %}
| validation | value |
| --- | --- |
{% for name, value in scores.items() if value is not none %}| {{ name }} | {{ "%.4g" | format(value) }} |
{% endfor %}{% endif %}"""


def write(folder: Path, info: dict[str, Any], step: int | None, scores: dict[str, float]) -> None:
    adapter = (folder / "adapter_config.json").exists()
    sees = any(folder.glob("*processor_config.json"))
    kind = {"adapter": adapter, "sees": sees, "auto": "AutoModelForImageTextToText" if sees else "AutoModelForCausalLM"}
    text = jinja2.Template(CARD).render(**info, **kind, step=step, scores=scores)
    (folder / "README.md").write_text(text, encoding="utf-8")
