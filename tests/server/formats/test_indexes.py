"""The index cache: one scan for each file, whatever happens to files, folders and processes."""

import contextlib
import errno
import fcntl
import json
import os
import pty
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import xxhash

import shardwire
from shardwire import CorruptDataError, DatasetChangedError, UnavailableError
from shardwire_server.formats import indexes
from shardwire_server.formats.format import Host
from shardwire_server.storage import cache_folder
from shardwire_server.storage.disk_cache import disk_cache
from shardwire_server.storage.local.files import LocalFiles
from support.modes import mode_of, public_folder

# Says when its scan starts, and keeps scanning until standard input ends.
BUILDER = """
import select, sys, numpy as np
from shardwire_server.formats.indexes import load_indexes
from shardwire_server.formats.format import Host
from shardwire_server.storage.local.files import LocalFiles

def scan(file, emit, advance):
    emit(np.arange(10_000))
    print("scanning", flush=True)
    while not select.select([0], [], [], 0.01)[0]:
        advance(0)
    return {"by": "builder"}

load_indexes(LocalFiles([sys.argv[1]]), [""], scan, Host(cache_dir=sys.argv[2]))
"""


class Cache:
    """Indexes one file, as the numbers of its bytes, and counts the scans."""

    def __init__(self, root):
        self.data, self.folder, self.scans = root / "data", root / "cache", 0
        self.data.write_bytes(b"abc")

    def scan(self, file, emit, advance):
        self.scans += 1
        emit(np.array(list(self.data.read_bytes()), np.int64))
        return {"by": "test"}

    def load(self, recipe="", scan=None, **host):
        host = Host(cache_dir=str(self.folder), **host)
        data = LocalFiles([str(self.data)])
        return indexes.load_indexes(data, [recipe], scan or self.scan, host)

    def contents(self, **arguments):
        loaded = self.load(**arguments)
        [numbers] = loaded.files.read(0, [(0, 8 * int(loaded.counts[0]))])
        return bytes(np.frombuffer(numbers, "<i8").tolist())

    def files(self, suffix):
        return list(self.folder.glob(f"indexes/*.{suffix}"))

    @contextlib.contextmanager
    def builder(self):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-c", BUILDER, self.data, self.folder]
        with subprocess.Popen(command, **pipes) as process:
            try:
                assert process.stdout.readline() == b"scanning\n"
                yield process
            finally:
                process.kill()


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path)


def refusing(number):
    def refuse(*arguments, **keywords):
        raise OSError(number, os.strerror(number))

    return refuse


def test_a_file_is_scanned_once_for_each_recipe(cache):
    for recipe in ("a", "b", "a", "b"):
        assert cache.contents(recipe=recipe) == b"abc"
    assert cache.scans == 2


