"""What a checkpoint remembers of its training data: its questions and the length of its answers."""

from collections import Counter
from typing import Any

import numpy as np

from vlm_ddp.dataset import splits
from vlm_ddp.dataset.example import Example
from vlm_ddp.dataset.index import Examples
from vlm_ddp.inputs.prompts import PromptEncoder
from vlm_ddp.util.errors import BadRow

SHORTEST_LIMIT = 128  # tokens
SAMPLE = 2000  # examples


def readable(examples: Examples, numbers: np.ndarray) -> dict[int, Example]:
    found = {}
    for number in numbers.tolist():
        try:
            found[number] = examples.example(number)
        except BadRow:  # of a Hub dataset, whose rows are parsed when training reaches them
            continue
    return found


def answer_limit(examples: Examples, encoder: PromptEncoder) -> int:
    """The default of --max-new-tokens: a quarter more than the longest training answer."""
    by_length = np.argsort(examples.index["answer_bytes"])
    longest = readable(examples, by_length[-64:]).values()
    answers = [answer for example in longest for _, answer in example.turns] or [""]
    tokens = max(map(len, encoder.tokenizer(answers, verbose=False)["input_ids"]))
    return max(SHORTEST_LIMIT, tokens + tokens // 4 + 2)


def questions(examples: Examples) -> dict[str, Any]:
    """The questions that at least half of the images get, and a system prompt that all have.

    A question about one page may quote it, so those are not kept.
    """
    sample = readable(examples, np.sort(splits.drawn_order(examples)[:SAMPLE]))
    pairs = dict.fromkeys((example.question, examples.groups[n]) for n, example in sample.items())
    images = len({group for _, group in pairs})
    counts = Counter(question for question, _ in pairs)
    usual = [q for q, count in counts.most_common() if q and count >= max(2, images / 2)]
    systems = {example.system for example in sample.values()}
    return {"questions": usual, "system": systems.pop() if len(systems) == 1 else ""}
