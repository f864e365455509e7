"""What users stored with a release opens whole in every later one. `store.py` wrote the folders."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import shardwire
from system.releases.views import DATASETS, SNAPSHOTS, digest, rest_of_run, views

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/states.jsonl"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def saved(request, monkeypatch):
    monkeypatch.chdir(request.param)
    return [json.loads(line) for line in Path("states.jsonl").read_text().splitlines()]


def test_every_view_keeps_its_fingerprint_and_its_records(saved):
    found = {name: (source.fingerprint, digest(source)) for name, source in views().items()}
    assert found == {run["view"]: (run["fingerprint"], run["records"]) for run in saved}


def test_every_state_goes_on_in_the_order_that_it_names(saved):
    sources = views()
    for run in saved:
        source, state = sources[run["view"]], run["state"]
        shuffle = state["order"] != "sequential"
        plan = shardwire.Plan(source, 2, seed=7, shuffle=shuffle, epochs=3, state=state)
        assert rest_of_run(source, plan) == run["rest"], run
        assert plan.state(0).items() >= state.items()
        again = plan.resume(plan.state(1))
        assert rest_of_run(source, [plan[0], *again]) == run["rest"], run


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_a_snapshot_gives_the_dataset_that_it_was_taken_of(saved, name):
    source = shardwire.open(f"{name}.snapshot", **DATASETS[name][1])
    run = next(run for run in saved if run["view"] == name)
    assert (source.fingerprint, digest(source)) == (run["fingerprint"], run["records"])


@pytest.mark.parametrize("name", ["packed", "masked"])
def test_digests_still_verify(saved, name):
    paths, options = DATASETS[name]
    flags = [f"--option={key}={value}" for key, value in options.items()]
    command = ["-m", "shardwire", "check", paths, *flags, "--digests", f"{name}.digests"]
    result = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
