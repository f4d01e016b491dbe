"""The video_score task: its loss against a plain forward pass, its metric, its head, and
VideoFeedback."""

import json
import zipfile

import fake_hub
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
import yaml
from hypothesis import given
from hypothesis import strategies as st
from samples import write_scored_clips
from support import (
    NO_DROPOUT,
    Parts,
    argv,
    assert_same_metrics,
    gradients,
    metrics,
    noise,
    plain_inputs,
    read_rows,
    run,
    script,
    train,
    write_rows,
)

import evaluate
from tasks import video_score
from vlm_ddp import export
from vlm_ddp.tasklib import videofeedback
from vlm_ddp.util import checkpoint_format

TASK = ("--task", "video_score", "--scores", "sharp", "steady", "--video-frames", 4)


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    return write_scored_clips(tmp_path_factory.mktemp("scored") / "clips")


@pytest.mark.parametrize(
    "more",
    [(), ("--pack-images", 1), ("--use-lora", "--pooling", "mean"), ("--classes", 1, 2, 3, 4)],
    ids=["packed", "unpacked", "lora mean", "classes"],
)
@pytest.mark.parametrize("family", ["qwen2_vl", "smolvlm2"])
def test_loss_and_gradients_equal_those_of_the_plain_forward_pass(tiny, scored, family, more):
    parts = Parts(tiny(family), scored, *TASK, *more)
    net, losses = parts.model.net, []
    torch.nn.init.normal_(net.task_head.weight, std=0.1)
    ours = parts.loss_and_gradients()
    parts.model.set_level("none")
    net.zero_grad()
    for example in map(parts.examples.example, range(len(parts.examples))):
        inputs = plain_inputs(parts.encoder.processor, example, answered=False, frames=4)
        hidden = net.model(**inputs).last_hidden_state[0]
        outputs = net.task_head(hidden.mean(0) if "mean" in more else hidden[-1])
        labels = torch.tensor([int(label) for label in example.answers])
        classify = "--classes" in more
        losses.append(
            F.cross_entropy(outputs.view(2, 4), labels - 1)
            if classify
            else F.mse_loss(outputs, labels.float())
        )
    (plain := torch.stack(losses).mean()).backward()
    torch.testing.assert_close(ours, (plain.detach(), gradients(net)), atol=1e-5, rtol=1e-4)


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9)), min_size=2, max_size=30))
def test_spearman_is_scipys_also_with_ties(pairs):
    a, b = zip(*pairs, strict=True)
    expected = scipy.stats.spearmanr(a, b).statistic if len(set(a)) > 1 and len(set(b)) > 1 else 0
    assert video_score.spearman(a, b) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    "more",
    [(), ("--use-lora",), ("--qlora", "--dora"), ("--freeze", "vision", "projector", "language")],
    ids=str,
)
def test_the_head_is_saved_and_scores_a_new_clip_also_after_a_merge(
    tiny, scored, tmp_path, capsys, more
):
    folder = train(
        tiny("qwen2_vl"),
        scored,
        tmp_path / "run",
        *TASK,
        "--lr",
        1e-4,
        "--global-batch-size",
        5,
        *NO_DROPOUT,
        *more,
    )
    rows, seen = metrics(folder), read_rows(folder / "predictions/clips.latest.jsonl")[0]
    assert rows[-1]["epoch_train_loss"] < rows[1]["epoch_train_loss"]
    assert {"clips_val_spearman", "clips_val_spearman_sharp", "clips_val_spearman_steady"} <= rows[
        -1
    ].keys()
    last = checkpoint_format.newest(folder)
    assert "sharp: " in (folder / "report.html").read_text()
    assert export.main([str(last), "--output", str(tmp_path / "merged")]) == 0

    def scores_of(model):
        capsys.readouterr()
        words = [
            "--model",
            model,
            "--video",
            scored / "5.mp4",
            "--prompt",
            seen["question"],
            "--precision",
            "fp32",
        ]
        run(list(map(str, words)), main=evaluate.main)
        return yaml.safe_load(capsys.readouterr().out)

    assert scores_of(last) == pytest.approx(seen["scores"], abs=2e-4)
    # An export has whole weights, so it is compared with the adapter on those, not on 4 bits.
    info = checkpoint_format.read_json(last / checkpoint_format.INFO) | {"qlora": False}
    (last / checkpoint_format.INFO).write_text(json.dumps(info))
    assert scores_of(tmp_path / "merged") == pytest.approx(scores_of(last), abs=2e-4)


