import itertools
import json
import pickle
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwire
from benchmarks.mixing import clustering
from shardwire import Blocks, ConfigError, Plan
from shardwire.order.division import Division
from shardwire.order.order import Layout
from shardwire.order.strands import Strands
from support.shards import write_shards

SMALL = Blocks(window="1MiB")
STRETCHES = st.lists(st.tuples(st.integers(1, 9), st.integers(1, 20)), min_size=1, max_size=6)


@dataclass
class Described:
    """Stands for a dataset of plain ranges that is too large to write."""

    length: int
    record_bytes: int = 4096
    _advice: set = field(default_factory=set)

    def _layout(self, blocks):
        division = Division.plain(self.length, self.length * self.record_bytes)
        return Layout(self.length, division=division if blocks else None)


def division_of(stretches):
    counts, records = np.array(stretches).T
    return Division(counts, records, records)


def order_of(plan):
    return np.concatenate(list(plan)).tolist()


def most_open(blocks):
    """The most blocks between their first and last read at once, and the number that are read
    at both ends of the epoch, which are left out."""
    places = {}
    for position, block in enumerate(blocks):
        places.setdefault(block, []).append(position)
    spans = [(at[0], at[-1]) for at in places.values() if at[-1] - at[0] < len(blocks) / 2]
    changes = sorted([(first, 1) for first, _ in spans] + [(last + 0.5, -1) for _, last in spans])
    return max(itertools.accumulate(change for _, change in changes)), len(places) - len(spans)


