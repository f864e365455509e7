"""Compares a source with what a sample's own tool read from it."""

import json
import runpy

import shardwire


def assert_case(samples, name):
    """Opens a case of more/cases.json by its path and options alone, and returns the source."""
    folder = samples / "more"
    cases = json.loads((folder / "cases.json").read_text())
    [case] = [each for each in cases if each["name"] == name]
    source = shardwire.open(folder / case["paths"], **case.get("options", {}))
    order = sorted if case.get("unordered") else list
    digests = map(runpy.run_path(str(folder / "canon.py"))["digest"], source)
    assert order(digests) == order(case["records"])
    return source
