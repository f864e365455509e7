import json
import pickle
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwire
from shardwire import ConfigError, mix
from support.shards import write_bag

pytestmark = pytest.mark.filterwarnings("ignore:The window holds")
BLOCKS = shardwire.Blocks("600KiB")
EVERY_SHUFFLE = pytest.mark.parametrize("shuffle", [True, BLOCKS])


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    return {
        name: shardwire.open(
            write_bag(folder / f"{name}.bag", [f"{name}{i}".encode().ljust(9000) for i in range(n)])
        ).map(bytes.strip)
        for name, n in (("w", 200), ("c", 100), ("m", 20))
    }


def only(parts, names):
    return {name: parts[name] for name in names}


def test_the_order_of_a_dict_does_not_matter(parts):
    one = mix(only(parts, "wcm"), {"m": 1, "w": 2, "c": 1}, 40)
    listed = mix(list(only(parts, "cmw").values()), [1, 1, 2], 40)
    assert one.fingerprint == listed.fingerprint and list(one) == list(listed)
    assert one.counts(40) == {"w": 20, "c": 10, "m": 10}
    assert one.passes() == {"w": 0.1, "c": 0.1, "m": 0.5}
    assert listed.passes(120) == [0.3, 1.5, 0.3]


@EVERY_SHUFFLE
@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.integers(0, 15), st.tuples(*[st.integers(0, 3)] * 3).filter(any)),
        min_size=1,
        max_size=3,
    )
)
def test_stages_are_mixes_that_each_go_on_from_the_last(parts, shuffle, stages):
    stages = [(length, dict(zip(parts, weights, strict=True))) for length, weights in stages]
    staged = mix(parts, stages=stages, seed=3, shuffle=shuffle)
    expected, start = [], mix(parts, seed=3, shuffle=shuffle).progress(0)
    for length, weights in stages:
        stage = mix(parts, weights, length, start=start)
        expected += stage.get_batch(range(length))
        start = stage.progress(length)
        assert staged.progress(len(expected)) == start
    assert staged.get_batch(range(len(staged))) == expected


@EVERY_SHUFFLE
def test_a_staged_mix_resumes_and_keeps_its_last_weights(parts, shuffle):
    staged = mix(parts, stages=[(40, {"w": 3, "c": 1}), (20, {"c": 1, "m": 1})], shuffle=shuffle)
    plan = shardwire.Plan(staged, 4, epochs=2, shuffle=shuffle)
    batches = list(pickle.loads(pickle.dumps(staged)).stream(plan))
    kinds = [Counter(record[:1] for record in batch) for batch in batches]
    assert kinds == [{b"w": 3, b"c": 1}] * 10 + [{b"c": 2, b"m": 2}] * 20
    rest = shardwire.Plan(staged, 7, epochs=2, shuffle=shuffle, state=plan.state(9))
    assert [r for b in staged.stream(rest) for r in b] == [r for b in batches[9:] for r in b]


def test_stages_never_change(parts):
    staged = mix(only(parts, "cm"), stages=[(3, {"c": 2, "m": 1}), (2, {"m": 1})], seed=5)
    assert b" ".join(staged) == b"c38 m13 c78 m2 m10"
    assert staged.fingerprint == "v1-0d84728873c1b6e06bee4b6e5e63cc13"
    assert mix(parts, stages=[(9, None)]).fingerprint == mix(parts, length=9).fingerprint


@EVERY_SHUFFLE
def test_progress_follows_its_sources_wherever_they_go(parts, shuffle):
    w, c, m = parts.values()
    first = mix([w, c], [3, 1], 80, seed=4, shuffle=shuffle)
    second = mix([m, c, w], [1, 1, 2], 40, start=json.loads(json.dumps(first.progress(80))))
    third = mix({"code": c}, length=20, start=second.progress(40))
    fourth = mix({"web": w, "code": c}, {"web": 12, "code": 5}, 170, start=third.progress(20))
    assert second.counts(0) == [0, 20, 60]
    assert fourth.passes() == {"web": 1, "code": 1}
    read = [record for each in (first, second, third, fourth) for record in each]
    assert len(read) == len(set(read)) == 310


