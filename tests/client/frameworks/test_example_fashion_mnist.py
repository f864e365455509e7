import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import shardwire
from client.frameworks.loopback_torchrun import kill_ranks, run_ranks, start_ranks
from support.waiting import eventually

EXAMPLE = Path(__file__).parents[3] / "examples" / "fashion_mnist"
DATA = Path("/usr/share/datasets/fashion-mnist")
LENGTH = 2001  # odd, so that two ranks need padding
STEPS_PER_EPOCH = 16  # of 128 records


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    if not DATA.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs dataset-fashion-mnist")
    folder = tmp_path_factory.mktemp("fashion")
    subprocess.run([sys.executable, EXAMPLE / "pack.py", folder, f"--limit={LENGTH}"], check=True)
    with shardwire.serve({name: f"{folder}/{name}@4.bagz" for name in ("train", "test")}) as server:
        yield server.endpoint


def read_trace(folder, rank):
    path = folder / f"rank-{rank}.jsonl"
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]  # the last line may be unfinished


def read_result(output):
    return map(int, re.search(r"test accuracy \S+ \((\d+) of (\d+)\)", output).groups())


def listening_addresses(process):
    parent = psutil.Process(process.pid)
    sockets = [s for each in [parent, *parent.children()] for s in each.net_connections()]
    return {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}


def test_run_killed_on_two_ranks_sees_exactly_the_planned_records_on_one(endpoint, tmp_path):
    checkpoint, before, after = tmp_path / "run.pt", tmp_path / "before", tmp_path / "after"
    command = [EXAMPLE / "train.py", f"--endpoint={endpoint}", f"--checkpoint={checkpoint}"]

    with start_ranks(2, *command, "--epochs=9999", "--save-every=3", f"--trace={before}") as run:
        eventually(
            lambda: run.poll() is not None or len(read_trace(before, 0)) > STEPS_PER_EPOCH + 4, 120
        )
        assert run.poll() is None, run.stdout.read()
        assert listening_addresses(run) == {"127.0.0.1"}
        kill_ranks(run)
        run.communicate()
    saved = torch.load(checkpoint)["loader"]
    steps = saved["epoch"] * STEPS_PER_EPOCH + saved["offset"] // 128
    epochs = saved["epoch"] + 2
    assert steps > STEPS_PER_EPOCH

    status, output = run_ranks(1, *command, f"--epochs={epochs}", f"--trace={after}")
    assert status == 0, output

    first, second = read_trace(before, 0), read_trace(before, 1)
    kept = [a + b for a, b in zip(first[:steps], second[:steps], strict=True)]
    planned = [indices.tolist() for indices in shardwire.Plan(LENGTH, 128, epochs=epochs)]
    assert kept + read_trace(after, 0) == planned
    correct, total = read_result(output)
    assert total == LENGTH
    assert correct > 0.65 * total


def test_evaluation_on_two_ranks_counts_each_record_once(endpoint, tmp_path):
    arguments = [f"--endpoint={endpoint}", f"--checkpoint={tmp_path / 'run.pt'}", "--epochs=1"]
    status, output = run_ranks(2, EXAMPLE / "train.py", *arguments)
    assert status == 0, output
    _, total = read_result(output)
    assert total == LENGTH
