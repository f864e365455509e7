"""Pickle datasets from end to end: Chainer's files, servers, open files and the command line."""

import datetime
import gc
import gzip
import hashlib
import io
import json
import os
import pickle
import subprocess
import sys
import tempfile

import numpy as np
import pytest

import shardwire
from shardwire import ConfigError, CorruptDataError
from shardwire.cli.records import as_bytes
from support.cluster import Node, endpoints, running
from support.commands import fails, run, succeeds

RECORDS = [(1, 2.0, "hello"), None, {"k": [1, 2]}, b".\n."]
STORED = b"".join(pickle.dumps(record, 4) for record in RECORDS)


def write(path, records, protocol=5):
    with shardwire.write_pickles(path, protocol) as writer:
        for record in records:
            writer.write(record)
    return path


def described(value, like):
    """A value as expected.json describes it."""
    if "tuple" in like:
        return {"tuple": [described(*pair) for pair in zip(value, like["tuple"], strict=True)]}
    if "dict" in like:
        return {"dict": {key: described(value[key], like["dict"][key]) for key in value}}
    if isinstance(value, np.ndarray | np.generic):
        return {
            "numpy": "array" if isinstance(value, np.ndarray) else "scalar",
            "dtype": str(value.dtype),
            "shape": list(value.shape),
            "tolist_repr": repr(value.tolist()),
        }
    if "repr_sha256" in like:
        return {"repr_sha256": hashlib.sha256(repr(value).encode()).hexdigest()}
    return {"repr": repr(value)}


@pytest.fixture(scope="module")
def folder(samples):
    return samples / "pickles"


@pytest.fixture(scope="module")
def cases(folder):
    return json.loads((folder / "expected.json").read_text())


@pytest.fixture(scope="module")
def cluster(folder, cases, tmp_path_factory):
    """Each sample is a dataset of one shard, so one of the two servers holds none of it."""
    config = tmp_path_factory.mktemp("config") / "datasets.toml"
    tables = {name.removesuffix(".pkl"): folder / name for name in cases} | {"all": folder}
    config.write_text(
        "".join(
            f"[datasets.{name}]\npaths = '{path}'\nallow_partial = true\n"
            for name, path in tables.items()
        )
    )
    with running(*(Node("--config", config, "--part", f"{part}/2") for part in range(2))) as nodes:
        yield ",".join(endpoints(nodes))


@pytest.fixture(params=["local", "cluster"])
def sample(request, folder):
    def opened(name, **arguments):
        if request.param == "local":
            path = folder if name == "all" else folder / name
            return shardwire.open(path, allow_partial=True, **arguments)
        cluster = request.getfixturevalue("cluster")
        return shardwire.connect(cluster, name.removesuffix(".pkl"), timeout=30, **arguments)

    return opened


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_every_sample_gives_chainers_records(sample, cases, allow_pickle):
    for name, case in cases.items():
        with sample(name, allow_pickle=allow_pickle) as source:
            assert len(source) == case["num_records"], name
            stored = [hashlib.sha256(record).hexdigest() for record in as_bytes(source)]
            assert stored == [record["sha256"] for record in case["records"]], name
            for index, record in enumerate(case["records"]):
                if allow_pickle or record["globals"] != ["datetime.date"]:
                    expected = record.get("value_latin1", record["value"])
                    assert described(source[index], expected) == expected, (name, index)


def test_a_folder_of_samples_is_one_dataset(sample, cases, folder):
    expected = [
        record.get("value_latin1", record["value"])
        for name in sorted(cases)
        for record in cases[name]["records"]
    ]
    with sample("all", allow_pickle=True) as source:
        assert [described(*pair) for pair in zip(source, expected, strict=True)] == expected
        assert source.fingerprint == shardwire.open(folder, allow_partial=True).fingerprint


def test_another_class_is_named_and_no_replica_is_blamed(sample):
    with sample("other_class_p4.pkl") as source, source.stream([[0, 2], [1]]) as batches:
        assert next(batches) == [1, 3]
        sentence = r"Record 1 of other_class_p4.pkl needs 'datetime.date'.*allow_pickle=True"
        with pytest.raises(ConfigError, match=sentence):
            next(batches)
        assert source.stats()["retries"] == 0


def test_a_damaged_sample_gives_the_offset_and_the_count(folder, cases, caplog):
    damaged = {name: case for name, case in cases.items() if "damaged_at" in case}
    assert len(damaged) == 3
    for name, case in damaged.items():
        facts = rf"{name} .*byte {case['damaged_at']}\b.*after {case['num_records']} whole records"
        with pytest.raises(CorruptDataError, match=facts + ".*allow_partial"):
            shardwire.open(folder / name)
        shardwire.open(folder / name, allow_partial="true")
        assert name in caplog.text


