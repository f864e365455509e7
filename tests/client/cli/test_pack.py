import bz2
import codecs
import errno
import gzip
import io
import lzma
import os
import pickle
import resource
import signal
import tarfile
import zipfile
from contextlib import suppress
from functools import partial
from itertools import chain, repeat
from pathlib import Path

import bagz
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import shardwire
from shardwire.cli.pack.destination import Destination
from shardwire.cli.pack.inputs import CHUNK_BYTES
from shardwire.cli.pack.lines import count_lines, split_lines, text_of
from shardwire.cli.pack.shards import write_dataset
from shardwire_core.errors import ShardwireError
from shardwire_protos.limits import MAX_RECORD_BYTES
from support.commands import fails, on_a_terminal, run, started, succeeds, wait_until
from support.modes import mode_of, public_folder
from support.shards import read_bag


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create(files: dict[str, bytes]) -> None:
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def tree() -> dict[Path, bytes | None]:
    return {path: path.read_bytes() if path.is_file() else None for path in Path().rglob("*")}


@pytest.mark.parametrize("name", ["one.bag", "one.bagz", "new/dir/é x@3.bagz", "many@9.bag"])
def test_records_come_back_in_the_order_of_the_input(name):
    create({"z": b"0", "d/.hid": b"1", "d/B": b"", "d/a/x": b"\0\xff", "d/a.txt": b"4", "a": b"5"})
    Path(os.fsdecode(b"d/\xff")).symlink_to("../z")
    assert "packed 7 records" in succeeds(
        "pack", "z", "d", "a", "--hidden", "--follow-links", "-o", name
    )
    assert read_bag(Path(name)) == [b"0", b"1", b"", b"\0\xff", b"4", b"0", b"5"]
    assert not list(Path().rglob(".shardwire*"))


def packed(*inputs, name="t.bagz", **flags):
    write_dataset(inputs, Destination(name, force=True), **flags)
    return read_bag(Path(name))


def test_hidden_names_in_a_folder_are_left_out_unless_named_or_asked_for():
    create({"d/.env": b"secret", "d/.git/config": b"secret", "d/a": b"a", "d/sub/._a": b"fork"})
    assert packed("d") == [b"a"]
    assert packed("d/.env", "d/.git") == [b"secret", b"secret"]
    assert packed("d", hidden=True) == [b"secret", b"secret", b"a", b"fork"]


@pytest.mark.parametrize("target", ["../d-private", "../d-private/key"])
def test_a_link_out_of_the_folder_is_refused_unless_named_or_asked_for(target):
    create({"d/a": b"a", "d-private/key": b"secret"})
    Path("d/b").symlink_to("a")
    Path("folder").symlink_to("d")
    assert packed("folder") == [b"a", b"a"]
    Path("d/c").symlink_to(target)
    with pytest.raises(shardwire.ConfigError, match=r"d/c is a link to .*--follow-links"):
        packed("d")
    assert packed("d/c") == [b"secret"]
    assert packed("d", follow_links=True) == [b"a", b"a", b"secret"]


@pytest.mark.parametrize("lines", [False, True])
@pytest.mark.parametrize("target", [".env", ".git", ".git/key", "sub/.env", ".link", "..old/key"])
def test_a_link_to_a_hidden_name_is_refused_unless_named_or_asked_for(target, lines):
    create({f"d/{name}": b"secret" for name in (".env", ".git/key", "sub/.env", "..old/key")})
    Path("d/.link").symlink_to(".env")
    Path("d/config").symlink_to(target)
    with pytest.raises(shardwire.ConfigError, match=r"d/config is a link to .*hidden"):
        packed("d", lines=lines)
    assert packed("d/config", lines=lines) == [b"secret"]
    assert packed("d", lines=lines, follow_links=True) == [b"secret"]
    assert packed("d", lines=lines, hidden=True) == [b"secret"] * 6


@pytest.mark.parametrize("given", [".mounts", ".mounts/volume"])
def test_a_kubernetes_volume_is_packed_once_and_without_its_hidden_keys(given):
    volume, version = Path(".mounts/volume"), "..2026_01_02_03_04_05.678"
    create({f"{volume}/{version}/{name}": name.encode() for name in ("a", "sub/b", ".env")})
    (volume / "..data").symlink_to(version)
    for name in ("a", "sub", ".env"):
        (volume / name).symlink_to(f"..data/{name}")
    assert packed(given) == [b"a", b"sub/b"]
    (volume / "config").symlink_to("..data/.env")
    with pytest.raises(shardwire.ConfigError, match=r"config is a link to .*hidden"):
        packed(given)


