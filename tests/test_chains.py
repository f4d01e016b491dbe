"""Features together: a shape of data, a task, a prefix, ranks, a stop, a second run, an export.

Whatever is drawn, no held-out document trains, a stopped run ends as a whole one does, and
validation, `evaluate.py`, the API and the export give the same answers.
"""

import json
import os
import random
import shutil

import pytest
from samples import write_reward
from support import (
    NO_DROPOUT,
    assert_same_weights,
    cut_back,
    noise,
    read_rows,
    run,
    score,
    train,
    trained_examples,
    write_rows,
)

import vlm_ddp
from vlm_ddp import export
from vlm_ddp.util import checkpoint_format

LONG_RUN = int(os.environ.get("VLM_DDP_TEST_CHAINS", 30))
STEPS = 3


def record(n):
    """Every document has its own total."""
    return {"Shop": f"Shop {n % 7}", "Total": n}


def write_source(shape, path, scans, numbers):
    """Returns the file."""
    images = {n: str(scans / f"{n}.png") for n in numbers}
    if shape == "sheet":
        rows = [f"{image},{record(n)['Shop']},{n}\n" for n, image in images.items()]
        path.with_suffix(".csv").write_text("image,Shop,Total\n" + "".join(rows))
        return path.with_suffix(".csv")
    if shape == "records":
        rows = [{"image": image, "answer": record(n)} for n, image in images.items()]
    else:
        answer = "chosen" if shape == "pairs" else "answer"
        rows = [
            {"image": image, "question": "What is the total?", answer: str(n)}
            | ({"rejected": str(n + 1)} if shape == "pairs" else {})
            for n, image in images.items()
        ]
    return write_rows(path.with_suffix(".jsonl"), rows)


def draw_data(rng, folder, scans, numbers, shapes):
    """One file, or a mixture of two that have some documents in common."""
    folder.mkdir()
    numbers = rng.sample(numbers, len(numbers))
    if rng.random() < 0.5:
        return write_source(rng.choice(shapes), folder / "data", scans, numbers)
    parts = (numbers[: len(numbers) * 2 // 3], numbers[len(numbers) // 3 :])
    sources = []
    for name, part in zip("ab", parts, strict=True):
        file = write_source(rng.choice(shapes), folder / name, scans, part)
        sources.append({"dataset": str(file), "split_ratios": rng.choice(["2,1,1", "3,1"])})
    (folder / "data.yaml").write_text(json.dumps({"sources": sources}))
    return folder / "data.yaml"


def documents(examples):
    return {int(os.path.basename(one.images[0].path).removesuffix(".png")) for one in examples}


def train_with_a_stop(rng, model, dataset, output, words):
    words = (*words, *NO_DROPOUT, "--max-steps", STEPS, "--save-steps", 1, "--global-batch-size", 4)
    ranks = rng.choice([1, 1, 2])
    whole = train(model, dataset, output, *words, ranks=ranks)
    stopped = cut_back(whole, output.with_name(f"{output.name}-stopped"), rng.randrange(1, STEPS))
    train(model, dataset, stopped, *words, ranks=ranks)
    assert_same_weights(checkpoint_format.newest(whole), checkpoint_format.newest(stopped))
    return stopped


def assert_one_answer(folder, scans, output):
    """Each answer of the last validation is what every interface gives for some document."""
    last = checkpoint_format.newest(folder)
    run([str(last), "--output", str(output / "merged")], main=export.main)
    lines = score(last, output, "--image", scans)
    commands = [(line["question"], line["prediction"], line["confidence"]) for line in lines]
    for model in (last, output / "merged"):
        by_file = vlm_ddp.load(model, precision="fp32").ask(scans)
        answers = [answer for of_file in by_file for answer in of_file]
        assert [(one.question, one.text) for one in answers] == [line[:2] for line in commands]
        expected = [line[2] for line in commands]
        assert [one.confidence for one in answers] == pytest.approx(expected, abs=2e-3)

    names = [int(file.stem) for file in sorted(scans.iterdir())]
    each = len(lines) // len(names)
    given = {(names[n // each], line["question"]): line for n, line in enumerate(lines)}
    for file in (folder / "predictions").glob("*.latest.jsonl"):
        for line in read_rows(file):
            if "shop" not in line["question"]:  # the total tells the document
                expected = json.loads(line["answers"][0])
                number = int(expected["Total"] if isinstance(expected, dict) else expected)
                delivered = given[number, line["question"]]
                assert line["prediction"] == delivered["prediction"]
                assert line["logprob"] == pytest.approx(delivered["logprob"], rel=2e-3)


def check_chain(seed, tiny, folder):
    rng = random.Random(seed)
    scans = folder / "scans"
    scans.mkdir()
    for n in range(26):
        noise(n, (16, 12)).save(scans / f"{n}.png")

    family = rng.choice(["smolvlm", "smolvlm", "qwen3_vl", "florence2"])
    base = tiny(family)
    prefixes = ["trained"] if family == "florence2" else ["trained", "detached", "frozen"]
    data = draw_data(rng, folder / "one", scans, range(16), ["sheet", "records", "questions"])
    words = ["--split-ratios", "2,1,1", "--record-format", rng.choice(["questions", "json"])]
    words += [*rng.choice([[], ["--use-lora"]]), "--prefix", rng.choice(prefixes)]
    held_out = set(range(16)) - documents(trained_examples(base, data, *words))
    first = train_with_a_stop(rng, base, data, folder / "first", words)
    assert held_out

    task = rng.choice(["sft", "dpo", "grpo"])
    shapes = ["pairs"] if task == "dpo" else ["sheet", "records", "questions"]
    moved = shutil.copytree(scans, folder / "moved")
    data = draw_data(rng, folder / "two", moved, range(26), shapes)
    words = rng.choice([[], ["--use-lora"]]) + rng.choice([[], [], ["--no-validation"]])
    words += ["--prefix", rng.choice(prefixes)]
    if task != "sft":
        words += ["--task", task]
    if task == "grpo":
        words += ["--reward", write_reward(folder), "--candidates", 3]
    trained = documents(trained_examples(first, data, *words))
    assert trained and not trained & held_out
    second = train_with_a_stop(rng, first, data, folder / "second", words)

    fields = [set(vlm_ddp.load(one).extract(scans / "0.png").values) for one in (first, second)]
    assert fields[0] - {"What is the total?"} <= fields[1]
    assert_one_answer(second, scans, folder / "out")
    everything = write_source("questions", folder / "everything", scans, range(26))
    assert not documents(trained_examples(second, everything, "--no-validation")) & held_out


@pytest.mark.parametrize("seed", range(3))
def test_a_few_chains(tiny, tmp_path, seed):
    check_chain(seed, tiny, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3, 3 + LONG_RUN))
def test_many_chains(tiny, tmp_path, seed):
    check_chain(seed, tiny, tmp_path)
