"""Files built by hand or damaged: what no sample uses, what is refused, and what is corrupt."""

import decimal
import random
import struct
import tracemalloc

import pytest

import shardwire
from shardwire import ConfigError, CorruptDataError
from shardwire_server.formats.carbon.file import CarbonFile
from support.carbon_files import (
    ARRAY,
    COMPRESS,
    DATE,
    DECIMAL,
    DOUBLE,
    STRING,
    TIMESTAMP,
    array_of,
    carbon,
    column,
    ints,
    meta,
    page,
    texts,
    varint,
)
from support.cluster import Node, running

MOST_ALLOCATED_BYTES = 16 << 20


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "part.carbondata").write_bytes(data)
        with shardwire.open(tmp_path) as source:
            return source.get_table(range(len(source))).to_pydict()

    return read


def decode(data):
    file = CarbonFile("part.carbondata", len(data), lambda start, size: data[start : start + size])
    return list(file.read(range(len(file.page_rows)), file.schema.names))


@pytest.fixture
def allocated():
    """Gives the peak so far of what Python and NumPy hold."""
    decode(carbon())  # whatever is imported on first use does not count
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


LIST = column(ARRAY, fields={10: 1})
BYTES = [meta(15, 15)]
READ = {
    "no compressor means snappy": (carbon(pages=[ints(1, 2, compressor=None)]), [1, 2]),
    "unknown fields": (carbon(header={90: [{1: b"new"}], 91: True}), [1, 2]),
    "a long header": (carbon(header={90: bytes(100_000)}), [1, 2]),
    "snappy from an old writer": (carbon(writer=None), [1, 2]),
    "zstd from 1.5.1": (carbon(pages=[ints(1, 2, compressor=b"zstd")], writer=b"1.5.1"), [1, 2]),
    "an invisible column": (
        carbon([column(name=b"dummy", fields={14: True}), column()], [ints(0, 0), ints(1, 2)]),
        [1, 2],
    ),
    "negative three-byte integers": (
        carbon(pages=[page(b"\xff\xff\xfe\x01\0\0", [7], [meta(5, 16)])]),
        [-2, 65536],
    ),
    "runs of plain text": (
        carbon(
            [column(STRING)],
            [page(texts(b"a", b""), [2], blocks=struct.pack(">4h", 0, 2, 2, 1), fields={5: 8})],
            rows=3,
        ),
        ["a", "a", ""],
    ),
    "a page of only empty arrays": (
        carbon([LIST, column()], [array_of(0), ints(compressor=b"zstd")], rows=1),
        [[]],
    ),
    "nested decimals at another scale": (
        carbon(
            [LIST, column(DECIMAL, fields={8: 1, 9: 5})],
            [array_of(3), page(texts(b"\0\7", b"\2\x0f", b"\2\xf5"), metas=BYTES)],
            rows=1,
        ),
        [[decimal.Decimal(text) for text in ("7.0", "0.2", "-0.1")]],
    ),
}


@pytest.mark.parametrize("case", READ)
def test_what_no_sample_uses_is_read(read, case):
    data, values = READ[case]
    assert read(data) == {"x": values}


def test_broken_text_costs_only_its_row(tmp_path):
    text = page(texts(b"\xff", b"fine"), [])
    lists = page(struct.pack(">4i", 1, 0, 1, 1))
    data = carbon([column(STRING, b"t"), LIST, column(STRING)], [text, lists, text])
    (tmp_path / "part.carbondata").write_bytes(data)
    assert list(shardwire.open(tmp_path, where="t = 'fine'")) == [{"t": "fine", "x": ["fine"]}]
    for name in "tx":
        with pytest.raises(CorruptDataError, match=f"'{name}' in row 0 .* not valid UTF-8"):
            shardwire.open(tmp_path, columns=name)[0]


