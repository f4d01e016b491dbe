"""The text_to_video task: clips to tokens, tokens to a loss, and a caption to a GIF."""

import pickle
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from samples import SMALL_TRANSFORMER, write_token_rows
from samples import SMALL_TRANSFORMER as TASK
from support import Parts, argv, assert_same_metrics, gradients, metrics, read_rows, run, train
from transformers import AutoModelForCausalLM

import evaluate
from tasks import text_to_video
from tasks.text_to_video import token_rows
from tasks.text_to_video.video_tokenizer import Layout, VideoTokenizer
from vlm_ddp import export, flags, tokenize_clips
from vlm_ddp.dataset.sources import Options
from vlm_ddp.nets.speed import cpu
from vlm_ddp.synthetic import shapes


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    return write_token_rows(tmp_path_factory.mktemp("moving") / "tokens")


def test_a_clip_and_its_caption_come_back_from_their_tokens(tokens):
    tokenizer, rows = VideoTokenizer.load(tokens), np.load(tokens / "clips.npy")
    for row, original in zip(rows, read_rows(tokens.parent / "clips.jsonl"), strict=True):
        assert tokenizer.caption(row) == original["caption"]
        frames = np.array([Image.open(tokens.parent / name) for name in original["video"]])
        assert np.array_equal(tokenizer.pixels(torch.from_numpy(row[8:])), frames)


@given(st.text(max_size=2))
def test_any_caption_stays_text(tokens, caption):
    tokenizer = VideoTokenizer.load(tokens)
    tokenizer.layout = Layout(32, 36, 40)
    assert tokenizer.caption(tokenizer.encode(f"<pad>{caption}.")) == f"<pad>{caption}."


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
def test_the_loss_is_the_plain_models_on_the_frames_alone(tokens, monkeypatch, kernel):
    monkeypatch.setattr(cpu, "STRIP", 16)
    parts = Parts(None, tokens, *TASK, "--attention", kernel)
    ours, net = parts.loss_and_gradients(), parts.model.net
    rows = torch.from_numpy(np.load(tokens / "clips.npy")[parts.examples.index["row"]]).long()
    net.set_attn_implementation("eager")
    net.zero_grad()
    (plain := net(rows, labels=rows.where(torch.arange(rows.shape[1]) >= 8, -100)).loss).backward()
    torch.testing.assert_close(ours, (plain.detach(), gradients(net)), atol=1e-5, rtol=1e-4)


def test_a_prompt_becomes_a_gif_as_plain_generate_would_and_a_checkpoint_trains_on(
    tokens, tmp_path
):
    folder = train(None, tokens, tmp_path / "run", *TASK, "--lr", 1e-2)
    assert "data:image/gif" in (folder / "report.html").read_text()
    run([str(folder), "--output", str(merged := tmp_path / "merged")], main=export.main)
    words = [
        "--model",
        merged,
        "--prompt",
        "a square moves up",
        "--output",
        tmp_path,
        "--precision",
        "fp32",
    ]
    run(list(map(str, [*words, "--temperature", 0])), main=evaluate.main)
    tokenizer, net = VideoTokenizer.load(merged), AutoModelForCausalLM.from_pretrained(merged)
    text, banned = (
        torch.from_numpy(tokenizer.encode("a square moves up")[None, :8]),
        range(tokenizer.codes, net.vocab_size),
    )
    codes = net.generate(
        text.long(), max_new_tokens=48, do_sample=False, suppress_tokens=list(banned)
    )[0, 8:]
    assert np.array_equal(
        np.array(Image.open(tmp_path / "clip_1.gif").convert("RGB"))[::16, ::16],
        tokenizer.pixels(codes)[0],
    )
    further = train(folder, tokens, tmp_path / "further", *TASK, "--use-lora")
    assert metrics(further)[0]["tokens_val_loss"] == pytest.approx(
        metrics(folder)[-1]["tokens_val_loss"], abs=1e-5
    )


