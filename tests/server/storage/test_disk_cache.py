import contextlib
import random
import resource
import shutil
import subprocess
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwire
from shardwire_server.storage import disk_cache
from shardwire_server.storage.cache import room
from shardwire_server.storage.cache.entries import PAGE_BYTES, OpenEntry
from shardwire_server.storage.cache.notices import Notices
from shardwire_server.storage.disk_cache import DiskCache, key_for
from support.waiting import eventually

CAPACITY = 1 << 20
SIZE = 3 * PAGE_BYTES + 100


def opened(folder, capacity=CAPACITY):
    cache = DiskCache(folder)
    cache.resize(capacity)
    return cache


def content(number, size=SIZE):
    return random.Random(number).randbytes(size)


def fill(cache, numbers):
    for number in numbers:
        cache.write(key_for(number), content(number))


def read(cache, number, ranges=((0, SIZE),), size=SIZE):
    views = [(start, memoryview(bytearray(length))) for start, length in ranges]
    return [bytes(view) for _, view in views] if cache.read(key_for(number), size, views) else None


def used(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.entry"))


@contextlib.contextmanager
def program(folder, code):
    """Runs `code` in another process, with `cache` on the same folder."""
    start = (
        "import itertools, pathlib, random, sys\n"
        "from shardwire_server.storage.disk_cache import DiskCache, key_for\n"
        f"cache = DiskCache(pathlib.Path(sys.argv[1])); cache.resize({CAPACITY})\n"
    )
    command = [sys.executable, "-c", start + code, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@settings(max_examples=50)
@given(st.integers(1, 5 * PAGE_BYTES) | st.just(2 * PAGE_BYTES), st.data())
def test_any_ranges_of_an_entry_read_back(tmp_path_factory, size, data):
    cache, whole = opened(tmp_path_factory.mktemp("cache")), content(0, size)
    pairs = st.tuples(st.integers(0, size - 1), st.integers(1, size))
    ranges = [(at, min(n, size - at)) for at, n in data.draw(st.lists(pairs, max_size=8))]
    cache.write(key_for(0), whole)
    assert read(cache, 0, ranges, size) == [whole[at : at + n] for at, n in ranges]


@settings(max_examples=50)
@given(st.integers(0, SIZE + 39), st.booleans())
def test_a_damaged_entry_is_a_miss_and_is_deleted(tmp_path_factory, at, cut):
    folder = tmp_path_factory.mktemp("cache")
    cache = opened(folder)
    fill(cache, [0])
    [path] = folder.rglob("*.entry")
    stored = bytearray(path.read_bytes())
    stored[at] ^= 1
    path.chmod(0o600)
    path.write_bytes(stored[:at] if cut else stored)
    assert read(cache, 0) is None
    assert not path.exists()


def test_a_reader_of_a_damaged_entry_spares_its_replacement(tmp_path, monkeypatch):
    cache = opened(tmp_path)
    fill(cache, [0])

    def damaged_and_replaced_meanwhile(*arguments):
        fill(cache, [0])
        return False

    with monkeypatch.context() as patch:
        patch.setattr(OpenEntry, "_read", damaged_and_replaced_meanwhile)
        assert cache.locate(key_for(0)) is None
    assert read(cache, 0) == [content(0)]


def test_an_entry_under_another_name_is_a_miss(tmp_path):
    cache = opened(tmp_path)
    fill(cache, [0, 1])
    first, second = tmp_path.rglob("*.entry")
    for old, new in (first, tmp_path / "spare"), (second, first), (tmp_path / "spare", second):
        old.rename(new)
    assert (read(cache, 0), read(cache, 1)) == (None, None)


def test_it_stays_within_its_size_and_keeps_the_latest_entry(tmp_path):
    cache, rng = opened(tmp_path), random.Random(0)
    for number in range(150):
        size = rng.choice([1, 5000, 100_000])
        cache.write(key_for(number), content(number, size))
        assert read(cache, number, [(0, size)], size) == [content(number, size)]
        assert used(tmp_path) <= CAPACITY
    assert used(tmp_path) > CAPACITY / 2


def test_the_entries_in_use_outlast_any_number_of_newer_ones(tmp_path):
    cache = opened(tmp_path)
    fill(cache, range(4))
    for number in range(4, 100):
        fill(cache, [number])
        if number % 4 == 0:
            time.sleep(0.01)  # a tick of the file system's clock
        assert all(read(cache, early) for early in range(4))
    assert read(cache, 4) is None


def test_an_entry_larger_than_the_cache_evicts_nothing(tmp_path):
    cache = opened(tmp_path)
    fill(cache, [0])
    cache.write(key_for(1), bytes(CAPACITY))
    assert read(cache, 0) == [content(0)]


@pytest.mark.parametrize("usage", [None, b"", b"nonsense" * 66])
def test_reopening_with_a_smaller_size_shrinks_it_whatever_its_count_says(tmp_path, usage):
    fill(opened(tmp_path), range(30))
    if usage is not None:
        (tmp_path / "usage").write_bytes(usage)
    opened(tmp_path, CAPACITY // 4)
    assert 0 < used(tmp_path) <= CAPACITY // 4


def test_the_largest_size_holds_for_as_long_as_its_process_lives(tmp_path):
    with program(tmp_path, "print(flush=True); input()") as larger:
        assert larger.stdout.readline()
        fill(opened(tmp_path), range(10))
        smaller = opened(tmp_path, CAPACITY // 4)
        assert all(read(smaller, number) for number in range(10))
        fill(smaller, range(10, 60))
        assert CAPACITY / 2 < used(tmp_path) <= CAPACITY
    fill(smaller, [60])
    assert 0 < used(tmp_path) <= CAPACITY // 4


def test_a_stopped_servers_size_holds_until_a_server_asks_for_less(tmp_path):
    def used_after(code):
        with program(tmp_path, f"from {disk_cache.__name__} import act_as_server; {code}") as other:
            assert other.wait() == 0
        return used(tmp_path)

    writes = f"[cache.write(key, bytes({SIZE})) for key in range(15)]"
    assert used_after(f"act_as_server(); {writes}") > 15 * SIZE
    assert used_after(f"cache.resize({SIZE})") > 15 * SIZE
    assert 0 < used_after(f"act_as_server(); cache.resize({4 * SIZE})") <= 4 * SIZE


def test_an_open_leaves_the_cache_of_a_stopped_server_as_it_is(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.pkl").write_bytes(b"N." * 10_000)
    shardwire.serve({"a": tmp_path / "a.pkl"}, cache_dir=tmp_path, cache_size=CAPACITY).close()
    shardwire.open(tmp_path / "b.pkl", cache_dir=tmp_path, cache_size=1000).close()
    assert len(list(tmp_path.rglob("*.index"))) == 2


def test_the_default_size_does_not_shrink_a_larger_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(room, "DEFAULT_CACHE_BYTES", 2 * SIZE)
    fill(opened(tmp_path), range(15))
    full, cache = used(tmp_path), opened(tmp_path, 2 * SIZE)
    assert used(tmp_path) == full
    fill(cache, range(15, 40))
    assert full - 2 * SIZE < used(tmp_path) <= full


def test_a_larger_size_holds_again_after_the_folder_was_deleted(tmp_path):
    code = "print(flush=True); input(); cache.write(0, b'x'); print(flush=True); input()"
    with program(tmp_path / "cache", code) as larger:
        assert larger.stdout.readline()
        shutil.rmtree(tmp_path / "cache")
        larger.stdin.write(b"\n")
        larger.stdin.flush()
        assert larger.stdout.readline()
        fill(opened(tmp_path / "cache", CAPACITY // 4), range(10))
        assert used(tmp_path) > 10 * SIZE


def test_foreign_files_are_never_deleted(tmp_path):
    foreign = [tmp_path / "notes.txt"]
    for number in range(64):
        folder = tmp_path / f"{number:02}"
        (folder / f"{0:032}.entry").mkdir(parents=True)
        (folder / f"{1:032}.entry").symlink_to(foreign[0])
        foreign += [folder / name for name in ("a.txt", f"{0:032}.entry/b", f"{1:032}.entry")]
    for path in foreign:
        path.write_text("mine")
    cache = opened(tmp_path)
    fill(cache, range(100))
    cache.resize(1)
    assert all(path.read_text() == "mine" for path in foreign)
    assert not any(read(cache, number) for number in range(100))


def test_its_folder_may_be_deleted_at_any_time(tmp_path):
    cache = opened(tmp_path / "cache")
    fill(cache, [0])
    shutil.rmtree(tmp_path / "cache")
    fill(cache, [1])
    assert (read(cache, 0), read(cache, 1)) == (None, [content(1)])


def test_a_write_that_breaks_off_turns_caching_off_with_one_warning(tmp_path, caplog):
    cache = opened(tmp_path)
    fill(cache, [0])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, limits[1]))
    try:
        fill(cache, [1, 2])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caplog.text.count("caching is off") == 1
    assert (read(cache, 0), read(cache, 1)) == ([content(0)], None)
    assert not cache.writable
    assert not (tmp_path / "partial").exists()


def test_writers_that_are_killed_leave_it_bounded_and_undamaged(tmp_path, caplog):
    code = (
        "for n in itertools.count():\n"
        f"    cache.write(key_for(n % 200), random.Random(n % 200).randbytes({SIZE}))\n"
        "    if n == 100: print(flush=True)"
    )
    with program(tmp_path, code) as first, program(tmp_path, code) as second:
        assert first.stdout.readline() and second.stdout.readline()
    assert used(tmp_path) <= CAPACITY
    cache = opened(tmp_path)
    found = {number: data for number in range(200) if (data := read(cache, number))}
    assert found and all(data == [content(number)] for number, data in found.items())
    assert "damaged" not in caplog.text


def test_a_worker_sees_each_range_that_another_has_posted_until_that_one_dies(tmp_path):
    code = (
        "DiskCache.shared = True\n"
        "for start in 0, 100, 200: cache.notices.post(key_for(0), start, 100)\n"
        "cache.notices.withdraw(key_for(0), 200, 100); print(flush=True); input()"
    )
    with program(tmp_path, code) as poster:
        assert poster.stdout.readline()
        notices = Notices(f"{tmp_path}/notices")
        found = [notices.around(key_for(0), at) for at in (0, 99, 100, 199, 200)]
        assert found == [(0, 100), (0, 100), (100, 100), (100, 100), None]
        assert notices.around(key_for(1), 0) is None
    assert eventually(lambda: notices.around(key_for(0), 0) is None)


def test_a_claim_holds_off_other_processes_until_its_owner_dies(tmp_path):
    cache = opened(tmp_path)
    with program(tmp_path, "print(cache.claim(key_for(0)), flush=True); input()") as owner:
        assert owner.stdout.readline() == b"True\n"
        assert not cache.claim(key_for(0))
        assert cache.claim(key_for(1))
    assert eventually(lambda: cache.claim(key_for(0)))
