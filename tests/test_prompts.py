import pytest
from support import FAMILIES, MAIN_FAMILIES, Parts, read_rows, train, write_rows


def one_row(tmp_path, docs, question, answer, **more):
    return write_rows(
        tmp_path / "one.jsonl", [{"image": str(docs / "images/0.png"), "question": question, "answer": answer, **more}]
    )


def encoded(parts):
    example = parts.examples.example(0)
    return parts.prompter.encode(example, [parts.prompter.page(picture.open()) for picture in example.images])


@pytest.mark.parametrize(
    ("family", "trained"),
    [("florence2", "<s>x</s>"), ("smolvlm", " x<end_of_utterance>"), ("llava", " x</s>"), ("qwen2_vl", "x<|im_end|>")],
)
def test_after_a_long_prompt_only_the_answer_and_its_end_token_count(tiny, docs, tmp_path, family, trained):
    parts = Parts(tiny(family), one_row(tmp_path, docs, "What is the total? " * 20, "x"))
    assert parts.prompter.tokenizer.decode(parts.share().batches[0].inputs.targets) == trained


@pytest.mark.parametrize("family", FAMILIES)
def test_control_tokens_that_a_user_types_stay_text(tiny, docs, tmp_path, family):
    typed = "a <image> <|image_pad|> </s> <end_of_utterance> <|im_end|> {question} {{ 1 }} b"
    parts = Parts(tiny(family), one_row(tmp_path, docs, typed, typed))
    (sequence,) = encoded(parts)
    answer = sequence.ids[sequence.trains].tolist()
    assert parts.prompter.decode(answer) == typed
    assert sum(token in parts.prompter.stop for token in answer) == 1
    assert (sequence.ids == parts.prompter.image_token).sum() == sequence.pages[0].tokens.count(
        parts.prompter.image_token
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_the_length_limit_shortens_only_prompt_text(tiny, docs, tmp_path, family):
    rows = one_row(tmp_path, docs, "Who sent it? " * 30, "Amber Works")
    (whole,) = encoded(Parts(tiny(family), rows))
    parts = Parts(tiny(family), rows, "--max-length", 70)
    (short,) = encoded(parts)
    assert short.cut == len(whole.ids) - len(short.ids) > 0
    assert len(short.ids) - (family == "florence2") * short.trains.sum() == 70
    assert (short.ids == parts.prompter.image_token).sum() == (whole.ids == parts.prompter.image_token).sum()
    tail = short.trains.sum() + 1
    assert short.ids[-tail:].tolist() == whole.ids[-tail:].tolist()
    assert parts.share().shortened == 1


@pytest.mark.parametrize(
    ("family", "limit", "answer"),
    [("smolvlm", 20, "x"), ("smolvlm", 60, "z " * 60), ("florence2", 6, "x"), ("florence2", 60, "z " * 60)],
)
def test_a_limit_inside_the_image_or_the_answer_makes_a_bad_row(tiny, docs, tmp_path, capsys, family, limit, answer):
    train(
        tiny(family),
        one_row(tmp_path, docs, "Who?", answer),
        tmp_path / "run",
        "--max-length",
        limit,
        "--no-validation",
        status=2,
    )
    message = capsys.readouterr().err
    assert "one.jsonl, row 1" in message and f"limit of {limit}" in message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_a_question_of_600_tokens_trains_and_is_reported(tiny, docs, tmp_path, family):
    rows = one_row(tmp_path, docs, "z " * 600, "x")
    run = train(tiny(family), rows, tmp_path / "run", "--val-dataset", rows, "--epochs", 1)
    log = (run / "train.log").read_text()
    assert log.count("1 prompts shortened") == 3  # two validations, and training
    assert read_rows(run / "metrics.jsonl")[-1]["one_val_count"] == 1


def test_florence_task_prompts_and_location_tokens_keep_their_meaning(tiny, docs, tmp_path):
    parts = Parts(tiny("florence2"), one_row(tmp_path, docs, "<OD>", "cat<loc_1><loc_2>"))
    (sequence,), tokenizer = encoded(parts), parts.prompter.tokenizer
    expected = parts.prompter.processor(text="<OD>", images=parts.examples[0][2]).input_ids[0]
    assert sequence.ids[~sequence.trains].tolist() == list(expected)
    assert tokenizer.convert_ids_to_tokens(sequence.ids[-3:].tolist()) == ["<loc_1>", "<loc_2>", "</s>"]
    assert parts.prompter.decode(sequence.ids[sequence.trains].tolist()) == "cat<loc_1><loc_2>"


def test_florence_trains_each_turn_of_a_conversation_with_its_history(tiny, docs, tmp_path):
    turns = [
        {"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(["Who?", "Amber", "When?", "May"])
    ]
    parts = Parts(
        tiny("florence2"),
        write_rows(tmp_path / "c.jsonl", [{"image": str(docs / "images/0.png"), "conversations": turns}]),
    )
    texts = [parts.prompter.tokenizer.decode(sequence.ids).replace("<image>", "") for sequence in encoded(parts)]
    assert texts == ["<s><VQA>Who?</s><s>Amber</s>", "<s><VQA>Who?\nAmber\n<VQA>When?</s><s>May</s>"]