def test_a_folder_of_clips_gets_a_sheet_and_classes_get_an_accuracy(tiny, scored, tmp_path):
    folder = train(tiny("smolvlm2"), scored, tmp_path / "run", *TASK, "--classes", 1, 2, 3, 4)
    run(
        ["--model", str(folder), "--video", str(scored), "--output", str(tmp_path)],
        main=evaluate.main,
    )
    header, *lines = (tmp_path / "answers.csv").read_text("utf-8-sig").splitlines()
    assert header.endswith('"sharp","steady"') and len(lines) == 8 and lines[0][-2] in "1234"
    words = ["--model", folder, "--dataset", scored, "--output", tmp_path, "--precision", "fp32"]
    run(list(map(str, words)), main=evaluate.main)
    assert (
        json.loads((tmp_path / "metrics.json").read_text())["accuracy"]
        == metrics(folder)[-1]["clips_val_accuracy"]
    )


def test_a_sheet_as_people_save_it_gives_the_same_scores_and_bad_ones_are_named(
    tiny, scored, tmp_path, capsys
):
    sheet = tmp_path / "grades.csv"
    sheet.write_text("\ufeffGrades;;\r\n\r\nVideo;SHARP;Steady;Rater\r\n0.mp4;2,5;3;me\r\n")
    parts = Parts(tiny("qwen2_vl"), sheet, *TASK, "--image-root", scored)
    assert parts.batches()[0].extra.tolist() == [[2.5, 3.0]]
    sheet.write_text(
        'video,sharp,steady\n0.mp4,good,1\n1.mp4,,1\n2.mp4,"1,000",1\n3.mp4,nan,1\n4.mp4,1,1\n'
    )
    train(
        tiny("qwen2_vl"),
        sheet,
        tmp_path / "run",
        *TASK,
        "--image-root",
        scored,
        "--no-validation",
        status=2,
    )
    message = capsys.readouterr().err
    assert "4 bad rows" in message and "row 2: its 'sharp' is 'good'" in message


def test_videofeedback_loads_by_name_from_a_copy_and_from_a_hub(tiny, tmp_path):
    repo = tmp_path / "VideoFeedback"
    for config, count in {"annotated": 6, "real": 4}.items():
        for split in ("train", "test"):
            rows = [
                {
                    "id": f"00{n}",
                    "images": ["a.jpg", "b.jpg"],
                    "text prompt": f"clip {n}",
                    "video link": "https://x.mp4",
                }
                | {"conversations": [{"from": "human", "value": "Rate it."}]}
                | {aspect: 1 + (n + k) % 4 for k, aspect in enumerate(videofeedback.ASPECTS)}
                for n in range(count)
            ]
            write_rows(repo / config / f"{split}.jsonl", rows)
            with zipfile.ZipFile(repo / config / f"frames_{config}_{split}.zip", "w") as packed:
                for n, name in enumerate(
                    f"{row['id']}/{frame}" for row in rows for frame in row["images"]
                ):
                    with packed.open(f"frames_{config}/{name}", "w") as file:
                        noise(n + 100 * count).save(file, "JPEG")
    configs = [
        {
            "config_name": name,
            "data_files": [{"split": s, "path": f"{name}/{s}.jsonl"} for s in ("train", "test")],
        }
        for name in ("annotated", "real")
    ]
    (repo / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")
    words = ("--task", "video_score", "--max-steps", 2, *NO_DROPOUT)
    local = train(
        tiny("qwen2_vl"),
        "videofeedback:annotated,real",
        tmp_path / "local",
        *words,
        "--data-dir",
        tmp_path,
    )
    assert "9 questions on 9 clips" in (local / "train.log").read_text()
    assert "videofeedback_val_spearman_dynamic_degree" in metrics(local)[-1]
    with fake_hub.serving(tmp_path) as hub:
        words = argv(tiny("qwen2_vl"), "videofeedback:annotated,real", tmp_path / "hub", *words)
        output = script("train_ddp.py", *words, env=hub.environment).communicate()[0]
    assert "of frames" in output and not any("_test.zip" in name for name in hub.downloaded), output
    assert_same_metrics(local, tmp_path / "hub")
