"""Clips: which frames are decoded, the row formats, and question answering on video."""

import sys

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import write_clip
from support import Parts, assert_equals_plain, finish, noise, plain_inputs, run, train, write_rows

import data
import evaluate
from vlm_ddp.dataset.media import video
from vlm_ddp.dataset.media.images import Picture
from vlm_ddp.dataset.media.video import Clip
from vlm_ddp.dataset.sources import Options
from vlm_ddp.nets.generation import generate
from vlm_ddp.nets.sharing import towers
from vlm_ddp.parallel import workers
from vlm_ddp.util.errors import BadRow

VIDEO_FAMILIES = [
    "smolvlm2",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_5",
    "gemma4",
    "internvl",
    "llava_onevision",
    "glm_ocr",
]


def encoded(path):
    return Clip((Picture(str(path)),), encoded=True)


def every_frame(path):
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


@pytest.fixture(scope="module")
def long_clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    kinds = {
        "mp4": "libx264",
        "webm": "libvpx-vp9",
        "mkv": "libx264",
        "avi": "mpeg4",
        "mpg": "mpeg2video",
    }
    paths = [
        write_clip(folder / f"clip.{suffix}", frames=120, codec=codec)
        for suffix, codec in kinds.items()
    ]
    return {path: every_frame(path) for path in paths}


@given(count=st.integers(1, 130), kind=st.integers(0, 4))
def test_sampled_frames_are_those_of_decoding_everything(long_clips, count, kind):
    path, whole = list(long_clips.items())[kind]
    frames, chosen = encoded(path).sample(count), video.evenly(120, count)
    assert np.array_equal(np.array(frames.images), np.array(whole)[chosen])
    assert frames.seconds == pytest.approx(
        [n / 25 for n in chosen]
    ) and frames.duration == pytest.approx(4.8)


def test_sampling_decodes_only_from_the_key_frames_before_the_chosen_ones(long_clips):
    decoded = []

    class Counting:
        def __getattr__(self, name):
            return getattr(container, name)

        def decode(self, track):
            return (decoded.append(frame) or frame for frame in container.decode(track))

    with av.open(str(next(iter(long_clips)))) as container:
        video.decode(Counting(), 3)
    assert len(decoded) <= 3 * 10  # of 120, with a key frame in every 10


def test_a_loader_worker_decodes_after_its_parent_has(long_clips):
    """A fork has none of its parent's threads, and would wait for them for ever."""
    clip = encoded(next(iter(long_clips)))
    assert len(clip.sample(2).images) == 2
    (worker := workers.Context.Process(target=clip.sample, args=(2,))).start()
    assert finish([worker], timeout=20) == [0]


def test_a_clip_recorded_sideways_is_turned_upright(tmp_path):
    plain, turned = (write_clip(tmp_path / f"{angle}.mp4", rotation=angle) for angle in (0, 90))
    assert np.array_equal(
        encoded(turned).sample(1).images[0], np.rot90(encoded(plain).sample(1).images[0])
    )