@pytest.mark.parametrize(("private", "mode"), [(None, 0o644), ("d/b", 0o600), ("d", 0o600)])
def test_shards_are_as_private_as_their_inputs(private, mode, monkeypatch):
    with public_folder() as folder:
        monkeypatch.chdir(folder)
        create({"d/a": b"a", "d/b": b"b"})
        if private:
            os.chmod(private, 0o700)
        packed("d", name="t@2.bagz")
        assert [mode_of(shard) for shard in folder.glob("*.bagz")] == [mode, mode]


def test_no_flipped_bit_gives_a_wrong_record():
    # Frames of 16 and 32 bytes, so that one bit can make an offset equal to its neighbour.
    records = [b"abc", b"def", b"0123456789abcdefghi", b"", b"x" * 99, b"last"]
    create({"lines": b"\n".join(records)})
    assert packed("lines", lines=True) == records
    whole = Path("t.bagz").read_bytes()
    for bit in range(8 * len(whole)):
        flipped = int.from_bytes(whole, "little") ^ 1 << bit
        Path("flipped.bagz").write_bytes(flipped.to_bytes(len(whole), "little"))
        with suppress(shardwire.CorruptDataError), shardwire.open("flipped.bagz") as source:
            assert len(source) == len(records), bit
            for some in ([0], [1], [2], [3], [4], [5], [0, 1, 2, 4, 5]):
                with suppress(shardwire.CorruptDataError):
                    assert source.get_batch(some) == [records[at] for at in some], bit


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_compressed_lines_are_unpacked_whatever_their_name_and_refused_if_cut(compress):
    whole = compress(codecs.BOM_UTF8 + b"a\r\nb") + compress(b"c\n" + b"d" * 5000)
    create({"whole": whole, "cut": whole[:-1], "more": whole + b"text"})
    assert packed("whole", lines=True) == [b"a", b"bc", b"d" * 5000]
    assert packed("whole") == [whole]
    for name in ("cut", "more"):
        with pytest.raises(shardwire.CorruptDataError, match=name):
            packed(name, lines=True)


TEXT = b'{"a": 1}\n{"a": 2}\n'


def written_by(write) -> bytes:
    write(file := io.BytesIO())
    return file.getvalue()


def tar(file, format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        member = tarfile.TarInfo("a.jsonl")
        member.size = len(TEXT)
        archive.addfile(member, io.BytesIO(TEXT))


def zipped(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.jsonl", TEXT)


NOT_LINES = [
    ("a tar archive", written_by(tar)),
    ("a tar archive", written_by(partial(tar, format=tarfile.GNU_FORMAT))),
    ("a zip archive", written_by(zipped)),
    ("a Parquet file", written_by(partial(pq.write_table, pa.table({"text": ["a\nb"]})))),
    ("an xz file", lzma.compress(TEXT)),
    ("a bzip2 file", bz2.compress(TEXT)),
    ("a pickle", pickle.dumps(["a\nb"], 5)),
    ("UTF-16", TEXT.decode().encode("utf-16")),
    ("NUL byte in line 1", TEXT.decode().encode("utf-16-le")),
    ("NUL byte in line 1", written_by(partial(np.save, arr=np.arange(20)))),
    ("NUL byte in line 1", gzip.compress(gzip.compress(TEXT, mtime=0), mtime=0)),
    ("NUL byte in line 200,001", TEXT * 100_000 + bytes(100)),
]


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstandard.compress])
@pytest.mark.parametrize(("cause", "data"), NOT_LINES, ids=[cause for cause, _ in NOT_LINES])
def test_what_is_not_lines_of_text_is_refused_by_name(cause, data, compress):
    create({"d/a.jsonl": TEXT, "d/b.jsonl": compress(data)})
    with pytest.raises(shardwire.ConfigError, match=f"d/b.jsonl .*{cause}"):
        packed("d", lines=True)
    assert os.listdir() == ["d"]


