"""The three Hub datasets, from Parquet folders with their real schemas."""

import json

import datasets
import fake_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from PIL import Image
from samples import png
from support import metrics, noise, read_rows, run, script, train

import data
import evaluate
from vlm_ddp.dataset.sources import Options
from vlm_ddp.util.errors import UserError

STRING = datasets.Value("string")
DOCVQA = datasets.Features(
    questionId=datasets.Value("int32"),
    question=STRING,
    question_types=datasets.List(STRING),
    image=datasets.Image(),
    docId=datasets.Value("int32"),
    ucsf_document_id=STRING,
    ucsf_document_page_no=STRING,
    answers=datasets.List(STRING),
)
PAIRED = datasets.Features(
    images=datasets.List(datasets.Image()),
    texts=datasets.List(dict.fromkeys(("user", "assistant", "source"), STRING)),
)


def repository(folder, features, configs):
    """`configs` is {config: {split: [the rows of each shard]}}."""
    card = []
    for config, splits in configs.items():
        for split, shards in splits.items():
            for n, rows in enumerate(shards):
                (folder / config).mkdir(parents=True, exist_ok=True)
                table = pa.Table.from_pylist(rows, features.arrow_schema)
                pq.write_table(
                    table, folder / config / f"{split}-{n:05}-of-{len(shards):05}.parquet"
                )
        card.append(
            {
                "config_name": config,
                "data_files": [{"split": split, "path": f"{config}/{split}-*"} for split in splits],
            }
        )
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': card})}---\n")


def paired(*seeds, answer="yes"):
    texts = [
        {"user": f"Question {n} of {seeds[0]}?", "assistant": answer, "source": "x"}
        for n in range(3)
    ]
    return {
        "images": [
            png(seed) if seed >= 0 else {"bytes": None, "path": "/gone.png"} for seed in seeds
        ],
        "texts": texts,
    }


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")

    def pages(first, labelled=True):
        rows = [
            {
                "questionId": first + n,
                "question": f"Question {n}?",
                "question_types": ["form"],
                "image": png(first + n % 3),
                "docId": n,
            }
            | {
                "ucsf_document_id": f"doc{first}",
                "ucsf_document_page_no": str(n % 3),
                "answers": ["9.00", "nine"] if labelled else None,
            }
            for n in range(6)
        ]
        return [rows[:4], rows[4:]]

    repository(
        root / "DocumentVQA",
        DOCVQA,
        {"default": {"train": pages(1000), "validation": pages(2000), "test": pages(3000, False)}},
    )
    configs = {
        "ai2d": [[paired(n) for n in range(shard, shard + 20)] for shard in (0, 20, 40)],
        "nlvr2": [
            [paired(100), paired(101, 102), paired(103, answer="z " * 300), paired(104), paired(0)]
        ],
        "okvqa": [[paired(-1)]],
        "clevr_math": [[paired(-1)]],
    }
    repository(
        root / "the_cauldron", PAIRED, {name: {"train": shards} for name, shards in configs.items()}
    )
    documents = [[paired(200), paired(201), paired(202, 203, 204), paired(205)]]
    repository(
        root / "Docmatix",
        PAIRED,
        {"images": {"train": documents}, "zero-shot-exp": {"train": [documents[0][:2]]}},
    )
    return root


def test_docvqa_groups_by_page_across_shards_and_no_image_is_decoded_for_any_index(
    copies, monkeypatch, empty_cache
):
    options = Options(data_dir=str(copies))
    with monkeypatch.context() as patch:
        patch.delattr(Image, "open")
        docvqa = data.DocVQADataset(split="train", options=options)
        others = [
            kind(split="train", options=options)
            for kind in (data.TheCauldronDataset, data.VQAInstructDataset)
        ]
    assert docvqa.groups.tolist() == [0, 1, 2, 0, 1, 2]
    question, answer, image = docvqa[4]
    assert (question, answer, image.tobytes()) == ("Question 4?", "9.00", noise(1001).tobytes())
    assert docvqa.example(4).answers == ("9.00", "nine") and len(list(docvqa)) == 6
    assert [dataset[0][1] for dataset in others] == ["yes", "yes"]
    assert all(
        isinstance(
            source.rows.table, datasets.table.ConcatenationTable | datasets.table.MemoryMappedTable
        )
        for source in others[0].sources
    )


