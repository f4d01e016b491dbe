"""The wording of training, as a preamble to an export's chat template.

A server knows nothing of `vlm_ddp.json`, but every server renders the chat template. We word
prompts ourselves, so we take the preamble off again when we load an export.
"""

import json
from pathlib import Path
from typing import Any

PREAMBLE = Path(__file__).with_name("chat_defaults.txt")
END = "{# The end of what vlm-ddp added. #}\n"
CLOSING = "{% endfilter %}{# vlm-ddp added this. #}"
LLAMA_CPP_MARK = "<__media"  # the start of what stands for an image there


def added(
    chat_template: str, prompt_template: str, system: str, question: str, speaker: str = ""
) -> str:
    """`system` is for a request that has none, and `question` for images that come alone.

    Give the `speaker`, such as "User:", if a space follows it before text but not before an image.
    llama.cpp passes an image as text, and so would get a space that the model has never seen.
    """
    before, _, after = prompt_template.partition("{question}")
    texts = {"before": before, "after": after, "system": system, "question": question}
    if not any(texts.values()) and "enable_thinking" not in chat_template and not speaker:
        return chat_template
    lines = [f"{{%- set trained_{name} = {literal(text)} -%}}\n" for name, text in texts.items()]
    preamble = "".join(lines) + PREAMBLE.read_text(encoding="utf-8")
    if not speaker:
        return preamble + END + chat_template
    spaced, unspaced = (literal(speaker + gap + LLAMA_CPP_MARK) for gap in (" ", ""))
    opening = f"{{%- filter replace({spaced}, {unspaced}) -%}}\n"
    return preamble + opening + END + chat_template + CLOSING


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # Jinja reads JSON's escapes


def removed(chat_template: Any) -> Any:
    """A processor has no template, one, or several by name."""
    if isinstance(chat_template, dict):
        return {name: removed(text) for name, text in chat_template.items()}
    return chat_template and chat_template.rpartition(END)[2].removesuffix(CLOSING)
