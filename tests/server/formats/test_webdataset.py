import gzip
import io
import json
import runpy
import tarfile

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwire
from shardwire import CorruptDataError
from shardwire.records.parts import parts_of
from shardwire_core.tar import Members, TarError
from shardwire_server.formats import webdataset
from shardwire_server.storage.local.files import LocalFiles
from support.part_files import members_of, tar_of

SAMPLES = [{"__key__": f"{n}", "cls": b"%d" % n, "jpg": bytes([n]) * 700} for n in range(3)]
TAR = tar_of(members_of(SAMPLES))
END = 3 * 2560


@pytest.fixture
def read(tmp_path):
    def read(data, name="a.tar"):
        (tmp_path / name).unlink(missing_ok=True)
        (tmp_path / name).write_bytes(data)
        with shardwire.open(tmp_path / name, cache_dir=tmp_path / "cache") as source:
            return list(source)

    return read


def entry(name, type, **fields):
    info = tarfile.TarInfo(name)
    info.type = type
    for key, value in fields.items():
        setattr(info, key, value)
    return info


def test_records_are_those_of_the_webdataset_library(samples):
    digest = runpy.run_path(samples / "more/canon.py")["digest"]
    cases = json.loads((samples / "more/cases.json").read_text())
    cases = [c for c in cases if c["format"] == "webdataset" and "apple" not in c["name"]]
    assert len(cases) == 3
    for case in cases:
        with shardwire.open(f"{samples}/more/{case['paths']}") as source:
            assert list(map(digest, source)) == case["records"]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.text("ab/é.", min_size=1, max_size=300), st.binary(max_size=600))),
    st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]),
)
def test_members_are_those_that_tarfile_finds(members, format):
    data = tar_of([(name + "x", content) for name, content in members], format)
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        expected = [(each.name, each.offset, each.offset_data, each.size) for each in tar]
    assert list(Members(lambda at, size: data[at : at + size])) == expected


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_the_size_of_a_member_over_8_gib_is_read(format):
    header = entry("a.mp4", tarfile.REGTYPE, size=9 << 30).tobuf(format)
    assert [*Members(lambda at, size: header[at : at + size])] == [
        ("a.mp4", 0, len(header), 9 << 30)
    ]


def test_a_long_name_may_stand_in_the_prefix(read):
    key = "d" * 90 + "/" + "k" * 90
    assert read(tar_of([(key + ".txt", b"x")], tarfile.USTAR_FORMAT)) == [
        {"__key__": key, "txt": b"x"}
    ]


def test_litter_links_and_folders_do_not_split_a_sample(read):
    members = [
        (entry("d", tarfile.DIRTYPE), b""),
        ("d/._a.jpg", b"fork"),
        ("d/a.JPG", b"image"),
        ("d/._a.txt", b"fork"),
        ("d/.DS_Store", b"finder"),
        ("__MACOSX/d/._a.txt", b"fork"),
        (entry("d/b.jpg", tarfile.SYMTYPE, linkname="a.JPG"), b""),
        ("README", b"text"),
        ("d/a.txt", b"\xef\xbb\xbfa\r\n"),
    ]
    expected = {"__key__": "d/a", "jpg": b"image", "txt": b"\xef\xbb\xbfa\r\n"}
    assert read(tar_of(members), "A.TAR") == [expected]


@pytest.mark.parametrize(
    ("name", "compress"),
    [("a.tgz", gzip.compress), ("a.tar", gzip.compress), ("a.tar.zst", zstandard.compress)],
)
def test_a_compressed_tar_is_known_by_its_bytes(read, name, compress):
    assert read(compress(TAR), name) == SAMPLES


@pytest.mark.parametrize("size", [0, 100, 512, 1024, 1800, 2560, 2600, END, END + 100, END + 1100])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_cut_tar_is_refused(read, size, compress):
    with pytest.raises(CorruptDataError, match=rf"a\.tar ends at byte {size:,} without"):
        read(compress(TAR[:size]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TAR[:2563] + b"x" + TAR[2564:], "damaged header at byte 2,560"),
        (TAR[:2560] + bytes(512) + TAR[3072:], "goes on after the zeros at byte 2,560"),
        (TAR + TAR, "several tars were joined"),
        (b"<html>" * 200, "does not start with a tar header"),
        (tar_of([("a.jpg", b""), ("a.JPG", b"")]), "second part 'jpg' in 'a', at byte 512"),
        (tar_of([(entry("a.bin", tarfile.GNUTYPE_SPARSE), b"")]), "sparse file"),
        (tar_of([(entry("x", tarfile.XHDTYPE), b"99 path=a\n")]), "damaged extended header"),
        (tar_of([(entry("x", tarfile.XHDTYPE), b"10 path=a\n")]), "lacks the header"),
        (entry("x", tarfile.XHDTYPE, size=1 << 30).tobuf(), "the limit is 16 MiB"),
        (entry("a.b", tarfile.REGTYPE, size=1 << 70).tobuf(tarfile.GNU_FORMAT), "is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named_with_its_place(read, data, message):
    with pytest.raises(CorruptDataError, match=rf"a\.tar .*{message}"):
        read(data)


def test_a_record_that_is_no_sample_is_refused():
    for end in (0, 1000, 2561, 5120):
        with pytest.raises(TarError, match=r"whole members|one sample"):
            parts_of(TAR, 0, end)


def test_indexing_skips_long_members_and_happens_once(tmp_path, monkeypatch):
    members = [(f"{n}.mp4", bytes([n]) * (300_000 + n)) for n in range(20)]
    (tmp_path / "a.tar").write_bytes(tar_of(members))
    scan, read, sizes = webdataset.scan_samples, LocalFiles.read, []

    def counting_read(self, file, ranges):
        sizes.extend(size for _, size in ranges)
        return read(self, file, ranges)

    def counting_scan(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(LocalFiles, "read", counting_read)
            return scan(*arguments)

    for each in (counting_scan, None):
        monkeypatch.setattr(webdataset, "scan_samples", each)
        with shardwire.open(tmp_path, cache_dir=tmp_path / "cache") as source:
            assert [record["mp4"] for record in source] == [data for _, data in members]
    assert 0 < sum(sizes) < 150_000
