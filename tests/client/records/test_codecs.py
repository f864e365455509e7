"""Cells that pycarbon's and Petastorm's codecs wrote, and the pickle that names those codecs."""

import collections
import io
import pickle
import struct
import sys
import types
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import shardwire
from shardwire import ConfigError, CorruptDataError
from shardwire.records.unischema import codecs_of
from support.cluster import Node, running
from support.small_datasets import npy

RNG = np.random.default_rng(0)
GREY, RGB = (
    RNG.integers(256, size=(5, 7), dtype="u1"),
    RNG.integers(256, size=(5, 7, 3), dtype="u1"),
)
ARRAYS = [GREY, np.asfortranarray(RGB / 3), np.zeros((0, 3), ">i4"), np.array("é"), np.array(True)]


def written(save, *arguments, **options):
    file = io.BytesIO()
    save(file, *arguments, **options)
    return file.getvalue()


def npz(array):
    return written(np.savez_compressed, arr=array)


def image(pixels, format="PNG"):
    return written(Image.fromarray(pixels).save, format)


def write(folder, columns, unischema=None):
    table = pa.table(columns)
    pq.write_table(table, folder / "part.parquet")
    if unischema is not None:
        schema = table.schema.with_metadata({"dataset-toolkit.unischema.v1": unischema})
        pq.write_metadata(schema, folder / "_common_metadata")
    return folder


def assert_identical(found, wanted):
    np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.fixture
def pickled(monkeypatch):
    """Pickles a Unischema of (name, dtype, shape, codec), with classes laid out as Petastorm's."""
    for name in ("petastorm", "petastorm.unischema", "petastorm.codecs"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))

    def define(module, name, *bases):
        return vars(sys.modules[module]).setdefault(name, type(name, bases, {"__module__": module}))

    def pickled(*fields, protocol=2):
        row = collections.namedtuple("Row", "name numpy_dtype shape codec nullable")
        field = define("petastorm.unischema", "UnischemaField", row)
        schema = define("petastorm.unischema", "Unischema")()
        schema._fields = collections.OrderedDict(
            (name, field(name, dtype, shape, codec and define("petastorm.codecs", codec)(), True))
            for name, dtype, shape, codec in fields
        )
        return pickle.dumps(schema, protocol)

    return pickled


@pytest.mark.parametrize(("codec", "encode"), [("ndarray", npy), ("compressed_ndarray", npz)])
def test_declared_arrays_keep_their_type_and_shape(tmp_path, codec, encode):
    cells = [*map(encode, ARRAYS), None]
    source = shardwire.open(write(tmp_path, {"x": cells}), codecs={"x": codec})
    for row, array in zip(source[:-1], ARRAYS, strict=True):
        assert_identical(row["x"], array)
        assert row["x"].flags.writeable
    assert source[-1] == {"x": None}
    assert source.get_table(range(len(cells)))["x"].to_pylist() == cells


@pytest.mark.parametrize("pixels", [GREY, RGB, GREY.astype("u2") * 257], ids=["grey", "rgb", "u2"])
def test_png_gives_its_exact_pixels(tmp_path, pixels):
    source = shardwire.open(write(tmp_path, {"x": [image(pixels)]}), codecs="x:image")
    assert_identical(source[0]["x"], pixels)


def test_jpeg_is_in_rgb_order(tmp_path):
    red = np.full((8, 8, 3), (250, 10, 10), np.uint8)
    source = shardwire.open(write(tmp_path, {"x": [image(red, "JPEG")]}), codecs="x:jpg")
    np.testing.assert_allclose(source[0]["x"].astype(int), red, atol=3)


@pytest.mark.parametrize("case", ["w154_mnist_like", "w232_mnist_like"])
def test_common_metadata_of_carbon_files_gives_the_codecs_to_a_client(samples, case):
    with (
        running(Node(f"digits={samples / 'carbon' / case}")) as [server],
        shardwire.connect(server.endpoint) as source,
    ):
        stored = source.get_table(range(len(source))).to_pylist()
        for row, cells in zip(pickle.loads(pickle.dumps(source)), stored, strict=True):
            assert_identical(row["image"], np.load(io.BytesIO(cells["image"])))
            assert_identical(row["png"], np.array(Image.open(io.BytesIO(cells["png"]))))
            assert row["image"].shape == (28, 28)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_unischema_is_read_in_every_pickle_protocol(tmp_path, pickled, protocol):
    unischema = pickled(
        ("a", np.uint8, (5, None), "NdarrayCodec"),
        ("b", np.uint8, (5, 7), "CompressedNdarrayCodec"),
        ("c", np.uint8, (5, 7, 3), "CompressedImageCodec"),
        ("n", np.uint8, (), "ScalarCodec"),
        ("s", np.str_, (), "ScalarCodec"),
        ("d", np.float32, None, None),
        protocol=protocol,
    )
    columns = {"a": [npy(GREY)], "b": [npz(GREY)], "c": [image(RGB)], "n": [200], "s": ["é"]}
    row = shardwire.open(write(tmp_path, columns | {"d": [0.5]}, unischema))[0]
    wanted = [GREY, GREY, RGB, np.uint8(200), "é", np.float32(0.5)]
    for found, value in zip(row.values(), wanted, strict=True):
        assert_identical(found, value)