def test_progress_is_refused_where_a_count_could_be_wrong(parts):
    w, c, m = parts.values()
    named, twins = mix(only(parts, "wc")).progress(30), {"a": w, "b": w.map(len)}
    for sources, start, options, cause in [
        (parts, named, {"seed": 1}, "seed=0"),
        (parts, named, {"shuffle": "blocks"}, "shuffle=True"),
        ({"w": w[1:], "c": c}, named, {}, "'w' with fingerprint"),
        ({"w": c, "c": w}, named, {}, "with fingerprint"),
        ([w[1:], c], named, {}, "changed data"),
        ([w.map(len), w], mix([w]).progress(30), {}, "swapped"),
        ([w, w], mix([w, w], [1, 2]).progress(30), {}, "swapped"),
        ({"b": w}, mix(twins, {"a": 1, "b": 2}).progress(30), {}, "swapped"),
        (parts, {**named, "version": 2}, {}, "version 2"),
        (parts, {**named, "sources": [{"name": "w"}]}, {}, "all that mix.progress gave"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            mix(sources, start=start, **options)
    assert mix({"c": c, "m": m}, start=named).counts(0) == {"c": 15, "m": 0}
    again = mix(twins, start=mix(twins, {"a": 1, "b": 2}).progress(30))
    assert again.counts(0) == {"a": 10, "b": 20}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"weights": [1, 1, 1]}, "dict by name"),
        ({"weights": {"w": 1, "c": 1}}, "'m' has no weight"),
        ({"weights": {"w": 1, "c": 1, "maths": 1}}, "maths"),
        ({"start": [0, 0, 0]}, "dict by name"),
        ({"stages": []}, "list of"),
        ({"stages": (5, {"w": 1})}, "list of"),
        ({"stages": [(5, None)], "length": 5}, "leave those two out"),
        ({"stages": [(5, None), (5, {})]}, "above 0"),
        ({"stages": [(0.5, None)]}, "integer"),
    ],
)
def test_wrong_names_and_stages_are_refused(parts, arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        mix(parts, **arguments)


def test_a_mix_inside_a_mix_is_refused_but_for_an_old_run(parts):
    w, c, m = parts.values()
    inner = mix([w, c], [3, 1], 8)
    for holder in (inner, inner.map(len), inner[2:], shardwire.concat([m, inner])):
        with pytest.raises(ConfigError, match=r"holds a mix.*shuffle_mixes=True"):
            mix([holder, m])
    old = mix([inner, m], length=6, shuffle_mixes=True)
    assert b" ".join(old) == b"w93 m2 w88 m1 c89 m10"  # from release 0.1.0
    assert old.fingerprint == "v1-096cb3d84b112f1c8c540d6ce4345d14"


@EVERY_SHUFFLE
def test_a_state_stands_for_the_records_that_its_run_has_read(parts, shuffle):
    mixed = mix(parts, length=50, shuffle=shuffle)
    onward = shardwire.Plan(mixed.map(len), 10, seed=3, epochs=3)
    repeating = shardwire.Plan(mixed, 10, shuffle=False, epochs=3)
    for plan, step, records in (onward, 2, 20), (onward, 7, 70), (repeating, 2, 20):
        assert mixed.progress(plan.state(step)) == mixed.progress(records)
    assert mixed.counts(repeating.state(7)) == mixed.counts(50)
    with pytest.raises(ConfigError, match="fingerprint"):
        mix(parts, length=50, seed=1).progress(onward.state(2))


def test_a_run_that_shuffled_its_mix_has_no_progress(parts):
    mixed = mix(parts, length=50)
    with pytest.raises(ConfigError, match="Finish an epoch"):
        mixed.progress({**shardwire.Plan(mixed, 10).state(2), "order": "feistel-1"})
