import pickle
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwire
from shardwire.order.split import Part
from support.shards import write_bag


def numbers_in(path, count):
    return shardwire.open(write_bag(path, [b"%400d" % at for at in range(count)])).map(int)


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    return numbers_in(tmp_path_factory.mktemp("numbers") / "n.bag", 5000)


@pytest.mark.parametrize(
    "form", [np.array, list, iter, pa.array, lambda mask: pa.chunked_array([mask])]
)
def test_a_mask_selects_like_its_indices(numbers, form):
    picked = numbers[:4].select(form([False, True, False, True]))
    assert list(picked) == [1, 3]
    assert picked.fingerprint == numbers[:4].select([1, 3]).fingerprint
    with pytest.raises(shardwire.ConfigError, match="each of the 4 records"):
        numbers[:4].select(form([True, False]))


def test_a_filter_has_the_fingerprint_of_what_it_kept(numbers):
    kept = pickle.loads(pickle.dumps(numbers.filter(lambda n: n % 1000 == 7)))
    assert list(kept) == [7, 1007, 2007, 3007, 4007]
    assert kept.fingerprint == numbers.select(list(kept)).fingerprint
    assert len(numbers.filter(lambda n: None)) == len(numbers[:0].filter(bool)) == 0
    with pytest.raises(ZeroDivisionError) as raised:
        numbers.filter(lambda n: 1 / (n - 70))
    assert "record 70 " in raised.value.__notes__[0]