def test_field_in_capitals_applies_to_the_column_that_a_writer_lowered(tmp_path, pickled):
    unischema = pickled(("Image", np.uint8, (5, 7), "NdarrayCodec"))
    row = shardwire.open(write(tmp_path, {"image": [npy(GREY)]}, unischema))[0]
    assert_identical(row["image"], GREY)


def test_unknown_codec_is_named_and_declared_codecs_replace_it(tmp_path, pickled):
    write(tmp_path, {"x": [npy(GREY)]}, pickled(("x", np.uint8, (5, 7), "HomeMadeCodec")))
    with pytest.raises(ConfigError, match=r"'x'.*HomeMadeCodec.*`codecs`"):
        shardwire.open(tmp_path)[0]
    assert_identical(shardwire.open(tmp_path, codecs={"x": "NdarrayCodec"})[0]["x"], GREY)
    assert shardwire.open(tmp_path, codecs={})[0] == {"x": npy(GREY)}


@pytest.mark.parametrize(
    "program",
    [
        "cos\nmkdir\n(V{}\ntR.",
        "cbuiltins\nopen\n(V{}\nVw\ntR.",
        "c__builtin__\neval\n(Vopen('{}', 'w')\ntR.",
        "(V{}\nVw\nibuiltins\nopen\n.",
        "cnumpy\nsavetxt\n(V{}\n(I1\nltR.",
    ],
)
def test_pickle_that_tries_to_run_something_runs_nothing(tmp_path, program):
    trace = tmp_path / "trace"
    pickled = program.format(trace).encode()
    with pytest.raises(ConfigError, match="Unischema"):
        shardwire.open(write(tmp_path, {"x": [1]}, pickled))[0]
    assert not trace.exists()
    pickle.loads(pickled)
    assert trace.exists()


@pytest.mark.parametrize(
    "pickled",
    [
        b"\x80\x02}",
        b"\x80\x04\x8e" + struct.pack("<q", 1 << 40) + b".",
        b"\x80\x02Nr\xff\xff\xff\x7f.",
        b"\x80\x02})" + b"2\x86" * 100 + b"Ns.",
        b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.",
    ],
    ids=["cut", "huge bytes", "huge memo", "key that doubles", "deep key"],
)
def test_damaged_unischema_is_refused(tmp_path, pickled):
    with pytest.raises(ConfigError, match="Unischema"):
        shardwire.open(write(tmp_path, {"x": [1]}, pickled))[0]


def zipped(data, method):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        archive.writestr("arr.npy", data)
    return file.getvalue()


HUGE = written(
    np.lib.format.write_array_header_1_0,
    {"descr": "<f8", "fortran_order": False, "shape": (1 << 40,)},
)
GOOD = {"ndarray": npy(GREY), "compressed_ndarray": npz(GREY), "image": image(GREY)}
BAD = {
    "no array": ("ndarray", b"text"),
    "cut array": ("ndarray", npy(GREY)[:-1]),
    "huge array": ("ndarray", HUGE),
    "objects": ("ndarray", npy(np.array([{}]))),
    "cut archive": ("compressed_ndarray", npz(GREY)[:-30]),
    "huge compressed array": ("compressed_ndarray", zipped(HUGE, zipfile.ZIP_DEFLATED)),
    "bzip2": ("compressed_ndarray", zipped(npy(GREY), zipfile.ZIP_BZIP2)),
    "cut image": ("image", image(RGB)[:60]),
    "other kind of image": ("image", image(GREY, "GIF")),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_cell_is_named_and_its_neighbour_is_still_read(tmp_path, case):
    codec, cell = BAD[case]
    source = shardwire.open(write(tmp_path, {"x": [GOOD[codec], cell]}), codecs={"x": codec})
    with pytest.raises(CorruptDataError, match=rf"'x' in row 1 of .*part\.parquet .* as {codec}"):
        source.get_batch([0, 1])
    assert_identical(source[0]["x"], GREY)


def test_colour_png_of_16_bits_is_refused_and_not_cut_to_8(tmp_path):
    cell = bytearray(image(RGB))
    cell[24] = 16
    with pytest.raises(CorruptDataError, match="16-bit colour"):
        shardwire.open(write(tmp_path, {"x": [bytes(cell)]}), codecs="x:image")[0]


@pytest.mark.parametrize(
    ("codecs", "message"),
    [
        ({"y": "image"}, "column.*'y'"),
        ({"x": "video"}, "codec.*'video'"),
        ({"n": "image"}, "needs binary, but 'n' is int64"),
        ("image", "a codec for each column"),
        (["x"], "a codec for each column"),
    ],
)
def test_wrong_declaration_is_explained(tmp_path, codecs, message):
    with pytest.raises(ConfigError, match=message):
        shardwire.open(write(tmp_path, {"x": [b""], "n": [1]}), codecs=codecs)[0]


def test_a_unischema_whose_frozen_sets_would_take_for_ever_to_compare_is_refused():
    doubling = b"(\x91q\0" + b"0(h\0(h\0\x91\x91q\0" * 80
    with pytest.raises(ConfigError, match="cannot be read"):
        codecs_of(b"(" + doubling * 2 + b"\x91.", "data")
