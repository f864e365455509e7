import itertools
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwire
from shardwire import ConfigError, Plan
from support.shards import write_bag

pytestmark = pytest.mark.filterwarnings("ignore:The window holds")
BLOCKS = shardwire.Blocks("600KiB")
COUNTS = (390, 0, 37, 150)


def files(folder, kind):
    """Each shard has larger records than the last, which moves the size of plain blocks."""
    paths, first = [], 0
    for shard, count in enumerate(COUNTS):
        paths.append(str(folder / f"{shard}.{kind}"))
        texts = [b"%*d" % (50_000 + 30_000 * shard, at) for at in range(first, first + count)]
        if kind == "bag":
            write_bag(paths[-1], texts)
        else:
            pq.write_table(
                pa.table({"n": pa.array(texts, pa.binary())}), paths[-1], row_group_size=3
            )
        first += count
    return paths


def joined(*sources):
    return shardwire.concat(sources)


@pytest.fixture(scope="module")
def bags(tmp_path_factory):
    return files(tmp_path_factory.mktemp("bags"), "bag")


@pytest.fixture(scope="module")
def histories(bags, tmp_path_factory):
    """Each is one source as it grows, a shard at a time."""
    folder = tmp_path_factory.mktemp("grown")
    tables, tokens = files(folder, "parquet"), [str(folder / f"{at}.npy") for at in range(4)]
    for path, count in zip(tokens, (900, 3, 250, 600), strict=True):
        ids = np.arange(count, dtype="<u2") % 7
        ids[-1] = 6
        ids.tofile(path)

    def growing(paths, **options):
        return [shardwire.open(paths[:count], **options) for count in range(1, 5)]

    plain, documents = growing(bags), growing(tokens, dtype="uint16", eos_token_id=6)
    return {
        "plain": plain,
        "table": growing(tables),
        "slice": [each.map(len)[5::2] for each in plain],
        "keyed": [each.split([0.9, 0.1], key=int)[0] for each in plain],
        "none added": [each.select([1, 5, 9, 200]) for each in plain],
        "last part": [shardwire.concat([plain[0].select([9, 2, 100]), each]) for each in plain],
        "more parts": [shardwire.concat(map(shardwire.open, bags[:n])) for n in range(1, 5)],
        "joined again": list(itertools.accumulate(map(shardwire.open, bags), joined)),
        "nested": [joined(joined(plain[0][:5], plain[0][9:20]), each) for each in plain],
        "windows": [each.windows(8, stride=5) for each in documents],
        "borders": [each.windows(8, boundaries=True) for each in documents],
        "sliced windows": [each[3:].windows(8) for each in documents],
    }


def read(plans, steps):
    return [at for k in range(steps) for plan in plans for at in plan[k][plan.valid(k)].tolist()]


legs = st.tuples(st.integers(0, 3), st.integers(1, 9), st.integers(1, 3), st.floats(0, 0.95))


@pytest.mark.parametrize("shuffle", [False, True, BLOCKS])
@settings(max_examples=40)
@given(data=st.data(), legs=st.lists(legs, min_size=2, max_size=4))
def test_an_epoch_has_each_record_once_however_the_source_grows(histories, shuffle, data, legs):
    history = histories[data.draw(st.sampled_from(sorted(histories)))]
    seen, state = [], Plan(history[0], shuffle=shuffle, epochs=3).at_epoch(1).state(0)
    for version, size, ranks, share in sorted(legs):
        source, same = history[version], {"shuffle": shuffle, "epochs": 3}
        plans = [
            Plan(source, size, rank=rank, world_size=ranks, state=state, check_data="grown", **same)
            for rank in range(ranks)
        ]
        left = len(plans[0].rest_of_epoch())
        steps = int(share * left)
        state = json.loads(json.dumps(plans[0].state(steps)))
        seen += read(plans, steps)
        resumed = Plan(source, 1000, state=state, **same)
        assert seen[len(seen) - len(read(plans, steps)) :] + resumed[0].tolist() == read(
            plans, left
        )
    assert sorted(seen + resumed[0].tolist()) == list(range(len(source)))
    fresh = Plan(source, 1000, **same)
    assert pickle.loads(pickle.dumps(resumed))[1].tolist() == fresh[2].tolist()
    assert resumed.state(1)["order"] == fresh.state(0)["order"]


