"""A score is of held-out documents, on the model that was trained, and no result is lost."""

import json
import resource
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import argv, metrics, noise, read_rows, run, train, without, write_rows

import data
import evaluate
from vlm_ddp import export
from vlm_ddp.dataset.sources import Options
from vlm_ddp.nets.loading import downloads, model_files
from vlm_ddp.util import checkpoint_format


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    for n in range(200):
        noise(n, (8, 8)).save(folder / f"{n}.png")
    return folder


def sheet(path, scans, numbers):
    path.write_text("file,Total\n" + "".join(f"{scans / str(n)}.png,{n}\n" for n in numbers))
    return path


def sides(path, **options):
    source = data.open_dataset(str(path), Options(**options))
    parts = {name: source.get(name) for name in ("train", "validation", "test")}
    return {
        part.example(n).answers[0]: name for name, part in parts.items() for n in range(len(part))
    }


def score(model, output, *more, status=0):
    words = ["--model", model, "--output", output, "--precision", "fp32", *more]
    run(list(map(str, words)), main=evaluate.main, status=status)
    return json.loads((output / "metrics.json").read_text()) if status == 0 else None


@settings(max_examples=10)
@given(st.permutations(range(200)), st.integers(100, 199))
def test_adding_removing_or_sorting_rows_moves_no_other_image(scans, order, count):
    whole = sides(sheet(scans / "whole.csv", scans, range(200)), split_ratios=(6, 3, 1))
    part = sides(sheet(scans / "part.csv", scans, order[:count]), split_ratios=(6, 3, 1))
    assert part.items() <= whole.items()
    shares = [list(whole.values()).count(name) / 200 for name in ("train", "validation", "test")]
    assert shares == pytest.approx([0.6, 0.3, 0.1], abs=0.08)


@pytest.mark.parametrize("suffix", ["pdf", "tiff"])
def test_a_document_stays_on_one_side(tmp_path, suffix):
    for n in range(20):
        first, *others = (noise(3 * n + page, (8, 8)) for page in range(3))
        first.save(tmp_path / f"{n}.{suffix}", save_all=True, append_images=others)
    rows = [f"{n}.{suffix},{page},{n}-{page}\n" for page in (1, 2, 3) for n in range(20)]
    (tmp_path / "pages.csv").write_text("file,page,Total\n" + "".join(rows))
    found = sides(tmp_path / "pages.csv")
    assert "validation" in found.values()
    assert all(found[f"{n}-1"] == found[f"{n}-2"] == found[f"{n}-3"] for n in range(20))


def test_rows_that_share_one_of_their_images_stay_on_one_side(scans):
    rows = [
        {"images": [f"{n}.png", f"{n + 1}.png"], "question": "Same?", "answer": n}
        for n in range(99)
        if n % 3 < 2
    ]
    found = sides(write_rows(scans / "pairs.jsonl", rows), split_ratios=(1, 1, 0))
    assert (
        all(found[str(n)] == found[str(n + 1)] for n in range(0, 99, 3))
        and len(set(found.values())) == 2
    )


def test_a_checkpoint_knows_its_training_images(tiny, scans, tmp_path, capsys):
    path, more = sheet(tmp_path / "s.csv", scans, range(30)), ("--max-steps", 1, "--use-lora")
    folder = train(tiny("smolvlm"), path, tmp_path / "run", "--split-ratios", "1,1", *more)
    held = {line["answers"][0] for line in read_rows(folder / "predictions/s.latest.jsonl")}
    run([str(folder), "--output", str(tmp_path / "merged")], main=export.main)

    sheet(path, scans, range(1, 30))
    for model in (folder, tmp_path / "merged"):  # with other ratios too, here the default ones
        score(model, tmp_path / "drawn", "--dataset", path, "--split", "validation")
        assert {
            line["answers"][0] for line in read_rows(tmp_path / "drawn/predictions.jsonl")
        } == held - {"0"}

    capsys.readouterr()
    whole = score(folder, tmp_path / "whole", "--dataset", path)
    assert (whole["count"], whole["trained_on"]) == (29, 29 - len(held - {"0"}))
    assert next(iter(whole)) == "held_out_field_f1"
    assert "\nheld-out field F1" in capsys.readouterr().out

    second = train(folder, path, tmp_path / "second", "--split-ratios", "1,9", *more)
    assert {line["answers"][0] for line in read_rows(second / "predictions/s.latest.jsonl")} <= held


def test_a_resume_counts_replaced_images_keeps_them_on_their_side_and_refuses_many(
    tiny, scans, tmp_path, capsys
):
    own = shutil.copytree(scans, tmp_path / "scans")
    path, more = (
        sheet(tmp_path / "s.csv", own, range(40)),
        ("--split-ratios", "1,1", "--val-metrics", "loss"),
    )
    before = sides(path, split_ratios=(1, 1, 0))
    trained = [name for name, side in before.items() if side == "train"]
    train(tiny("smolvlm"), path, tmp_path / "run", *more, "--max-steps", 1)
    for name in [*trained[:3], *(before.keys() - trained)]:
        noise(int(name), (9, 9)).save(own / f"{name}.png")
    train(tiny("smolvlm"), path, tmp_path / "run", *more, "--max-steps", 2)
    assert f"3 of the {len(trained)} training images have changed" in capsys.readouterr().out
    for name in trained[:6]:
        noise(int(name), (10, 10)).save(own / f"{name}.png")
    train(tiny("smolvlm"), path, tmp_path / "run", *more, "--max-steps", 3, status=2)
    assert "can't resume: 6 of the" in capsys.readouterr().err


