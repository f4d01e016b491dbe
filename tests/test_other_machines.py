"""What goes wrong only on a GPU, on a cluster or with published weights, brought about on a CPU."""

import json
import shutil
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from servers import as_on_the_hub, exported
from support import CPU, assert_same_weights, saved_weights, train
from transformers import AutoProcessor, AutoTokenizer

from vlm_ddp.inputs import ImageInput
from vlm_ddp.nets.loading import expert_layout, model_files
from vlm_ddp.nets.sharing import feature_cache, recurrent
from vlm_ddp.parallel import failures
from vlm_ddp.run import trackers

QUICK = ("--max-steps", 1, "--no-validation")


@pytest.mark.parametrize("mode", [(), ("--use-lora",)], ids=["full", "lora"])
@pytest.mark.parametrize("has_tensors", [True, False])
def test_an_export_of_qwen3_5_counts_the_layers_that_it_holds(
    tiny, docs, tmp_path, mode, has_tensors
):
    base = shutil.copytree(tiny("qwen3_5"), tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    config["text_config"]["mtp_num_hidden_layers"] = 1
    (base / "config.json").write_text(json.dumps(config))
    names = ("mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight") if has_tensors else ()
    extra = {name: torch.randn(4, 8) for name in names}
    tensors = load_file(tiny("qwen3_5") / "model.safetensors")
    save_file(tensors | extra, base / "model.safetensors", {"format": "pt"})

    folder = train(base, docs, tmp_path / "run", *QUICK, *mode)
    merged = exported(folder, tmp_path / "merged")
    kept = {name: tensor for name, tensor in saved_weights(merged).items() if "mtp" in name}
    torch.testing.assert_close(kept, extra)
    config = json.loads((merged / "config.json").read_text())
    assert config["text_config"]["mtp_num_hidden_layers"] == has_tensors
    for card in (merged / "README.md", folder / "step_1/README.md"):
        commands = [line for line in card.read_text().splitlines() if line.startswith("vllm")]
        assert all("--dtype bfloat16" in line for line in commands)
    assert "vllm serve" in (merged / "README.md").read_text()


@given(st.integers(2, 70), st.integers(1, 3))
def test_no_rest_of_a_recurrent_layer_is_a_single_token(prompt, answer):
    """That would take the kernel for decoding, which may have no backward pass."""
    paths = [np.append(np.arange(prompt), 100 * n + np.arange(answer)) for n in (1, 2)]
    assert len(paths[0]) - len(recurrent.trunk_of(paths)) >= 2


NCCL = (
    "NCCL error in: NCCLUtils.cpp:94, unhandled system error (run with NCCL_DEBUG=INFO for "
    "details), NCCL version 2.28.9\nncclSystemError: System call or external library call failed "
    "or device error.\nLast error:\n"
)


@pytest.mark.parametrize(
    ("last_line", "first_line"),
    [
        ("Error while creating /dev/shm/nccl-x: No space left on device (28)", "--shm-size"),
        ("socketStartConnect: Connect to 10.0.0.2<4711> failed", "Connect to 10.0.0.2"),
    ],
)
def test_nccl_errors_keep_their_cause(last_line, first_line):
    _, message = failures.explain(dist.DistBackendError(NCCL + last_line), "")
    assert first_line in message.splitlines()[0] and last_line in message
    assert "disk is full" not in message and "resume" not in message


def test_features_do_not_pile_up_behind_a_slow_disk(empty_cache, monkeypatch):
    monkeypatch.setattr(feature_cache, "MAX_UNWRITTEN", 10_000)
    images = [
        ImageInput(str(n), [], tensors={"pixels": torch.full((1000,), n)}) for n in range(1, 25)
    ]
    cache = feature_cache.FeatureCache("tower", images[0], CPU, 1, 1)
    disk_is_free = threading.Event()
    cache.writer.submit(disk_is_free.wait, 60)

    def encode(some):
        return [{"features": image.tensors["pixels"].float()} for image in some]

    for image in images:
        image.will_recur = True
        torch.testing.assert_close(cache.features([image], encode, None), encode([image]))
    waiting = len(cache.unwritten)
    disk_is_free.set()
    cache.close()
    assert waiting == 3 == len(list(empty_cache.glob("features/*/*")))


def test_ranks_map_published_experts_from_one_transposed_copy(tiny, docs, tmp_path, empty_cache):
    base = as_on_the_hub(tiny("qwen3_vl_moe"), tmp_path / "base")
    files = model_files.locate(str(base))
    plain = model_files.load(files).state_dict()
    files.share_among_ranks()
    assert not expert_layout.is_published(files.loaded_from, files.config())
    mapped = model_files.load(files).state_dict()
    torch.testing.assert_close(mapped, plain)

    maps = [line.split() for line in open("/proc/self/maps") if str(files.loaded_from) in line]  # noqa: SIM115
    spans = [range(*(int(end, 16) for end in words[0].split("-"))) for words in maps]
    experts = [tensor for name, tensor in mapped.items() if ".experts." in name]
    assert experts and all(any(one.data_ptr() in span for span in spans) for one in experts)

    run = train(base, docs, tmp_path / "run", *QUICK, "--use-lora", ranks=2)
    merged = exported(run, tmp_path / "merged")
    assert expert_layout.is_published(merged, files.config())


def test_an_exported_template_gives_llama_cpp_no_space_before_an_image(tiny, docs, tmp_path):
    base = as_on_the_hub(tiny("smolvlm"), tmp_path / "base")
    folder = train(base, docs, tmp_path / "run", *QUICK)
    merged = exported(folder, tmp_path / "merged")
    ours, served = (AutoProcessor.from_pretrained(one) for one in (folder / "step_1", merged))

    def prompt(processor, content):
        messages = [{"role": "user", "content": content}]
        return processor.apply_chat_template(messages, add_generation_prompt=True)

    parts = [{"type": "image"}, {"type": "text", "text": "Who?"}]
    assert prompt(served, parts) == prompt(ours, parts)
    as_text = [{"type": "text", "text": "<__media__>Who?"}]
    assert "User: <__media__>" in prompt(ours, as_text)
    assert prompt(served, as_text) == prompt(ours, parts).replace("<image>", "<__media__>")
    assert model_files.locate(str(merged)).processor().chat_template == ours.chat_template
    assert_same_weights(merged, folder / "step_1")


def test_an_export_has_no_token_that_only_the_processor_adds(tiny, tmp_path):
    base = shutil.copytree(tiny("smolvlm"), tmp_path / "base")
    for file in base.iterdir():  # as granite-docling, it ends a turn with a token of its own
        if file.suffix in (".json", ".jinja"):
            file.write_text(file.read_text().replace("<end_of_utterance>", "<|end|>"))
    merged = exported(base, tmp_path / "merged")

    embeddings = json.loads((merged / "config.json").read_text())["text_config"]["vocab_size"]
    assert len(AutoTokenizer.from_pretrained(merged)) == embeddings
    before, after = (AutoProcessor.from_pretrained(one).tokenizer for one in (base, merged))
    assert before.get_vocab() == after.get_vocab() and len(before) == embeddings + 1


def test_a_login_to_a_private_wandb_server_counts_as_a_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    (tmp_path / "netrc").write_text("machine wandb.example.org login user password key\n")
    assert not trackers.has_wandb_key()
    (tmp_path / "settings").write_text("[default]\nbase_url = https://wandb.example.org\n")
    assert trackers.has_wandb_key()