def test_a_filter_is_cached_only_under_its_key_and_data(numbers, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SHARDWIRE_CACHE_DIR", str(tmp_path))
    assert len(numbers.filter(lambda n: n < 2)) == 2 and not list(tmp_path.glob("selections/*"))
    assert len(numbers.filter(lambda n: n < 3, "a")) == 3
    assert len(numbers.filter(lambda n: 1 / 0, "a")) == 3
    assert len(numbers.filter(lambda n: n < 4, "b")) == 4
    assert len(numbers[1:].filter(lambda n: n < 3, "a")) == 2
    for path in tmp_path.glob("selections/*"):
        path.write_bytes(path.read_bytes()[:-1])
    assert len(numbers.filter(lambda n: n < 5, "a")) == 5
    monkeypatch.setenv("SHARDWIRE_CACHE_DIR", str(path))
    assert len(numbers.filter(lambda n: n < 6, "a")) == 6 and "Cannot keep 'a'" in caplog.text


@given(st.lists(st.integers(0, 200), min_size=1, max_size=5), st.integers(-3, 3))
def test_parts_rise_and_hold_each_record_once(sizes, seed):
    every, places = [], np.arange(sum(sizes) + 1)
    for number, size in enumerate(sizes):
        part = Part(sizes, number, seed)
        indices = part[np.arange(size)]
        assert (np.diff(indices) > 0).all()
        assert part.before(places).tolist() == np.searchsorted(indices, places).tolist()
        every += indices.tolist()
    assert sorted(every) == list(range(sum(sizes)))


@pytest.mark.parametrize("length", [10**10, 2**63 - 1])
def test_a_split_of_any_length_needs_no_table(length):
    parts = [Part([length - length // 3, length // 3], number, 0) for number in range(2)]
    firsts = [int(part.before(np.array([length - 300]))[0]) for part in parts]
    ends = [part[np.arange(at, len(part))] for part, at in zip(parts, firsts, strict=True)]
    assert sorted(np.concatenate(ends).tolist()) == list(range(length - 300, length))


@pytest.mark.parametrize("size", [2000, 30_000, 40_000, 50_000])
def test_a_split_is_fair_to_classes_that_come_by_turns(size):
    counts = np.bincount(Part([100_000 - size, size], 1, 0)[np.arange(size)] % 10)
    assert np.abs(counts - size / 10).max() < 3.5 * (size / 10) ** 0.5


@pytest.mark.parametrize(("count", "length"), [(1, 2), (7, 15), (40, 100), (333, 10_000)])
def test_the_specification_gives_the_same_split(count, length):
    manual = (Path(__file__).parents[3] / "docs" / "specification.md").read_text(encoding="utf-8")
    names = {}
    for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        if "def draw" in code:
            exec(code, names)
    part = Part([length - count, count], 1, -26)
    assert part[np.arange(count)].tolist() == sorted(names["drawn"](count, length, -26))


def test_splits_never_change(numbers):
    train, validation, test = numbers[:20].split([0.7, 0.2, 0.1], seed=1)
    assert (list(validation), list(test), train.fingerprint) == (
        [2, 8, 10, 19],
        [6, 12],
        "v1-8f48dc4451e6a7f2d10f57ea8b7aea88",
    )
    assert list(numbers[:20].split([0.7, 0.3], seed=1, key=int)[1]) == [10, 13, 14, 18]
    assert list(numbers[:20].split([14, 4, 2], seed=1)[1]) == list(validation)
    assert list(numbers[:20].split([0.7, 0.2, 0.1], seed=2)[1]) != list(validation)


@pytest.mark.filterwarnings("ignore:The window holds")
@pytest.mark.parametrize("unsorted", [False, True])
def test_a_part_keeps_the_borders_of_its_blocks(numbers, unsorted):
    whole = numbers.select(np.random.default_rng(0).permutation(5000)) if unsorted else numbers
    for part in pickle.loads(pickle.dumps(whole.split([0.9, 0.1]))):
        listed = numbers.select(list(part))
        shuffle = shardwire.Blocks("600KiB")
        plans = [shardwire.Plan(each, 64, shuffle=shuffle) for each in (part, listed)]
        assert list(part.stream(plans[0])) == list(listed.stream(plans[1]))
        assert plans[0].state(0)["strands"] == 2


def test_a_key_keeps_a_record_in_its_part_as_the_data_grows(numbers):
    def user(n):
        return f"user {n % 1500}"

    small, large = (each.split([0.8, 0.2], key=user) for each in (numbers[:2000], numbers[::-1]))
    assert all(set(few) < set(many) for few, many in zip(small, large, strict=True))
    assert not set(map(user, large[0])) & set(map(user, large[1]))
    assert 850 < len(large[1]) < 1150 and len(large[0]) + len(large[1]) == 5000
    with pytest.warns(UserWarning, match="gets none.*only a few keys"):
        numbers.split([0.8, 0.2], key=lambda n: "one")


def test_a_part_splits_again_by_the_same_key_and_seed(numbers):
    rest = numbers
    for _ in range(3):
        whole = pickle.loads(pickle.dumps(rest[:].map(int)))
        first, rest = whole.split([0.5, 0.5], key=int)
        assert abs(len(first) / len(whole) - 0.5) < 0.05 and len(first) + len(rest) == len(whole)


@pytest.mark.parametrize("fractions", [0.1, [], [0.8, 0.1], [1.5, -0.5], ["a"], [np.nan], [3, 1]])
def test_wrong_fractions_are_refused(numbers, fractions):
    with pytest.raises(shardwire.ConfigError, match="add up to 1"):
        numbers.split(fractions)


def test_a_split_that_could_leak_is_refused(numbers):
    with pytest.raises(shardwire.ConfigError, match="Split each source"):
        shardwire.mix([numbers])[::2].split([0.5, 0.5])
    with pytest.raises(TypeError, match="not None"):
        numbers.split([0.5, 0.5], key=lambda n: None)


def test_a_split_finds_a_file_that_comes_twice_in_any_datasets(tmp_path):
    a, b = (write_bag(tmp_path / f"{at}.bag", [b"%d" % at, b"same"]) for at in range(2))
    both, second = shardwire.open([a, b]), shardwire.open(b)
    for twice in shardwire.concat([both, second]), shardwire.open([a, b, b]):
        with pytest.raises(shardwire.ConfigError, match=r"the data of 1\.bag twice"):
            twice.split([0.5, 0.5])
    parts = shardwire.concat([both[:3], second[1:]]).split([0.5, 0.5])
    assert sorted(record for part in parts for record in part) == sorted(both)


def test_a_key_does_not_split_data_of_which_some_was_split_by_key(numbers):
    rest = numbers[100:].split([0.9, 0.1], key=int)[0]
    with pytest.raises(shardwire.ConfigError, match="Split each source, then join"):
        shardwire.concat([numbers[:100], rest]).split([0.9, 0.1], key=int)


def test_a_part_of_token_files_can_be_packed(tmp_path):
    np.array([[n + 1] * 3 + [0] for n in range(50)], "<u2").tofile(tmp_path / "a.npy")
    documents = shardwire.open(tmp_path / "a.npy", dtype="uint16", eos_token_id=0)
    for part in documents.split([0.8, 0.2]):
        tokens = np.hstack([record["input_ids"] for record in part]).tolist()
        assert np.hstack([each["input_ids"] for each in part.windows(8)]).tolist() == tokens
        assert sorted(np.hstack([each["input_ids"] for each in part.packed(8)])) == sorted(tokens)


def test_table_methods_outlast_selections_and_concat(tmp_path):
    def table(name, **columns):
        pq.write_table(pa.table(columns), tmp_path / name, row_group_size=7)
        return shardwire.open(tmp_path / name)

    a, b = table("a.parquet", n=range(40)), table("b.parquet", n=range(100, 130))
    joined = shardwire.concat([a.split([0.5, 0.5])[1], b.filter(lambda row: row["n"] % 3), a[::-9]])
    for source in (joined, pickle.loads(pickle.dumps(joined))[3:-5].split([0.7, 0.3])[0]):
        indices = np.random.default_rng(0).integers(len(source), size=60)
        assert source.get_table(indices).to_pylist() == source.get_batch(indices)
        assert source.get_table([]).schema == source.schema == a.schema
        assert source.version is None
    assert not hasattr(shardwire.concat([a, table("c.parquet", n=["text"])]), "get_table")


def test_keys_and_classes_outlast_selections_and_concat(tmp_path):
    for name in ("a/cat/1.jpg", "a/cat/2.jpg", "a/dog/3.jpg", "b/eel/4.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(name[2:].encode())
    a, b = (shardwire.open(tmp_path / name, format="imagefolder") for name in "ab")
    same = shardwire.concat(a.split([2, 1])[::-1])
    other = shardwire.concat([b, same[::-1]])
    assert same.classes == ["cat", "dog"] and not hasattr(other, "classes")
    assert other.keys() == [record["image"].decode() for record in other]
