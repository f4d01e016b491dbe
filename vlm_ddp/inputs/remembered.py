"""What a checkpoint remembers of its prompts and of the length of its answers."""

from dataclasses import replace

import numpy as np

from vlm_ddp.dataset.index import Examples
from vlm_ddp.inputs.prompts import PromptEncoder
from vlm_ddp.inputs.without_chat import PlainEncoder
from vlm_ddp.util.checkpoint_info import Info

SHORTEST_LIMIT = 128  # tokens


def with_prompts(asked: Info, encoder: PromptEncoder, max_new_tokens: int) -> Info:
    """`asked` has the questions and the fields."""
    info = replace(
        asked,
        **encoder.settings(),
        max_new_tokens=max_new_tokens,
        vocabulary=encoder.vocabulary,
        model_type=encoder.config.model_type,
        two_stacks=encoder.config.is_encoder_decoder,
        stop_tokens=sorted(encoder.stop),
        control_tokens=sorted(encoder.control),
    )
    if info.questions:
        before = info.system + "\n" if info.system and isinstance(encoder, PlainEncoder) else ""
        info.prompt = before + "".join(piece.text for piece in encoder.ask(info.questions[0]))
    return info


def answer_limit(examples: Examples, encoder: PromptEncoder) -> int:
    """The default of --max-new-tokens: a quarter more than the longest training answer.

    JSON gets twice as much, since another document may have a longer list.
    """
    by_length = np.argsort(examples.index["answer_bytes"])
    longest = examples.readable(by_length[-64:]).values()
    answers = [answer for example in longest for _, answer in example.turns] or [""]
    tokens = max(map(len, encoder.tokenizer(answers, verbose=False)["input_ids"]))
    is_json = any(example.schema for example in longest)
    spare = tokens if is_json else tokens // 4
    return max(SHORTEST_LIMIT, tokens + spare + 2)
