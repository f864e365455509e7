import pickle
import subprocess
import sys
import traceback
from collections import namedtuple
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwire
from shardwire.order.mixture import WeightTree
from shardwire.transport.scatter import read_parts
from shardwire_core.arrays import fitting
from shardwire_protos.fetch import Records
from shardwire_server.config.paths import shard_names
from support.cluster import Node, running
from support.shards import index_of, make_records, write_shards

LETTERS = [bytes([letter]) for letter in b"abcdefghij"]


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """A source on a second server."""
    paths = write_shards(tmp_path_factory.mktemp("letters") / "letters@2.bag", LETTERS)
    with running(Node(f"letters={paths}")) as [server]:
        yield shardwire.connect(server.endpoint)


def refuse_seven(record):
    if index_of(record) == 7:
        raise KeyError("unlucky")
    return index_of(record)


def test_composed_sources_read_like_the_lists_they_stand_for(source, letters, records):
    composed = shardwire.concat(
        [source.map(index_of)[100:10:-9], letters[:0], letters.select([9, -10, 9]), source[-2:]]
    ).map(repr)
    expected = list(map(repr, [*range(100, 10, -9), b"j", b"a", b"j", *records[-2:]]))
    for each in (composed, pickle.loads(pickle.dumps(composed))):
        assert list(each) == [each[at] for at in range(len(each))] == expected
        assert each.get_batch([-1, 0, 11]) == [expected[at] for at in (-1, 0, 11)]
        assert list(each.stream([[-1], [], [3]])) == [[expected[-1]], [], [expected[3]]]
        assert each.fingerprint == composed.fingerprint


@given(st.slices(10), st.slices(10))
def test_slices_match_those_of_a_list(letters, first, second):
    assert (
        letters[first][second].get_batch(range(len(LETTERS[first][second])))
        == (LETTERS[first][second])
    )


def test_a_batch_is_one_fetch_for_each_dataset(remote, letters):
    composed = shardwire.mix([remote[::2].map(len), pickle.loads(pickle.dumps(letters))], [1, 1])
    composed.get_batch(range(1000))
    assert composed.stats()["fetches"] == len(composed.stats()["endpoints"]) == 2


def test_fingerprints_follow_the_records_but_not_a_map(remote, letters):
    assert remote.map(len).fingerprint == remote.fingerprint
    both = [remote, letters]
    different = [
        *(remote, remote[1:], remote[:-1], remote.select([1, 2]), remote.select([2, 1])),
        *(shardwire.concat(both), shardwire.concat(both[::-1]), shardwire.mix(both)),
        *(shardwire.mix(both, **{key: [1, 2]}) for key in ("weights", "start")),
        *(shardwire.mix(both, **{key: 5}) for key in ("length", "seed")),
    ]
    assert len({source.fingerprint for source in different}) == len(different)
    assert shardwire.mix(both, [0.1, 0.2]).fingerprint == shardwire.mix(both, [1, 2]).fingerprint


def test_orders_and_fingerprints_never_change(letters):
    mixed = shardwire.mix([letters[:3], letters.select([3, 4, 5, 6]), letters], [2, 3, 1], 24, 5)
    assert b"".join(mixed) == b"ecdjgafbfcgceadggbeadbfc"
    assert shardwire.concat([mixed, letters]).fingerprint == "v1-b43d7f4e6c2cd958fb64840c0351d9d8"


def test_an_error_in_a_map_has_its_traceback_and_index(source):
    mapped = source.map(refuse_seven)[5:]
    batches = mapped.stream([[0], [1, 2]])
    assert next(batches) == [5]
    for read in (lambda: mapped[2], lambda: next(batches), lambda: next(batches)):
        with pytest.raises(KeyError, match="unlucky") as raised:
            read()
        text = "".join(traceback.format_exception(raised.value))
        assert "in refuse_seven" in text and "record 7 of 'train'" in text


def test_a_map_cannot_end_a_stream_in_silence(source):
    with pytest.raises(RuntimeError, match=r"record 0 .* StopIteration"):
        list(source.map(lambda record: next(iter(()))))


def test_a_substitute_is_logged_and_counted(source, caplog):
    mapped = source.map(refuse_seven, on_error=lambda record, error: error.args[0])
    assert list(mapped[6:9]) == [6, "unlucky", 8]
    assert mapped.stats()["substitutes"] == 1
    assert "record 7 of 'train'" in caplog.text


async def test_maps_apply_under_asyncio(remote):
    async with remote.map(refuse_seven).astream([[1], [2], [7]]) as batches:
        assert [await anext(batches), await anext(batches)] == [[1], [2]]
        with pytest.raises(KeyError):
            await anext(batches)


weight_lists = st.lists(st.integers(0, 9) | st.integers(0, 10**6), min_size=1, max_size=40)


@given(weight_lists.filter(any), st.sampled_from([0, 10**12, 2**62]))
def test_every_prefix_of_a_mix_keeps_its_weights(weights, first):
    tree = WeightTree([Fraction(weight) for weight in weights])
    counts = tree.counts(first)
    for source, before in zip(*tree.sources_at(np.arange(first, first + 300)), strict=True):
        assert before == counts[source]
        counts[source] += 1
        share = Fraction(weights[source], sum(weights))
        assert abs(counts[source] - sum(counts) * share) < 2
        assert abs(int(before) - (sum(counts) - 1) * share) < 2
    assert counts == tree.counts(first + 300)