def test_a_file_cut_anywhere_serves_only_its_whole_records(tmp_path):
    ends = np.cumsum([len(pickle.dumps(record, 4)) for record in RECORDS])
    for size in range(len(STORED)):
        (tmp_path / f"{size:03}.pkl").write_bytes(STORED[:size])
    source = shardwire.open(tmp_path, allow_partial=True)
    counts = [int((ends <= size).sum()) for size in range(len(STORED))]
    assert source.shard_map.lengths.tolist() == counts
    assert list(source) == [record for count in counts for record in RECORDS[:count]]


def test_the_fingerprint_is_pinned_and_follows_the_records(tmp_path):
    (tmp_path / "whole.pkl").write_bytes(b"K\x01.K\x02.")
    (tmp_path / "cut.pkl").write_bytes(b"K\x01.K\x02")
    whole = shardwire.open(tmp_path / "whole.pkl").fingerprint
    cut = shardwire.open(tmp_path / "cut.pkl", allow_partial=True).fingerprint
    assert (whole, cut) == (
        "v1-b45fd4786d375d68789fa3217ebabf10",
        "v1-b1702026ee6055f62ab8c00672f5c9cf",
    )
    same = shardwire.open(tmp_path / "whole.pkl", allow_partial=True, allow_pickle=True)
    assert same.fingerprint == whole


def test_serving_a_pickle_runs_nothing_in_it(tmp_path):
    mark = tmp_path / "ran"
    (tmp_path / "a.pkl").write_bytes(b"cos\nmkdir\n(V%b\ntR." % bytes(mark))
    with running(Node(tmp_path / "a.pkl")) as [server]:
        with pytest.raises(ConfigError, match=r"os\.mkdir"):
            shardwire.connect(server.endpoint)[0]
        assert "os.mkdir" in succeeds("get", server.endpoint, 0)
        assert not mark.exists()
        shardwire.connect(server.endpoint, allow_pickle=True)[0]
        assert mark.exists()


def test_the_writer_gives_chainers_bytes(folder, cases, tmp_path):
    for name in ("plain_p0", "plain_p2", "plain_p4", "plain_p5", "large_framed_p4", "empty"):
        path = folder / f"{name}.pkl"
        copy = write(tmp_path / path.name, shardwire.open(path), cases[path.name]["protocol"])
        assert copy.read_bytes() == path.read_bytes(), name


def test_a_record_that_does_not_pickle_leaves_the_file_whole(tmp_path):
    with shardwire.write_pickles(tmp_path / "a.pkl") as writer:
        writer.write(1)
        with pytest.raises(TypeError, match="generator"):
            writer.write([bytes(200_000), (each for each in ())])
        writer.write(2)
        writer.flush()
        assert list(shardwire.open(tmp_path / "a.pkl")) == [1, 2]
    with pytest.raises(ConfigError, match="closed"):
        writer.write(3)


@pytest.mark.parametrize("flushed", [False, True])
def test_a_writer_that_fails_leaves_the_old_file(tmp_path, flushed):
    path = write(tmp_path / "a.pkl", RECORDS)
    with pytest.raises(KeyboardInterrupt), shardwire.write_pickles(path) as writer:
        writer.write(1)
        if flushed:
            writer.flush()
        assert list(shardwire.open(tmp_path)) == ([1] if flushed else RECORDS)
        raise KeyboardInterrupt
    assert list(shardwire.open(path)) == RECORDS
    assert os.listdir(tmp_path) == ["a.pkl"]


def test_a_writer_that_fails_leaves_no_part_of_a_new_file(tmp_path):
    with pytest.raises(ZeroDivisionError):
        write(tmp_path / "a.pkl", (1 / number for number in (1, 0)))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("size", [2000, 200_000])
def test_a_full_disk_leaves_the_old_file_even_if_the_writer_is_closed(tmp_path, size):
    path = write(tmp_path / "a.pkl", RECORDS)
    program = f"""
import resource, shardwire
writer = shardwire.write_pickles({str(path)!r})
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    writer.write(bytes({size}))
finally:
    writer.close()
"""
    assert b"too large" in subprocess.run([sys.executable, "-c", program], stderr=-1).stderr
    assert list(shardwire.open(path)) == RECORDS
    assert os.listdir(tmp_path) == ["a.pkl"]


def test_a_file_may_be_rewritten_from_itself_through_a_link_and_keeps_its_mode(tmp_path):
    path, link = write(tmp_path / "a.pkl", [1, 2]), tmp_path / "link.pkl"
    path.chmod(0o640)
    link.symlink_to("a.pkl")
    with shardwire.open(path) as old, shardwire.write_pickles(link) as writer:
        for number in old:
            writer.write(-number)
        writer.flush()
    assert list(shardwire.open(path)) == [-1, -2]
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert sorted(os.listdir(tmp_path)) == ["a.pkl", "link.pkl"]


def test_a_writer_that_is_never_closed_loses_neither_file(tmp_path, caplog):
    for number in (1, 2):
        shardwire.write_pickles(tmp_path / "a.pkl").write(number)
    [aside] = tmp_path.glob(".*")
    assert list(shardwire.open(tmp_path / "a.pkl")) == [1]
    assert list(shardwire.open(aside, format="pickle")) == [2]
    assert f"never closed, so the new file is at {aside}" in caplog.text


