"""The llava_pretrain task: the assembled model is its two towers, and only the projector
changes."""

import pytest
import torch
import transformers as hf
from samples import write_tower
from support import (
    NO_DROPOUT,
    Parts,
    assert_equals_plain,
    metrics,
    plain_inputs,
    saved_weights,
    train,
)

from vlm_ddp.util import checkpoint_format

PAIRS = [("clip", "mistral"), ("siglip", "mistral"), ("dinov2", "gpt2"), ("vit", "gpt2")]


@pytest.fixture(scope="module")
def joining(tmp_path_factory):
    folder = tmp_path_factory.mktemp("towers")

    def words(vision="clip", language="mistral"):
        towers = [write_tower(name, folder / name) for name in (vision, language)]
        return (
            "--task",
            "llava_pretrain",
            "--vision-encoder",
            towers[0],
            "--language-model",
            towers[1],
        )

    return words


@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_the_assembled_model_gives_the_plain_loss_and_keeps_the_language_model(docs, joining, pair):
    parts = Parts(None, docs, *(words := joining(*pair)))
    assert parts.model.trained == {"projector"}
    assert (
        len(parts.batches([0])[0].images[0].tokens) == 16
    )  # four by four patches, and no class token
    assert_equals_plain(parts)
    original, ids = (
        hf.AutoModelForCausalLM.from_pretrained(words[-1]),
        torch.tensor([[5, 9, 70, 33]]),
    )
    parts.model.set_level("none")
    torch.testing.assert_close(parts.model.net(ids).logits[..., :-1], original(ids).logits)


def test_the_language_models_own_chat_template_is_kept(docs, joining):
    parts = Parts(None, docs, *joining())
    example = parts.examples.example(0)
    text = parts.encoder.tokenizer.decode(
        plain_inputs(parts.encoder.processor, example)["input_ids"][0]
    )
    assert text.endswith(
        f"[INST] {'<image>' * 16}\n{example.question}[/INST] {example.answers[0]}</s>"
    )


@pytest.mark.parametrize("pair", PAIRS[::2], ids=str)
def test_only_the_projector_trains_from_cached_tower_features_and_the_result_trains_further(
    docs, joining, tmp_path, empty_cache, pair
):
    folder = train(None, docs, tmp_path / "run", *joining(*pair), "--lr", 1e-2, *NO_DROPOUT)
    before, after = (
        saved_weights(next(empty_cache.glob("assembled/*/"))),
        saved_weights(folder / "epoch_2"),
    )
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        n for n in after if "projector" in n
    }
    assert len(list(empty_cache.glob("features/*/*"))) == 8
    uncached = train(
        None,
        docs,
        tmp_path / "again",
        *joining(*pair),
        "--lr",
        1e-2,
        *NO_DROPOUT,
        "--no-feature-cache",
    )
    assert metrics(uncached) == metrics(folder)

    net, report = hf.LlavaForConditionalGeneration.from_pretrained(
        folder / "epoch_2", output_loading_info=True
    )
    assert not any(report.values())
    example = Parts(folder, docs).examples.example(0)
    assert net(
        **plain_inputs(hf.AutoProcessor.from_pretrained(folder / "epoch_2"), example)
    ).loss.isfinite()
    for name, more in {"lora": ("--use-lora",), "full": ()}.items():
        rows = metrics(train(folder, docs, tmp_path / name, *more, *NO_DROPOUT))
        assert rows[0]["docs_val_loss"] == pytest.approx(
            metrics(folder)[-1]["docs_val_loss"], abs=1e-5
        )
        assert rows[-1]["epoch_train_loss"] < rows[4]["epoch_train_loss"]


def test_the_shuffled_loss_has_the_same_text_and_another_image(docs, joining):
    parts = Parts(None, docs, *joining(), generate=True)
    for index in range(len(parts.examples)):
        (right,) = parts.batches([index])
        assert torch.equal(right.inputs.ids, right.extra.inputs.ids)
        assert right.images[0].key != right.extra.images[0].key


def test_a_resume_with_another_tower_is_refused(docs, joining, tmp_path, capsys):
    folder = train(None, docs, tmp_path / "run", *joining(), "--max-steps", 1)
    train(None, docs, folder, *joining("siglip"), status=2)
    assert (
        "--vision-encoder was" in capsys.readouterr().err
        and checkpoint_format.newest(folder).name == "step_1"
    )


@pytest.mark.parametrize(
    ("pair", "more", "cause"),
    [
        (("clip", "gemma2"), ("--sharing", "prefix"), "needs more than plain, masked attention"),
        (("clip", "mistral"), ("--image-size", 64), "doesn't turn 64 by 64 pixels"),
        (("mistral", "mistral"), (), "can't join"),
        (("clip", "mistral"), ("--use-lora",), "train the projector"),
    ],
    ids=["soft cap", "size", "no encoder", "lora"],
)
def test_what_can_not_be_joined_is_refused(docs, joining, tmp_path, capsys, pair, more, cause):
    train(None, docs, tmp_path / "run", *joining(*pair), *more, status=2)
    assert cause in capsys.readouterr().err
