import datetime as dt
import operator
import random
import time
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwire
from shardwire import ConfigError
from shardwire_server.formats.tables import where
from shardwire_server.formats.tables.filtering import kept_rows
from support.parquet_files import count_decodes, ids, numbered, write, write_parts

NUMBERS = [
    *map(Decimal, ["-129", "-1", "0", "0.5", "1.0", "1.005", "127", "1e3", "1e20"]),
    2**64 - 1,
]
TEXTS = ["", "a", "it's", 'a "b"', "é", "AND"]
DAYS = [dt.date(1969, 12, 31), dt.date(2024, 2, 29)]
# Each column's type, its values, and what it is compared with.
COLUMNS = {
    "small": (pa.int8(), [-128, -1, 0, 1, 127], NUMBERS),
    "big": (pa.uint64(), [0, 1, 2**64 - 2, 2**64 - 1], NUMBERS),
    "real": (pa.float64(), [-0.0, 0.0, 0.5, 1e3, float("inf"), float("nan")], NUMBERS),
    "price": (pa.decimal128(6, 2), [*map(Decimal, ["-1", "0.5", "1", "1.01"])], NUMBERS),
    "text": (pa.string(), TEXTS, TEXTS),
    "long": (pa.large_string(), TEXTS, TEXTS),
    "day": (pa.date32(), DAYS, DAYS),
    "flag": (pa.bool_(), [True, False], [True, False]),
}
SIGNS = {
    "=": "eq",
    "==": "eq",
    "!=": "ne",
    "<>": "ne",
    "<": "lt",
    "<=": "le",
    ">": "gt",
    ">=": "ge",
}
_random = random.Random(0)
ROWS = [
    {name: _random.choice([None, *values]) for name, (_, values, _) in COLUMNS.items()}
    for _ in range(120)
]
PAGE = pa.RecordBatch.from_pylist(ROWS, pa.schema({k: v[0] for k, v in COLUMNS.items()}))


def literal(value):
    quoted = isinstance(value, str | dt.date)
    return "'" + str(value).replace("'", "''") + "'" if quoted else str(value)


@st.composite
def comparisons(draw):
    """Text, and what plain Python says of each row: True, False, or None for unknown."""
    name = draw(st.sampled_from(list(COLUMNS)))
    values = draw(st.lists(st.sampled_from(COLUMNS[name][2]), min_size=2, max_size=4))
    a, b, *_ = plain = [float(value) if name == "real" else value for value in values]
    first, second, *_ = written = list(map(literal, values))
    sign = draw(st.sampled_from(list(SIGNS)))
    compare = getattr(operator, SIGNS[sign])
    choices = [
        (f"{name} {sign} {first}", lambda x: compare(x, a)),
        (f"{first}{sign}`{name}`", lambda x: compare(a, x)),
        (f"{name} IN ({', '.join(written)})", lambda x: x in plain),
        (f"{name} not in [{','.join(written)}]", lambda x: x not in plain),
        (f"{name} BETWEEN {first} AND {second}", lambda x: a <= x <= b),
        (f"{name} IS NULL", None),
    ]
    text, holds = draw(st.sampled_from(choices))
    if holds is None:
        return text, [row[name] is None for row in ROWS]
    return text, [None if row[name] is None else holds(row[name]) for row in ROWS]


def negated(part):
    return f"NOT ({part[0]})", [None if each is None else not each for each in part[1]]


def joined(word, left, right):
    decisive = word == "OR"
    return f"({left[0]}) {word} ({right[0]})", [
        decisive if decisive in pair else None if None in pair else not decisive
        for pair in zip(left[1], right[1], strict=True)
    ]


def combined(parts):
    return parts.map(negated) | st.builds(joined, st.sampled_from(["AND", "OR"]), parts, parts)


@settings(max_examples=300)
@given(st.recursive(comparisons(), combined, max_leaves=4))
def test_a_filter_keeps_the_rows_that_plain_python_keeps(case):
    text, truths = case
    expected = [at for at, truth in enumerate(truths) if truth]
    assert kept_rows(where.parse(text), PAGE).tolist() == expected