def test_raw_int32_rows_train_like_the_array_and_stay_in_their_file(tokens, tmp_path):
    shutil.copytree(tokens, raw := tmp_path / "tokens", ignore=shutil.ignore_patterns("*.npy"))
    np.load(tokens / "clips.npy").astype("<i4").tofile(raw / "clips.bin")
    assert_same_metrics(
        train(None, raw, tmp_path / "a", *TASK), train(None, tokens, tmp_path / "b", *TASK), 0
    )
    rows = token_rows.read(raw, Layout(8, 24, 56)).sources[0].rows
    assert isinstance(rows.array, np.memmap) and len(pickle.dumps(rows)) < 500


def test_bad_tokens_are_named(tokens, tmp_path, capsys):
    rows, copy = np.load(tokens / "clips.npy"), shutil.copytree(tokens, tmp_path / "tokens")
    rows[3, 20], rows[5, 0] = 10**6, -1
    for content, cause in [
        (rows, "row 4: a token is outside"),
        (rows, "2 bad rows"),
        (rows[:, 1:], "rows of 56"),
        (rows / 2, "float64"),
    ]:
        np.save(copy / "clips.npy", content)
        train(None, copy, tmp_path / "run", *TASK, "--overwrite", status=2)
        assert cause in capsys.readouterr().err


def test_a_clip_that_occurs_twice_stays_on_one_side_of_the_split(tokens, tmp_path):
    rows = np.load(tokens / "clips.npy")
    np.save(tmp_path / "a.npy", rows)
    np.hstack([rows[::-1, :8], rows[:, 8:]]).tofile(tmp_path / "b.bin")  # with other captions
    args = flags.parse_train(
        argv(None, tmp_path, "run", *SMALL_TRANSFORMER), task=text_to_video.Task
    )
    made = text_to_video.Task(args).open_dataset(str(tmp_path), Options(split_ratios=(2, 1, 0)))
    training, held = (made.get(split).index["row"].tolist() for split in ("train", "validation"))
    assert len(training) + len(held) == 24 and held and not set(training) & set(held)


def test_rows_of_two_tokenizers_are_not_mixed(tokens, tmp_path, capsys):
    words = [str(tokens.parent / "clips.jsonl"), "--layout", "8", "24", "56", "--patch", "4"]
    assert tokenize_clips.main([*words, "--codes", "1", "--output", str(tmp_path / "other")]) == 0
    (mixture := tmp_path / "mix.yaml").write_text(f"sources: [{tokens}, {tmp_path / 'other'}]")
    train(None, mixture, tmp_path / "run", *TASK, status=2)
    assert "another tokenizer" in capsys.readouterr().err


def test_the_tokenizer_overwrites_nothing_and_shortens_no_caption(tokens, tmp_path, capsys):
    clips = str(tokens.parent / "clips.jsonl")
    run(
        [clips, "--output", str(tokens), "--layout", "8", "24", "56"],
        main=tokenize_clips.main,
        status=2,
    )
    assert "clips.npy exists" in capsys.readouterr().err
    run(
        [clips, "--output", str(tmp_path), "--layout", "2", "18", "50"],
        main=tokenize_clips.main,
        status=2,
    )
    assert "row 1: the caption has 4 tokens" in capsys.readouterr().err and not list(
        tmp_path.iterdir()
    )


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        *(
            ([(24 + 8 * n * x, 24 + 8 * n * y) for n in range(3)], way)
            for way, (x, y) in shapes.DIRECTIONS.items()
        ),
        ([(8, 8), (8, 8), (8, 8)], None),
        ([(8, 8), (40, 8), (32, 8)], None),
        ([(8, 8), (16, 16), (24, 24)], None),
        ([(8, 8), (16, 8), (99, 8)], None),
    ],
)
def test_a_clip_counts_as_moving_only_if_every_step_goes_that_way(places, expected):
    frames = [Image.new("RGB", (64, 64), "white") for _ in places]
    for frame, place in zip(frames, places, strict=True):
        shapes.draw(frame, "disc", "red", *place, 16)
    assert text_to_video.direction(np.array(frames)) == expected
