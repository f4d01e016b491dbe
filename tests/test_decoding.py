"""Generation in a packed row, whose keys are laid out anew as answers grow and end."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CHAT_FAMILIES, QUESTIONS, Parts, noise, write_rows
from torch.utils.flop_counter import FlopCounterMode

from vlm_ddp.nets import generation
from vlm_ddp.nets.sharing import attention, decoding
from vlm_ddp.util.errors import UserError

IMAGES = 12


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """Four questions for each image, far apart."""
    folder = tmp_path_factory.mktemp("pages")
    for number in range(IMAGES):
        noise(number, [(64, 48), (30, 90)][number % 2]).save(folder / f"{number}.png")
    rows = []
    for question in QUESTIONS:
        rows += [{"image": f"{n}.png", "question": question, "answer": "x"} for n in range(IMAGES)]
    return write_rows(folder / "train.jsonl", rows)


def answering(model, pages, *more):
    parts = Parts(model, pages, "--max-new-tokens", 20, "--pack-images", 99, *more, generate=True)
    parts.model.eval()
    return parts


def answers(parts, indices, lengths):
    """Drawn, so that each differs from its neighbours."""
    (batch,) = parts.batches(indices)
    batch.room = lengths
    seeds = [(place,) for place in range(len(indices))]
    return generation.generate(parts.model, batch, set(), generation.Sampling(1.0), seeds=seeds)


def assert_as_in_padded_rows(parts, padded, indices, lengths):
    ours = answers(parts, indices, lengths)
    plain = answers(padded, indices, lengths)
    assert [len(answer.ids) for answer in ours] == lengths
    for one, other in zip(ours, plain, strict=True):
        assert one.ids == other.ids
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-4)


def without_sharing(model, pages):
    return answering(model, pages, "--sharing", "none")


@pytest.mark.parametrize("family", CHAT_FAMILIES)
def test_answers_of_many_lengths_equal_those_of_padded_rows(tiny, pages, monkeypatch, family):
    monkeypatch.setattr(decoding, "FEWEST_ANSWERS", 2)
    parts, padded = answering(tiny(family), pages), without_sharing(tiny(family), pages)
    indices = [index for index in range(4 * IMAGES) if index % IMAGES < 6]
    lengths = [[1, 20, 3, 9, 8, 17][index % IMAGES] - index // 36 + 1 for index in indices]
    assert_as_in_padded_rows(parts, padded, indices, lengths)


def test_any_questions_and_lengths_do(tiny, pages, monkeypatch):
    monkeypatch.setattr("vlm_ddp.inputs.packing.BLOCK", 1)  # a block for each image
    parts, padded = answering(tiny("smolvlm"), pages), without_sharing(tiny("smolvlm"), pages)
    question = st.tuples(st.integers(0, 4 * IMAGES - 1), st.integers(1, 10))

    @settings(max_examples=15)
    @given(st.lists(question, min_size=1, max_size=12), st.integers(1, 4), st.integers(1, 3))
    def check(questions, room, fewest):
        monkeypatch.setattr(decoding, "ROOM", room)
        monkeypatch.setattr(decoding, "FEWEST_ANSWERS", fewest)
        assert_as_in_padded_rows(parts, padded, *map(list, zip(*questions, strict=True)))

    check()


def test_a_tokens_work_does_not_grow_with_the_other_images(tiny, pages, monkeypatch):
    monkeypatch.setattr("vlm_ddp.inputs.packing.BLOCK", 1)
    parts = answering(tiny("smolvlm"), pages)
    parts.model.kernel = attention.eager  # whose products can be counted
    parts.model.set_level("prefix")

    def products(images):
        indices = [index for index in range(4 * IMAGES) if index % IMAGES < images]
        with FlopCounterMode(display=False) as counter:
            answers(parts, indices, [20] * len(indices))
        return counter.get_flop_counts()["Global"][torch.ops.aten.bmm]

    assert products(IMAGES) == pytest.approx(products(2) * IMAGES / 2, rel=0.05)


def test_a_model_that_skips_a_layer_for_new_tokens_is_refused(tiny, pages):
    parts = answering(tiny("smolvlm"), pages)
    layer = parts.model.part("language").layers[0]
    forward = layer.forward

    def only_for_prompts(hidden, *args, **kwargs):
        return forward(hidden, *args, **kwargs) if hidden.shape[1] > 1 else hidden

    layer.forward = only_for_prompts
    with pytest.raises(UserError, match="--sharing features"):
        answers(parts, [0], [3])
