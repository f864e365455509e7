import shutil
from pathlib import Path

import pytest

from support.cluster import Node, parts, running
from support.shards import make_records, write_shards


def _kept_running(nodes):
    for node in nodes:
        if node.process.poll() is not None:
            node.start()
    return nodes


@pytest.fixture(scope="module")
def _trio(train_paths):
    with running(*parts(train_paths, servers=3, replicas=2)) as nodes:
        yield nodes


@pytest.fixture
def trio(_trio):
    """Three servers, with each shard on two. Those that a test ends are started for the next."""
    return _kept_running(_trio)


@pytest.fixture(scope="module")
def _pair(train_paths):
    with running(Node(f"train={train_paths}"), Node(f"train={train_paths}")) as nodes:
        yield nodes


@pytest.fixture
def pair(_pair):
    """Two servers that each hold everything."""
    return _kept_running(_pair)


@pytest.fixture(scope="session")
def other_paths(tmp_path_factory):
    """The names and lengths of `train_paths`, with other records."""
    folder = tmp_path_factory.mktemp("other")
    return write_shards(folder / "train@4.bagz", make_records(5000, seed=1))


@pytest.fixture(scope="session")
def copy_of_train(tmp_path_factory, train_paths):
    def copy():
        folder = tmp_path_factory.mktemp("copy")
        shutil.copytree(Path(train_paths).parent, folder, dirs_exist_ok=True)
        return folder / "train@4.bagz"

    return copy