def test_the_cauldron_uses_every_question_and_splits_by_image_even_across_configs(copies):
    parts = [
        data.TheCauldronDataset(split, options=Options(data_dir=str(copies)))
        for split in ("train", "validation", "test")
    ]
    assert sum(map(len, parts)) == 3 * 65
    train_images, *held = (
        {p.digest() for n in range(len(part)) for p in part.example(n).images} for part in parts
    )
    assert held[0] and not train_images & (held[0] | held[1])
    limited = data.TheCauldronDataset("train", ["ai2d"], Options(data_dir=str(copies), max_rows=30))
    assert {question for question, _, _ in limited} < {question for question, _, _ in parts[0]}
    with pytest.raises(UserError, match="okvqa"):
        data.TheCauldronDataset("train", ["okvqa"], Options(data_dir=str(copies)))


@pytest.mark.parametrize(
    ("dataset", "names", "said"),
    [
        ("docvqa", ["docvqa"], []),
        (
            "cauldron",
            ["cauldron", "docvqa"],
            ["2 configs", "1 rows (3 questions) with more than 1 images", "over the limit of 256"],
        ),
        (
            "vqainstruct",
            ["vqainstruct", "docvqa"],
            ["1 rows (3 questions) with more than 1 images"],
        ),
        ("vqainstruct:zero-shot-exp", ["vqainstruct", "docvqa"], []),
    ],
)
def test_each_runs_on_florence_as_it_is_and_says_what_it_left_out(
    tiny, copies, tmp_path, capsys, dataset, names, said
):
    folder = train(
        tiny("florence2"),
        dataset,
        tmp_path / "run",
        "--data-dir",
        copies,
        "--epochs",
        1,
        "--batch-size",
        32,
        "--use-lora",
    )
    assert [
        key.removesuffix("_val_anls") for key in metrics(folder)[-1] if key.endswith("_val_anls")
    ] == names
    output = capsys.readouterr().out
    assert all(words in output for words in said), output


def test_a_split_without_answers_gives_the_challenges_file(tiny, copies, tmp_path):
    words = [
        "--model",
        tiny("florence2"),
        "--dataset",
        "docvqa",
        "--data-dir",
        copies,
        "--split",
        "test",
        "--output",
        tmp_path,
    ]
    run([*map(str, words), "--max-new-tokens", "3"], main=evaluate.main)
    entries = json.loads((tmp_path / "submission.json").read_text())
    assert [entry["questionId"] for entry in entries] == list(range(3000, 3006))
    assert all(list(entry) == ["questionId", "answer"] for entry in entries)
    assert json.loads((tmp_path / "metrics.json").read_text())["anls"] is None


def test_a_row_limit_downloads_only_its_shards_says_how_much_and_then_works_offline(
    tiny, copies, tmp_path
):
    def preview(dataset, **environment):
        words = (
            "--model",
            tiny("smolvlm"),
            "--dataset",
            dataset,
            "--max-rows",
            25,
            "--no-validation",
            "--preview",
            tmp_path / "p.html",
        )
        return script("train_ddp.py", *words, env=hub.environment | environment)

    with fake_hub.serving(copies) as hub:
        named, by_id, absent = (
            process.communicate()[0]
            for process in map(preview, ["cauldron:ai2d", "me/DocumentVQA", "me/absent"])
        )
    assert "Downloading" in named and "kB of HuggingFaceM4/the_cauldron" in named, named
    assert {name for name in hub.downloaded if name.startswith("ai2d")} == {
        f"ai2d/train-0000{n}-of-00003.parquet" for n in (0, 1)
    }
    assert "6 questions on 3 images" in by_id, by_id
    assert len(absent.splitlines()) == 1 and "me/absent" in absent, absent
    offline, never = (
        p.communicate()[0]
        for p in [preview(name, HF_HUB_OFFLINE="1") for name in ("cauldron:ai2d", "docvqa")]
    )
    assert offline.partition("training:")[2] == named.partition("training:")[2] != ""
    assert "HF_HUB_OFFLINE is set" in never


def test_a_hub_repository_of_sheets_keeps_its_text(tiny, tmp_path):
    (repo := tmp_path / "scans").mkdir()
    for n, split in enumerate(("train", "dev")):
        noise(n).save(repo / f"{n}.png")
        (repo / f"{split}.csv").write_text(
            f"image,question,answer\n{n}.png,Number?,007\n{n}.png,Total?,9.00\n"
        )
    with fake_hub.serving(tmp_path) as hub:
        words = (
            "--model",
            tiny("smolvlm"),
            "--dataset",
            "me/scans",
            "--output",
            tmp_path,
            "--max-new-tokens",
            1,
        )
        output = script("evaluate.py", *words, env=hub.environment).communicate()[0]
    assert "Downloading" in output, output
    assert [row["answers"] for row in read_rows(tmp_path / "predictions.jsonl")] == [
        ["007"],
        ["9.00"],
    ]