def test_a_small_source_repeats_in_a_new_order(remote, letters):
    small = [record for record in shardwire.mix([remote, letters], [3, 1], 200) if len(record) == 1]
    passes = [tuple(small[at : at + 10]) for at in range(0, 50, 10)]
    assert [sorted(each) for each in passes] == [LETTERS] * 5
    assert len(set(passes)) == 5


def test_a_run_changes_its_mix_and_repeats_nothing(remote, letters):
    low, high = remote[:2500].map(index_of), remote[2500:].map(index_of)
    first = shardwire.mix([low, high], [3, 1], 3000, seed=4).map(int)
    second = shardwire.mix([low, high], [1, 4], 3000, seed=4, start=first.counts(1000))
    taken_low, taken_high = second.counts(1000)
    third = shardwire.mix([letters, high, low], [0, 1, 1], 900, 4, [0, taken_high, taken_low])
    seen = [*first[:1000], *second[:1000], *third]
    assert (taken_low, taken_high, len(set(seen))) == (950, 1050, 2900)
    alone = shardwire.mix([low], length=1400, seed=4)
    assert [index for index in seen if index < 2500] == list(alone)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"weights": [1]}, "each of 2 sources"),
        ({"weights": [0, 0]}, "above 0"),
        ({"weights": [1, -1]}, "0 or more"),
        ({"weights": [1, float("nan")]}, "finite"),
        ({"weights": [1, 1]}, "is empty"),
        ({"weights": [1, 0], "length": 1e6}, "length must be an integer"),
        ({"weights": [1, 0], "start": [0, -1]}, "start"),
    ],
)
def test_a_wrong_mix_is_named(letters, arguments, named):
    with pytest.raises(shardwire.ConfigError, match=named):
        shardwire.mix([letters, letters[:0]], **arguments)


@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 500)), min_size=1), st.integers(1, 5000)
)
def test_parts_come_back_as_a_prefix_in_order(records, max_bytes):
    parts, sizes = np.array(records).T

    def read(part, positions, budget):
        assert (parts[positions] == part).all()
        served = positions[: fitting(sizes[positions], budget)]
        return Records([[at] for at in served], sizes[served].sum())

    values = read_parts(parts, read, max_bytes).values
    assert values and values == [[at] for at in range(len(values))]
    if sizes.sum() < max_bytes:
        assert len(values) == len(records)


Instruction = namedtuple("Instruction", "filename skip take")


def test_open_takes_file_instructions(tmp_path):
    records = make_records(30)
    sharded = write_shards(tmp_path / "a@3.bagz", records)
    single = write_shards(tmp_path / "b.bag", LETTERS)
    source = shardwire.open([Instruction(sharded, 8, 5), single, Instruction(single, 7, -1)])
    assert list(source) == records[8:13] + LETTERS + LETTERS[7:]
    assert list(shardwire.open(Instruction(single, 1, 1))) == [b"b"]
    with pytest.raises(shardwire.ConfigError, match=r"b\.bag has 10 records.*skips 7 and takes 4"):
        shardwire.open([Instruction(single, 7, 4)])


@pytest.mark.parametrize("extra", ["torch", "grain"])
def test_a_missing_extra_is_named_with_its_install_command(extra):
    program = f"import sys, shardwire; sys.modules['{extra}'] = None; shardwire.{extra}"
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert f"pip install '.[{extra}]'" in errors


def test_locate_takes_the_indices_of_the_source_that_was_asked(train_paths):
    whole = shardwire.open(train_paths)
    shards = [shardwire.open(path) for path in shard_names(train_paths)]
    picked = whole[4000:10:-7].select([500, 0, 3]).map(bytes)
    mixed = shardwire.mix([whole[:100], whole[3000:]], length=50)
    for source in (whole, whole[1300:], picked, shardwire.concat([picked, whole[-3:]]), mixed):
        indices = [0, 1, 2, -1]
        places = zip(*source.shard_map.locate(indices), strict=True)
        assert [shards[shard][at] for shard, at in places] == source.get_batch(indices)
    with pytest.raises(IndexError):
        picked.shard_map.locate([3])


@pytest.mark.parametrize(
    ("grow", "depth"),
    [
        (lambda source, more: shardwire.concat([source, more]), 1000),
        (lambda source, more: shardwire.concat([more, source[:]]), 100),
        (lambda source, more: source.map(bytes)[:], 300),
    ],
)
def test_a_source_that_was_built_up_in_a_loop_pickles(train_paths, records, grow, depth):
    whole = shardwire.open(train_paths)
    source = whole[:1]
    for index in range(1, depth + 1):
        source = grow(source, whole[index : index + 1])
    copy = pickle.loads(pickle.dumps(source))
    assert copy.fingerprint == source.fingerprint
    assert sorted(copy.get_batch(range(len(copy)))) == sorted(records[: len(source)])
