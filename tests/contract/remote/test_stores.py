"""The contract in every store. `contract.shares` says which formats meet which cases there."""

import contextlib
import os

import pytest

from contract import registry, shares
from contract.cases import Contract, ContractOfPrograms
from contract.site import site_in


@pytest.fixture(scope="module", params=registry.names("stores"))
def site(request, tmp_path_factory):
    """A registration raises FileNotFoundError if the program of its server is not installed."""
    with contextlib.ExitStack() as stack:
        try:
            store = stack.enter_context(registry.module("stores", request.param).running())
        except FileNotFoundError as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
        folder = tmp_path_factory.mktemp("site")
        yield stack.enter_context(site_in(store, folder, shares.at_home_in(request.param)))


class TestInStores(Contract):
    pass


class TestProgramsInStores(ContractOfPrograms):
    pass