def test_a_long_value_may_repeat_beyond_the_size_of_a_page(tmp_path):
    runs = page(texts(b"a" * 60_000), [2], blocks=struct.pack(">2h", 0, 32_000), fields={5: 4})
    (tmp_path / "part.carbondata").write_bytes(carbon([column(STRING)], [runs], rows=32_000))
    assert shardwire.open(tmp_path, where="x > 'a'")[31_999] == {"x": "a" * 60_000}


REFUSED = [
    ("version 2", carbon(header={1: 2})),
    ("version 4", carbon(header={1: 4})),
    ("streaming", carbon(header={3: False})),
    ("global dictionary.*'x'", carbon([column(STRING, fields={5: [0]})])),
    ("global dictionary.*'x'", carbon([column(ARRAY, fields={5: [0], 10: 1}), column()])),
    ("dictionary timestamp", carbon([column(TIMESTAMP, fields={5: [0, 5]})])),
    ("before 1.5.1", carbon(pages=[ints(1, 2, compressor=b"zstd")], writer=b"1.5.0")),
    ("before 1.5.1", carbon(pages=[ints(1, 2, compressor=b"zstd")], writer=None)),
    ("plain page of int32", carbon(pages=[ints(1, 2, encodings=[])])),
    ("plain page of double", carbon([column(DOUBLE)], [ints(1, 2, encodings=[2])])),
    ("store type 19", carbon(pages=[ints(1, 2, metas=[meta(19, 19)])])),
    ("store type 5 for date", carbon([column(DATE)])),
    (
        "store type 10 for decimal",
        carbon([column(DECIMAL, fields={8: 2, 9: 9})], [ints(1, 2, metas=[meta(10, 10)])]),
    ),
    ("compressor 'lz4'", carbon(pages=[ints(1, 2, compressor=b"lz4")])),
    ("type 99", carbon([column(99)])),
    *((f"encoding {n},", carbon(pages=[ints(1, 2, encodings=[n])])) for n in (1, 4, 9, 10, 12)),
]


@pytest.mark.parametrize(("name", "data"), REFUSED, ids=[name for name, _ in REFUSED])
def test_what_cannot_be_read_is_refused_by_name(read, name, data):
    with pytest.raises(ConfigError, match=rf"part\.carbondata uses .*{name}"):
        read(data)


def test_spark_managed_table_is_refused(tmp_path):
    segment = tmp_path / "Fact" / "Part0" / "Segment_0"
    segment.mkdir(parents=True)
    (segment / "part.carbondata").write_bytes(carbon())
    for path in (tmp_path, segment, segment / "part.carbondata"):
        with pytest.raises(ConfigError, match="Spark-managed"):
            shardwire.open(path)


@pytest.mark.parametrize("sign", ["Metadata/tablestatus", "Metadata/schema", "0.deletedelta"])
@pytest.mark.parametrize("data", ["part.carbondata", "c=1/part.carbondata"])
def test_a_managed_table_is_known_by_what_lies_beside_its_data(tmp_path, sign, data):
    for name, content in ((sign, b"{}"), (data, carbon())):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=f"{sign} belongs to a Spark-managed"):
        shardwire.open(tmp_path)


def test_files_whose_schemas_differ_are_both_named(tmp_path):
    (tmp_path / "a.carbondata").write_bytes(carbon())
    (tmp_path / "b.carbondata").write_bytes(carbon([column(DOUBLE)]))
    with pytest.raises(ConfigError, match=r"a\.carbondata and .*b\.carbondata disagree"):
        shardwire.open(tmp_path)


