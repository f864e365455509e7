"""Files that change under a server give the old records or a named error, and harm no others."""

import itertools
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import shardwire
from shardwire_server.config.paths import shard_names
from shardwire_server.storage.local import files as local
from shardwire_server.storage.local import handles
from shardwire_server.storage.local.files import LocalFiles
from support.programs import run_python
from support.shards import make_records, write_shards
from support.waiting import eventually
from support.wire import Wire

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


def moved(path):
    os.rename(path, f"{path}.moved")
    return f"{path}.moved"


def linked(path):
    os.link(path, f"{path}.link")
    os.remove(path)
    return f"{path}.link"


def held_open(path):
    descriptor = os.open(path, os.O_RDWR)
    replace(path)
    return descriptor


@pytest.mark.parametrize("leave", [moved, linked, held_open])
def test_a_file_that_left_its_path_is_read_until_it_is_overwritten(tmp_path, leave):
    path = write_shards(tmp_path / "a.bag", RECORDS)
    source = shardwire.open(path)
    elsewhere = leave(path)
    assert source[1000] == RECORDS[1000]
    with open(elsewhere, "r+b") as file:
        os.pwrite(file.fileno(), b"new", sum(map(len, RECORDS[:1000])))
    with pytest.raises(shardwire.DatasetChangedError, match=r"a\.bag was written to"):
        source[1000]


def with_old_times(path, write):
    before = os.stat(path)
    write()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_new_mode_is_no_change_but_new_bytes_with_the_old_time_are(tmp_path):
    path = write_shards(tmp_path / "a.bag", RECORDS)
    source = shardwire.open(path)
    os.chmod(path, 0o600)
    assert source[0] == RECORDS[0]
    with_old_times(path, lambda: overwrite(path))
    with pytest.raises(shardwire.DatasetChangedError, match="was written to"):
        source[0]


def test_an_edit_with_the_time_put_back_changes_the_identity(tmp_path):
    path = write_shards(tmp_path / "a.bag", RECORDS)
    before = LocalFiles([path]).identity(0)
    assert LocalFiles([path]).identity(0) == before
    eventually(lambda: with_old_times(path, lambda: overwrite(path)) or _identity(path) != before)


def _identity(path):
    return LocalFiles([path]).identity(0)


def first_bytes(files):
    out, zero = np.empty(3, np.uint8), np.zeros(1, np.int64)
    files.gather(zero, zero, zero + 3, out)
    files.check_unchanged(zero)
    return out.tobytes()


@pytest.mark.parametrize("mapped", [True, False])
@pytest.mark.parametrize("handle", [True, False])
def test_a_swap_of_equal_size_and_time_never_gives_the_new_bytes(
    tmp_path, monkeypatch, mapped, handle
):
    if not handle:
        monkeypatch.setattr(handles, "_MOST_HANDLES", 0)
    path, other = tmp_path / "a", tmp_path / "b"
    path.write_bytes(b"old")
    other.write_bytes(b"new")
    files = LocalFiles([str(path)], mapped)
    with_old_times(path, lambda: other.replace(path))
    if handle:
        assert first_bytes(files) == b"old"
    else:
        with pytest.raises(shardwire.DatasetChangedError, match="was replaced"):
            first_bytes(files)


@pytest.mark.parametrize("mapped", [True, False])
@pytest.mark.parametrize("most_handles", [0, 1000])
def test_a_new_inode_on_fuse_is_no_change(tmp_path, monkeypatch, mapped, most_handles):
    summary, inodes = local._summary, itertools.count()
    monkeypatch.setattr(local, "_summary", lambda status: (next(inodes), *summary(status)[1:]))
    monkeypatch.setattr(handles._loops, "is_on_fuse", lambda descriptor: True)
    monkeypatch.setattr(handles, "_MOST_HANDLES", most_handles)
    (tmp_path / "a").write_bytes(b"old")
    files = LocalFiles([str(tmp_path / "a")], mapped)
    assert (first_bytes(files), files.identity(0)) == (b"old", _identity(str(tmp_path / "a")))


@pytest.mark.parametrize(("hard", "held"), [(64, 16), (4096, 300)])
def test_many_files_leave_the_program_its_descriptors(tmp_path, hard, held):
    (tmp_path / "a").write_bytes(b"old")
    program = f"""
import os, resource
from server.storage.test_changing_files import LocalFiles, first_bytes
resource.setrlimit(resource.RLIMIT_NOFILE, (64, {hard}))
files = LocalFiles([{str(tmp_path / "a")!r}] * 300)
own = [os.dup(1) for _ in range(32)]
print((files._handles.held >= 0).sum(), first_bytes(files), end=" ")
print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
del files
print(len(os.listdir("/proc/self/fd")) < 48)
"""
    assert run_python(program).split() == [str(held), "b'old'", "64", "True"]
