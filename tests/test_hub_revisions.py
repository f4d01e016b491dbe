"""A command reads one commit of a Hub dataset, and what is cached needs no Hub."""

import json
import shutil
import subprocess
import sys

import fake_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ROOT

# Each line of input stands for one command. They share a process to spare its imports.
READER = """
import json, sys
from huggingface_hub import HfFileSystem
from vlm_ddp.dataset import revisions
from vlm_ddp.dataset import hub
from vlm_ddp.util.errors import UserError
for line in sys.stdin:
    repo, pins = json.loads(line)
    hub.builder.cache_clear(), hub.listing.cache_clear(), HfFileSystem.clear_instance_cache()
    revisions.pin(pins)
    try:
        hub.splits(repo, None)
        hub.announce(repo, [None], "train", None)
        sheets = hub.text_files(repo, None, "train")
        if sheets:
            rows = sheets[0].read_text()
        else:
            rows = hub.read(repo, None, "train", None).table["n"].to_pylist()
    except UserError as error:
        rows = str(error)
    print(json.dumps([rows, revisions.pinned()]), flush=True)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with fake_hub.serving(tmp_path_factory.mktemp("hub")) as server:
        yield server


@pytest.fixture(scope="module")
def read(server):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", READER], env=server.environment, cwd=ROOT, **pipes
    ) as reader:

        def read(name, pins=None, busy=lambda path: False):
            server.requests.clear()
            server.downloaded.clear()
            server.busy = busy
            print(json.dumps([f"me/{name}", pins or {}]), file=reader.stdin, flush=True)
            return tuple(json.loads(reader.stdout.readline()))

        yield read


def write_shard(server, name, shard, numbers):
    (server.root / name / "data").mkdir(parents=True, exist_ok=True)
    pq.write_table(
        pa.table({"n": numbers}), server.root / name / f"data/train-0000{shard}-of-00002.parquet"
    )


def test_a_new_commit_downloads_only_its_changed_shards_and_a_pinned_run_does_not_see_it(
    server, read
):
    write_shard(server, "moving", 0, [1, 2])
    write_shard(server, "moving", 1, [3])
    rows, pins = read("moving")
    assert rows == [1, 2, 3]

    write_shard(server, "moving", 1, [4])
    rows, newer = read("moving")
    assert rows == [1, 2, 4] and newer != pins
    assert server.downloaded == ["data/train-00001-of-00002.parquet"]

    assert read("moving", pins) == ([1, 2, 3], pins) and not server.requests
    assert read("moving") == ([1, 2, 4], newer) and len(server.requests) == 1
    assert read("moving", busy=lambda path: True) == ([1, 2, 4], newer)

    shutil.rmtree(server.root / "home/datasets")  # as on another machine
    assert read("moving", pins) == ([1, 2, 3], pins)
    assert read("moving", {"me/moving": "f" * 40}) == ([1, 2, 4], newer)  # a squashed history


def test_a_format_other_than_parquet_is_read_too(server, read):
    (server.root / "arrows").mkdir()
    table = pa.table({"n": [7]})
    with pa.ipc.new_stream(server.root / "arrows/train.arrow", table.schema) as file:
        file.write_table(table)
    assert read("arrows")[0] == [7]


def test_a_commit_in_the_middle_of_a_command_is_not_read_and_one_429_is_survived(server, read):
    sheet = server.root / "sheet/train.csv"
    sheet.parent.mkdir()
    sheet.write_text("n\n1\n")

    def commit_and_refuse_once(path):
        if len(server.requests) == 2:
            sheet.write_text("n\n2\n")
        return len(server.requests) == 2

    assert read("sheet", busy=commit_and_refuse_once)[0] == "n\n1\n"
    assert read("sheet")[0] == "n\n2\n"