@pytest.mark.parametrize(
    "line", [b"PAR1 is a gene", b"x" * 256 + b"mustard", b"PK", "é€".encode("cp1252"), b"\x1b[0m"]
)
def test_text_that_resembles_another_kind_of_file_is_packed(line):
    create({"a": line + b"\nb\n"})
    assert packed("a", lines=True) == [line, b"b"]


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (b"a\rb\r\rc", [b"a", b"b", b"", b"c"]),
        (b"a\r", [b"a"]),
        (b"a\rb\rc\r\n", [b"a", b"b", b"c"]),
        (b"a\r\nb\rc\n\n", [b"a", b"b\rc", b""]),
        (b"", []),
    ],
)
@pytest.mark.parametrize("size", [1, 100])
def test_a_lone_cr_ends_a_line_where_most_lines_end_so(text, lines, size):
    start = b"0123456789" * 30 if text else b""  # or all of it would be read at once
    text, lines = start + text, [start + line for line in lines[:1]] + lines[1:]
    chunks = [text[at : at + size] for at in range(0, len(text), size)]
    count, at_returns = count_lines(text_of(chunks, "t"), "t")
    assert (count, [*split_lines(text_of(chunks, "t"), at_returns, "t")]) == (len(lines), lines)


def test_shards_differ_by_at_most_one_record():
    succeeds("pack", "--lines", "-", "-o", "t@4.bag", input=b"x\n" * 10)
    assert [len(read_bag(path)) for path in sorted(Path().iterdir())] == [3, 3, 2, 2]


def test_lines_lose_their_endings_and_byte_order_mark_and_nothing_else():
    bom = codecs.BOM_UTF8
    long = b"x" * (2 * CHUNK_BYTES + 1)
    create({"a": bom + b"one\r\n\r\nt\rwo \n", "empty": b"", "mark": bom, "b": long + b"\nend"})
    arguments = ["a", "empty", "-", "mark", "b", "-o", "t@2.bagz"]
    succeeds("pack", "--lines", *arguments, input=bom + b"in\r\n\xff")
    assert read_bag(Path("t@2.bagz")) == [b"one", b"", b"t\rwo ", b"in", b"\xff", long, b"end"]


def test_lines_come_from_a_pipe_that_is_named_by_path():
    succeeds("pack", "--lines", "/dev/stdin", "-o", "t@2.bag", input=b"a\nb\nc\n")
    assert read_bag(Path("t@2.bag")) == [b"a", b"b", b"c"]


def test_flags_come_from_the_environment():
    variables = {"SHARDWIRE_PACK_OUTPUT": "t.bag", "SHARDWIRE_PACK_LINES": "1"}
    succeeds("pack", "-", input=b"a\nb\n", env=variables)
    assert read_bag(Path("t.bag")) == [b"a", b"b"]


def test_an_existing_shard_is_kept_without_force():
    create({"a": b"new", "t-00001-of-00002.bag": b"old"})
    before = tree()
    assert "--force" in fails(2, "pack", "a", "-o", "t@2.bag")
    assert tree() == before


@pytest.mark.parametrize("name", ["t.bag", "t@2.bag"])
def test_force_leaves_a_reader_of_the_old_files_unharmed(name):
    succeeds("pack", "--lines", "-", "-o", name, input=b"old\n" * 5000)
    reader = bagz.Reader(name)
    succeeds("pack", "--lines", "-", "-o", name, "--force", input=b"new\n")
    assert reader.read() == [b"old"] * 5000
    assert read_bag(Path(name)) == [b"new"]


def test_output_with_a_long_suffix_is_not_packed_either():
    create({"a": b"a"})
    for _ in range(2):
        succeeds("pack", ".", "-o", "t@2.v1.bag", "--force")
    assert read_bag(Path("t@2.v1.bag")) == [b"a"]


def test_output_inside_the_input_is_never_packed():
    create({"a": b"a", "sub/b": b"b", ".shardwire-pack-killed/new-0.bag": b"stale"})
    succeeds("pack", ".", "-o", "sub/t@2.bag")
    Path("link").symlink_to("sub/t-00000-of-00002.bag")
    succeeds("pack", ".", "-o", "sub/t@2.bag", "--force")
    assert read_bag(Path("sub/t@2.bag")) == [b"a", b"b"]

    result = run("pack", ".", "-o", "sub/t@3.bag")
    assert read_bag(Path("sub/t@3.bag")) == read_bag(Path("sub/t@2.bag"))
    assert result.returncode == 0
    assert b"t-00000-of-00002.bag" in result.stderr