@pytest.mark.parametrize(
    "fault", ["cut off", "cut off after its index", "text", "missing", "playlist"]
)
def test_a_bad_clip_is_named(tmp_path, fault):
    path = write_clip(tmp_path / "clip.mp4", frames=60, index_first="index" in fault)
    content, good = path.read_bytes(), write_clip(tmp_path / "other.mp4")
    other = {
        "text": b"not a video",
        "playlist": f"ffconcat version 1.0\nfile {good.name}\n".encode(),
    }
    path.write_bytes(other.get(fault, content[: len(content) * 2 // 3]))
    with pytest.raises(BadRow, match=r"clip\.mp4"):
        encoded(path.with_suffix(".mp4.gone") if fault == "missing" else path).check()


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Two questions on a file, one on a list of frames, and one on a picture."""
    folder = tmp_path_factory.mktemp("video") / "clips"
    folder.mkdir()
    write_clip(folder / "a.mp4", frames=60)
    for n in range(3):
        noise(n).save(folder / f"{n}.png")
    rows = [
        {"video": "a.mp4", "question": "What is the total?", "answer": "9.00"},
        {"video": ["0.png", "1.png", "2.png"], "question": "Who sent it?", "answer": "Amber Works"},
        {"video": "a.mp4", "question": "What is the date?", "answer": "1/2/2018"},
        {"image": "0.png", "question": "Who sent it?", "answer": "x"},
    ]
    return write_rows(folder / "rows.jsonl", rows)


@pytest.mark.parametrize("more", [(), ("--use-lora", "--pack-images", 1)], ids=["packed", "lora"])
@pytest.mark.parametrize("family", VIDEO_FAMILIES)
def test_questions_on_clips_give_the_plain_loss_and_gradients(tiny, clips, family, more):
    assert_equals_plain(Parts(tiny(family), clips, *more))


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
def test_a_clip_is_encoded_once_and_answered_as_by_generate(tiny, clips, family):
    parts = Parts(tiny(family), clips, "--max-new-tokens", 5, generate=True)
    (batch,) = parts.batches([0, 2])
    assert len(batch.images) == 1 and len(batch.inputs.ids) < len(batch.images[0].tokens) + 50
    ours = [answer.ids for answer in generate(parts.model.eval(), batch, set())]
    parts.model.set_level("none")
    for number, answer in zip(batch.indices, ours, strict=True):
        inputs = plain_inputs(
            parts.encoder.processor, parts.examples.example(number), answered=False
        )
        assert (
            parts.model.net.generate(**inputs, max_new_tokens=5, do_sample=False)[0, -5:].tolist()
            == answer
        )


def test_every_way_to_write_a_clip_gives_the_same_example(clips):
    def chat(content, **cells):
        return {
            "messages": [
                {"role": "user", "content": content},
                {"role": "assistant", "content": "x"},
            ],
            **cells,
        }

    text = {"type": "text", "text": "Why?"}
    rows = [
        {"video": "a.mp4", "question": "Why?", "answer": "x"},
        {"file_name": "a.mp4", "question": "<video>\nWhy?", "answer": "x"},
        chat("<video>Why?", videos=["a.mp4"]),
        chat("<image>\nWhy?", video="a.mp4"),
        chat([{"type": "video"}, text], video="a.mp4"),
        chat([{"type": "video", "video": "a.mp4"}, text]),
    ]
    (sheet := clips.with_name("sheet.csv")).write_text(
        "My clips\n\nVideo;Question;Answer\na.mp4;Why?;x\n"
    )
    found = [
        data.open_dataset(str(path), Options()).for_scoring()
        for path in (write_rows(clips.with_name("all.jsonl"), rows), sheet)
    ]
    examples = [own.example(n) for own in found for n in range(len(own))]
    assert (
        len(examples) == 7 and len({(example.images, example.turns) for example in examples}) == 1
    )


def test_pixel_limits_and_the_frame_count_set_the_tokens_and_are_remembered(
    tiny, clips, tmp_path, capsys
):
    def tokens(model, *more):
        return len(Parts(model, clips, *more).batches([0])[0].images[0].tokens) - 2  # start, end

    limits = ("--video-frames", 4, "--min-pixels", 20 * 784, "--max-pixels", 30 * 784)
    assert 2 * 20 <= tokens(tiny("qwen2_vl"), *limits) <= 2 * 30
    assert tokens(tiny("qwen2_vl"), "--max-pixels", 2 * 784) == 4
    folder = train(
        tiny("qwen2_vl"), clips, tmp_path / "run", "--no-validation", "--use-lora", *limits
    )
    assert tokens(folder) == tokens(tiny("qwen2_vl"), *limits)
    words = [
        "--model",
        folder,
        "--video",
        clips.with_name("a.mp4"),
        "--question",
        "Why?",
        "--max-new-tokens",
        2,
    ]
    run(list(map(str, words)), main=evaluate.main)


def test_smolvlm_at_fewer_pixels_is_still_the_plain_model_and_its_checkpoint_keeps_the_size(
    tiny, clips, tmp_path
):
    def shapes(*words):
        return [
            tuple(next(iter(page.tensors.values())).shape[1:])
            for page in Parts(*words).batches([0, 3])[0].images
        ]

    fewer = ("--max-pixels", 20 * 20)
    assert_equals_plain(Parts(tiny("smolvlm2"), clips, *fewer))
    folder = train(tiny("smolvlm2"), clips, tmp_path / "run", "--no-validation", *fewer)
    assert (
        shapes(folder, clips) == shapes(folder, clips, *fewer) == [(8, 3, 16, 16), (1, 3, 16, 16)]
    )
    assert shapes(folder, clips, "--image-size", 64) == shapes(tiny("smolvlm2"), clips)


def test_a_row_with_an_image_and_a_video_must_say_which_it_means(clips):
    row = {"image": "0.png", "video": "a.mp4", "question": "Why?", "answer": "x"}
    path = str(write_rows(clips.with_name("both.jsonl"), [row]))
    assert "--columns" in data.open_dataset(path, Options()).for_scoring().sources[0].bad_rows()[0]
    for role, kind in {"image": Picture, "video": Clip}.items():
        assert isinstance(
            data.open_dataset(path, Options({role: role})).for_scoring().example(0).images[0], kind
        )


def test_other_frames_are_not_served_from_the_cache(tiny, clips, empty_cache):
    def features(frames):
        parts = Parts(tiny("qwen2_vl"), clips, "--use-lora", "--video-frames", frames)
        towers.use_cache(parts.model, parts.encoder.test_image, None, 1)
        parts.collator.last_epoch = 1
        found = parts.model.encode_images(parts.batches([0])[0].images)
        parts.model.close()
        return found[0]["pooler_output.0"]

    assert not torch.equal(features(3), features(4))


@pytest.mark.parametrize("family", ["florence2", "llava"])
def test_a_model_that_takes_no_video_says_so(tiny, clips, tmp_path, capsys, family):
    train(tiny(family), clips, tmp_path / "run", "--no-validation", status=2)
    assert f"a {family} model takes none" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("package", "more"),
    [("av", ()), ("bitsandbytes", ("--qlora",)), ("tensorboard", ("--report-to", "tensorboard"))],
)
def test_a_missing_extra_is_named_with_its_install_command(
    tiny, clips, tmp_path, monkeypatch, capsys, package, more
):
    monkeypatch.setitem(sys.modules, package, None)
    train(tiny("qwen2_vl"), clips, tmp_path / "run", "--no-validation", *more, status=2)
    assert capsys.readouterr().err.strip().endswith(f"pip install {package}")
