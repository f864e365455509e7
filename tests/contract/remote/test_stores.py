"""Every format keeps the contract in every store."""

import contextlib
import os

import pytest

from contract import registry
from contract.cases import Contract
from contract.site import site_in


@pytest.fixture(scope="module", params=registry.names("stores"))
def site(request, tmp_path_factory):
    """A registration raises FileNotFoundError if the program of its server is not installed."""
    with contextlib.ExitStack() as stack:
        try:
            store = stack.enter_context(registry.module("stores", request.param).running())
        except FileNotFoundError as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
        yield stack.enter_context(site_in(store, tmp_path_factory.mktemp("site")))


class TestInStores(Contract):
    pass
