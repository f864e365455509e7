"""The benchmarks run too long for a test, but none may name code that has gone."""

import importlib

import pytest

from benchmarks.__main__ import SUITES


@pytest.mark.parametrize("suite", SUITES)
def test_a_suite_imports(suite):
    try:
        module = importlib.import_module(f"benchmarks.{suite}")
    except ModuleNotFoundError as error:
        if error.name != "hiredis":
            raise
        pytest.skip("this suite needs the extra `bench`")
    assert callable(module.run)
