import contextlib
import json
import os
import signal
import struct
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwire
from shardwire.cli.tokenize.output import Output
from shardwire.cli.tokenize.shard import Shard
from shardwire.cli.tokenize.texts import Texts
from shardwire.cli.tokenize.tokenizer import load_setup
from shardwire_core.tokenizing import encode
from support.commands import fails, on_a_terminal, run, started, succeeds, wait_until
from support.part_files import tar_of
from support.record_files import json_lines, tfrecords
from support.shards import write_shards
from support.tokenizer_files import (
    BOS,
    EOS,
    documents,
    files_in,
    template,
    write_texts,
    write_tokenizer,
)
from support.waiting import eventually

TEXTS = ["w3 w4", "", "é\nw5"]


@pytest.fixture
def tokenizer(tmp_path):
    return write_tokenizer(tmp_path / "model")


@pytest.fixture
def command(tmp_path, tokenizer):
    return "tokenize", tmp_path / "a.jsonl", "--tokenizer", tokenizer, "-o", tmp_path / "out/web"


def stored(prefix):
    with shardwire.open(prefix) as source:
        return [record["input_ids"].tolist() for record in source]


def ended(documents):
    return [[*ids, EOS] for ids in documents]


def ids_of(tokenizer, text, eos=None):
    setup = load_setup(str(tokenizer), eos)
    return np.frombuffer(encode(setup, [text])[0], setup[2]).tolist()


def read(path, column=None, **options):
    texts = Texts([str(path)], options, column, allow_pickle=False)
    return list(texts.read(range(len(texts.source))))


def test_each_record_is_a_document_in_the_same_bytes_with_any_workers(tmp_path, command):
    write_texts(tmp_path / "a.jsonl", every := documents(9000))
    said = succeeds(*command, "--shards=2", "--workers=1")
    assert f"9,000 documents into {tmp_path}/out/web ({sum(map(len, every)) + 9000:,} tok" in said
    assert stored(tmp_path / "out/web") == ended(every)
    alone = files_in(tmp_path / "out")
    assert set(alone) == {f"web-0000{n}-of-00002.{end}" for n in "01" for end in ("bin", "idx")}
    _, shown = on_a_terminal(*command, "--shards=2", "--workers=3", "--force")
    assert "Tokenizing" in shown
    assert files_in(tmp_path / "out") == alone


def test_the_index_is_megatrons_and_large_ids_are_kept(tmp_path, command, tokenizer):
    write_tokenizer(tokenizer, words=65_537)
    write_texts(tmp_path / "a.jsonl", [[65_536, 3], []])
    succeeds(*command)
    index = struct.pack("<9sQBQQ2i2q3q", b"MMIDIDX", 1, 4, 2, 3, 3, 1, 0, 12, 0, 1, 2)
    assert files_in(tmp_path / "out") == {
        "web-00000-of-00001.bin": struct.pack("<4i", 65_536, 3, EOS, EOS),
        "web-00000-of-00001.idx": index,
    }
    assert stored(tmp_path / "out/web") == [[65_536, 3, EOS], [EOS]]


def test_eos_is_the_flag_then_the_tokenizers_then_the_models(tokenizer):
    (tokenizer / "config.json").write_text('{"eos_token_id": 9}')
    assert ids_of(tokenizer, "w3", "w7") == ids_of(tokenizer, "w3", "7") == [3, 7]
    assert ids_of(tokenizer / "tokenizer.json", "w3") == [3, EOS]
    write_tokenizer(tokenizer, eos_token={"content": "w8"})
    assert ids_of(tokenizer, "w3") == [3, 8]
    write_tokenizer(tokenizer, eos_token=None)
    assert ids_of(tokenizer, "w3") == [3, 9]


@pytest.mark.parametrize(
    ("eos", "config", "cause"),
    [
        (None, "{}", "neither an eos_token"),
        (None, '{"eos_token_id": [3, 4]}', r"is \[3, 4\], which is not one token"),
        (None, "{", "config.json is not JSON"),
        ("1000", "{}", "--eos is 1000"),
        ("<end>", "{}", "--eos is '<end>'"),
    ],
)
def test_an_eos_that_is_missing_or_unknown_is_refused(tokenizer, eos, config, cause):
    write_tokenizer(tokenizer, eos_token=None)
    (tokenizer / "config.json").write_text(config)
    with pytest.raises(shardwire.ConfigError, match=cause):
        load_setup(str(tokenizer), eos)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tokenizer_saved_on_windows_is_the_same(tokenizer, encoding):
    clean = load_setup(str(tokenizer), None)
    for path in tokenizer.iterdir():
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding, None, "\r\n")
    assert load_setup(str(tokenizer), None) == clean