@pytest.mark.parametrize(
    ("status", "arguments", "cause"),
    [
        (2, ["a", "missing", "-o", "new/t@2.bag"], "'missing'"),
        (2, ["empty", "-o", "t.bag"], "no files"),
        (2, ["--lines", "-", "-o", "t.bag"], "no lines"),
        (2, ["-", "-o", "t.bag"], "--lines"),
        (2, ["--lines", "wide", "-o", "t.bag"], "UTF-16"),
        (2, ["loop", "-o", "t.bag"], "loop/up"),
        (2, ["special", "-o", "t.bag"], "special/fifo"),
        (1, ["a", "broken", "-o", "t.bag"], "broken/link"),
        (1, ["a", "/proc/self/mem", "-o", "t@2.bag"], "Cannot read /proc/self/mem"),
        (2, ["old.bag", "-o", "old.bag", "--force"], "both an input"),
        (2, ["a", "-o", "t.txt"], ".bagz or .bag"),
        (2, ["a", "-o", "t@0.bag"], "t@0.bag"),
        (2, ["a", "-o", "t@*.bag"], "one name"),
        (2, ["a", "-o", "folder.bag", "--force"], "not a file"),
        (1, ["a", "-o", "a/t.bag"], "a is not a folder"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(status, arguments, cause):
    create({"a": b"a", "wide": "a\n".encode("utf-16"), "old.bag": b""})
    for folder in ("empty", "loop", "special", "broken", "folder.bag"):
        os.mkdir(folder)
    os.symlink(".", "loop/up")
    os.symlink("nowhere", "broken/link")
    os.mkfifo("special/fifo")
    before = tree()
    assert cause in fails(status, "pack", *arguments)
    assert tree() == before


def test_a_file_over_the_limit_is_refused():
    with open("huge", "wb") as sparse:
        sparse.truncate(MAX_RECORD_BYTES + 1)
    assert "1 GiB" in fails(2, "pack", "huge", "-o", "t.bagz")
    assert os.listdir() == ["huge"]


def test_an_endless_line_is_refused():
    with pytest.raises(shardwire.ConfigError, match=r"Line 2 of t is over the 1 GiB"):
        count_lines(chain([b"a\n"], repeat(b"x" * CHUNK_BYTES)), "t")


@pytest.mark.parametrize("source", ["lines", "-"])
def test_a_disk_that_takes_no_more_leaves_the_old_dataset(source):
    lines = b"a\nb\n" + b"x" * 100_000
    create({"lines": lines})
    succeeds("pack", "--lines", "-", "-o", "t@3.bag", input=b"old\n")
    before = tree()
    sentence = fails(
        1,
        *("pack", "--lines", source, "-o", "t@3.bag", "--force"),
        input=lines,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
    )
    assert "File too large" in sentence
    assert tree() == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_while_writing_is_quiet_and_leaves_nothing(number):
    create({"lines": b"\n" * 50_000_000})
    with started(
        *("pack", "--lines", "lines", "-o", "out/t@500.bagz"),
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # the test run may ignore it
    ) as process:
        wait_until(lambda: list(Path().glob("out/.*/new-1.bagz")), process)
        process.send_signal(number)
        assert process.communicate() == (b"", b"")
        assert process.returncode == 128 + number
    assert os.listdir() == ["lines"]


def test_an_output_that_appears_meanwhile_is_kept():
    with started("pack", "--lines", "-", "-o", "t.bag") as process:
        wait_until(os.listdir, process)
        create({"t.bag": b"theirs"})
        assert b"--force" in process.communicate(b"ours\n")[1]
    assert tree() == {Path("t.bag"): b"theirs"}


@pytest.mark.parametrize("failing", range(4))
def test_a_failed_rename_puts_the_old_shards_back(failing, monkeypatch):
    create({"a": b"a", "b": b"b"})
    write_dataset(["a", "b"], Destination("t@2.bag"))
    before = tree()
    replace, calls = os.replace, iter(range(100))

    def replace_or_fail(old, new):
        if next(calls) == failing:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        replace(old, new)

    monkeypatch.setattr(os, "replace", replace_or_fail)
    with pytest.raises(ShardwireError, match="Input/output error"):
        write_dataset(["b", "a"], Destination("t@2.bag", force=True))
    assert tree() == before


def test_progress_shows_on_a_terminal_and_stays_out_of_the_output():
    create({"a": b"a"})
    output, shown = on_a_terminal("pack", "a", "-o", "[red]t.bag")
    assert "Packing" in shown
    assert output == "packed 1 record into [red]t.bag (1 shard, 9 B)\n"