def test_a_changed_file_is_scanned_again_even_with_its_old_size_and_time(cache):
    cache.load()
    before = cache.data.stat()
    cache.data.write_bytes(b"xyz")
    os.utime(cache.data, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cache.contents() == b"xyz"
    os.utime(cache.data, ns=(0, 0))
    cache.load()
    assert (cache.scans, len(cache.files("index"))) == (3, 1)


def test_an_index_of_another_version_is_built_again(cache, monkeypatch):
    cache.load()
    monkeypatch.setattr(indexes, "VERSION", indexes.VERSION + 1)
    assert (cache.contents(), cache.scans) == (b"abc", 2)


def test_a_damaged_index_is_built_again(cache):
    cache.load()
    [index] = cache.files("index")
    whole = index.read_bytes()
    places = [*range(0, len(whole), 7), *range(len(whole) - 16, len(whole))]
    damaged = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    damaged += [whole[:at] for at in places] + [bytes(len(whole)), whole + b"x"]
    for each in damaged:
        index.write_bytes(each)
        assert cache.contents() == b"abc"
    assert cache.scans == 1 + len(damaged)


def test_any_bit_that_flips_in_an_open_index_is_named_and_mended_by_opening_again(cache):
    loaded = cache.load()
    [index] = cache.files("index")
    whole = index.read_bytes()
    number = int.from_bytes(whole[:24], "little")
    damaged = [(number ^ 1 << bit).to_bytes(24, "little") for bit in range(24 * 8)]
    with index.open("r+b", buffering=0) as file:
        for each in (*damaged, bytes(24), whole[8:24] + whole[:8]):
            os.pwrite(file.fileno(), each, 0)
            with pytest.raises(DatasetChangedError, match=f"{index.name} was damaged"):
                loaded.files.read(0, [(0, 8), (8, 16)])
    assert cache.contents() == b"abc"


def large(file, emit, advance):
    emit(np.arange(10_000))
    return {}


def test_unused_indexes_are_evicted_and_those_in_use_are_not(cache):
    used = cache.load("used", large, cache_size=300_000)
    for recipe in "abcdefgh":
        cache.load(recipe, large, cache_size=300_000)
        assert sum(index.stat().st_size for index in cache.files("index")) <= 300_000
    assert len(cache.files("index")) == len(cache.files("lock")) == 3
    other = cache.load("larger than the cache", large, cache_size=1)
    assert sorted(map(str, cache.files("index"))) == sorted([*used.files.paths, *other.files.paths])
    assert used.files.read(0, [(8 * 9_999, 8)]) == [(9_999).to_bytes(8, "little")]


def test_indexes_take_room_from_cached_data(cache):
    used, data = cache.load("", large, cache_size=200_000), disk_cache(str(cache.folder), 200_000)
    for key in range(50):
        data.write(key, bytes(10_000))
    sizes = [path.stat().st_size for path in cache.folder.rglob("*") if path.is_file()]
    assert 150_000 < sum(sizes) <= 200_000
    assert os.path.exists(used.files.paths[0])


def test_no_index_is_evicted_while_another_process_is_opening_a_dataset(cache):
    with cache.builder() as builder:
        disk_cache(str(cache.folder), 1).count_indexes()
        builder.stdin.close()
        assert (builder.wait(), builder.stdout.read()) == (0, b"")


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_an_index_is_as_private_as_its_file(mode):
    with public_folder() as folder:
        cache = Cache(folder)
        cache.data.chmod(mode)
        cache.load()
        assert mode_of(*cache.files("index")) == mode
        assert [mode_of(cache.folder / name) for name in ("indexes", "data-2")] == [0o711, 0o700]


def rewrite_trailer(index, change):
    """Keeps the stamp and the checksum right."""
    whole = index.read_bytes()
    start = len(whole) - 16 - int.from_bytes(whole[-16:-8], "little")
    text = change(json.loads(whole[start:-16])).encode()
    body = whole[:start] + text + len(text).to_bytes(8, "little")
    index.write_bytes(body + xxhash.xxh3_64_intdigest(body).to_bytes(8, "little"))


@pytest.mark.parametrize(
    "change",
    [
        lambda trailer: json.dumps({"stamp": trailer["stamp"]}),
        lambda trailer: json.dumps(trailer | {"count": 1 << 70}),
        lambda trailer: json.dumps(trailer | {"count": 2}),
        lambda trailer: json.dumps(trailer | {"notes": None}),
        lambda trailer: "[" * 100_000,
    ],
)
def test_an_index_whose_trailer_is_wrong_is_built_again_despite_its_checksum(cache, change):
    cache.load()
    rewrite_trailer(*cache.files("index"), change)
    assert (cache.contents(), cache.scans) == (b"abc", 2)


@pytest.mark.parametrize("notes", [{}, {"end": 1 << 70, "stuck": None}, {"end": 0, "stuck": "x"}])
def test_an_index_of_pickles_whose_notes_are_wrong_is_named(cache, notes):
    cache.data.write_bytes(b"N.")
    shardwire.open(cache.data, format="pickle", cache_dir=cache.folder)
    [index] = cache.files("index")
    rewrite_trailer(index, lambda trailer: json.dumps(trailer | {"notes": notes}))
    with pytest.raises(CorruptDataError, match=f"delete .*{index.name}"):
        shardwire.open(cache.data, format="pickle", cache_dir=cache.folder)


def test_an_index_replaced_just_before_it_is_opened_is_not_used(cache, monkeypatch):
    cache.load("other", scan=lambda *_: {})
    [other] = cache.files("index")
    opened = indexes._opened

    def replaced_first(every):
        if other.exists():
            other.replace(every[0].path)
        return opened(every)

    monkeypatch.setattr(indexes, "_opened", replaced_first)
    assert (cache.contents(), cache.scans) == (b"abc", 2)


def test_a_file_that_changes_during_its_scan_leaves_no_index(cache):
    with pytest.raises(DatasetChangedError):
        cache.load(scan=lambda *_: {"written": cache.data.write_bytes(b"longer")})
    assert cache.files("index") == cache.files("partial") == []


def test_a_racing_process_waits_and_uses_the_others_index(cache):
    with cache.builder() as builder:
        waits = []

        @contextlib.contextmanager
        def progress(label, total):  # which a waiting builder keeps calling
            yield lambda amount: waits.append(amount) or len(waits) != 3 or builder.stdin.close()

        loaded = cache.load(progress=progress)
        assert builder.wait() == 0
    assert (loaded.notes, loaded.counts.tolist(), cache.scans) == ([{"by": "builder"}], [10_000], 0)


def test_files_that_another_process_scans_are_left_for_last(cache, monkeypatch):
    def scan(file, emit, advance):
        builder.stdin.close()  # which ends its scan
        return {"by": "test"}

    monkeypatch.setattr(indexes, "_MOST_THREADS", 1)
    (other := cache.data.with_name("other")).write_bytes(b"d")
    with cache.builder() as builder:
        data, host = LocalFiles([str(cache.data), str(other)]), Host(cache_dir=str(cache.folder))
        loaded = indexes.load_indexes(data, ["", ""], scan, host)
    assert loaded.notes == [{"by": "builder"}, {"by": "test"}]


def test_a_killed_builder_leaves_nothing_in_the_way(cache):
    with cache.builder():
        assert cache.files("partial") and not cache.files("index")
    assert cache.contents() == b"abc"
    assert not cache.files("partial")


def test_ctrl_c_ends_a_scan_and_leaves_no_file(cache):
    with cache.builder() as builder:
        builder.send_signal(signal.SIGINT)
        assert builder.wait(60) == -signal.SIGINT
    assert cache.files("index") == cache.files("partial") == []


def test_without_locks_racing_builders_each_get_a_whole_index(cache, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOLCK))
    both, results = threading.Barrier(2, timeout=60), []

    def scan(*arguments):
        both.wait()
        return cache.scan(*arguments)

    def load():
        results.append(cache.load(scan=scan).counts.tolist())

    other = threading.Thread(target=load)
    other.start()
    load()
    other.join()
    assert (results, cache.contents(), cache.files("partial")) == ([[3], [3]], b"abc", [])


