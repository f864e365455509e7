"""Every format keeps the contract on a local disk."""

import pytest

from contract.cases import Contract, ContractOfPrograms
from contract.registry import Store
from contract.site import site_in


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("disk")

    def write(files):
        for name, data in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(data)

    with site_in(Store(str(root), write), tmp_path_factory.mktemp("site")) as site:
        yield site


class TestOnDisk(Contract):
    pass


class TestProgramsOnDisk(ContractOfPrograms):
    pass
