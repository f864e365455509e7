"""What it costs to read compressed files, counted in the bytes that are unpacked."""

import bz2
import gzip
import random
import shutil
from functools import partial

import pytest
import zstandard

import shardwire
from shardwire import Blocks, CorruptDataError, Plan
from shardwire_core.unpacking import Codec
from shardwire_server.formats import unpacking
from shardwire_server.storage import unpacked
from shardwire_server.storage.disk_cache import disk_cache
from shardwire_server.storage.local.files import LocalFiles
from shardwire_server.storage.unpacked import Layout, UnpackedFiles

MIB, LINE_BYTES = 1 << 20, 50_000
FILES, LINES = 3, 671  # just under 32 MiB a file
SIZE = FILES * LINES * LINE_BYTES


def line(number):
    start = b'[%d, "%s' % (number, random.Random(number).randbytes(200).hex().encode())
    return start.ljust(LINE_BYTES - 3) + b'"]\n'


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for file in range(FILES):
        text = b"".join(map(line, range(file * LINES, (file + 1) * LINES)))
        (folder / f"whole-{file}.jsonl.zst").write_bytes(zstandard.compress(text))
        frames = (
            zstandard.compress(text[at : at + 700_000]) for at in range(0, len(text), 700_000)
        )
        (folder / f"frames-{file}.jsonl.zst").write_bytes(b"".join(frames))
    return folder


@pytest.fixture
def passes(monkeypatch):
    """Gives the bytes that were unpacked since the last call, in multiples of the corpus."""
    sizes, real = [], unpacked.unpacked

    def counted(*arguments, **options):
        for chunk in real(*arguments, **options):
            sizes.append(len(chunk))
            yield chunk

    def since():
        total = sum(sizes)
        sizes.clear()
        return total / SIZE

    for module in unpacked, unpacking:
        monkeypatch.setattr(module, "unpacked", counted)
    return since


def read(source, shuffle):
    plan = Plan(source, 3, seed=3, shuffle=shuffle)
    with source.stream(plan, max_bytes=2 * MIB) as batches:
        assert [[record[0] for record in batch] for batch in batches] == list(map(list, plan))


def test_a_corpus_that_fits_is_unpacked_once_and_once_more_if_it_is_evicted(
    corpus, tmp_path, passes
):
    opened = partial(shardwire.open, corpus / "whole-*", cache_dir=tmp_path)
    read(opened(), True)
    assert passes() == 1
    read(source := opened(), True)
    assert passes() == 0
    for folder in tmp_path.glob("data-*/[0-9]*"):
        shutil.rmtree(folder)
    read(source, True)
    assert passes() == 1


@pytest.mark.parametrize(
    ("name", "shuffle", "cache", "most"),
    [
        ("whole", Blocks("12MiB"), 40, 6),  # the open blocks come up at both ends of an epoch
        ("whole", False, 72, 5.5),  # hints run 32 MiB ahead of stored order
        ("frames", Blocks("12MiB"), 40, 2),
    ],
)
def test_a_corpus_larger_than_the_cache_has_a_bounded_cost(
    corpus, tmp_path, passes, name, shuffle, cache, most
):
    source = shardwire.open(corpus / f"{name}-*", cache_dir=tmp_path, cache_size=cache * MIB)
    assert passes() == 1
    read(source, shuffle)
    assert 0.5 < passes() < most
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.entry")) <= cache * MIB


def test_without_a_disk_cache_pieces_stay_in_memory(corpus, passes):
    source = shardwire.open(corpus / "whole-*", cache_size=0)
    read(source, True)
    assert passes() == 2


def test_a_damaged_piece_is_unpacked_again(corpus, tmp_path):
    source = shardwire.open(corpus / "whole-0.jsonl.zst", cache_dir=tmp_path)
    for path in tmp_path.rglob("*.entry"):
        path.chmod(0o600)
        path.write_bytes(path.read_bytes().replace(b"[1", b"[2"))
    read(source, False)


def test_a_file_that_no_scan_has_checked_is_kept_only_if_it_is_sound(tmp_path):
    def files(data, size, codec=None):
        (tmp_path / "a").write_bytes(data)
        cache = partial(disk_cache, str(tmp_path), 99 * MIB)
        return UnpackedFiles(LocalFiles([str(tmp_path / "a")]), [Layout(size, None, codec)], cache)

    text = b"".join(map(line, range(50)))
    packed = gzip.compress(text, 1)
    bad = files(packed[:-8] + bytes(8), len(text))
    for _ in range(2):
        with pytest.raises(CorruptDataError, match="does not unpack"):
            bad.read(0, [(0, 9)])
    for size in len(text) - 1, len(text) + 1:
        with pytest.raises(CorruptDataError, match=f"does not unpack to {size:,} bytes"):
            files(packed, size).read(0, [(0, 9)])
    assert files(packed, len(text)).read(0, [(MIB - 5, 400)]) == [text[MIB - 5 :][:400]]
    assert files(bz2.compress(b"abc"), 3, Codec(bz2.BZ2Decompressor, 64)).read(0, [(1, 2)]) == [
        b"bc"
    ]