PIECES = [
    *COLUMNS,
    *SIGNS,
    *[
        "(",
        ")",
        "[",
        "]",
        ",",
        ".",
        "'",
        "`",
        "1",
        "1e999",
        "'a'",
        "true",
        "and",
        "or",
        "not",
        "in",
        "is",
        "null",
    ],
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=5).map(" ".join) | st.text(max_size=9))
def test_any_text_is_a_filter_or_a_config_error(text):
    try:
        tree = where.parse(text)
        if set(where.columns_in(tree)) <= COLUMNS.keys():
            assert set(kept_rows(tree, PAGE)) <= set(range(len(ROWS)))
    except ConfigError as error:
        assert "'where'" in str(error)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    times = [dt.datetime(2024, 1, 1, hour) for hour in range(3)]
    columns = {
        "id": [0, 1, 2],
        "score": pa.array([0.1, 0.2, 1], pa.float32()),
        "ok": [True, False, None],
        "at": pa.array(times, pa.timestamp("us", "Asia/Tokyo")),
        "user": [{"age": 7}, None, {"age": 9}],
        "in stock": [b"a", b"b", b"c"],
        "nothing": [None] * 3,
    }
    return write(tmp_path_factory.mktemp("where") / "a.parquet", pa.table(columns))


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("score = 0.1", [0]),
        ("score > id", [0]),
        ("ok", [0]),
        ("not ok", [1]),
        ("ok is not None", [0, 1]),
        ("id = 0 OR id = 1 AND id = 2", [0]),
        ("NOT id = 0 AND id < 2", [1]),
        ("id NOT BETWEEN 1 AND 1", [0, 2]),
        ("at >= '2024-01-01 01:00'", [1, 2]),
        ("at = '2024-01-01T09:00:00+09:00'", [0]),
        ("user.age > 7 or user.age is null", [1, 2]),
        ('`in stock` in ("b", "c",)', [1, 2]),
        ("nothing = 1 or nothing in ('a')", []),
        ("id IN ()", []),
    ],
)
def test_the_grammar_means_what_sql_means(path, text, kept):
    assert ids(shardwire.open(path, where=text, columns="id")) == kept


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "its end"),
        ("id >", "its end"),
        ("id = 1 id", "AND, OR or the end"),
        ("(id = 1", "closing bracket"),
        ("id = NULL", "IS NULL"),
        ("id + 1 = 2", r"'\+ 1 = 2'"),
        ("'id' = 1", "backticks"),
        ("id = 'one'", "cannot compare id"),
        ("at > 'yesterday'", "cannot compare at"),
        ("user = 1", "cannot compare user"),
        ("scroe > 1", "'scroe'.*score"),
        ("user.aeg > 1", "'aeg'.*age"),
        pytest.param("(" * 5000 + "ok", "nested", id="deep"),
        (len, "is text"),
    ],
)
def test_bad_text_is_explained(path, text, words):
    with pytest.raises(ConfigError, match=words):
        shardwire.open(path, where=text)


def test_text_is_never_run(path, tmp_path):
    with pytest.raises(ConfigError, match="'where'"):
        shardwire.open(path, where=f"open('{tmp_path}/ran', 'w')")
    assert not (tmp_path / "ran").exists()


def test_rows_are_filtered_once_and_then_have_fixed_indices(tmp_path, monkeypatch):
    folder = write_parts(tmp_path, numbered(0, 90), 3, row_group_size=7)
    options = {"where": "id < 10 OR id >= 85", "columns": ["text"]}
    source = shardwire.open(folder, **options)
    assert source.shard_map.lengths.tolist() == [10, 0, 5]
    assert source.get_batch([-1, 10, 9]) == [{"text": f"row {id};"} for id in (89, 85, 9)]
    decodes = count_decodes(monkeypatch)
    assert len(shardwire.open(folder, **options)) == 15
    assert not decodes


def test_a_number_of_a_million_digits_is_refused_at_once():
    started = time.thread_time()
    with pytest.raises(ConfigError, match="cannot compare small"):
        kept_rows(where.parse("small = " + "9" * 1_000_000), PAGE)
    assert time.thread_time() - started < 5
