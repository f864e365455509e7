"""What the client makes of a record's bytes, with and without `allow_pickle`."""

import collections
import copyreg
import datetime
import fractions
import io
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwire
from shardwire import ConfigError, CorruptDataError
from shardwire.records.restricted import load_restricted
from shardwire_core.pickle_opcodes import outline

PROTOCOLS = range(6)
NESTED = np.dtype([("at", [("x", "<f4"), ("y", ">i2")], (2,)), (("Name", "name"), "U3")])
DTYPES = [
    *["?", "i1", "u2", ">i4", "q", "f2", "f4", "f8", "g", "c8", "S3", "U2", ">U2", "V3"],
    *["M8[ns]", "M8[5s]", "m8[D]", NESTED],
    np.dtype([("a", "u1"), ("b", "f8")], align=True),
    np.dtype({"names": ["a"], "formats": ["i2"], "offsets": [3], "itemsize": 9}),
    np.dtype("f4", metadata={"unit": "m"}),
]
PLAIN = [
    (1, 2.5, "é", None, True, 1 << 80, 3 - 2j),
    {"a": [b"", b"\xff.", bytearray(), bytearray(b"\x80")], (1, 2): {frozenset({1}), 2}},
    [set(), frozenset(), collections.OrderedDict(b=1, a=[2])],
    [str(number) for number in range(12_000)],
]
RECONSTRUCT = np.zeros(1).__reduce__()[0]
FROMBUFFER = np.zeros(1).__reduce_ex__(5)[0]
SCALAR = np.int8(0).__reduce__()[0]


class Call:
    """Pickles as a call, with any state and items."""

    def __init__(self, function, *arguments, state=None, items=None):
        self.parts = function, arguments, state, None, items and iter(items)

    def __reduce__(self):
        return self.parts


class Thing:
    pass


def source_of(*records, **arguments):
    return shardwire.open(io.BytesIO(b"".join(records)), **arguments)


def array_with(*state, **more):
    return Call(RECONSTRUCT, np.ndarray, (0,), b"b", state=(1, *state), **more)


def struct_with(fields, size, flags=16):
    state = (3, "|", None, tuple(fields), fields, size, 1, flags)
    return Call(np.dtype, f"V{size}", False, True, state=state)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_plain_values_load_as_they_were(protocol):
    loaded = list(source_of(*(pickle.dumps(value, protocol) for value in PLAIN)))
    assert repr(loaded) == repr(PLAIN)


@pytest.mark.parametrize("allow_pickle", [False, True])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_arrays_load_as_pickle_loads_them_and_are_writable(protocol, allow_pickle):
    arrays = []
    for dtype in DTYPES:
        block = np.zeros((2, 3, 40), dtype)
        if block.dtype.kind != "V":
            block[...] = np.arange(240).reshape(2, 3, 40)
        frozen = block.copy()
        frozen.setflags(write=False)
        arrays += [block, block.T, block.transpose(1, 0, 2), block[:, ::2], block[:0], frozen]
        arrays += [block[1, 1, 1, ...]]
    records = [pickle.dumps((array, array.flatten()[:1], array), protocol) for array in arrays]
    for record, loaded in zip(records, source_of(*records, allow_pickle=allow_pickle), strict=True):
        assert loaded[0] is loaded[2]
        for ours, theirs in zip(loaded, pickle.loads(record), strict=True):
            assert type(ours) is np.ndarray and ours.flags.writeable
            assert (ours.dtype.__reduce__(), ours.strides) == (
                theirs.dtype.__reduce__(),
                theirs.strides,
            )
            assert np.array_equal(ours, theirs)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_scalars_and_dtypes_load_as_they_were(protocol):
    values = [np.ones(1, dtype)[0] for dtype in DTYPES] + [np.dtype(dtype) for dtype in DTYPES]
    values += [np.str_(""), np.bytes_(b""), np.datetime64("NaT", "s"), np.dtype("m8")]
    assert repr(source_of(pickle.dumps(values, protocol))[0]) == repr(values)


def test_python_2_containers_load():
    ordered = b"ccollections\nOrderedDict\n((l(lS'\\xe9'\naI1\naatR."
    data = b"c__builtin__\nbytearray\n(V\xff\nS'latin-1'\ntR."
    assert list(source_of(ordered, data)) == [{"é": 1}, bytearray(b"\xff")]


