"""Files that change under a server give the old records or a named error, and harm no others."""

import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import shardwire
from server.wire import Wire
from shards import make_records, write_shards
from shardwire_server.paths import shard_names
from waiting import eventually

COUNT = 4000  # in each of two shards: small and many, so that they are copied from the mapping
RECORDS = make_records(2 * COUNT, largest=100)


def cut(path):
    os.truncate(path, 0)


def cut_in_half(path):
    os.truncate(path, os.path.getsize(path) // 2)


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(bytes(os.path.getsize(path) // 2))


def copy_over(path):
    shutil.copyfile(path.replace("-00000-", "-00001-"), path)


def replace(path):
    os.replace(write_shards(path + ".new.bag", [b"other"]), path)


CHANGES = [cut, cut_in_half, overwrite, copy_over, replace, os.remove]
CASES = [(change, readers) for change in CHANGES for readers in (0, 3)]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """One server has a dataset for each case, so it must also survive them all in turn."""
    folder = tmp_path_factory.mktemp("changing")
    names = [f"{change.__name__}{readers}" for change, readers in CASES]
    paths = {name: write_shards(folder / f"{name}@2.bag", RECORDS) for name in names}
    with shardwire.serve(paths) as server, Wire(server.endpoint) as wire:
        yield wire, paths


@pytest.mark.parametrize(("change", "readers"), CASES)
def test_a_changed_file_gives_old_records_or_is_named_and_others_are_served(
    served, change, readers
):
    wire, paths = served
    name = f"{change.__name__}{readers}"
    path = shard_names(paths[name])[0]
    indices = random.Random(0).choices(range(COUNT), k=20_000)
    request = wire.fetch_request(name, [(0, index) for index in indices])
    expected, outcomes, enough = [RECORDS[index] for index in indices], [], []

    def outcome():
        try:
            return "old" if eventually(lambda: wire.fetch(request)) == expected else "wrong"
        except grpc.RpcError as error:
            named = error.code().name == "FAILED_PRECONDITION" and path in error.details()
            return "named" if named else repr(error)

    def read_on():
        while not enough:
            outcomes.append(outcome())

    with ThreadPoolExecutor(3) as threads:
        try:
            running = [threads.submit(read_on) for _ in range(readers)]
            eventually(lambda: len(outcomes) >= 2 * readers)
            change(path)
        finally:
            enough.append(True)
    assert [reader.result() for reader in running] == [None] * readers
    assert set(outcomes) <= {"old", "named"}
    assert outcome() == ("old" if change in (replace, os.remove) else "named")
    assert wire.get(name, range(COUNT, 2 * COUNT)) == RECORDS[COUNT:]


def test_no_reader_of_many_shards_takes_anothers_earlier_check_for_its_own(tmp_path):
    paths = write_shards(tmp_path / "many@200.bag", RECORDS)
    source, indices = shardwire.open(paths), range(0, 2 * COUNT, 20)

    def read_until_named():
        with pytest.raises(shardwire.DatasetChangedError, match="many-00199"):
            while True:
                assert source.get_batch(indices) == RECORDS[::20]

    with ThreadPoolExecutor(4) as threads:
        readers = [threads.submit(read_until_named) for _ in range(4)]
        try:
            eventually(lambda: source.stats()["fetches"] > 20)
        finally:  # or the readers would never end
            overwrite(shard_names(paths)[-1])
    assert [reader.result() for reader in readers] == [None] * 4
