"""The recipes: full-size ones are built on the meta device, and what the small ones rely on is
run."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import ROOT, Parts, metrics, noise, read_rows, run, train, write_rows

import evaluate
import models
import tasks
from benchmarks import real_sizes
from tasks import text_to_video
from vlm_ddp import flags
from vlm_ddp.dataset import sources
from vlm_ddp.nets.generation import Sampling
from vlm_ddp.tasklib import llava_assembly

NAMES = [
    "qwen3_vl_documents",
    "florence2_docvqa",
    "video_score",
    "llava_pretrain",
    "mixture_pretrain",
    "text_to_video",
]
CLIP_LARGE = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
}
CLIP_LARGE |= {"image_size": 336, "patch_size": 14}
QWEN2_7B = {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
PROJECTOR = 1024 * 4096 + 4096 * 4096 + 2 * 4096


def parsed(name, *more):
    words = ["--config", str(ROOT / f"recipes/{name}.yaml"), *more]
    return flags.parse_train(words, task=tasks.find(flags.task_named(words)))


def built(config, args, text_only=False):
    """(the model, its parameters by part, those that train by part)."""
    with torch.device("meta"):
        auto = hf.AutoModelForCausalLM if text_only else hf.AutoModelForImageTextToText
        model = models.VLM(auto.from_config(config), torch.bfloat16)
        models.choose_what_trains(model, args)
    total, trained = Counter(), Counter()
    for name, parameter in model.net.named_parameters():
        total[model.parts.of(name)] += parameter.numel()
        trained[model.parts.of(name)] += parameter.numel() * parameter.requires_grad
    return model, total, +trained


def test_there_is_a_full_and_a_small_file_and_a_page_for_each_recipe():
    files = {file.stem for file in ROOT.glob("recipes/*.yaml")}
    assert files >= {name + size for name in NAMES for size in ("", "_small")}
    assert all(parsed(name).dataset for name in files - {"receipts"})  # which takes the user's
    assert {page.stem for page in ROOT.glob("docs/recipes/*.md")} >= set(NAMES)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo_small", "grpo_small"])
def test_preferences_and_rewards_lift_the_held_out_score_by_20_points(tmp_path, name):
    run(
        [
            "--config",
            name,
            "--output-dir",
            str(tmp_path),
            "--run-name",
            "run",
            "--report-to",
            "none",
        ]
    )
    first, *_, last = metrics(tmp_path / "run")
    (key,) = [key for key in first if key.endswith("_val_exact_match")]
    assert last[key] > first[key] + 0.2


def test_typed_flags_win_over_a_recipes_other_way_to_say_the_same():
    assert parsed("llava_pretrain", "--epochs", "1").max_steps is None
    assert parsed("video_score_small", "--image-size", "512").max_pixels is None


def test_qwen3_vl_documents_at_full_size():
    config, _ = real_sizes.qwen3_vl(["x"])
    args = parsed("qwen3_vl_documents")
    _, total, trained = built(config, args)
    adapters = 28 * 8 * (2 * 2 * 2048 + 2 * (2048 + 1024) + 3 * (2048 + 6144))
    assert trained == {"language": adapters} and total.total() == 2_127_532_032 + adapters
    assert args.max_pixels // 32**2 == 1024


def test_florence2_docvqa_at_full_size():
    config, _ = real_sizes.florence2(["x"], large=True)
    args = parsed("florence2_docvqa")
    assert (args.batch_size, args.lr, args.epochs, args.schedule, args.use_lora) == (
        6,
        1e-6,
        10,
        "linear",
        False,
    )
    _, total, trained = built(config, args)
    assert trained == total and round(total.total() / 1e6) == 770  # the paper's 0.77B
    model, _, trained = built(config, args := parsed("florence2_docvqa", "--use-lora"))
    vision = 2 * 8 * 5 * (256 + 512 + 9 * 1024 + 2048)  # fc2 of both blocks at each depth
    language = 8 * (
        36 * 3 * 2048 + 24 * 5120 + 1024 + 51328
    )  # q, k and v of 36 attentions, 24 fc2, and lm_head
    assert trained == {"vision": vision, "language": language} and args.lr == 1e-6
    assert not any("out_proj" in name for name in model.lora.target_modules)


@pytest.mark.parametrize("more", [(), ("--use-lora",), ("--dora",)], ids=str)
def test_video_score_at_full_size(more):
    args = parsed("video_score", *more)
    config = hf.Qwen2VLConfig(text_config=QWEN2_7B, vision_config={"hidden_size": 3584})
    _, total, trained = built(config, args)
    adapters = 28 * 8 * (2 * 2 * 3584 + 2 * (3584 + 512) + 3 * (3584 + 18944))
    magnitudes = 28 * (3 * 3584 + 2 * 512 + 2 * 18944)
    added = {(): 0, ("--use-lora",): adapters, ("--dora",): adapters + magnitudes}[more]
    assert total.total() == 8_291_375_616 + added and trained.total() == (added or total.total())
    assert (len(args.scores), args.min_pixels / 784, args.max_pixels / 784) == (5, 256, 640)
    assert args.video_frames // 2 * 640 < args.max_length == 12288


def test_llava_pretrain_at_full_size():
    args = parsed("llava_pretrain")
    config = llava_assembly.config_of(
        hf.CLIPVisionConfig(**CLIP_LARGE), hf.MistralConfig(vocab_size=32769), 32768, 1
    )
    _, total, trained = built(config, args)
    assert total == {
        "vision": 303_507_456,
        "projector": PROJECTOR,
        "language": 7_248_023_552 + 2 * 4096,
    }
    assert trained == {"projector": PROJECTOR}
    assert (args.max_steps, args.global_batch_size, args.tensor_parallel, args.parallel) == (
        20000,
        256,
        4,
        "zero",
    )
    assert len(sources.read_lines(args.prompts_file)) > 1


def test_mixture_pretrain_at_full_size():
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**CLIP_LARGE),
        text_config=hf.LlamaConfig(vocab_size=32064),
    )
    _, total, trained = built(config, parsed("mixture_pretrain"))
    assert total.total() == 7_063_427_072
    assert trained == {
        "projector": PROJECTOR,
        "language": 8 * (4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096),
    }


def test_text_to_video_at_full_size():
    args = parsed("text_to_video")
    config = text_to_video.architecture(
        args.layers, args.width, args.heads, args.vocab_size, args.layout[-1]
    )
    model, total, trained = built(config, args, text_only=True)
    assert (
        trained == total and total.total() == 48 * (12 * 3072**2 + 4 * 3072) + 150_010 * 3072 + 3072
    )
    assert sum("norm" in name for name, _ in model.net.model.layers[0].named_children()) == 4
    assert (args.layout, args.precision, args.split_ratios) == (
        [64, 464, 2064],
        "fp16",
        (949, 50, 1),
    )


def test_a_small_recipe_runs_by_its_name_from_any_folder_with_florences_task_prompts(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    run(
        [
            "--config",
            "florence2_docvqa_small",
            "--run-name",
            "a",
            "--max-steps",
            "3",
            "--max-rows",
            "16",
            "--report-to",
            "none",
        ]
    )
    folder = tmp_path / "model_checkpoints/a"
    assert "Settings: dataset=demo:florence" in (folder / "train.log").read_text()
    assert metrics(folder)[-1]["florence_val_loss"] < metrics(folder)[0]["florence_val_loss"]
    parts = Parts(folder, "demo:florence", "--max-rows", 4)
    inputs, decode = parts.batches()[0].inputs, parts.encoder.tokenizer.decode
    asked = [
        decode(ids[real & (ids >= 0)], skip_special_tokens=True)
        for ids, real in zip(inputs.ids, inputs.real, strict=True)
    ]
    assert asked[:3] == [
        parts.encoder.processor.task_prompts_without_inputs[task]
        for task in ("<CAPTION>", "<OCR>", "<OD>")
    ]
    answer = parts.encoder.tokenizer.convert_ids_to_tokens(inputs.decoder_ids[2])
    assert sum(token.startswith("<loc_") for token in answer) == 4


def test_a_mixture_from_json_trains_in_its_proportions_on_real_tokens(tiny, tmp_path):
    weights = {"demo:captions": 0.5, "demo:questions": 0.3, "demo:text": 0.2}
    entries = [
        {"dataset": name, "weight": weight, "max_rows": 9} for name, weight in weights.items()
    ]
    (tmp_path / "mix.yaml").write_text(json.dumps({"sources": entries, "epoch_size": 20}))
    (config := tmp_path / "run.json").write_text(
        json.dumps({"max_val_item_count": 3, "image_fit": "stretch"})
    )
    for family, ranks in {"llava": 2, "florence2": 1}.items():
        folder = train(
            tiny(family), tmp_path / "mix.yaml", tmp_path / family, "--config", config, ranks=ranks
        )
        final = json.loads((folder / "final_metrics.json").read_text())
        assert {source["dataset"]: source["share"] for source in final["sources"]} == weights
        assert {f"{name[5:]}_val_anls" for name in weights} <= final.keys()
        assert (
            final["real_token_share"] == 1
            if family == "llava"
            else 0.5 < final["real_token_share"] < 1
        )
        assert "image_fit=stretch" in (folder / "train.log").read_text()


def test_padding_and_stretching_keep_what_a_centre_crop_cuts_and_are_remembered(tiny, tmp_path):
    image = Image.new("RGB", (96, 32), "white")
    image.paste("black", (0, 0, 24, 32))
    image.save(tmp_path / "wide.png")
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"image": "wide.png", "question": "Who?", "answer": "x"}]
    )

    def dark(model, *more):
        (image,) = Parts(model, rows, *more).batches()[0].images
        return (image.tensors_on("cpu")["pixel_values"][0, 0] < -1).float().mean().item()

    assert dark(tiny("llava")) == 0 and dark(tiny("llava"), "--image-fit", "stretch") == 1 / 4
    assert dark(tiny("llava"), "--image-fit", "pad") == pytest.approx(1 / 12, abs=0.01)
    folder = train(
        tiny("llava"), rows, tmp_path / "run", "--no-validation", "--image-fit", "stretch"
    )
    assert dark(folder) == 1 / 4 and "image.resize(" in (folder / "epoch_2/README.md").read_text()


def test_a_processor_from_another_folder_is_used_and_saved(tiny, docs, tmp_path):
    processor = hf.AutoProcessor.from_pretrained(tiny("llava"))
    processor.chat_template = processor.chat_template.replace("USER", "HUMAN")
    processor.save_pretrained(tmp_path / "other")
    folder = train(
        tiny("llava"), docs, tmp_path / "run", "--processor", tmp_path / "other", "--max-steps", 1
    )
    parts = Parts(folder, docs)
    assert "HUMAN" in parts.encoder.tokenizer.decode(parts.batches([0])[0].inputs.ids.clamp(min=0))


def test_a_processor_with_other_token_ids_is_refused(tiny, docs, tmp_path, capsys):
    train(tiny("smolvlm"), docs, tmp_path / "run", "--processor", tiny("llava"), status=2)
    assert "doesn't fit" in capsys.readouterr().err


@given(temperature=st.floats(0.3, 2), top_p=st.floats(0.05, 1), seed=st.integers(0, 99))
def test_sampling_has_the_chances_of_the_warpers_in_transformers(temperature, top_p, seed):
    logits = torch.randn(1, 6, generator=torch.Generator().manual_seed(seed))
    warped = hf.TopPLogitsWarper(top_p)(None, logits / temperature).softmax(-1)[0]
    drawn = Sampling(temperature, top_p).choose(
        logits.expand(1000, -1), [(n, seed) for n in range(1000)]
    )
    found = np.bincount(drawn, minlength=6) / 1000
    assert found == pytest.approx(warped.numpy(), abs=0.06) and not found[warped == 0].any()


def test_sampled_answers_do_not_depend_on_the_batch(tiny, tmp_path):
    noise(0).save(tmp_path / "a.png")

    def answers(*more):
        words = [
            "--model",
            tiny("smolvlm"),
            "--image",
            tmp_path / "a.png",
            "--question",
            "A?",
            "B?",
            "C?",
            *more,
        ]
        run(
            list(
                map(
                    str,
                    [*words, "--output", tmp_path, "--max-new-tokens", 6, "--precision", "fp32"],
                )
            ),
            main=evaluate.main,
        )
        return [row["prediction"] for row in read_rows(tmp_path / "predictions.jsonl")]

    assert (
        answers("--temperature", 1)
        == answers("--temperature", 1, "--eval-batch-size", 1)
        != answers()
    )
