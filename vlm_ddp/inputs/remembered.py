"""What a checkpoint remembers of its prompts and of its training data."""

from typing import Any

import numpy as np

from vlm_ddp.dataset import splits
from vlm_ddp.dataset.example import Example
from vlm_ddp.dataset.index import Examples
from vlm_ddp.inputs.prompts import PromptEncoder
from vlm_ddp.util.errors import BadRow

SHORTEST_LIMIT = 128  # tokens
SAMPLE = 2000  # examples


def facts(
    train_set: Examples, encoder: PromptEncoder, max_new_tokens: int | None
) -> dict[str, Any]:
    questions, system = usual_questions(train_set)
    known = encoder.settings() | {
        "questions": questions,
        "system": system,
        "max_new_tokens": max_new_tokens or answer_limit(train_set, encoder),
        "vocabulary": encoder.vocabulary,
        # The model card needs the rest, to make plain `transformers` answer as we do.
        "two_stacks": encoder.config.is_encoder_decoder,
        "stop_tokens": sorted(encoder.stop),
        "control_tokens": sorted(encoder.control),
    }
    if questions:
        before = system + "\n" if system and encoder.config.is_encoder_decoder else ""
        known["prompt"] = before + "".join(piece.text for piece in encoder.ask(questions[0]))
    return known


def readable(examples: Examples, indices: np.ndarray) -> dict[int, Example]:
    found = {}
    for index in indices.tolist():
        try:
            found[index] = examples.example(index)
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


def usual_questions(examples: Examples) -> tuple[list[str], str]:
    """The questions that at least half of the images get, and a system prompt that all have.

    A question about one page may quote it, so those are not kept.
    """
    sample = readable(examples, np.sort(splits.drawn_order(examples)[:SAMPLE]))
    asked_of: dict[str, set[int]] = {}
    for index, example in sample.items():
        asked_of.setdefault(example.question, set()).add(examples.groups[index])
    images = len(set().union(*asked_of.values()))
    usual = [
        text for text, groups in asked_of.items() if text and len(groups) >= max(2, images / 2)
    ]
    usual.sort(key=lambda text: -len(asked_of[text]))
    systems = {example.system for example in sample.values()}
    return usual, systems.pop() if len(systems) == 1 else ""
