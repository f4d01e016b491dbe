"""What a run writes, what trains, and what it refuses."""

import json
import math
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support import (
    MAIN_FAMILIES,
    NO_DROPOUT,
    Parts,
    argv,
    assert_same_weights,
    metrics,
    plain_loss_and_gradients,
    read_rows,
    run,
    saved_weights,
    script,
    train,
    write_rows,
)

import evaluate
import train_ddp
from vlm_ddp import flags
from vlm_ddp.nets.loading import adapters, model_files


def test_a_run_writes_its_files_and_keys_and_validates_on_schedule(tiny, docs, tmp_path):
    sets = (
        "--val-dataset",
        docs,
        "--val-dataset",
        f"held={docs / 'test.jsonl'}",
        "--max-val-item-count",
        5,
    )
    folder = train(
        tiny("smolvlm"), docs, tmp_path / "run", "--eval-steps", 3, "--log-steps", 5, *sets
    )
    rows = read_rows(folder / "metrics.jsonl")
    assert [row["step"] for row in rows] == [0, 3, 4, 5, 6, 8]
    assert [
        row["step"]
        for row in rows
        if (row.get("docs_val_count"), row.get("held_val_count")) == (5, 2)
    ] == [0, 3, 4, 6, 8]
    assert {
        "train_loss",
        "grad_norm",
        "lr",
        "samples_per_second",
        "epoch",
        "epoch_train_loss",
        "held_val_loss",
        "held_val_anls",
    } < set(rows[-1])
    assert {"config.yaml", "train.log", "report.html", "epoch_1", "epoch_2"} < {
        path.name for path in folder.iterdir()
    }


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_three_steps_equal_a_textbook_loop_over_single_questions(tiny, docs, tmp_path, family):
    more = (
        "--max-steps",
        3,
        "--batch-size",
        5,
        "--global-batch-size",
        13,
        "--lr",
        1e-4,
        "--weight-decay",
        0.1,
    )
    folder, parts = (
        train(tiny(family), docs, tmp_path / "run", *NO_DROPOUT, *more),
        Parts(tiny(family), docs),
    )
    parameters = list(parts.model.parameters())
    groups = [
        {"params": [p for p in parameters if (p.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, 1e-4, eps=1e-6)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 3)
    for row in metrics(folder)[1:]:
        loss, _ = plain_loss_and_gradients(parts)
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        assert (row["train_loss"], row["grad_norm"]) == pytest.approx(
            (loss.item(), norm.item()), rel=1e-4
        )
        optimizer.step()
        scheduler.step()
    trained = model_files.load(model_files.locate(str(folder)))
    torch.testing.assert_close(
        trained.state_dict(), parts.model.net.state_dict(), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_a_model_learns_answers_that_depend_on_the_image(tiny, tmp_path, family):
    for colour in ("red", "blue"):
        Image.new("RGB", (40, 40), colour).save(tmp_path / f"{colour}.png")
    rows = [
        {"image": "red.png", "question": "Who?", "answer": "Amber"},
        {"image": "blue.png", "question": "Who?", "answer": "Works"},
    ]
    dataset = write_rows(tmp_path / "two.jsonl", rows * 40)
    more = (
        "--batch-size",
        4,
        "--questions-per-image",
        1,
        "--lr",
        0.005,
        "--val-dataset",
        dataset,
        "--max-new-tokens",
        8,
    )
    log = metrics(train(tiny(family), dataset, tmp_path / "run", *NO_DROPOUT, *more, "--epochs", 3))
    assert (log[0]["two_val_anls"], log[-1]["two_val_anls"]) == (0, 1)


def wandb_records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    records = []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        content, at, pending = file.read_bytes(), 7, b""
        while at + 7 <= len(
            content
        ):  # LevelDB's log format: blocks of 32 KB, with records in up to three kinds of piece
            if (left := 32768 - at % 32768) < 7:
                at += left
                continue
            length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
            pending, at = pending + content[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4):
                records.append(Record.FromString(pending))
                pending = b""
    return records


def test_without_a_key_wandb_logs_offline_as_one_run_and_gets_no_dataset_text_unless_asked(
    tiny, docs, tmp_path
):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = train(
        tiny("smolvlm"),
        docs,
        tmp_path / "run",
        "--report-to",
        "wandb",
        "tensorboard",
        "--epochs",
        1,
    )
    assert (folder / "train.log").read_text().count("logs offline") == 1

    def sent():
        return b"".join(
            file.read_bytes() for file in (folder / "wandb").rglob("*") if file.is_file()
        )

    assert b"Who sent it" not in sent()
    train(tiny("smolvlm"), docs, folder, "--report-to", "wandb", "--log-predictions")
    assert b"Who sent it" in sent()
    records = wandb_records(folder)
    starts = [record.run for record in records if record.HasField("run")]
    assert {(start.project, start.display_name, start.run_id) for start in starts} == {
        ("DocVQA-instruct", "run", starts[0].run_id)
    }
    keys = {item.key for item in starts[0].config.update}
    assert {
        "dataset",
        "batch_size",
        "use_lora",
        "epochs",
        "learning_rate",
        "eval_steps",
        "world_size",
        "seed",
    } <= keys
    assert sum(record.HasField("history") for record in records) == 9
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train_loss")] == pytest.approx(
        [row["train_loss"] for row in metrics(folder)[1:5]]
    )


@pytest.mark.parametrize(
    ("more", "named"),
    [
        (("--dataset", "docvqaa"), "docvqaa is not a file"),
        (("--dataset", "tests/absent.jsonl"), "tests/absent.jsonl is not a file"),
        (("--val-dataset", "held=absent.csv"), "absent.csv"),
        (("--model", "./absent"), "./absent is not a folder"),
        (("--batch-size", 0), "--batch-size: '0' is not"),
        (("--lr", "nan"), "--lr"),
        (("--epoch", 3), "unrecognized arguments: --epoch"),
        (("--run-name", "../up"), "plain folder name"),
        (("--config", "absent.yaml"), "absent.yaml"),
        (("--max-length", 9999), "limit of 512"),
        (("--attention", "flash_attention_2"), "invalid choice"),
        (("--tensor-parallel", 2), "must divide the number of ranks"),
        (("--tensor-parallel", 4, "--nproc", 4), "num_key_value_heads, which is 2"),
        (("--qlora", "--parallel", "fsdp"), "can't be sharded"),
        (("--image-size", 64, "--max-pixels", 99), "pass one"),
    ],
    ids=str,
)
def test_bad_input_gets_one_line_before_the_model_loads(
    tiny, docs, tmp_path, capsys, monkeypatch, more, named
):
    monkeypatch.delattr(model_files, "load")
    model = tiny("smolvlm")
    capsys.readouterr()  # writing the model for the first time shows a bar
    train(model, docs, tmp_path / "run", *more, status=2)
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line and not (tmp_path / "run").exists()


def test_the_script_exits_with_2_and_one_line():
    process = script("train_ddp.py", "--dataset", "nothing")
    assert len(process.communicate()[0].splitlines()) == 1 and process.returncode == 2


@pytest.mark.parametrize(
    "text",
    [
        '{"Use-LoRA": true, "lr": 1e-3, "epochs": 2, "val_dataset": ["a"]}',
        "\ufeffuse_lora: true\r\nlr: 1e-3\r\nepochs: 2\r\nval-dataset: a",
    ],
)
def test_a_config_holds_flags_and_the_command_line_wins(tmp_path, text):
    (file := tmp_path / ("c.json" if text[0] == "{" else "c.yaml")).write_text(text)
    args = flags.parse_train(
        ["--config", str(file), "--dataset", "demo", "--epochs", "5", "--val-dataset", "b"]
    )
    assert (args.use_lora, args.lr, args.epochs, args.val_dataset) == (True, 1e-3, 5, ["b"])


def changed(before, after):
    before, after = (
        model_files.load(model_files.locate(str(folder)), torch.float32).state_dict()
        for folder in (before, after)
    )
    return {name for name in before if not torch.equal(before[name], after[name])}


def test_frozen_parts_and_patterns_do_not_change_even_in_bf16(tiny, docs, tmp_path):
    more = (
        "--freeze",
        "vision",
        "language",
        "--unfreeze",
        "layers.1.mlp",
        "--precision",
        "bf16",
        "--weight-decay",
        0.1,
    )
    folder = train(tiny("smolvlm"), docs, tmp_path / "run", *more, "--epochs", 1)
    assert {
        re.sub(r"\.(\w+_proj|proj|fc\d)\.\w+$", "", name)
        for name in changed(tiny("smolvlm"), folder)
    } == {
        "model.connector.modality_projection",
        "model.text_model.layers.1.mlp",
        "model.vision_model.encoder.layers.1.mlp",
    }
    assert re.search(
        r"vision 1,072 of [\d,]+, projector 2,048 of 2,048, language 4,608 of",
        (folder / "train.log").read_text(),
    )


def test_a_frozen_part_gets_no_adapter_and_the_default_lora_is_as_documented(tiny, docs, tmp_path):
    more = ("--use-lora", "--lora-targets", "fc2", "q_proj", "--freeze", "vision", "--max-steps", 1)
    checkpoint = train(tiny("florence2"), docs, tmp_path / "run", *more) / "step_1"
    assert {name.split(".")[3] for name in saved_weights(checkpoint)} == {"language_model"}
    config = Parts(tiny("florence2"), docs, "--use-lora").model.lora
    assert {name.rpartition(".")[2] for name in config.target_modules} == {
        "q_proj",
        "k_proj",
        "v_proj",
        "out_proj",
        "fc1",
        "fc2",
    }
    config = adapters.read_config(checkpoint)
    assert (
        config.r,
        config.lora_alpha,
        config.lora_dropout,
        config.use_rslora,
        config.init_lora_weights,
    ) == (8, 8, 0.05, True, "gaussian")


@pytest.mark.parametrize(
    "more", [("--use-lora", "--lora-targets", "q_proj", "o_proj"), ("--freeze", "o_proj")]
)
def test_a_pattern_that_matches_nothing_is_an_error(tiny, docs, tmp_path, capsys, more):
    train(tiny("florence2"), docs, tmp_path / "run", *more, status=2)
    assert "o_proj matches nothing" in capsys.readouterr().err


def test_each_part_can_have_its_own_rate(tiny, docs, tmp_path):
    folder = train(
        tiny("smolvlm"),
        docs,
        tmp_path / "run",
        "--max-steps",
        1,
        "--vision-lr",
        0,
        "--projector-lr",
        0.1,
    )
    before, after = saved_weights(tiny("smolvlm")), saved_weights(folder / "step_1")
    for part, rate in {
        "vision": 0,
        "connector": 0.1,
        "text_model": 1e-3,
    }.items():  # Adam's first step is the rate
        assert max(
            (after[n] - before[n]).abs().max() for n in before if part in n
        ) == pytest.approx(rate, rel=0.01)


@pytest.mark.parametrize(
    ("schedule", "at_a_quarter"),
    [("linear", 0.75), ("cosine", (1 + math.sqrt(0.5)) / 2), ("constant", 1)],
)
def test_schedules_warm_up_and_end_at_the_minimum(schedule, at_a_quarter):
    args = flags.parse_train(
        f"--dataset x --lr 1 --min-lr 0.1 --warmup-ratio 0.2 --schedule {schedule}".split()
    )
    job = SimpleNamespace(args=args, run=SimpleNamespace(total_steps=10))
    factors = [train_ddp.lr_factor(step, job) for step in (0, 1, 2, 4, 10)]
    assert factors == pytest.approx(
        [0.5, 1, 1, 0.1 + 0.9 * at_a_quarter, 1 if schedule == "constant" else 0.1]
    )


def test_qlora_holds_the_language_layers_in_4_bits_and_learns(tiny, docs, tmp_path):
    net = Parts(tiny("smolvlm"), docs, "--qlora", "--dora").model.net
    packed = {name for name, parameter in net.named_parameters() if parameter.dtype == torch.uint8}
    assert len(packed) == 14 and all("text_model.layers" in name for name in packed)
    log = metrics(
        train(tiny("smolvlm"), docs, tmp_path / "run", "--qlora", "--dora", "--lr", 5e-3, ranks=2)
    )
    assert log[-1]["docs_val_loss"] < log[0]["docs_val_loss"] - 0.1


def test_an_adapter_can_be_trained_further_or_merged_and_trained_in_full(tiny, docs, tmp_path):
    first = train(tiny("smolvlm"), docs, tmp_path / "first", "--use-lora", "--epochs", 1)
    for name, more in {"lora": ("--use-lora",), "full": ()}.items():
        second = train(first, docs, tmp_path / name, "--max-steps", 1, *more)
        assert metrics(second)[0]["docs_val_loss"] == pytest.approx(
            metrics(first)[-1]["docs_val_loss"], abs=1e-5
        )


@pytest.mark.parametrize("fault", ["missing", "reshaped"])
def test_a_model_with_weights_missing_is_refused_by_name(tiny, docs, tmp_path, capsys, fault):
    model = shutil.copytree(tiny("smolvlm"), tmp_path / "model")
    tensors, name = (
        load_file(model / "model.safetensors"),
        "model.text_model.layers.1.mlp.up_proj.weight",
    )
    kept = tensors.pop(name)
    save_file(
        tensors | ({name: kept[1:].clone()} if fault == "reshaped" else {}),
        model / "model.safetensors",
    )
    train(model, docs, tmp_path / "run", status=2)
    assert name in capsys.readouterr().err


def microsoft_name(name):
    """The original's name for a tensor, written out from the native one."""
    name = name.removeprefix("model.")
    if name.startswith(("language_model", "lm_head")):
        return "language_model." + name.replace("language_model", "model")
    if name.startswith("multi_modal_projector"):
        return (
            name.partition(".")[2]
            .replace("image_projection.weight", "image_projection")
            .replace("position_embed", "pos_embed")
        )
    attention = "window_attn" if "spatial_block" in name else "channel_attn"
    pieces = {
        "conv": "proj",
        "conv1": "conv1.fn.dw",
        "conv2": "conv2.fn.dw",
        "norm1": f"{attention}.norm",
    }
    pieces |= {attention: f"{attention}.fn", "norm2": "ffn.norm", "ffn": "ffn.fn.net"}
    return ".".join(pieces.get(piece, piece) for piece in name.split("."))


def test_the_microsoft_layout_is_converted_on_load(tiny, docs, tmp_path):
    native = model_files.locate(str(tiny("florence2")))
    net, config, old = model_files.load(native), native.config().to_dict(), tmp_path / "microsoft"
    old.mkdir()
    tokenizer = json.loads((native.folder / "tokenizer.json").read_text())["model"]
    (old / "vocab.json").write_text(json.dumps(tokenizer["vocab"]))
    (old / "merges.txt").write_text(
        "#version: 0.2\n" + "".join(" ".join(pair) + "\n" for pair in tokenizer["merges"])
    )
    rows = len(tokenizer["vocab"]) + 1024  # also for the tokens that its processor adds
    torch.manual_seed(0)
    net.resize_token_embeddings(rows, mean_resizing=False)
    tensors = {microsoft_name(name): tensor.clone() for name, tensor in net.state_dict().items()}
    tensors |= {
        "image_projection": tensors["image_projection"].T,
        "language_model.final_logits_bias": torch.zeros(1, rows),
    }
    torch.save(tensors, old / "pytorch_model.bin")
    vision = config["vision_config"] | {
        "model_type": "davit",
        "dim_embed": config["vision_config"]["embed_dim"],
    }
    vision.pop("embed_dim")
    vision |= {
        "image_pos_embed": {"max_pos_embeddings": 50},
        "visual_temporal_embedding": {"max_temporal_embeddings": 100},
    }
    text = config["text_config"] | {
        "model_type": "florence2_language",
        "vocab_size": rows,
        "num_beams": 3,
        "no_repeat_ngram_size": 3,
    }
    remote = {
        "auto_map": {
            "AutoConfig": "configuration_florence2.Florence2Config",
            "AutoProcessor": "processing_florence2.Florence2Processor",
        }
    }
    (old / "config.json").write_text(
        json.dumps(
            {"model_type": "florence2", "vision_config": vision, "text_config": text} | remote
        )
    )
    (old / "preprocessor_config.json").write_text(
        json.dumps(json.loads(native.processor().image_processor.to_json_string()) | remote)
    )

    converted = model_files.locate(str(old))
    for name, tensor in model_files.load(converted).state_dict().items():
        assert torch.equal(tensor[:rows], net.state_dict()[name]), name
    words = converted.processor().tokenizer
    assert words.convert_tokens_to_ids(["<od>", "<loc_0>", "<and>", "<image>"]) == [
        rows - 1024,
        rows - 1020,
        rows - 1,
        rows,
    ]
    assert words.image_token_id == converted.config().image_token_id == rows
    folder = train(old, docs, tmp_path / "run", "--use-lora", "--max-steps", 1)
    run(
        [
            "--model",
            str(folder),
            "--dataset",
            str(docs),
            "--output",
            str(tmp_path / "e"),
            "--max-new-tokens",
            "2",
        ],
        main=evaluate.main,
    )
    train(old, docs, tmp_path / "full", "--max-steps", 1)


@pytest.mark.slow
@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_compiled_layers_match_plain_ones(tiny, docs, tmp_path, family):
    words = (*NO_DROPOUT, "--use-lora", "--lr", 1e-4, "--max-steps", 3, "--no-validation")
    plain = train(tiny(family), docs, tmp_path / "plain", *words)
    run(argv(tiny(family), docs, tmp_path / "compiled", *words, "--compile"))
    assert_same_weights(plain / "step_3", tmp_path / "compiled" / "step_3", 1e-5)
