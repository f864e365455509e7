"""Files whose types differ only in form are one table."""

import itertools
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwire
from shardwire import ConfigError
from support.cluster import Node, endpoints, running
from support.parquet_files import ids, write

WORDS = ["", "a", "né", "longer than twelve bytes", "x" * 300]


def random_kind(rng, depth):
    """A type without its form: a name, and the kinds inside it."""
    if not depth:
        return [rng.choice(["int", "text", "bytes", "json"])]
    name = rng.choice(["list", "pair", "map", "struct", "opaque"])
    count = 2 if name == "struct" else 1
    return [name, *(random_kind(rng, rng.randrange(depth)) for _ in range(count))]


def random_array(rng, kind, count, nulls=True):
    """`count` values of a kind, in a form of its own at each depth."""
    name, *inner = kind
    if nulls and rng.random() < 0.15:
        return pa.nulls(count)
    gone = [nulls and rng.random() < 0.2 for _ in range(count)]
    mask = pa.array(gone, pa.bool_())
    if name == "int":
        return pa.array([None if each else rng.randrange(9) for each in gone], pa.int32())
    if name in ("text", "bytes", "json"):
        forms = [pa.string(), pa.large_string(), pa.string_view()]
        forms = [pa.binary(), pa.large_binary(), pa.binary_view()] if name == "bytes" else forms
        form = rng.choice(forms)
        array = pa.array([None if each else rng.choice(WORDS) for each in gone], form)
        if name == "json":
            return pa.json_(form).wrap_array(array)
        return array.dictionary_encode() if form == forms[0] and rng.random() < 0.6 else array
    if name == "opaque":
        array = random_array(rng, ["struct", *inner, ["int"]], count, False)
        return pa.opaque(array.type, "thing", "vendor").wrap_array(array)
    if name == "struct":
        members = [
            (key, random_array(rng, each, count)) for key, each in zip("ab", inner, strict=True)
        ]
        names, arrays = zip(*rng.sample(members, 2), strict=True)
        return pa.StructArray.from_arrays(arrays, names, mask=mask)
    if name == "pair":
        return pa.FixedSizeListArray.from_arrays(random_array(rng, inner[0], 2 * count), 2)
    offsets = [0]
    for each in gone:
        offsets.append(offsets[-1] + (0 if each else rng.randrange(3)))
    items = random_array(rng, inner[0], offsets[-1])
    if name == "map":
        return pa.MapArray.from_arrays(
            offsets, random_array(rng, ["text"], len(items), False), items, mask=mask
        )
    form = rng.choice([pa.ListArray, pa.LargeListArray, pa.ListViewArray, pa.LargeListViewArray])
    if form in (pa.ListArray, pa.LargeListArray):
        return form.from_arrays(offsets, items, mask=mask)
    sizes = [end - start for start, end in itertools.pairwise(offsets)]
    return form.from_arrays(offsets[:-1], sizes, items, mask=mask)


@pytest.mark.parametrize("seed", range(4))
def test_any_forms_of_one_type_give_pyarrows_rows(tmp_path, seed):
    rng = random.Random(seed)
    for case in range(20):
        kind, rows = random_kind(rng, rng.randrange(5)), []
        for at in range(3):
            path = tmp_path / str(case) / f"{at}.parquet"
            while True:
                table = pa.table({"c": random_array(rng, kind, rng.randrange(1, 6))})
                try:  # pyarrow cannot write, or read back, every form
                    read = pq.ParquetFile(write(path, table)).read().to_pylist()
                    break
                except (pa.ArrowException, OSError):
                    continue
            rows += read
        source = shardwire.open(path.parent, memory_cache_size=rng.choice([1, "1MiB"]))
        order = rng.choices(range(len(rows)), k=2 * len(rows))
        expected = [rows[at] for at in order]
        assert source.get_batch(order) == expected, (kind, source.schema)
        assert source.get_table(order).to_pylist() == expected
        kept = shardwire.open(path.parent, where="c IS NOT NULL")
        assert list(kept) == [row for row in rows if row["c"] is not None]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (pa.int32(), pa.int64()),
        (pa.string(), pa.large_binary()),
        (pa.string(), pa.json_()),
        (pa.timestamp("ms"), pa.timestamp("ms", "UTC")),
        (pa.list_(pa.int8()), pa.large_list(pa.uint8())),
        (pa.list_(pa.int8(), 2), pa.list_(pa.int8(), 3)),
        (pa.struct({"a": pa.int8()}), pa.struct({"b": pa.int8()})),
        (pa.struct({"a": pa.int8()}), pa.struct({"a": pa.int8(), "b": pa.null()})),
        (pa.map_(pa.string(), pa.int8()), pa.map_(pa.string(), pa.string())),
        (pa.fixed_shape_tensor(pa.int8(), [2, 3]), pa.fixed_shape_tensor(pa.int8(), [3, 2])),
        (pa.opaque(pa.int8(), "a", "v"), pa.opaque(pa.int8(), "b", "v")),
    ],
    ids=str,
)
def test_other_differences_are_refused(tmp_path, one, other):
    for name, type in {"a": pa.null(), "b": one, "c": other}.items():
        write(tmp_path / f"{name}.parquet", pa.table({"x": pa.nulls(0, type)}))
    with pytest.raises(ConfigError, match=r"b\.parquet and .*c\.parquet disagree.*'x'"):
        shardwire.open(tmp_path)


ROWS = [
    {"id": 0, "text": None, "image": None, "tags": []},
    {"id": 1, "text": "b", "image": {"bytes": b"1", "path": None}, "tags": [1]},
    {"id": 2, "text": "c", "image": {"path": "c.png", "bytes": b"2"}, "tags": [2, 3]},
]


@pytest.fixture
def folder(tmp_path):
    large = {"tags": pa.large_list(pa.int64()), "text": pa.large_string()}
    for at, row in enumerate(ROWS):
        columns = {k: pa.array([v], large.get(k) if at == 2 else None) for k, v in row.items()}
        write(tmp_path / f"{at}.parquet", pa.table(dict(list(columns.items())[:: -1 if at else 1])))
    return tmp_path


def test_a_filter_and_a_concat_see_one_table(folder):
    assert ids(shardwire.open(folder, where="text >= 'b' AND image.path IS NULL")) == [1]
    assert (
        list(shardwire.concat([shardwire.open(path) for path in sorted(folder.iterdir())])) == ROWS
    )


def test_servers_whose_files_differ_in_form_serve_one_table(folder):
    where = "image.path IS NULL OR text IN ('c')"
    local = shardwire.open(folder, where=where)
    nodes = [
        Node(f"train={folder}", "--part", f"{n}/3", f"--option=where={where}") for n in range(3)
    ]
    with running(*nodes), shardwire.connect(endpoints(nodes), timeout=30) as source:
        assert source.fingerprint == local.fingerprint
        assert source.schema.names == local.schema.names
        assert source.get_batch([2, 0, 1]) == [ROWS[2], ROWS[0], ROWS[1]]
        assert source.get_table([2, 0, 1]).to_pylist() == [ROWS[2], ROWS[0], ROWS[1]]
