"""Every shortcut gives the loss, gradients and answers of plain `transformers`, run one
question at a time."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    ALL_FAMILIES,
    CHAT_FAMILIES,
    FAMILIES,
    MAIN_FAMILIES,
    Parts,
    as_on_a_gpu,
    assert_equals_plain,
    plain_inputs,
    write_chats,
    write_rows,
)
from torch.nn.modules.conv import _ConvNd
from torch.utils.flop_counter import FlopCounterMode

import models
from vlm_ddp.dataset.example import IMAGE, Example
from vlm_ddp.dataset.media.images import Picture
from vlm_ddp.inputs import micro_batch, packing
from vlm_ddp.nets import random_models
from vlm_ddp.nets.check.gradients import Result, distance
from vlm_ddp.nets.generation import generate
from vlm_ddp.nets.loading import model_files, pretrained
from vlm_ddp.nets.sharing import attention
from vlm_ddp.nets.speed import cpu
from vlm_ddp.parallel import layers


@pytest.mark.parametrize("more", [(), ("--use-lora",)], ids=["full", "lora"])
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_loss_and_gradients_equal_the_plain_ones(tiny, docs, family, more):
    assert_equals_plain(Parts(tiny(family), docs, *more))


@pytest.mark.parametrize(
    "more",
    [
        ("--pack-tokens", 100),
        ("--pack-images", 2),
        ("--attention", "eager"),
        ("--freeze", "vision"),
        ("--dora",),
        (
            "--use-lora",
            "--lora-targets",
            "vision",
            "language",
            "lm_head",
            "--unfreeze",
            "projector",
        ),
    ],
    ids=lambda more: " ".join(map(str, more)),
)
@pytest.mark.parametrize("family", ["florence2", "qwen2_vl"])
def test_no_option_changes_the_result(tiny, docs, family, more):
    assert_equals_plain(Parts(tiny(family), docs, *more))


@pytest.mark.parametrize("family", CHAT_FAMILIES)
def test_conversations_several_images_and_text_alone_equal_the_plain_ones(
    tiny, docs, tmp_path, family
):
    assert_equals_plain(Parts(tiny(family), write_chats(docs, tmp_path)))


def test_florence_labels_are_shifted_once(tiny, docs):
    parts = Parts(tiny("florence2"), docs)
    inputs = plain_inputs(parts.encoder.processor, parts.examples.example(0))
    labels = inputs.pop("labels")
    ours = parts.loss(parts.batches([0])[0])
    parts.model.set_level("none")
    logits = parts.model.net(
        **inputs, decoder_input_ids=torch.cat([torch.tensor([[2]]), labels[:, :-1]], 1)
    ).logits
    by_hand = -sum(logits[0, n].log_softmax(-1)[label] for n, label in enumerate(labels[0]))
    torch.testing.assert_close(ours, by_hand)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tower_sees_each_image_once_and_no_padding_tile(tiny, docs, family):
    parts, seen = Parts(tiny(family), docs), []
    tower = parts.model.part("vision")
    first = next(module for module in tower.modules() if isinstance(module, _ConvNd))
    first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numel()))
    (batch,) = parts.batches()
    parts.loss(batch)
    alone = [
        parts.encoder.process(parts.examples.example(n).images[0].open()).tensors["pixel_values"]
        for n in parts.examples.firsts()
    ]
    assert len(batch.indices) == 13 and len(alone) == 5
    assert sum(seen) == sum(pixels.numel() for pixels in alone)


def test_a_row_holds_each_prefix_once_and_logits_come_only_at_answers(tiny, docs):
    parts, rows = Parts(tiny("smolvlm"), docs), []
    parts.model.net.lm_head.register_forward_pre_hook(
        lambda _, inputs: rows.append(inputs[0].shape[1])
    )
    (batch,) = parts.batches()
    parts.loss(batch)
    places = int((batch.inputs.ids == parts.encoder.image_token).sum())
    assert places == sum(image.tokens.count(parts.encoder.image_token) for image in batch.images)
    assert len(batch.inputs.ids) < batch.stats["tokens"] * 0.6
    assert rows == [batch.count]


def test_passes_respect_the_bounds_on_tokens_and_images(tiny, docs):
    by_tokens = Parts(tiny("smolvlm"), docs, "--pack-tokens", 120).batches()
    assert len(by_tokens) > 1 and max(len(batch.inputs.ids) for batch in by_tokens) <= 120
    assert [
        len(batch.images) for batch in Parts(tiny("smolvlm"), docs, "--pack-images", 2).batches()
    ] == [2, 2, 1]


def test_attention_grows_with_the_number_of_groups_and_not_its_square(tiny, tmp_path):
    rows = [{"question": f"{n} " * 20, "answer": "x"} for n in range(100, 196)]
    parts = Parts(
        tiny("smolvlm"),
        write_rows(tmp_path / "text.jsonl", rows),
        "--attention",
        "eager",
        "--use-lora",
    )

    def flops(count):
        with FlopCounterMode(display=False) as counter:
            parts.loss(parts.batches(range(count))[0])
        return counter.get_flop_counts()["Global"][torch.ops.aten.bmm]

    assert flops(96) < 9 * flops(12)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_a_chunked_loss_and_checkpointed_activations_change_nothing_even_with_dropout(
    tiny, docs, family, monkeypatch
):
    parts = Parts(
        tiny(family),
        docs,
        "--use-lora",
        "--lora-targets",
        "vision",
        "language",
        "--dropout",
        0.1,
        "--lora-dropout",
        0.2,
    )

    def measure():
        torch.manual_seed(1)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: kept.append(t.nbytes) or t, lambda t: t
        ):
            return parts.loss_and_gradients(), sum(kept)

    before, large = measure()
    monkeypatch.setattr(models, "LOGITS_AT_ONCE", 5 * parts.model.net.lm_head.out_features)
    layers.checkpoint_activations(parts.model)
    after, small = measure()
    torch.testing.assert_close(after, before, atol=1e-6, rtol=1e-5)
    assert small < large / 3


@pytest.mark.parametrize("sharing", ["auto", "none"])
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_answers_equal_those_of_plain_generate(tiny, docs, family, sharing):
    parts = Parts(tiny(family), docs, "--max-new-tokens", 8, "--sharing", sharing, generate=True)
    net, (batch,) = parts.model.eval().net, parts.batches()
    with torch.no_grad():  # larger weights, so that answers differ between questions
        for parameter in parts.model.part("language").parameters():
            if parameter.ndim > 1 and family in random_models.CLASSIC:
                parameter *= 4
    net.lm_head.weight = torch.nn.Parameter(torch.randn_like(net.lm_head.weight))  # untied
    endless = generate(parts.model, batch, set())
    stop = {
        endless[0].ids[1],
        endless[5].ids[4],
        *parts.encoder.stop,
    }  # so that they end at different times
    ours = [answer.ids for answer in generate(parts.model, batch, stop)]
    assert len(set(map(len, ours))) > 1 and len(set(map(tuple, ours))) > 2
    parts.model.set_level("none")
    for number, answer in zip(batch.indices, ours, strict=True):
        inputs = plain_inputs(
            parts.encoder.processor, parts.examples.example(number), answered=False
        )
        options = {
            "max_new_tokens": 8,
            "do_sample": False,
            "eos_token_id": list(stop),
            "forced_eos_token_id": None,
        }
        if family == "florence2":
            plain = net.generate(
                **inputs,
                **options,
                decoder_input_ids=torch.tensor([[2, 0]]),
                bad_words_ids=[[0, 0]],
            )[0, 2:]
        else:
            plain = net.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :]
        assert answer == plain.tolist()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "more", [(), ("--use-lora",), ("--freeze", "language")], ids=["full", "lora", "frozen"]
)
def test_bf16_stays_close_to_float32_and_trains_float32_weights(tiny, docs, family, more):
    exact, exact_gradients = Parts(tiny(family), docs, *more).loss_and_gradients()
    parts = Parts(tiny(family), docs, *more, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        loss, gradients = parts.loss_and_gradients()
    assert abs(loss - exact) < 0.03
    assert distance(Result(0, exact_gradients), Result(0, gradients)) < 0.05
    assert {gradient.dtype for gradient in gradients.values()} == {torch.float32}


@pytest.mark.parametrize("more", [(), ("--compile",)], ids=["packed", "in buckets"])
@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_the_runs_that_a_gpu_attends_in_give_the_plain_gradients(
    tiny, docs, monkeypatch, family, more
):
    flash = as_on_a_gpu(monkeypatch)
    assert_equals_plain(Parts(tiny(family), docs, *more))
    assert flash.called


def test_attention_by_head_equals_sdpa():
    q, k, v = torch.randn(3, 2, 2, 520, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    visible = packing.sees(torch.arange(520), torch.full((520,), 520))
    for mask in (None, visible, torch.stack([visible[300], visible[500]])[:, None, None]):
        mask = None if mask is None else attention.additive(mask, torch.bfloat16)
        expected = F.scaled_dot_product_attention(q, k, v, mask)
        torch.testing.assert_close(
            cpu.attention_by_products(q, k, v, mask, 0.0, 0.25), expected, atol=0.03, rtol=0.02
        )


def test_fast_dropout_drops_at_its_rate_keeps_the_mean_and_follows_the_seed():
    values = torch.ones(400, 501, requires_grad=True)
    torch.manual_seed(0)
    dropped = cpu.fast_dropout(values, 0.1)
    dropped.sum().backward()
    assert (dropped == 0).float().mean().item() == pytest.approx(0.1, abs=0.003)
    assert dropped.mean().item() == pytest.approx(1, abs=0.004)
    assert torch.equal(values.grad, dropped)
    assert not torch.equal(cpu.fast_dropout(values, 0.1), dropped)
    torch.manual_seed(0)
    assert torch.equal(cpu.fast_dropout(values, 0.1), dropped)


def test_loading_prompts_and_generation_need_no_process_group_and_no_flags(tiny, docs):
    files = model_files.locate(str(tiny("smolvlm")))
    encoder = pretrained.load_encoder(files, pretrained.PromptOptions(image_size=32))
    model = pretrained.load_model(files, torch.float32, torch.device("cpu"))
    model.set_level("prefix")
    picture = Picture(str(docs / "images/0.png"))
    example = Example((picture,), ((IMAGE + "Who sent it?", ""),), answers=())
    encoded = micro_batch.encode(encoder, 0, example, [encoder.open(picture)], False, 4)
    (ours,) = generate(
        model, micro_batch.assemble(encoder, model.level, [encoded], False, 4), set()
    )
    assert not torch.distributed.is_initialized()
    model.set_level("none")
    inputs = plain_inputs(encoder.processor, example, answered=False)
    assert ours.ids == model.net.generate(**inputs, max_new_tokens=4)[0, -4:].tolist()