@pytest.mark.parametrize(("val_metrics", "best"), [("all", "step_2"), ("loss", "step_3")])
def test_the_best_checkpoint_is_saved_kept_named_and_meant_by_the_run(
    tiny, docs, tmp_path, monkeypatch, capsys, val_metrics, best
):
    steps, real = iter(range(99)), evaluate.score

    def scripted(*arguments):
        scores, step = real(*arguments), next(steps)
        scores.metrics["loss"] = 1.0 + (step != 3)
        if "anls" in scores.metrics:
            scores.metrics["anls"] = float(step == 2)
        return scores

    monkeypatch.setattr(evaluate, "score", scripted)
    more = ("--eval-steps", 1, "--keep-checkpoints", 1, "--val-metrics", val_metrics)
    folder = train(tiny("smolvlm"), docs, tmp_path / "run", *more)
    assert [path.name for path, _ in checkpoint_format.listed(folder)] == [
        best,
        "epoch_1",
        "epoch_2",
    ]
    assert f"The best model is in {folder / best}," in capsys.readouterr().out
    assert model_files.locate(str(folder)).folder.name == best


def test_a_checkpoint_knows_its_questions_and_the_length_of_its_answers(tiny, docs, tmp_path):
    rows = [
        {"image": str(docs / f"images/{n}.png"), "question": "All of it?", "answer": "z " * 80}
        for n in range(3)
    ]
    rows.append(rows[0] | {"question": "Did Amber sign?"})
    words = argv(
        tiny("smolvlm"), write_rows(tmp_path / "r.jsonl", rows), tmp_path / "run", "--no-validation"
    )
    run(without(words, "--max-new-tokens"))
    job = evaluate.prepare(
        evaluate.flags.parse_evaluate(
            ["--model", str(tmp_path / "run"), "--image", rows[0]["image"]]
        )
    )
    assert job.task.info.max_new_tokens > len(job.task.encoder.tokenizer("z " * 80).input_ids) > 128
    assert [question for question, _, _ in job.examples] == ["All of it?"]
    assert "Amber" not in (tmp_path / "run/epoch_2/README.md").read_text()


def test_an_adapter_refuses_another_base(tiny, docs, tmp_path, capsys):
    base = shutil.copytree(tiny("smolvlm"), tmp_path / "model")
    folder = train(base, docs, tmp_path / "run", "--use-lora", "--max-steps", 1)
    tensors = load_file(base / "model.safetensors")
    save_file(tensors | {"lm_head.weight": -tensors["lm_head.weight"]}, base / "model.safetensors")
    score(folder, tmp_path / "results", "--dataset", docs, status=2)
    run([str(folder), "--output", str(tmp_path / "merged")], main=export.main, status=2)
    assert capsys.readouterr().err.count("is an adapter for other weights") == 2
    assert not (tmp_path / "merged").exists()


def test_an_adapter_outlives_the_checkpoint_that_it_was_trained_from(tiny, docs, tmp_path):
    first = train(tiny("smolvlm"), docs, tmp_path / "first", "--max-steps", 1)
    train(first / "step_1", docs, tmp_path / "second", "--use-lora", "--max-steps", 1)
    shutil.rmtree(first)
    folder = train(first / "step_1", docs, tmp_path / "second", "--use-lora", "--max-steps", 2)
    moved = folder.rename(tmp_path / "moved")
    scores = score(moved / "step_2", tmp_path / "results", "--dataset", docs, "--loss")
    assert scores["loss"] == pytest.approx(metrics(moved)[-1]["docs_val_loss"], abs=1e-5)


def test_only_the_shards_that_the_index_names_are_weights(tiny, tmp_path):
    model_files.load(model_files.locate(str(tiny("smolvlm")))).save_pretrained(
        tmp_path, max_shard_size="100KB"
    )
    before = model_files.locate(str(tmp_path)).fingerprint()
    (tmp_path / "consolidated.safetensors").write_bytes(b"the same in another layout")
    assert (
        len(downloads.weight_files(tmp_path)) > 1
        and model_files.locate(str(tmp_path)).fingerprint() == before
    )


def test_evaluating_overwrites_nothing_and_finds_an_unwritable_folder_first(
    tiny, docs, tmp_path, monkeypatch, capsys
):
    folder = train(tiny("smolvlm"), docs, tmp_path / "run", "--max-steps", 1)
    report = (folder / "report.html").read_bytes()
    run(
        ["--model", str(folder), "--dataset", str(docs), "--output", str(folder)],
        main=evaluate.main,
    )
    assert (folder / "report.html").read_bytes() == report and (
        folder / "evaluation/metrics.json"
    ).exists()

    score(folder, output := tmp_path / "results", "--image", docs / "images")
    (output / "answers.csv").write_text("corrected")
    score(folder, output, "--image", docs / "images")
    assert [file.read_text() for file in output.glob("earlier-*/answers.csv")] == ["corrected"]

    monkeypatch.delattr(model_files, "load")
    score(folder, output / "answers.csv/below", "--image", docs / "images", status=2)
    assert "can't write to --output" in capsys.readouterr().err


def test_an_export_to_a_full_disk_ends_with_one_line_and_leaves_nothing(tiny, tmp_path, capsys):
    model, before = str(tiny("smolvlm")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
    try:
        run([model, "--output", str(tmp_path / "merged")], main=export.main, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert capsys.readouterr().err.splitlines()[-1].startswith("error: can't write") and not list(
        tmp_path.iterdir()
    )