@pytest.mark.parametrize(
    ("pieces", "ids"),
    [
        (("<s>", "A"), [BOS, 3, EOS]),
        (("<s>", "A", "</s>"), [BOS, 3, EOS]),
        (("</s>", "A"), [EOS, 3, EOS]),
    ],
)
def test_a_document_has_the_tokenizers_special_tokens_and_one_end(tokenizer, pieces, ids):
    write_tokenizer(tokenizer, post_processor=template(*pieces))
    assert ids_of(tokenizer, "w3") == ids


def test_truncation_padding_and_dropout_in_the_file_are_ignored(tokenizer):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 99}, "direction": "Right", "pad_id": 2, "pad_type_id": 0}
    vocabulary = {"</s>": EOS, "a": 1, "b": 2, "ab": 3}
    model = {"type": "BPE", "vocab": vocabulary, "merges": ["a b"], "dropout": 0.9}
    write_tokenizer(
        tokenizer, truncation=truncation, padding=padding | {"pad_token": "b"}, model=model
    )
    assert ids_of(tokenizer, "ab " * 20) == [3] * 20 + [EOS]


def test_texts_are_found_in_every_kind_of_record(tmp_path):
    encoded = [text.encode() for text in TEXTS]
    pq.write_table(pa.table({"id": [1, 2, 3], "body": TEXTS}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", "body") == TEXTS
    (tmp_path / "a.tar").write_bytes(tar_of((f"{n}.txt", each) for n, each in enumerate(encoded)))
    assert read(tmp_path / "a.tar", "txt") == TEXTS
    assert read(write_shards(tmp_path / "plain@1.bagz", encoded)) == TEXTS
    lines = json_lines({"text": text} for text in TEXTS).splitlines()
    assert read(write_shards(tmp_path / "json@1.bagz", lines)) == TEXTS
    with pytest.raises(shardwire.CorruptDataError, match=r"Record 0 .* not a JSON object"):
        read(write_shards(tmp_path / "blank@1.bagz", [b"", *lines]))

    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    entries = [field(1, b"text") + field(2, field(1, field(1, each))) for each in encoded]
    (tmp_path / "a.tfrecord").write_bytes(tfrecords(field(1, field(1, e)) for e in entries))
    assert read(tmp_path / "a.tfrecord") == TEXTS
    (tmp_path / "files").mkdir()
    for text, encoding in zip(TEXTS, ["utf-16", "utf-8", "utf-8-sig"], strict=True):
        (tmp_path / "files" / f"{TEXTS.index(text)}.txt").write_text(text, encoding)
    assert read(tmp_path / "files", format="objects") == TEXTS


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"text": None}, "has a 'text' that is null"),
        ({"body": "w3"}, "has no 'text', but 'body'"),
        ({"text": ["w3"]}, r"has a 'text' that is \['w3'\], not text"),
        ({"text": "w3\ud83d"}, "has half a surrogate pair"),
        (None, "is null"),
    ],
)
def test_a_record_without_text_is_named(tmp_path, record, cause):
    write_texts(tmp_path / "a.jsonl", documents(5))
    (tmp_path / "b.jsonl").write_bytes(json_lines([{"text": ""}, record]))
    with pytest.raises(shardwire.CorruptDataError, match=rf"6 \(record 1 of .*b.jsonl.*\) {cause}"):
        read(tmp_path)


def test_a_failed_run_leaves_the_old_shards_and_a_forced_one_none_of_them(tmp_path, command):
    write_texts(tmp_path / "a.jsonl", documents(9))
    succeeds(*command, "--shards=3")
    for name in "web.bin", "web.idx", "web-2.bin":
        (tmp_path / "out" / name).touch()
    old = files_in(tmp_path / "out")
    assert "--force" in fails(2, *command)
    (tmp_path / "a.jsonl").write_bytes(json_lines([{"text": "w3"}, {"text": None}]))
    assert "Record 1 " in fails(1, *command, "--force")
    assert files_in(tmp_path / "out") == old
    write_texts(tmp_path / "a.jsonl", [[5]])
    succeeds(*command, "--force")
    assert stored(tmp_path / "out/web") == [[5, EOS]]
    assert old.keys() & files_in(tmp_path / "out").keys() == {"web-2.bin"}