@pytest.fixture(scope="module")
def place_at():
    """The definition of the order that the manual gives."""
    manual = (Path(__file__).parents[3] / "docs" / "specification.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"```python\n(from hashlib.*?)```", manual, re.DOTALL)[1], names)
    return names["place_at"]


@pytest.fixture(scope="module")
def bag(tmp_path_factory):
    """100 blocks of 15 records, and one of 7. A record starts with its index."""
    records = [index.to_bytes(8, "little") * 2048 for index in range(1507)]
    return shardwire.open(write_shards(tmp_path_factory.mktemp("bag") / "a@3.bag", records))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """70 row groups of unequal sizes, whose rows name their group."""
    folder, groups = tmp_path_factory.mktemp("table"), itertools.count()
    schema = pa.schema([("group", pa.int64()), ("row", pa.int64()), ("data", pa.binary())])
    for file, count in enumerate([30, 1, 39]):
        with pq.ParquetWriter(folder / f"{file}.parquet", schema, use_dictionary=False) as writer:
            for group in itertools.islice(groups, count):
                rows = 17 + group * 7 % 23
                columns = [[group] * rows, list(range(rows)), [bytes(16_384)] * rows]
                writer.write_table(pa.table(columns, schema))
    return folder


@settings(max_examples=60)
@given(stretches=STRETCHES, share=st.floats(0, 1), seed=st.integers(-9, 2**70))
def test_it_is_the_permutation_that_the_manual_defines(place_at, stretches, share, seed):
    division = division_of(stretches)
    length, count = division.length, max(1, round(division.length * share**3))
    epochs = np.array([[0], [2**64 - 1]], np.uint64)
    taken = Strands(division, count, seed, "s").take(np.tile(np.arange(length), (2, 1)), epochs)
    for row, epoch in zip(taken.tolist(), [0, 2**64 - 1], strict=True):
        assert sorted(row) == list(range(length))
        assert row[-40:] == [
            place_at(at, stretches, count, seed, epoch, "s") for at in range(length)[-40:]
        ]


@pytest.mark.parametrize("count", [4096, 2**31, 2**63 - 1])
def test_the_longest_source_overflows_nothing(place_at, count):
    stretches, positions = [(2**57 - 1, 64), (1, 63)], [0, 1, 2**62, 2**63 - 3, 2**63 - 2]
    taken = Strands(division_of(stretches), count, 1).take(np.array(positions), np.array([5]))
    assert taken.tolist() == [place_at(at, stretches, count, 1, 5) for at in positions]


def test_its_values_never_change():
    plan = Plan(Described(4_000_003), batch_size=4, seed=7, shuffle="blocks", epochs=2)
    assert [plan[0].tolist(), plan[-2].tolist()] == [
        [1181963, 2972376, 1994138, 2679750],
        [3024834, 2419324, 3367617, 2316866],
    ]
    assert plan.state(3) == {
        **Plan(4_000_003, batch_size=4, seed=7).state(3),
        "order": "blocks-1",
        "window": 1 << 30,
        "strands": 4096,
        "blocks": "62500x64,1x3",
    }


def test_it_mixes_almost_as_a_global_shuffle_does():
    plan = Plan(Described(4_000_003), batch_size=1024, shuffle="blocks")
    batches = list(plan[:640]) + list(plan[-160:])
    assert 0.9 < clustering(batches, plan.length) <= 1.1
    assert 3 < clustering(batches, plan.length, span=16) <= 5
    assert clustering(batches, plan.length, span=16, run=8) < 1.6


@pytest.mark.parametrize("length", [2, 3, 5, 12, 16])
def test_any_two_records_of_a_small_source_come_first_equally_often(length):
    pairs = length * (length - 1)
    strands = Strands.within(1 << 30, Division.plain(length, length), seed=0)
    taken = strands.take(np.tile([0, 1], (8 * pairs, 1)), np.arange(8 * pairs)[:, None])
    counts = np.bincount(taken @ [length, 1], minlength=length**2)[
        ~np.eye(length, dtype=bool).ravel()
    ]
    assert ((counts - 8) ** 2 / 8).sum() < pairs + 4.5 * (2 * pairs) ** 0.5 + 10


def test_each_strand_stays_with_one_rank():
    source = Described(64 * 40_000, 4104)
    plan = Plan(source, batch_size=256, shuffle="blocks", rank=1, world_size=4)
    assert len(np.unique(np.concatenate(list(plan[:8])) // 63)) < 1024 * 1.05


@given(stretches=STRETCHES, part=st.slices(200), picks=st.lists(st.integers(0, 999), max_size=30))
def test_a_selection_keeps_the_borders_of_its_parent(stretches, part, picks):
    whole = division_of(stretches)
    blocks = whole.around(np.arange(whole.length))[0]
    picks = np.array(picks, np.int64) % whole.length
    both = Division.joined([whole, whole.selected(picks)])
    sliced = range(both.length)[part]
    for division, labels in [
        (whole.sliced(range(whole.length)[part]), blocks[part]),
        (both, np.append(blocks, -1 - blocks[picks])),
        (both.sliced(sliced), np.append(blocks, -1 - blocks[picks])[part]),
    ]:
        places = np.arange(division.length)
        own, indices = division.around(places)[0], division.indices_at(places.copy())
        assert sorted(indices) == list(range(len(labels)))
        assert len(set(zip(own, labels[indices], strict=True))) == len(set(own)) == len(set(labels))


VIEWS = {
    "whole": lambda source: source,
    "slice": lambda source: source[37:-100],
    "backwards": lambda source: source[-5::-2],
    "permuted": lambda source: source.select(np.random.default_rng(0).permutation(1500)[:1200]),
    "joined": lambda source: shardwire.concat([source[900:], source[:900].map(dict)]),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("where", [None, "row != 3 AND `group` != 5"])
def test_few_row_groups_are_open_at_once_through_every_view(table, view, where):
    source = VIEWS[view](shardwire.open(table, where=where))
    plan = Plan(source, batch_size=4, shuffle=Blocks("2MiB"))
    order = order_of(plan)
    assert sorted(order) == list(range(len(source)))
    at_once, twice = most_open([row["group"] for row in source.get_batch(order)])
    assert plan.state(0)["strands"] == 4
    assert at_once <= 5
    assert twice <= 5


def test_blocks_count_only_the_columns_that_are_read(table):
    source = shardwire.open(table, columns=["group", "row"])
    assert Plan(source, shuffle=SMALL).state(0)["strands"] == len(source)


def test_windows_of_tokens_have_blocks_of_their_own(tmp_path):
    np.arange(1 << 20, dtype="<u4").tofile(tmp_path / "a.npy")
    tokens = shardwire.open(tmp_path / "a.npy", dtype="uint32", check_tokens=False)
    state = Plan(tokens.windows(1000), batch_size=4, shuffle=SMALL).state(0)
    assert (state["blocks"], state["strands"]) == ("16x65,1x8", 4)


@pytest.mark.parametrize("kind", ["bag", "table"])
def test_it_resumes_on_other_ranks_and_batch_sizes(kind, request):
    source = request.getfixturevalue(kind)
    source = shardwire.open(source) if kind == "table" else source
    common = {"shuffle": Blocks("4MiB"), "epochs": 2, "tail": "exact"}
    plan = Plan(source, batch_size=5, **common)
    state = json.loads(json.dumps(plan.state(31)))
    ranks = [Plan(source, 2, rank=r, world_size=3, state=state, **common) for r in range(3)]
    ranks = pickle.loads(pickle.dumps(ranks))
    assert order_of(itertools.chain(*zip(*ranks, strict=True))) == order_of(plan[31:])
    assert order_of(plan)[:100] != order_of(plan.at_epoch(1))[:100]


def test_a_state_decides_the_blocks_and_strands():
    plan = Plan(Described(10_000), batch_size=2, shuffle=SMALL)
    other = Plan(Described(10_000, 500), batch_size=2, shuffle=SMALL, state=plan.state(9))
    assert order_of(other) == order_of(plan[9:])


@pytest.mark.parametrize(
    ("change", "shuffle", "message"),
    [
        ({}, True, r"saved with shuffle=Blocks\(window='1MiB'\), but this plan has shuffle=True"),
        ({}, "blocks", r"this plan has shuffle=Blocks\(window='1GiB'\)"),
        ({"order": "feistel-1"}, SMALL, "saved with shuffle=True"),
        ({"strands": 0}, SMALL, "'strands' cannot be 0"),
        ({"strands": 1508}, SMALL, "'strands' cannot be 1,508"),
        ({"window": "x"}, SMALL, "'window' cannot be 'x'"),
        ({"blocks": "100x15"}, SMALL, "saved for the blocks '100x15'"),
        ({"blocks": "b1-00"}, SMALL, "other row groups"),
        ({"blocks": None}, SMALL, "saved for the blocks None"),
    ],
)
def test_a_state_of_another_order_is_refused(bag, change, shuffle, message):
    state = Plan(bag, batch_size=4, shuffle=SMALL).state(1) | change
    with pytest.raises(ConfigError, match=message):
        Plan(bag, batch_size=4, shuffle=shuffle, state=state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda bag: Plan(bag, shuffle="block"), "True, False, 'blocks' or"),
        (lambda bag: Plan(100, shuffle="blocks"), "needs the source itself"),
        (lambda bag: Blocks(window=0), "at least one byte"),
        (lambda bag: Blocks(window="lots"), "written like 10GiB"),
        (lambda bag: shardwire.mix([bag], shuffle=False), "always shuffles"),
        (lambda bag: Plan(shardwire.mix([bag]), shuffle="blocks"), "pass shuffle='blocks' to that"),
        (lambda bag: Plan(shardwire.mix([bag], shuffle="blocks"), shuffle=SMALL), "cannot change"),
    ],
)
def test_wrong_settings_are_refused(bag, call, message):
    with pytest.raises(ConfigError, match=message):
        call(bag)


def test_an_empty_source_has_no_batches(bag):
    plan = Plan(bag[:0], shuffle="blocks")
    assert list(plan.resume(plan.state(0))) == list(bag[:0]) == []


@pytest.mark.parametrize(("record_bytes", "batch_size"), [(4104, 3000), (100_000, 5000)])
def test_too_few_strands_give_one_warning_with_a_window_that_does(record_bytes, batch_size):
    source = Described(10_000_000, record_bytes)
    with pytest.warns(UserWarning, match="poorly mixed") as caught:
        for _ in range(2):
            Plan(source, batch_size, shuffle="blocks", world_size=2)
    [warning] = caught
    assert warning.filename == __file__
    window = re.search(r"Blocks\(window='(\w+)'\)", str(warning.message))[1]
    with warnings.catch_warnings(action="error"):
        plan = Plan(source, batch_size, shuffle=Blocks(window), world_size=2)
    assert 2 * batch_size <= plan.state(0)["strands"] < 2 * batch_size + 1024


def test_a_mix_reads_each_source_in_block_order_whatever_the_weights(bag, place_at):
    parts = [bag[:1000], bag[1000:]]
    first = shardwire.mix(parts, [3, 1], 400, seed=2, shuffle=SMALL)
    later = shardwire.mix(parts, [1, 1], 1600, seed=2, start=first.counts(400), shuffle=SMALL)
    assert first.fingerprint != shardwire.mix(parts, [3, 1], 400, seed=2).fingerprint
    plans = Plan(first, 4, shuffle="blocks"), Plan(later, 4)
    records = first.get_batch(order_of(plans[0])) + later.get_batch(order_of(plans[1]))
    indices = [int.from_bytes(record[:8], "little") for record in records]
    stream = f"{parts[0].fingerprint}/0"
    assert [index for index in indices if index < 1000] == [
        place_at(turn % 1000, [(66, 15), (1, 10)], 4, 2, turn // 1000, stream)
        for turn in range(1100)
    ]
    with pytest.warns(UserWarning, match="holds 4 blocks, so the 12 records"):
        Plan(first, 16)