MANY_RUNS = struct.pack(">hh", 0, 32_000) * 4000
BOMB = bytes(2 * MOST_ALLOCATED_BYTES)
CORRUPT = {
    "no bytes": b"",
    "text": b"name,age\n" * 100,
    "endless structs": b"\x1c" * 100_000,
    "a list of millions": b"\x19\xfc" + varint(2_000_000) + bytes(2_000_000),
    "deep columns": carbon([LIST] * 5000 + [column()]),
    "missing children": carbon([column(ARRAY, fields={10: 1 << 40})]),
    "more chunks than columns": carbon(pages=[ints(1, 2), ints(3, 4)]),
    "one name twice": carbon([column(), column()], [ints(1, 2), ints(3, 4)]),
    "a huge page": carbon(rows=1 << 40),
    "too few values": carbon(rows=3),
    "a chunk before the file": carbon(blocklet={2: [-5]}),
    "a huge chunk": carbon(blocklet={3: [1 << 40]}),
    "a negative data length": carbon(pages=[ints(1, 2, blocks=b"\0", fields={3: -1})]),
    "a huge scale": carbon(
        [LIST, column(DECIMAL, fields={8: (1 << 31) - 1, 9: 5})],
        [array_of(1), page(texts(b"\0\7"), metas=BYTES)],
        rows=1,
    ),
    "negative decimal places": carbon(
        [column(DOUBLE)], [ints(1, 2, encodings=[11], metas=[meta(8, 5, -400)])]
    ),
    "a huge array": carbon([LIST, column()], [array_of(100_000_000), ints(1)], rows=1),
    "a misplaced array": carbon([LIST, column()], [page(struct.pack(">ii", 1, 7)), ints(1)], 1),
    "huge runs in an array": carbon(
        [LIST, column()],
        [array_of(128_000_000), ints(1, encodings=[6, 2], blocks=MANY_RUNS, fields={5: 16_000})],
        rows=1,
    ),
    "a row twice in an index": carbon(
        pages=[ints(1, 2, encodings=[6, 3], blocks=struct.pack(">ihh", 4, 1, 1), fields={4: 8})]
    ),
    **{f"a {n.decode()} bomb": carbon(pages=[page(BOMB, compressor=n)]) for n in COMPRESS},
}
del BOMB


@pytest.mark.parametrize("case", CORRUPT)
def test_false_sizes_are_corrupt_before_they_are_allocated(allocated, case):
    with pytest.raises(CorruptDataError, match=r"part\.carbondata"):
        decode(CORRUPT[case])
    assert allocated() < MOST_ALLOCATED_BYTES


def first_file(samples, case):
    return min((samples / "carbon" / case).glob("*.carbondata")).read_bytes()


def test_file_cut_anywhere_is_corrupt(samples, read):
    data = first_file(samples, "w232_one_row")
    for size in [*range(0, len(data), 7), *range(len(data) - 16, len(data))]:
        with pytest.raises(CorruptDataError):
            decode(data[:size])
    with pytest.raises(CorruptDataError, match=r"part\.carbondata is cut"):
        read(data[:-1])


def test_damaged_page_is_corrupt_from_a_server_too(tmp_path):
    (tmp_path / "part.carbondata").write_bytes(carbon(rows=3))
    with (
        running(Node(f"rows={tmp_path}")) as [server],
        shardwire.connect(server.endpoint) as source,
        pytest.raises(CorruptDataError, match=r"part\.carbondata"),
    ):
        source[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "case",
    [
        "w154_nested",
        "w232_complex_dict",
        "w232_numeric_nulls",
        "w232_primitives_gzip",
        "w232_sorted_inverted_dict",
    ],
)
def test_random_damage_raises_only_our_errors_in_little_memory(samples, allocated, case):
    """Nothing is checksummed, so damage may also give other values, or look like a feature."""
    data, rng, corrupt = first_file(samples, case), random.Random(case), 0
    for _ in range(25):
        damaged = bytearray(data)
        for _ in range(3):
            damaged[rng.randrange(len(data))] = rng.choice([0, 127, 255, rng.randrange(256)])
        try:
            decode(bytes(damaged))
        except (CorruptDataError, ConfigError) as error:
            corrupt += isinstance(error, CorruptDataError)
    assert corrupt
    assert allocated() < MOST_ALLOCATED_BYTES
