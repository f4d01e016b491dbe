"""Following a message's advice leads to a run, and not to the next refusal."""

import shlex

import pytest
from support import noise, train, write_rows

ASKED = {"image": "{n}.png", "question": "Who?", "answer": "Shop {n}"}
NO_QUESTION = {"image": "{n}.png", "answer": "Shop {n}"}
DPO = "--task dpo"

# A row, the flags, words of the refusal, and the flags once its advice is taken.
CASES = [
    (ASKED | {"choices": ["a"]}, "", "--ignore-columns choices", "--ignore-columns choices"),
    (ASKED | {"query": "Why?"}, "", "--columns question=query", "--columns question=query"),
    (ASKED | {"label": 0}, "", "--ignore-columns label", "--ignore-columns label"),
    (ASKED | {"video": ["{n}.png"]}, "", "--columns image=image", "--columns image=image"),
    (
        {"scan": "{n}.png", "question": "Who?", "answer": "x"},
        "",
        "--columns image=scan",
        "--columns image=scan",
    ),
    (NO_QUESTION, "", "--prompts-file", "--prompts-file prompts.txt"),
    (NO_QUESTION, "", "--fields", "--fields answer"),
    (NO_QUESTION | {"ask": "Who?"}, "", "--columns question=NAME", "--columns question=ask"),
    ({"image": "{n}.png", "shop": "x"}, "", "--fields", "--fields shop"),
    (
        {"image": "{n}.png", "text": "A shop", "shop": "x"},
        "",
        "--columns caption=text",
        "--columns caption=text",
    ),
    (
        {"image": "{n}.png", "ground_truth": "A shop"},
        "",
        "--columns caption=ground_truth with --prompts-file",
        "--columns caption=ground_truth --prompts-file prompts.txt",
    ),
    (
        {"image": "{n}.png", "answer": {"shop": "x"}},
        "--record-format json --skip-empty-cells",
        "use --record-format questions",
        "--record-format questions --skip-empty-cells",
    ),
    (ASKED | {"image": "0.png"}, "", "--no-validation", "--no-validation"),
    (ASKED | {"image": "all.pdf", "page": "{n}"}, "", "--split-by page", "--split-by page"),
    (ASKED, "--max-length 8", "raise --max-length", "--max-length 200"),
    (ASKED, "--qlora --parallel fsdp", "use --parallel ddp or zero", "--qlora --parallel zero"),
    (ASKED, "--use-lora --freeze language", "drop --use-lora", "--freeze language"),
    (
        {"image": "{n}.png", "question": "Who?", "chosen": "x", "worse": "y"},
        DPO,
        "--columns rejected=NAME",
        f"{DPO} --columns rejected=worse",
    ),
    (
        {"image": "{n}.png", "question": "Who?", "better": "x", "rejected": "y"},
        DPO,
        "--columns chosen=NAME",
        f"{DPO} --columns chosen=better",
    ),
    (
        {"image": "{n}.png", "question": "Who?", "chosen": "x", "rejected": "y"},
        "",
        "--task dpo",
        DPO,
    ),
]


@pytest.mark.parametrize(("row", "flags", "advice", "advised"), CASES, ids=[c[3] for c in CASES])
def test_the_advice_of_a_refusal_leads_to_a_run(
    tiny, tmp_path, monkeypatch, capsys, row, flags, advice, advised
):
    def filled(value, n):
        if isinstance(value, list):
            return [filled(item, n) for item in value]
        return value.format(n=n) if isinstance(value, str) else value

    monkeypatch.chdir(tmp_path)
    pages = [noise(n, (16, 16)) for n in range(4)]
    for n, page in enumerate(pages):
        page.save(f"{n}.png")
    pages[0].save("all.pdf", save_all=True, append_images=pages[1:])
    (tmp_path / "prompts.txt").write_text("Who?")
    rows = [{name: filled(value, n) for name, value in row.items()} for n in (1, 2, 3)]
    words = (tiny("smolvlm"), write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run")
    words += ("--max-steps", 1)

    train(*words, *shlex.split(flags), status=2)
    assert advice in capsys.readouterr().err
    train(*words, *shlex.split(advised))
    assert "Finished" in capsys.readouterr().out
