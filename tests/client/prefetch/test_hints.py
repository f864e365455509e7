import itertools
import threading
import warnings
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import shardwire
from shardwire import Blocks, Plan
from shardwire.transport.grpc.link import GrpcLink
from shardwire_core.errors import CorruptDataError
from shardwire_server.catalog.dataset import Dataset
from shardwire_server.formats.ranges import RangeReader
from shardwire_server.formats.tokens.runs import RunReader
from support import cluster
from support.parquet_files import ids, write
from support.shards import index_of, write_bag
from support.waiting import eventually, settled

SMALL = Blocks(window="2MiB")  # 8 blocks
LENGTHS = [700, 0, 1, 806]  # in blocks of 15 records
STARTS = np.cumsum([0, *LENGTHS])


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hints")
    records = [index.to_bytes(8, "little") * 2048 for index in range(sum(LENGTHS))]
    ends = itertools.pairwise(STARTS)
    return [write_bag(folder / f"{at}.bag", records[a:b]) for at, (a, b) in enumerate(ends)]


@pytest.fixture
def heard(monkeypatch):
    """The (shard, start, stop, unit) of each run that readers of local files are told of."""
    runs, open_dataset = [], Dataset.__init__

    def as_if_remote(self, *arguments):
        open_dataset(self, *arguments)
        self.description = replace(self.description, takes_hints=True)

    def hint(self, shards, starts, stops, unit=None):
        runs.extend((*run, unit) for run in np.stack([shards, starts, stops], axis=1).tolist())

    monkeypatch.setattr(Dataset, "__init__", as_if_remote)
    monkeypatch.setattr(RangeReader, "hint", hint)
    monkeypatch.setattr(RunReader, "hint", hint)
    return runs


def hinted(runs):
    return [STARTS[shard] + at for shard, start, stop, _ in list(runs) for at in range(start, stop)]


def hinters():
    return [thread for thread in threading.enumerate() if thread.name == "shardwire-hints"]


VIEWS = {
    "whole": lambda source: source,
    "slice": lambda source: source[37:-100].map(bytes),
    "permuted": lambda source: source.select(np.random.default_rng(0).permutation(1500)[:1200]),
    "joined": lambda source: shardwire.concat([source[900:], source[:900]]),
    "mix": lambda source: shardwire.mix([source[:1200], source[1200:]], [4, 1], shuffle=SMALL),
}


@pytest.mark.parametrize("view", VIEWS)
def test_each_block_is_hinted_about_once_and_before_it_is_read(paths, heard, view):
    source = VIEWS[view](shardwire.open(paths))
    plan = Plan(source, batch_size=8, shuffle=SMALL)
    with source.stream(plan, max_bytes=1) as batches:  # which fetches nothing ahead
        for number, _ in enumerate(batches):
            if number + 1 < len(plan) and number % 8 == 0:
                soon = set(map(index_of, source.get_batch(plan[number + 1])))
                eventually(lambda soon=soon: soon <= set(hinted(heard)))
            if number == 0:  # the open blocks and a few more, not the whole epoch
                assert len(hinted(heard)) < 25 * 15
    assert len(hinted(heard)) <= 1.3 * sum(LENGTHS)  # a window is open at both ends
    eventually(lambda: not hinters())


@pytest.mark.parametrize("cache_size", ["1GiB", "32MiB"])
def test_a_few_windows_are_hinted_at_once_if_the_cache_has_room(paths, heard, cache_size):
    source = shardwire.open(paths, cache_size=cache_size)
    plan = Plan(source, batch_size=8, shuffle=Blocks("4MiB"))
    with source.stream(plan, max_bytes=1) as batches:
        next(batches)
        eventually(lambda: heard)
        if cache_size == "1GiB":
            eventually(lambda: sorted(hinted(heard)) == list(range(len(source))))
        else:
            assert settled(lambda: len(hinted(heard))) < len(source) / 2