def test_files_are_scanned_side_by_side_and_a_failure_stops_the_others(tmp_path):
    paths = [tmp_path / name for name in "ab"]
    for path in paths:
        path.touch()
    both = threading.Barrier(2, timeout=60)

    def scan(file, emit, advance):
        both.wait()
        while file:
            advance(0)
        raise OSError("the scan's own")

    host = Host(cache_dir=str(tmp_path))
    with pytest.raises(OSError, match="the scan's own"):
        indexes.load_indexes(LocalFiles(list(map(str, paths))), ["a", "b"], scan, host)


def test_a_full_disk_is_named(cache, monkeypatch):
    monkeypatch.setattr(type(cache.data), "replace", refusing(errno.ENOSPC))
    with pytest.raises(UnavailableError, match=r"No space left.*SHARDWIRE_CACHE_DIR"):
        cache.load()
    assert not cache.files("partial")


def test_a_read_only_cache_is_used_and_what_it_lacks_is_kept_elsewhere(cache, monkeypatch, caplog):
    cache.load()
    # Permissions would not stop root.
    monkeypatch.setattr(cache_folder.tempfile, "TemporaryFile", refusing(errno.EROFS))
    assert (cache.contents(), cache.scans, caplog.text) == (b"abc", 1, "")
    assert cache.contents(recipe="new") == cache.contents(recipe="new") == b"abc"
    assert (cache.scans, len(cache.files("index"))) == (2, 1)
    assert caplog.text.count("Read-only file system") == 1


def test_a_temporary_cache_outlives_forks_but_not_its_process(tmp_path):
    (tmp_path / "a.pkl").write_bytes(b"K\x07.")
    (tmp_path / "temporary").mkdir()
    program = (
        "import os, sys, shardwire\n"
        "source = shardwire.open('a.pkl', cache_dir='a.pkl/cannot')\n"
        "os.wait() if os.fork() else sys.exit()\n"
        "print(source[0], len(os.listdir('temporary')))"
    )
    environment = os.environ | {"TMPDIR": str(tmp_path / "temporary")}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)
    assert (output, list((tmp_path / "temporary").iterdir())) == (b"7 1\n", [])


def test_the_cache_is_where_it_is_asked_to_be(tmp_path, monkeypatch):
    (tmp_path / "a.pkl").write_bytes(b"N.")
    monkeypatch.setenv("SHARDWIRE_CACHE_DIR", str(tmp_path / "variable"))
    shardwire.open(tmp_path / "a.pkl", cache_dir=tmp_path / "open")
    shardwire.serve({"a": tmp_path / "a.pkl"}, cache_dir=tmp_path / "serve").close()
    shardwire.open(tmp_path / "a.pkl")
    monkeypatch.delenv("SHARDWIRE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    shardwire.open(tmp_path / "a.pkl")
    found = {str(index.parents[1].relative_to(tmp_path)) for index in tmp_path.rglob("*.index")}
    assert found == {"open", "serve", "variable", "xdg/shardwire"}


def terminal_of(program, folder):
    """Runs a program, and yields what its standard error shows as it comes."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    command = [sys.executable, "-c", f"import shardwire; {program}"]
    with subprocess.Popen(command, cwd=folder, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):  # at its end
            while chunk := terminal.read(4096):
                yield chunk
    assert process.returncode == 0


@pytest.mark.parametrize("call", ["open('a.pkl', ", "serve({'a': 'a.pkl'}, "])
def test_a_long_scan_shows_a_bar_on_a_terminal_and_a_cached_one_nothing(call, cache):
    root, program = cache.folder.parent, f"shardwire.{call}cache_dir='cache')"
    (root / "a.pkl").write_bytes(b"N.")
    shardwire.open(root / "a.pkl", cache_dir=cache.folder)
    cache.files("index")[0].unlink()
    shown = b""
    with cache.files("lock")[0].open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # so the scan lasts until the bar is seen
        for chunk in terminal_of(program, root):
            shown += chunk
            if b"Indexing" in shown:
                fcntl.flock(lock, fcntl.LOCK_UN)
    assert b"Indexing" in shown
    assert list(terminal_of(program, root)) == []
