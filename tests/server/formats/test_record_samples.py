"""Reads the JSONL, TFRecord and ArrayRecord files that the real tools wrote."""

import json
import runpy

import pytest

import shardwire


@pytest.mark.parametrize("format", ["jsonl", "tfrecord", "arrayrecord"])
def test_records_are_those_of_the_formats_own_reader(samples, format):
    folder = samples / "more"
    digest = runpy.run_path(str(folder / "canon.py"))["digest"]
    cases = [c for c in json.loads((folder / "cases.json").read_text()) if c["format"] == format]
    assert len(cases) >= 4
    for case in cases:
        source = shardwire.open(folder / case["paths"])
        assert (case["name"], list(map(digest, source))) == (case["name"], case["records"])