def test_a_named_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        write(path, RECORDS, 4)
        assert pipe.read() == STORED


def test_the_writer_names_a_wrong_argument(tmp_path):
    with pytest.raises(ConfigError, match="from 0 to 5, not 6"):
        shardwire.write_pickles(tmp_path / "a.pkl", 6)
    with pytest.raises(ConfigError, match=r"Cannot write .*nowhere"):
        shardwire.write_pickles(tmp_path / "nowhere" / "a.pkl")
    with pytest.raises(ConfigError, match="not int"):
        shardwire.write_pickles(1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "opener",
    [
        lambda path: io.BytesIO(),
        lambda path: path.open("w+b"),
        lambda path: path.open("w+b", buffering=0),
        lambda path: tempfile.TemporaryFile(),  # noqa: SIM115
        lambda path: tempfile.NamedTemporaryFile(),  # noqa: SIM115
        lambda path: tempfile.SpooledTemporaryFile(),  # noqa: SIM115
    ],
)
def test_an_open_file_is_written_and_read_and_left_as_it_was(opener, tmp_path):
    with opener(tmp_path / "a,b") as file:
        write(file, RECORDS, 4)
        source = shardwire.open(file)
        assert file.tell() == len(STORED)
    assert list(source) == RECORDS


def test_an_open_file_gives_its_own_bytes_whatever_its_name_holds(tmp_path):
    (tmp_path / "a.pkl.gz").write_bytes(gzip.compress(STORED))
    with gzip.open(tmp_path / "a.pkl.gz") as file:
        assert list(shardwire.open(file)) == RECORDS
    with write(tmp_path / "a.pkl", RECORDS).open("rb") as file:
        write(tmp_path / "b.pkl", [0]).replace(tmp_path / "a.pkl")
        assert list(shardwire.open(file)) == RECORDS


def test_a_copied_file_reaches_other_processes_and_goes_with_its_source(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    source = shardwire.open(io.BytesIO(STORED))
    program = "import pickle, sys; print(list(pickle.load(sys.stdin.buffer)))"
    output = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(source))
    assert output.decode() == f"{RECORDS}\n"
    source.close()
    assert source.get_batch(range(len(RECORDS))) == RECORDS
    del source
    gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("call", "mode"), [("open", "r"), ("write_pickles", "w")])
def test_an_unfit_open_file_is_refused(call, mode, tmp_path):
    call, path = getattr(shardwire, call), write(tmp_path / "a.pkl", [])
    ends = os.pipe()
    with (
        open(ends[0], "rb") as reading,
        open(ends[1], "wb") as writing,
        pytest.raises(ConfigError, match="cannot seek"),
    ):
        call(reading if mode == "r" else writing)
    with path.open(mode) as file, pytest.raises(ConfigError, match=f"as text.*'{mode}b'"):
        call(file)
    with pytest.raises(ConfigError, match="is closed"):
        call(file)
    with (
        path.open("wb" if mode == "r" else "rb") as file,
        pytest.raises(ConfigError, match=f"not open to.*'{mode}b'"),
    ):
        call(file)


def test_a_server_refuses_an_open_file():
    with pytest.raises(ConfigError, match="give its path"):
        shardwire.serve({"a": io.BytesIO(STORED)})


def test_get_prints_any_record(cluster, folder):
    assert succeeds("get", cluster, 0, 4, "--dataset", "plain_p2") == "(1, 2.0, 'hello')\ncafé .\n"
    foreign = ("get", cluster, 0, 1, 2, "--dataset", "other_class_p4")
    assert succeeds(*foreign).splitlines()[1].startswith("<a pickle of 43 bytes that needs 'date")
    assert succeeds(*foreign, "--allow-pickle") == "1\ndatetime.date(2020, 1, 2)\n3\n"
    assert run(*foreign, "--raw").stdout == (folder / "other_class_p4.pkl").read_bytes()


def test_bench_measures_records_that_it_may_not_load(cluster):
    assert "records/s" in succeeds("bench", cluster, "--dataset", "all", "--seconds", 0.1)


def test_check_finds_damage_without_loading_other_classes(tmp_path):
    path = write(tmp_path / "a.pkl", [datetime.date(2020, 1, 2), 1])
    path.write_bytes(path.read_bytes() + b"cdatetime\ndate\n)R.")
    cache = {"env": {"SHARDWIRE_CACHE_DIR": str(tmp_path / "cache")}}
    assert succeeds("check", path, **cache) == "ok: 3 records in 1 shard\n"
    assert "1 problem" in fails(1, "check", path, "--allow-pickle", **cache)
    path.write_bytes(b"K\x01.a.")
    assert b"Record 1 of a.pkl does not unpickle" in run("check", path, **cache).stdout