def test_a_resumed_worker_of_one_rank_hints_just_its_own_blocks(paths, heard):
    source = shardwire.open(paths)
    plan = Plan(source, batch_size=2, shuffle=SMALL, rank=1, world_size=2)
    own = plan.resume(plan.state(100))[1:81:2]
    blocks = set(np.concatenate(list(own)) // 15)
    with source.stream(own):
        eventually(lambda: {index // 15 for index in hinted(heard)} == blocks)
    assert len(blocks) <= 2 * 4  # two strands of the eight


def test_the_stored_order_is_hinted_and_a_scattered_one_is_not(paths, heard):
    source = shardwire.open(paths)
    scattered = source.select(np.random.default_rng(0).permutation(len(source)))
    for other, shuffle in (source, True), (scattered, False), (source[::20], "blocks"):
        with other.stream(Plan(other, shuffle=shuffle)[:1]) as batches:
            next(batches)
    assert not heard
    records = iter(source)
    next(records)
    eventually(lambda: hinted(heard) == list(range(len(source))))


def test_interleaved_shards_get_their_parts_of_a_block(tmp_path, heard):
    files = [write_bag(tmp_path / f"{at}.bag", [bytes(99)] * n) for at, n in enumerate([3, 3, 2])]
    records = iter(shardwire.open(files, layout="interleaved"))
    next(records)
    eventually(lambda: heard == [(0, 0, 3, None), (1, 0, 3, None), (2, 0, 2, None)])


def test_windows_hint_their_tokens(tmp_path, heard):
    files = [tmp_path / f"{at}.npy" for at in range(3)]
    for file in files:
        np.arange(100_000, dtype="<u4").tofile(file)
    windows = shardwire.open(files, dtype="uint32", check_tokens=False).split_by_source(2)
    records = iter(shardwire.concat([part.windows(1000) for part in windows]))
    next(records)
    runs = [
        (0, 0, 65),
        (0, 65, 100),
        (1, 0, 30),
        (1, 30, 95),
        (1, 95, 100),
        (2, 0, 65),
        (2, 65, 100),
    ]
    eventually(lambda: heard == [(at, a * 1000, b * 1000, "tokens") for at, a, b in runs])


@pytest.mark.parametrize("fault", ["hangs", "damage", "bug"])
def test_a_hint_that_hangs_or_fails_stops_no_read(paths, heard, monkeypatch, fault):
    freed = threading.Event()

    def hint(*_):
        if fault != "hangs":
            raise CorruptDataError("damaged") if fault == "damage" else ZeroDivisionError
        freed.wait()

    monkeypatch.setattr(RangeReader, "hint", hint)
    source = shardwire.open(paths)
    plan = Plan(source, batch_size=8, shuffle=SMALL)
    read = [list(map(index_of, batch)) for batch in source.stream(plan)]
    freed.set()
    assert read == [batch.tolist() for batch in plan]


def test_a_plans_error_reaches_the_consumer_though_the_hinter_met_it_first(paths, heard):
    mixed = shardwire.mix([shardwire.open(paths)], length=2**62, shuffle=SMALL)
    with pytest.raises(IndexError, match="A mix ends"):
        next(mixed.stream(Plan(mixed, batch_size=4, epochs=9).at_epoch(5)))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Four files of 15 MB in all, with row groups of unequal sizes."""
    folder = tmp_path_factory.mktemp("table")
    for file in range(4):
        rows = pa.table({"id": range(230 * file, 230 * (file + 1)), "data": [bytes(16_384)] * 230})
        write(folder / f"{file}.parquet", rows, row_group_size=20 + file, use_dictionary=False)
    return folder


def test_each_holder_hears_of_its_own_blocks_and_the_order_is_that_of_local_files(
    table, monkeypatch
):
    told, send = {}, GrpcLink.hint

    def hint(self, request, timeout):
        if arrived := send(self, request, timeout):
            runs = zip(request.shards.tolist(), request.indices.tolist(), strict=True)
            told.setdefault(self._target.address, set()).update(runs)
        return arrived

    monkeypatch.setattr(GrpcLink, "hint", hint)
    with cluster.running(*cluster.parts(table, servers=3, replicas=2)) as nodes:
        source = shardwire.connect(cluster.endpoints(nodes))
        plan = Plan(source, batch_size=4, shuffle=SMALL)
        local = Plan(shardwire.open(table), batch_size=4, shuffle=SMALL)
        assert plan.state(7) == local.state(7)
        with source.stream(plan[:25], max_bytes=1) as batches:
            assert ids(next(batches)) == local[0].tolist()
            settled(lambda: sum(map(len, told.values())))
            for shard, index in zip(*source.shard_map.locate(plan[3]), strict=True):
                block = shard, index - index % (20 + shard)
                assert sum(block in blocks for blocks in told.values()) == 2
            nodes[0].kill()
            assert list(map(ids, batches)) == [batch.tolist() for batch in local[1:25]]
        source.close()


def test_a_global_shuffle_of_a_table_beyond_the_caches_warns_once(table):
    source = shardwire.open(table, cache_size="4MiB", memory_cache_size="4MiB")
    with warnings.catch_warnings(action="error"):
        Plan(shardwire.open(table))
        Plan(source, shuffle=False)
        Plan(source, batch_size=4, shuffle=SMALL)
        Plan(shardwire.mix([source], shuffle=SMALL), batch_size=4)
    with pytest.warns(UserWarning, match="Pass shuffle='blocks' to the plan") as caught:
        plans = [Plan(source, seed=seed) for seed in range(2)]
    assert len(caught) == 1
    assert plans[0][0].tolist() == Plan(len(source))[0].tolist()
    with pytest.warns(UserWarning, match=r"Pass shuffle='blocks' to shardwire\.mix"):
        Plan(shardwire.mix([source]))
    with pytest.warns(UserWarning, match="holds 8,388,608, so they will be loaded again"):
        Plan(source, shuffle="blocks")
