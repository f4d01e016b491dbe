"""One type of each kind that is not first class. `tests/sweep.py` does this for all."""

import re

import pytest
import sweep
import tiny_types
import torch
from support import Parts, train
from transformers import AutoProcessor

from models import VLM


def documented(model_type):
    page = sweep.PAGE.read_text().partition(sweep.HEADER)[2]
    return re.search(rf"^\| `{model_type}` \| ([\w ]+) \|", page, re.MULTILINE)[1]


@pytest.mark.parametrize(
    ("model_type", "level"),
    [
        ("cohere2_vision", "prefix"),  # its logits are scaled
        ("ernie4_5_vl_moe", "prefix"),  # experts and 3D positions
        ("qwen4", "features"),  # sparse attention
        ("mllama", "none"),  # cross-attention
        ("blip", "none"),  # no chat template, and no tokens for its image
        ("instructblip", "refused"),  # its tower reads the question
        ("diffusion_gemma", "refused"),
    ],
)
def test_it_trains_resumes_and_exports_at_its_documented_level(tmp_path, model_type, level):
    model = tiny_types.write(model_type, tmp_path / "model")
    outcome = sweep.try_type(model, sweep.write_dataset(tmp_path / "data"), tmp_path / "work")
    assert outcome.level == level == documented(model_type), outcome
    assert level != "refused" or model_type in outcome.reason


def test_the_table_has_every_type():
    assert {documented(model_type) for model_type in tiny_types.TYPES} <= {
        "prefix",
        "features",
        "none",
        "refused",
        "not tried",
    }


def test_a_cross_attention_mask_is_the_processors_for_the_whole_text(docs, tmp_path):
    model = tiny_types.write("mllama", tmp_path / "model")
    parts, processor = Parts(model, docs), AutoProcessor.from_pretrained(model)
    (batch,) = parts.batches([0])
    text = processor.decode(batch.inputs.ids[0, 1:])
    image = parts.examples.example(0).images[0].open()
    plain = processor(text=[text], images=[[image]], add_special_tokens=False, return_tensors="pt")
    assert torch.equal(batch.inputs.ids, plain["input_ids"])
    assert torch.equal(batch.inputs.media["cross_attention_mask"], plain["cross_attention_mask"])


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [("mllama", "would never call it"), ("cohere2_vision", "not first class")],
)
def test_an_edit_that_cannot_take_effect_is_refused(
    docs, tmp_path, monkeypatch, capsys, model_type, reason
):
    model = tiny_types.write(model_type, tmp_path / "model")
    monkeypatch.setattr(VLM, "edit_features", lambda self, features: features[1:])
    train(model, docs, tmp_path / "run", "--use-lora", status=2)
    assert reason in capsys.readouterr().err