def test_a_value_that_holds_itself_loads():
    value = [np.arange(3)]
    value.append(value)
    loaded = source_of(pickle.dumps(value, 2))[0]
    assert loaded[1] is loaded and loaded[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize(
    ("value", "name"),
    [
        (Thing(), "Thing"),
        (fractions.Fraction(1, 3), "fractions.Fraction"),
        (np.array([1, None]), "'object'"),
        (np.zeros(1, [("a", "O")]), "'object'"),
        (np.ma.masked_array([1]), "numpy.ma"),
        ([set, {1}], ".set' itself"),
        (np.ndarray, "'numpy.ndarray' itself"),
    ],
)
def test_anything_else_is_named_and_needs_allow_pickle(value, name, protocol):
    record = pickle.dumps(value, protocol)
    with pytest.raises(ConfigError, match=f"{name}.*allow_pickle=True"):
        source_of(record)[0]
    assert type(source_of(record, allow_pickle=True)[0]) is type(value)


def test_a_registered_extension_is_no_way_in():
    copyreg.add_extension("datetime", "date", 240)
    try:
        record = pickle.dumps(datetime.date(2020, 1, 2), 2)
        assert pickle.loads(record).day == 2  # which fills the cache
        with pytest.raises(ConfigError, match="extension"):
            source_of(record)[0]
    finally:
        copyreg.remove_extension("datetime", "date", 240)


def _many_copies():
    data = bytes(100_000)
    return [Call(FROMBUFFER, data, np.dtype("u1"), (len(data),), "C") for _ in range(2000)]


def _deep_dtype():
    dtype = np.dtype("V0")
    for _ in range(40):
        dtype = struct_with({"a": (dtype, 0), "b": (dtype, 0)}, 0)
    return dtype


U1, I8 = np.dtype("u1"), np.dtype("i8")
WRONG = {
    "ndarray called": Call(np.ndarray, (1 << 30,), U1),
    "ndarray over a buffer": Call(np.ndarray, (1,), I8, bytes(8)),
    "array with no state": Call(RECONSTRUCT, np.ndarray, (1 << 30,), b"b"),
    "array of another class": Call(RECONSTRUCT, set, (0,), b"b"),
    "array larger than its data": array_with((1 << 30,), U1, False, b"x"),
    "array with a negative shape": array_with((-1,), np.dtype("V0"), False, b""),
    "array of 100 dimensions": array_with((1,) * 100, U1, False, b"x"),
    "array from a list": array_with((1,), I8, False, [1]),
    "dtype as text": Call(FROMBUFFER, bytes(8), "O", (1,), "C"),
    "dtype with no state": array_with((1,), Call(np.dtype, "u1", False, True), False, b"x"),
    "dtype that lists objects": Call(np.dtype, "i4,O", False, True),
    "field beyond its struct": struct_with({"a": (I8, 1 << 20)}, 8),
    "field as text": struct_with({"a": ("O", 0)}, 8),
    "dtype that doubles 40 times": _deep_dtype(),
    "scalar with no data": Call(SCALAR, np.dtype("V1000000000")),
    "item set in an array": Call(FROMBUFFER, b"x", U1, (1,), "C", items=[(0, 1)]),
    "item set in a blank array": array_with((1,), U1, False, b"x", items=[((), 1)]),
    "item set in a scalar": Call(SCALAR, np.dtype([("a", "u1")]), b"x", items=[("a", 1)]),
    "bytes from a number": Call(bytes, 1 << 30),
    "bytearray from a number": Call(bytearray, 1 << 30),
    "data copied over and over": _many_copies(),
    "another codec": b"c_codecs\nencode\n(Vabc\nVrot13\ntR.",
    "state for a name": b"c_codecs\nencode\n(N}V__defaults__\n)stb.",
    "state for a list": b"]}b.",
    "state twice": pickle.dumps(I8, 2)[:-1] + b"(K\x03V>\nNNNK\x00K\x00K\x00tb.",
    "bytearray grown under an array": (
        b"cnumpy.core.numeric\n_frombuffer\n(\x96\x01\0\0\0\0\0\0\0xq\x40"
        + pickle.dumps(U1, 2)[2:-1]
        + b"K\x01\x85VC\ntRh\x40K\x01a."
    ),
    "persistent id": b"]}\x86Q.",
    "outside buffer": b"\x97.",
    "cut and followed by another": b"\x80\x02]\x80\x02K\x01.",
    "empty stack": b".",
}


@pytest.mark.parametrize("case", WRONG)
def test_a_record_that_misuses_allowed_names_is_corrupt_and_allocates_little(case):
    record = WRONG[case] if isinstance(WRONG[case], bytes) else pickle.dumps(WRONG[case], 4)
    source = source_of(b"N.", record)
    assert source[0] is None
    tracemalloc.start()
    try:
        with pytest.raises(CorruptDataError, match=r"^Record 1 of default does not unpickle"):
            source[1]
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("record", [b"Nr\xff\xff\xff\x03.", b"Np60000000\n."])
def test_a_huge_memo_number_allocates_little(record):
    source = source_of(b"N.", record)
    assert source[0] is None
    tracemalloc.start()
    try:
        assert source[1] is None
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def from_one_pickler(protocol, *values):
    pickler = pickle.Pickler(file := io.BytesIO(), protocol)
    for value in values:
        pickler.dump(value)
    return file.getvalue()


@pytest.mark.parametrize("protocol", [4, 5])
def test_a_file_whose_records_share_a_memo_is_refused_before_any_loads_wrongly(protocol):
    stored = from_one_pickler(protocol, ["cat", "dog"], ["eel", "cat"], ["dog"])
    with pytest.raises(CorruptDataError, match=r"outside itself.*clear_memo.*check_pickles"):
        source_of(stored)
    unchecked = source_of(stored, check_pickles=False)
    assert unchecked[1] == ["eel", "eel"]
    assert protocol == 5 or unchecked.fingerprint == "v1-6f6a41f01dabd8efb62bab56a020e6e2"


@pytest.mark.parametrize("allow_pickle", [False, True])
@pytest.mark.parametrize("count", [1, 70_000])
@pytest.mark.parametrize("protocol", range(4))
def test_numbered_records_of_one_pickler_load_or_name_the_cause(protocol, count, allow_pickle):
    first, twice = [[] for _ in range(count)], ["twice"]
    stored = from_one_pickler(protocol, first, [twice, twice], [[], first])
    source = source_of(stored, allow_pickle=allow_pickle)
    assert source[1] == [["twice"], ["twice"]]
    with pytest.raises(CorruptDataError, match=r"Record 2 .*outside itself.*clear_memo"):
        source[2]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_records_of_one_pickler_that_share_nothing_load(protocol):
    values = [[number, str(number)] for number in range(100, 400)]
    assert list(source_of(from_one_pickler(protocol, *values))) == values


KEYS = {
    "deep": b")" + b"\x85" * 300_000,
    "shared": b")" + b"2\x86" * 80,
    "shared sets": b"(\x91q\0" + b"0(h\0(h\0\x91\x91q\0" * 80,
}
# Each hashes the value that it is given.
HASHINGS = {
    "SETITEM": b"}%bNs",
    "SETITEMS": b"}(NN%bNu",
    "DICT": b"(%bNd",
    "ADDITEMS": b"\x8f(%b\x90",
    "FROZENSET": b"(%b\x91",
    "set": b"(cbuiltins\nset\n]%bao",
    "frozenset": b"(cbuiltins\nfrozenset\n]%bao",
    "OrderedDict": b"(ccollections\nOrderedDict\n]]%baNaao",
    "OrderedDict's SETITEM": b"(ccollections\nOrderedDict\no%bNs",
    "a dtype's name": b"cnumpy\ndtype\n(VV1\n\x89\x88tR(K\3V|\nN]%ba}K\1K\1K\0tb",
}


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("hashing", HASHINGS)
def test_a_key_that_would_stall_or_crash_pythons_hash_is_corrupt(hashing, key):
    with pytest.raises(CorruptDataError, match=r"100 deep|far more parts|a dtype wrongly"):
        source_of(HASHINGS[hashing] % KEYS[key] + b".")[0]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_nested_and_shared_values_still_load_as_keys_and_at_any_depth_elsewhere(protocol):
    key, shared = (), ()
    for level in range(98):
        key, shared = (key, level), (shared, shared)
    looped = {"first": ()}
    looped[(1, 2)] = looped
    keyed = [{key: 1, (key, key): 2, 3: 4}, {key, frozenset({(key[0],)})}]
    keyed.append(collections.OrderedDict({key: 1, "a": 2}))
    loaded = source_of(pickle.dumps([keyed, {"value": shared}, looped], protocol))[0]
    assert loaded[0] == keyed and type(loaded[0][2]) is collections.OrderedDict
    assert loaded[1]["value"][0] is loaded[1]["value"][1]
    assert loaded[2][1, 2] is loaded[2]


def test_a_dtypes_flags_come_from_numpy_and_not_from_the_pickle():
    claims_objects = struct_with({"a": (I8, 0)}, 8, flags=63)
    array = source_of(pickle.dumps(array_with((1,), claims_objects, False, b"\x01" * 8)))[0]
    assert array.dtype.flags == np.dtype([("a", I8)]).flags


@settings(max_examples=500)
@given(st.sampled_from([2, 5]), st.integers(0, 10_000), st.binary(min_size=1, max_size=2))
def test_a_damaged_record_never_gives_an_array_of_objects(protocol, place, noise):
    record = bytearray(pickle.dumps([np.ones(2, NESTED), np.ones(2, "M8[s]")], protocol))
    place %= len(record)
    record[place : place + len(noise)] = noise
    try:
        value = load_restricted(bytes(record), outline(bytes(record)))
    except Exception as error:
        assert not isinstance(error, MemoryError | SystemError)
    else:
        for item in value if isinstance(value, list) else [value]:
            assert not (isinstance(item, np.ndarray) and item.dtype.hasobject)


@pytest.mark.parametrize("name", ["no_such_module\nThing", "datetime\nThing"])
def test_with_allow_pickle_a_missing_class_is_named(name):
    with pytest.raises(ConfigError, match=name.replace("\n", ".") + ".*missing"):
        source_of(f"c{name}\n)R.".encode(), allow_pickle=True)[0]


def test_allow_pickle_is_not_allowed_by_text():
    with pytest.raises(ConfigError, match="True or False"):
        source_of(b"N.", allow_pickle="false")


def test_decoding_stops_at_the_byte_budget():
    record = pickle.dumps([float(number) for number in range(1000)])
    view = source_of(record * 100)._view
    tracemalloc.start()
    try:
        read = view.read(np.arange(100), 1 << 20, None)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 1 < len(read.values) < 100
    assert read.size / 2 < held < read.size <= 1 << 20