@pytest.mark.parametrize("changed", [False, True])
def test_a_killed_run_goes_on_unless_its_input_has_changed(tmp_path, command, changed):
    every = documents(30_000)
    write_texts(tmp_path / "a.jsonl", every)
    work = tmp_path / "out/.web.tokenizing"
    with started(*command, "--shards=3", "--workers=1") as process:
        journal = work / "00000-of-00003.lengths"
        wait_until(lambda: any(work.glob("*.idx")) or has_bytes(journal), process)
        os.kill(process.pid, signal.SIGSTOP)
        workers = psutil.Process(process.pid).children()
        assert "Another run" in fails(2, *command)
    eventually(lambda: not any(map(is_running, workers)))
    assert list(work.parent.iterdir()) == [work]
    assert work.stat().st_mode & 0o777 == 0o700
    if changed:  # at the same length
        every[777].reverse()
        write_texts(tmp_path / "a.jsonl", every)

    result = run(*command, "--shards=3", "--workers=2")
    assert result.returncode == 0
    assert (b"starts again" if changed else b"Resuming after ") in result.stderr
    assert stored(tmp_path / "out/web") == ended(every)
    assert not work.exists()


def has_bytes(path):
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_size


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("tail", [b"", b"\2\0", bytes(8)])
def test_a_shard_drops_what_was_not_committed(tmp_path, tail):
    def append(shard, *ids):
        shard.append(np.array(ids, "u2").tobytes(), np.array([len(ids)], "i4").tobytes())

    append(Shard(tmp_path / "a", 2, np.dtype("u2")), 5, 6)
    for name, more in ("a.bin", b"\7\0\7"), ("a.lengths", tail):
        with (tmp_path / name).open("ab") as file:
            file.write(more)
    shard = Shard(tmp_path / "a", 2, np.dtype("u2"))
    assert shard.recover() == 1
    append(shard, 8)
    assert stored(tmp_path / "a") == [[5, 6], [8]]


@pytest.mark.parametrize("steps", range(8))
def test_publishing_that_is_cut_short_mixes_nothing_and_goes_on(tmp_path, monkeypatch, steps):
    def publish(recipe, token):
        with Output(str(tmp_path / "web"), force=True) as output:
            for stem in output.begin(recipe, 2, []):
                shard = Shard(stem, 1, np.dtype("u2"))
                if not output.is_complete and not shard.recover():
                    shard.append(struct.pack("<H", token), struct.pack("<i", 1))
            output.publish()

    def failing_once(function):
        def call(*paths):
            if os.path.dirname(paths[-1]) == str(tmp_path) and next(left) == 0:
                raise KeyboardInterrupt
            return function(*paths)

        return call

    publish("old", 5)
    left = iter(range(steps, -99, -1))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        for name in "unlink", "replace":
            patch.setattr(os, name, failing_once(getattr(os, name)))
        publish("new", 6)
    if steps:
        with pytest.raises(shardwire.ShardwireError):
            stored(tmp_path / "web")
    publish("new", 6)
    assert stored(tmp_path / "web") == [[6], [6]]


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_shards_are_no_more_readable_than_their_input(tokenizer, mode):
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are private
        (folder := Path(name)).chmod(0o755)
        write_texts(folder / "a.jsonl", [[3]]).chmod(0o644)
        write_texts(folder / "b.jsonl", [[4]]).chmod(mode)
        command = "tokenize", folder / "*.jsonl", "--tokenizer", tokenizer, "-o", folder / "web"
        succeeds(*command, umask=0o022)
        assert [path.stat().st_mode & 0o777 for path in folder.glob("web-*")] == [mode] * 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-o", "s3:///web"], "local path"),
        (["-o", "web.bin"], "without a suffix"),
        (["-o", "model"], "is a folder"),
        (["--tokenizer", "absent.json"], "no tokenizer at absent.json"),
        (["--tokenizer", "model/tokenizer_config.json"], "is not a tokenizer.json"),
        (["--shards", "3"], "only 2 records"),
        (["--ray", "--workers", "2"], "not both"),
    ],
)
def test_a_wrong_call_is_explained_and_leaves_nothing(tmp_path, command, flags, cause):
    write_texts(tmp_path / "a.jsonl", documents(2))
    assert cause in fails(2, *command, *flags, cwd=tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"a.jsonl", "model"}
