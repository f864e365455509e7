import pytest

import shardwire
from support.shards import write_bag


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    return [
        shardwire.open(write_bag(folder / f"{name}.bag", [f"{name}{i}".encode() for i in range(n)]))
        for name, n in (("w", 90), ("c", 30))
    ]


@pytest.fixture(scope="module")
def mixed(parts):
    return shardwire.mix(parts, [3, 1], length=40)
