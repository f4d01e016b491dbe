"""Each faster way gives what the plain one does. tests/test_cuda.py runs them on a GPU."""

import copy
from functools import partial, wraps

import peft
import pytest
import torch
from support import ALL_FAMILIES, MAIN_FAMILIES, Parts, assert_equals_plain, noise, train
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from vlm_ddp.nets import generation, placing
from vlm_ddp.nets.check import Check
from vlm_ddp.nets.check.gradients import Result, distance
from vlm_ddp.nets.check.sample import Sample
from vlm_ddp.nets.loading import model_files
from vlm_ddp.nets.sharing import recurrent, towers
from vlm_ddp.nets.speed import compiling, cpu, fused_lora, gpu
from vlm_ddp.parallel import layers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("probability", [0.0, 0.3])
def test_a_fused_lora_layer_has_the_output_and_gradients_of_peft(bias, probability):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(16, 24, bias=bias))
    options = {"lora_alpha": 12, "lora_dropout": probability, "init_lora_weights": False}
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=["0"], **options), plain)
    if DEVICE == "cpu":
        plain[0].lora_dropout["default"] = cpu.Dropout(probability)
    fused = copy.deepcopy(plain.to(DEVICE))
    fused_lora.speed_up(fused)
    inputs, weights = torch.randn(2, 5, 16, device=DEVICE), torch.randn(2, 5, 24, device=DEVICE)

    def results(layer):
        torch.manual_seed(1)
        given = inputs.clone().requires_grad_()
        output = layer(given)
        node = type(output.grad_fn).__name__
        output.mul_(weights).sum().backward()  # some models change it in place
        return node, output, given.grad, [weight.grad for weight in layer.parameters()]

    node, *ours = results(fused)
    assert node == "AdaptedBackward"
    torch.testing.assert_close(ours, list(results(plain)[1:]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_what_speeds_a_gpu_up_keeps_the_plain_gradients(tiny, docs, family):
    parts = Parts(tiny(family), docs)
    expected = parts.loss_and_gradients()
    gpu.speed_ups(parts.model)
    torch.testing.assert_close(parts.loss_and_gradients(), expected, atol=1e-5, rtol=1e-4)
    kinds = {type(module).__name__ for module in parts.model.modules()}
    assert any(kind.endswith("Fused") for kind in kinds) == any("RMSNorm" in k for k in kinds)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_layer_norms_in_bf16_keep_the_gradients(tiny, docs, family):
    parts = Parts(tiny(family), docs, "--use-lora", dtype=torch.bfloat16, speed_up=False)

    def gradients():
        with torch.autocast("cpu", torch.bfloat16):
            return Result(0, parts.loss_and_gradients()[1])

    expected = gradients()
    gpu.speed_ups(parts.model)
    narrow = [one for one in parts.model.modules() if type(one) is gpu.NarrowLayerNorm]
    assert distance(expected, gradients()) < 0.03
    for norm in narrow:  # to show that it is these that ran
        norm.narrow_weight.zero_()
    assert distance(expected, gradients()) > 0.1


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_pixels_sent_as_bytes_become_those_of_the_processor(tiny, docs, family):
    encoder = Parts(tiny(family), docs).encoder
    for size in [(64, 48), (20, 190), (100, 100)]:
        sent, plain = encoder.process_as_bytes(noise(0, size)), encoder.process(noise(0, size))
        torch.testing.assert_close(sent.tensors_on("cpu"), plain.tensors, atol=1e-6, rtol=0)
        if family in ("florence2", "smolvlm", "qwen3_vl", "qwen3_5"):
            assert sent.tensors["pixel_values"].dtype == torch.uint8


@pytest.mark.parametrize("family", ["florence2", "smolvlm", "qwen2_vl", "qwen3_vl", "internvl"])
@pytest.mark.parametrize("more", [("--use-lora",), ("--freeze", "vision")], ids=str)
def test_a_frozen_tower_may_take_its_images_as_a_batch(tiny, docs, family, more, monkeypatch):
    parts = Parts(tiny(family), docs, *more)
    monkeypatch.setattr(towers, "batches_frozen_tower", lambda model: True)
    assert_equals_plain(parts)


@pytest.mark.parametrize("family", ["florence2", "gemma3", "qwen3_5", "qwen3_vl_moe"])
def test_padding_to_buckets_changes_no_gradient(tiny, docs, family):
    assert_equals_plain(Parts(tiny(family), docs, "--compile"))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["florence2", "qwen3_vl"])
def test_layers_compile_without_a_break_and_never_again(tiny, docs, family, checkpointing):
    torch.compiler.reset()
    counters.clear()
    parts = Parts(tiny(family), docs, "--use-lora", "--compile", speed_up=False)
    gpu.speed_ups(parts.model)
    fused_lora.speed_up(parts.model)
    expected = parts.loss_and_gradients()
    if checkpointing:
        layers.checkpoint_activations(parts.model)
    compiler = CompileCounter()
    compiling.compile_layers(parts.model, sharded=False, backend=compiler)
    torch.testing.assert_close(parts.loss_and_gradients(), expected, atol=1e-5, rtol=1e-4)
    for indices in ([0, 1], [2, 3, 4], range(5, 12)):
        parts.loss(parts.batches(indices)[0]).backward()
    assert not counters["graph_break"]
    assert compiler.frame_count == (2 if family == "florence2" else 1)  # one for each kind of layer


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_reading_tokens_eight_at_a_time_gives_the_same_answers(tiny, docs, temperature):
    parts = Parts(tiny("qwen3_vl"), docs, "--max-new-tokens", 19, generate=True)
    model, (batch,) = parts.model.eval(), parts.batches()
    sampling = generation.Sampling(temperature)
    endless = generation.generate(model, batch, set(), sampling)
    stop = {endless[0].ids[2], endless[5].ids[11]}
    expected = generation.generate(model, batch, stop, sampling)

    writing = generation.Writing([(n,) for n in batch.indices], batch.room, stop, sampling, None, 8)
    with torch.no_grad():
        _, arguments = placing.in_place(model, batch, batch.prompts, model.image_features(batch))
        generation.generate_packed(model, batch.prompts, arguments, writing, bool)
    for found, answer in zip(writing.answers, expected, strict=True):
        assert found.ids == answer.ids
        assert found.logprobs == pytest.approx(answer.logprobs, abs=1e-4)


@pytest.mark.parametrize("family", ["florence2", "smolvlm", "qwen3_vl"])
@pytest.mark.parametrize(("dtype", "passes"), [(torch.float32, 1), (torch.bfloat16, 2)], ids=str)
def test_the_check_runs_a_frozen_tower_again_only_if_a_speed_up_acts_within_it(
    tiny, docs, family, dtype, passes, monkeypatch
):
    parts = Parts(tiny(family), docs, "--use-lora", dtype=dtype)
    runs = []
    first_layer = layers.find(parts.model.part("vision"))[0]
    forward = type(first_layer).forward

    @wraps(forward)  # so that it is not taken for an edit
    def counted(layer, *args, **kwargs):
        runs.append(layer)
        return forward(layer, *args, **kwargs)

    monkeypatch.setattr(type(first_layer), "forward", counted)
    verdict = Check(parts.model).on_prompts(Sample(parts.model, parts.encoder, parts.examples))
    assert verdict.level == parts.model.family.highest_level and runs.count(first_layer) == passes


@pytest.mark.parametrize("family", ["llava", "qwen2_vl"])
def test_a_checkpoint_loads_each_weight_in_the_precision_that_it_has(tiny, docs, tmp_path, family):
    base = model_files.locate(str(tiny(family)))
    model_files.load(base, torch.bfloat16).save_pretrained(tmp_path / "narrow")
    base.processor().save_pretrained(tmp_path / "narrow")
    words = ("--freeze", "vision", "language", "--precision", "bf16", "--max-steps", 1)
    run = train(tmp_path / "narrow", docs, tmp_path / "run", *words, "--no-validation")

    files = model_files.locate(str(run))
    net, wide = model_files.load(files), model_files.load(files, torch.float32)
    assert net.lm_head.weight.dtype == torch.bfloat16
    torch.testing.assert_close(net.float().state_dict(), wide.state_dict(), atol=0, rtol=0)


def test_recurrent_layers_stay_apart_when_hub_kernels_reset_their_forward(tiny, docs):
    parts = Parts(tiny("qwen3_5"), docs)
    for module in parts.model.modules():
        if hasattr(module, "takes_rows"):
            del module.forward
    parts.model.train()
    assert_equals_plain(parts)


def test_the_delta_rule_gives_the_same_in_long_chunks(tiny, docs):
    net = Parts(tiny("qwen3_5"), docs).model.net
    mixer = next(module for module in net.modules() if recurrent.loops_in_python(type(module)))
    forward = partial(type(mixer).forward, mixer)
    hidden = torch.randn(2, 600, mixer.hidden_size, requires_grad=True)

    def results(run):
        state = recurrent.State()
        with FlopCounterMode(display=False) as counter:
            output = run(hidden, cache=state)
        gradients = torch.autograd.grad(output.square().sum(), hidden)
        return counter.get_total_flops(), output, state.recurrent, gradients

    short, long = results(forward), results(partial(recurrent.in_long_chunks, forward))
    assert long[0] > short[0]  # the chunks did grow
    torch.testing.assert_close(long[1:], short[1:], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("family", "idle_layers"), [("smolvlm", 1), ("gemma4", 3)])
def test_after_the_last_keys_an_mlp_runs_only_where_an_answer_is_predicted(
    tiny, docs, family, idle_layers
):
    parts, tokens = Parts(tiny(family), docs), []
    (batch,) = parts.batches()
    with pytest.MonkeyPatch.context() as patch:
        linear = torch.nn.Linear.forward
        firsts = {layer.mlp.gate_proj for layer in layers.find(parts.model.part("language"))}

        @wraps(linear)
        def counted(layer, inputs):
            if layer in firsts:
                tokens.append(inputs.shape[1])
            return linear(layer, inputs)

        patch.setattr(torch.nn.Linear, "forward", counted)
        parts.loss(batch)
    assert set(tokens[:-idle_layers]) == {len(batch.inputs.ids)}
    assert set(tokens[-idle_layers:]) == {len(batch.inputs.answer_at.unique())}


def test_a_hook_or_a_task_that_reads_every_tokens_last_state_gets_the_true_ones(tiny, docs):
    def states(speed_up):
        parts, seen = Parts(tiny("smolvlm"), docs, speed_up=speed_up), []
        model, (batch,) = parts.model, parts.batches()
        seen.append(
            placing.hidden_states(model, batch, batch.inputs, model.image_features(batch))[1]
        )
        norm = model.part("language").norm
        with norm.register_forward_hook(lambda module, inputs, output: seen.append(output)):
            parts.loss(batch)
        return seen

    torch.testing.assert_close(states(speed_up=True), states(speed_up=False))


def test_florences_layers_drop_at_their_rate_without_drawing_a_mask(tiny, docs):
    parts = Parts(tiny("florence2"), docs, "--dropout", 0.4)
    layer = layers.find(parts.model.part("language"))[0]
    layer.self_attn.dropout = 0.0
    kept = []
    layer.fc2.register_forward_pre_hook(
        lambda _, inputs: kept.append((inputs[0] != 0).float().mean())
    )
    hidden = torch.randn(8, 100, layer.embed_dim)
    with profile() as profiler:
        layer(hidden, None)
    layer.eval()(hidden, None)
    assert kept == pytest.approx([0.6, 1.0], abs=0.02)
    assert not [event for event in profiler.events() if "bernoulli" in event.name]