@pytest.mark.parametrize("name", ["table", "keyed"])
def test_blocks_that_a_state_only_hashes_are_found_again(histories, name):
    state = None
    for source in histories[name]:
        plan = Plan(source, 10, shuffle=BLOCKS, state=state, check_data="grown")
        state = plan.state(2)
    assert state["parts"][0]["blocks"].startswith("b1-")
    assert np.array_equal(
        np.hstack(Plan(source, 7, shuffle=BLOCKS, state=state)), np.hstack(plan[2:])
    )


def test_new_records_are_spread_over_the_rest_of_the_epoch():
    plan = Plan(1300, 100, state=Plan(1000, 100).state(3), check_data="grown")
    assert [int((batch >= 1000).sum()) for batch in plan] == [30] * 10


def test_the_order_never_changes():
    plan = Plan(9, 2, state=Plan(6, 2).state(1), check_data="grown")
    assert np.hstack(Plan(11, 2, state=plan.state(1), check_data="grown")).tolist() == [
        8,
        4,
        6,
        9,
        3,
        7,
        10,
    ]


@pytest.mark.parametrize("name", ["joined again", "nested"])
def test_a_concatenation_of_concatenations_grows(histories, name):
    for before, after in itertools.combinations(histories[name], 2):
        plan = Plan(after, 2, state=Plan(before, 2).state(1), check_data="grown")
        assert len(np.hstack(plan)) >= len(after) - 2


def test_windows_that_held_the_tails_of_documents_do_not_grow_into_ones_without(tmp_path):
    np.array([1] * 29 + [0] + [2, 3, 0] * 50, "<u2").tofile(tmp_path / "a.npy")
    cut = shardwire.open(tmp_path / "a.npy", dtype="uint16", eos_token_id=0, max_document_length=9)
    with pytest.raises(ConfigError, match="not those followed by new shards"):
        Plan(joined(cut, cut).windows(8), state=Plan(cut.windows(8)).state(1), check_data="grown")


def test_any_other_change_is_refused(bags, histories, tmp_path):
    def pair(change):
        return change(histories["plain"][0]), change(histories["plain"][3])

    old, new = pair(lambda source: source)
    other = write_bag(tmp_path / "other.bag", [b"x"] * COUNTS[0])
    for before, after in [
        (new, old),
        (old, shardwire.open([other])),
        (old, shardwire.open([other, bags[3]])),
        (old, shardwire.open([bags[3], bags[0]])),
        pair(lambda source: source[::-1]),
        pair(lambda source: source[:-5]),
        pair(lambda source: source.split([0.5, 0.5])[0]),
        pair(lambda source: shardwire.concat([source, old])),
        pair(lambda source: source.packed(8, lengths=[3] * len(source))),
    ]:
        with pytest.raises(ConfigError, match="not those followed by new shards"):
            Plan(after, state=Plan(before, 2).state(1), check_data="grown")
    before, after = pair(lambda source: shardwire.mix([source], length=50))
    with pytest.raises(ConfigError, match="a mix cannot grow"):
        Plan(after, state=Plan(before, 2).state(1), check_data="grown")
    state = Plan(old, 2).state(1)
    with pytest.raises(ConfigError, match="pass check_data='grown'"):
        Plan(new, state=state)
    with pytest.raises(ConfigError, match="seed=0"):
        Plan(new, seed=1, state=state, check_data="grown")
    with pytest.raises(ConfigError, match="content hash"):
        Plan(new, state={**state, "content": "c1-0-0"}, check_data="grown")
    with pytest.raises(ConfigError, match="has been pickled"):
        pickle.loads(pickle.dumps(Plan(new, check_data="grown"))).resume(state)


@pytest.mark.parametrize("edit", [{"length": 0}, {"length": 2}, {"offset": 7}, {"order": "x"}])
def test_damaged_parts_are_refused(edit):
    state = Plan(9, 2, state=Plan(6, 2).state(1), check_data="grown").state(1)
    state["parts"][1] |= edit
    with pytest.raises(ConfigError, match="damaged"):
        Plan(9, state=state)
