"""Finding where pickles end, against pickle itself."""

import io
import pickle
import pickletools
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwire
from shardwire_core import child_calls
from shardwire_core.pickle_opcodes import BETWEEN, LONGEST_HEAD_BYTES, outline, walk
from shardwire_server.formats import pickles
from shardwire_server.storage.local.files import LocalFiles

LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | st.complex_numbers()
    | st.binary().map(bytearray)
    | st.integers(250, 700).flatmap(lambda n: st.sampled_from([b".\n" * n, "." * n, 256**n]))
    | st.frozensets(st.integers())
    | st.dates()
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


def walk_in_chunks(data, size):
    """The ends, and the first dangling reference."""
    ends, at, lines, remembered, dangling = [], 0, 0, BETWEEN, None
    while at < len(data):
        walked = walk(data[at : at + size], lines, remembered)
        if dangling is None and walked.dangling is not None:
            dangling = at + walked.dangling
        assert not walked.stuck
        ends += [at + end for end in walked.ends]
        if not walked.next:
            break
        at, lines, remembered = at + walked.next, walked.lines, walked.remembered
    return ends, dangling


@settings(max_examples=150)
@given(
    st.lists(st.tuples(VALUES, st.integers(0, 5)), max_size=4),
    st.integers(LONGEST_HEAD_BYTES, 40) | st.integers(40, 5000),
    st.floats(0, 1),
)
def test_the_walk_finds_pickles_ends_in_any_chunks(values, size, share):
    records = [pickle.dumps(value, protocol) for value, protocol in values]
    data, ends = b"".join(records), np.cumsum([len(record) for record in records]).tolist()
    assert walk_in_chunks(data, size) == (ends, None)
    cut = int(share * len(data))
    assert walk_in_chunks(data[:cut], size) == ([end for end in ends if end <= cut], None)
    for record in records:
        builds = [at for opcode, _, at in pickletools.genops(record) if opcode.name == "BUILD"]
        assert outline(record).builds == builds


@settings(max_examples=150)
@given(
    st.lists(VALUES | st.just(b"\x94h\xff" * 9), min_size=1, max_size=4),
    st.lists(st.tuples(st.lists(st.integers(0, 3)), st.booleans(), st.booleans()), max_size=4),
    st.integers(LONGEST_HEAD_BYTES, 40) | st.integers(40, 5000),
)
def test_the_walk_finds_the_first_reference_that_leaves_its_pickle(values, records, size):
    pickler, right = pickle.Pickler(file := io.BytesIO(), 4), None
    for choices, cleared, long in records:
        start = file.tell()
        if cleared:
            pickler.clear_memo()
        pickler.dump([[[] for _ in range(600 * long)], *(values[n % len(values)] for n in choices)])
        count = 0
        for opcode, number, at in pickletools.genops(file.getvalue()[start:]):
            count += opcode.name == "MEMOIZE"
            if right is None and opcode.name.endswith("GET") and number >= count:
                right = start + at
    assert walk_in_chunks(file.getvalue(), size)[1] == right


def test_the_walk_knows_exactly_pickles_opcodes():
    widths = {-2: 1, -3: 4, -4: 4, -5: 8}  # pickletools' codes for a stated size
    known = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
    for code in set(range(256)) - {ord(".")}:
        if code not in known:
            assert walk(bytes([code]), 0).stuck
            continue
        kind = known[code].arg.n if known[code].arg else 0
        if kind in widths:
            argument = (3).to_bytes(widths[kind], "little") + b"..."
        else:
            argument = b"." * kind if kind >= 0 else b".\n" * (2 if code in b"ci" else 1)
        data = bytes([code]) + argument + b"."
        assert walk(data, 0).ends == [len(data)], known[code].name


def test_large_payloads_are_skipped_unread(tmp_path, monkeypatch):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([bytes(2 << 20), 1]) * 8)
    sizes, read = [], LocalFiles.read

    def counted(self, file, ranges):
        sizes.extend(size for _, size in ranges)
        return read(self, file, ranges)

    monkeypatch.setattr(LocalFiles, "read", counted)
    ends = []
    pickles._scan(LocalFiles([str(tmp_path / "a.pkl")]), 0, ends.extend, lambda _: None, False)
    assert len(ends) == 8
    assert sum(sizes) < 300_000


def test_a_long_line_is_walked_in_bounded_memory(tmp_path):
    (tmp_path / "a.pkl").write_bytes(b"V" + b"." * (24 << 20) + b"\n.N.")
    open_ = shardwire.open
    tracemalloc.start()
    try:
        assert open_(tmp_path / "a.pkl")[1] is None
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


RECORD = pickle.dumps(("x" * 200, 7), 2)
COUNT = (5 << 20) // len(RECORD)


@pytest.fixture
def large(tmp_path):
    for name in ("a.pkl", "b.pkl"):
        (tmp_path / name).write_bytes(RECORD * COUNT)
    (tmp_path / "c.pkl").write_bytes(RECORD * 2000)
    return tmp_path


@pytest.mark.parametrize("killed", [False, True])
def test_only_large_files_get_a_process_each_and_survive_its_death(large, monkeypatch, killed):
    children, answers = [], []
    start, receive = child_calls._start, child_calls._receive

    def started(arguments):
        children.append(child := start(arguments))
        if killed:
            child.kill()
        return child

    monkeypatch.setattr(child_calls, "_start", started)
    monkeypatch.setattr(
        child_calls, "_receive", lambda pipe: answers.append(found := receive(pipe)) or found
    )
    source = shardwire.open(large)
    assert source.shard_map.lengths.tolist() == [COUNT, COUNT, 2000]
    assert source.get_batch(range(0, len(source), 1000)) == [("x" * 200, 7)] * (
        (len(source) + 999) // 1000
    )
    assert [child.returncode is not None for child in children] == [True, True]
    assert sum(len(answer[0]) for answer in answers) > 1.9 * COUNT if not killed else not answers


def test_a_script_without_a_main_guard_runs_once(large):
    script = large / "train.py"
    script.write_text("print('start')\nimport shardwire\nprint(len(shardwire.open('*.pkl')))")
    done = subprocess.run([sys.executable, script], cwd=large, capture_output=True)
    assert (done.stdout.decode(), done.stderr) == (f"start\n{2 * COUNT + 2000}\n", b"")
