"""`get` and `bench`, against one server."""

import re

import pytest

from support.commands import fails, run, serving, started, succeeds
from support.shards import write_bag

RECORDS = [b"[red]plain[/]", "é\tz\n".encode(), b"", b"\xff\x00", b"\x1b[2J", b"x" * 1_000_000]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    write_bag(folder / "t-00000-of-00002.bagz", RECORDS[:2])
    write_bag(folder / "t-00001-of-00002.bagz", RECORDS[2:])
    write_bag(folder / "none.bag", [])
    return folder


@pytest.fixture(scope="module")
def endpoint(folder):
    with serving("train=t@2.bagz", "none=none.bag", cwd=folder) as endpoint:
        yield endpoint


def test_get_prints_text_as_it_is_and_escapes_the_rest(endpoint):
    output = succeeds("get", endpoint, 0, 1, 2, -3, -2, "--dataset", "train")
    assert output == "[red]plain[/]\né\tz\n\nb'\\xff\\x00'\nb'\\x1b[2J'\n"


def test_get_raw_writes_the_exact_bytes(endpoint):
    indices = [-1, *[3, 0, 2] * 50]
    result = run("get", "--raw", endpoint, *indices, env={"SHARDWIRE_DATASET": "train"})
    assert result.stdout == b"".join(RECORDS[index] for index in indices)


@pytest.mark.parametrize("index", [6, -7, 10**30])
def test_get_names_an_index_out_of_range(endpoint, index):
    assert str(index) in fails(2, "get", endpoint, 0, index, "--dataset", "train")


def test_get_suggests_the_nearest_dataset(endpoint):
    assert "'train'" in fails(2, "get", endpoint, 0, "--dataset", "trian")


@pytest.mark.parametrize("mode", [[], ["--raw"]])
def test_a_closed_pipe_is_quiet(endpoint, mode):
    with started("get", endpoint, -1, -1, -1, "--dataset", "train", *mode) as process:
        assert process.stdout.read(3) == b"xxx"
        process.stdout.close()
        assert process.stderr.read() == b""
        assert process.wait() == 1


def test_bench_reports_latency_and_rate(endpoint):
    output = succeeds("bench", endpoint, "--dataset", "train", "--seconds", 0.2, "--batch-size", 2)
    assert re.search(r"single reads +median [\d.]+ ms, 99th percentile [\d.]+ ms", output)
    assert re.search(r"stream +[\d,]+ records/s, [\d.]+ \w+/s \(shuffled batches of 2\)", output)


def test_bench_refuses_an_empty_dataset(endpoint):
    assert "no records" in fails(2, "bench", endpoint, "--dataset", "none")


@pytest.mark.parametrize("command", [["ls"], ["get", 0], ["bench"]])
def test_a_dead_endpoint_is_named(dead, command):
    assert dead in fails(1, command[0], dead, *command[1:], "--timeout", 0.3)
