"""The model card in each checkpoint. Of the dataset it holds only the usual questions."""

from pathlib import Path
from typing import Any

import jinja2

TEMPLATE = Path(__file__).with_name("card.txt")


def write(folder: Path, info: dict[str, Any], step: int | None, scores: dict[str, float]) -> None:
    def has(pattern: str) -> bool:
        return any(folder.glob(pattern))

    sees = has("*processor_config.json")
    any_question = info.get("prompt_template", "{question}").replace(
        "{question}", "What is the total?"
    )
    values = {
        "adapter": has("adapter_config.json"),
        "sees": sees,
        "answers": sees and not has("task_*"),
        "chats": has("chat_template.*"),
        "auto": "AutoModelForImageTextToText" if sees else "AutoModelForCausalLM",
        "two_stacks": not has("chat_template.*"),
        "prompt": any_question,
        "max_new_tokens": 128,
    }
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["python"] = as_python
    template = environment.from_string(TEMPLATE.read_text(encoding="utf-8"))
    text = template.render(values | info, step=step, scores=scores)
    (folder / "README.md").write_text(text, encoding="utf-8")


def as_python(value: Any) -> str:
    """A literal that can't end the block of code that it stands in."""
    return repr(value).replace("`", "\\x60")
