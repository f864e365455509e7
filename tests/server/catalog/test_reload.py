import contextlib
import gzip
import json
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import shardwire
from shardwire import ConfigError, CorruptDataError, DatasetChangedError, UnavailableError
from support.cluster import Node, endpoints, running
from support.commands import endpoint_of, fails, run, started, succeeds
from support.processes import SERVE, children_of, has_ended
from support.processes import running as running_code
from support.scraping import metric
from support.shards import make_records, write_shards
from support.waiting import eventually

OTHER = make_records(60, seed=3)


@pytest.fixture
def other_paths(tmp_path):
    return write_shards(tmp_path / "other@2.bagz", OTHER)


def toml(**datasets):
    return "".join(f"[datasets.{name}]\npaths = '{paths}'\n" for name, paths in datasets.items())


def read(endpoint, name):
    """The dataset's records, or None if the server does not know it."""
    with (
        contextlib.suppress(ConfigError, DatasetChangedError),
        shardwire.connect(endpoint, name) as source,
    ):
        return list(source)


@contextlib.contextmanager
def following(config, *flags):
    """The process, its endpoint, and a function that counts the faults in its config."""
    with started("serve", "--config", config, "--port=0", "--metrics-port=0", *flags) as server:
        endpoint, metrics = endpoint_of(server), server.stdout.readline().split()[-1].decode()
        yield server, endpoint, lambda: metric(metrics, "config_errors")


@pytest.mark.parametrize("workers", [1, 2])
def test_datasets_come_and_go_beside_a_running_stream(
    tmp_path, train_paths, other_paths, records, workers
):
    config = tmp_path / "data.toml"
    config.write_text(toml(train=train_paths))
    with following(config, "--workers", workers) as (_, endpoint, _):
        source = shardwire.connect(endpoint, "train")
        with source.stream([[at] for at in range(5000)], max_bytes=10_000) as batches:
            seen = next(batches)
            config.write_text(toml(train=train_paths, other=other_paths))
            assert eventually(lambda: read(endpoint, "other")) == OTHER
            other = shardwire.connect(endpoint, "other")
            seen += next(batches)
            config.write_text(toml(train=train_paths))
            eventually(lambda: not read(endpoint, "other"))
            with pytest.raises(DatasetChangedError, match="Unknown dataset 'other'"):
                eventually(lambda: not other[0])  # another worker may be a moment behind
            assert seen + [record for [record] in batches] == records


def test_a_retired_dataset_lets_go_of_its_files(tmp_path, train_paths, other_paths):
    config = tmp_path / "data.toml"
    config.write_text(toml(train=train_paths, other=other_paths))
    with following(config) as (server, endpoint, _):
        maps = Path(f"/proc/{server.pid}/maps")
        assert read(endpoint, "other") == OTHER and "other-0" in maps.read_text()
        config.write_text(toml(train=train_paths))
        eventually(lambda: "other-0" not in maps.read_text())


def test_a_config_map_is_followed_through_its_swapped_link(tmp_path, train_paths, other_paths):
    def project(version, text):
        (tmp_path / version).mkdir()
        (tmp_path / version / "data.toml").write_text(text)
        os.utime(tmp_path / version / "data.toml", (0, 0))
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").rename(tmp_path / "..data")

    project("..1", toml(train=train_paths))
    (tmp_path / "data.toml").symlink_to("..data/data.toml")
    with following(tmp_path / "data.toml") as (_, endpoint, _):
        project("..2", toml(other="other@2.bagz"))
        assert eventually(lambda: read(endpoint, "other")) == OTHER
        assert read(endpoint, "train") is None


def test_a_bad_entry_affects_only_itself_and_opens_once_it_can(tmp_path, train_paths, other_paths):
    config = tmp_path / "data.toml"
    config.write_text(toml(train=train_paths))
    with following(config) as (server, endpoint, faults):
        config.write_text(
            toml(train=train_paths, late="late.bagz", other=other_paths) + "[datasets.typo]\npath=1"
        )
        assert eventually(lambda: read(endpoint, "other")) == OTHER
        eventually(lambda: faults() == 2)
        with pytest.raises(ConfigError, match=r"late\.bagz does not exist"):
            shardwire.connect(endpoint, "late")
        with pytest.raises(ConfigError, match="did you mean 'paths'"):
            shardwire.connect(endpoint, "typo")
        os.rename(write_shards(tmp_path / "coming.bagz", [b"here"]), tmp_path / "late.bagz")
        assert eventually(lambda: read(endpoint, "late")) == [b"here"]
        eventually(lambda: faults() == 1)
        server.terminate()
        log = server.stderr.read().decode()
    assert (log.count("late.bagz"), log.count("did you mean"), log.count("\n")) == (1, 1, 2)


def test_a_file_that_is_broken_empty_or_gone_changes_nothing(tmp_path, other_paths):
    config = tmp_path / "data.toml"
    config.write_text(toml(other=other_paths))
    with following(config) as (_, endpoint, faults):
        for text in ("[datasets.other", "# only this\n", None, "[datasets.other]\npaths = 3"):
            config.unlink() if text is None else config.write_text(text)
            eventually(lambda: faults() == 1)
            assert read(endpoint, "other") == OTHER
            config.write_text(toml(other=other_paths))
            eventually(lambda: faults() == 0)


def test_a_live_name_keeps_its_data_even_in_a_restarted_worker(
    tmp_path, train_paths, other_paths, records
):
    config = tmp_path / "data.toml"
    config.write_text(toml(train=train_paths))
    with following(config, "--workers=2") as (server, endpoint, faults):
        config.write_text(toml(train=other_paths))
        eventually(lambda: faults() == 1)
        assert b"cannot be redefined" in server.stderr.readline()
        for worker in children_of(server.pid):
            os.kill(worker, signal.SIGKILL)
            eventually(lambda worker=worker: has_ended(worker))
        assert list(shardwire.connect(endpoint, "train", connect_timeout=60)) == records
        config.write_text("[datasets]")
        eventually(lambda: not read(endpoint, "train"))
        config.write_text(toml(train=other_paths))
        eventually(lambda: read(endpoint, "train") == OTHER)


def test_a_bad_entry_stops_the_start_unless_told_to_keep_going(tmp_path, other_paths):
    config = tmp_path / "data.toml"
    config.write_text(toml(other=other_paths, gone="gone.bagz"))
    assert "gone.bagz does not exist" in fails(2, "serve", "--config", config, "--port=0")
    with following(config, "--keep-going") as (_, endpoint, faults):
        assert (read(endpoint, "other"), faults()) == (OTHER, 1)
    assert "defined twice" in fails(2, "serve", f"other={other_paths}", "--config", config)
    assert "nothing to serve" in fails(2, "serve")
    config.write_text(toml(gone="gone.bagz"))
    assert (
        b"None of the datasets"
        in run("serve", "--config", config, "--keep-going", "--port=0").stderr
    )


def test_a_replica_whose_copy_is_cut_says_so_and_is_passed_over(tmp_path):
    nodes = []
    for name in ("cut", "whole"):
        write_shards(tmp_path / f"{name}.bagz", OTHER)
        (config := tmp_path / f"{name}.toml").write_text(toml(a=f"{name}.bagz", b="whole.bagz"))
        nodes.append(Node("--config", config, "--keep-going"))
    os.truncate(tmp_path / "cut.bagz", 101)
    with running(*nodes):
        with pytest.raises(CorruptDataError, match=r"cut\.bagz"):
            shardwire.connect(nodes[0].endpoint, "a")
        with shardwire.connect(endpoints(nodes), "a") as source:
            assert (list(source), source.stats()["retries"]) == (OTHER, 0)


def test_side_files_that_change_count_only_once_the_dataset_is_added_again(tmp_path):
    def publish(ends, mask):
        rows = "".join(f"{start},{end}\n" for start, end in zip([0, *ends], ends, strict=False))
        (tmp_path / "a.csv.gz").write_bytes(gzip.compress(rows.encode()))
        np.array(mask, bool).tofile(tmp_path / "new")
        os.rename(tmp_path / "new", tmp_path / "mask.npy")

    def masks(records):
        return [record["label_mask"].tolist() for record in records]

    np.array([5, 6, 7], "uint16").tofile(tmp_path / "a.npy")
    publish([1, 3], [1, 1, 0])
    entry = toml(a="a.npy") + "dtype = 'uint16'\nsidecar = true\nlabel_mask_paths = 'mask.npy'\n"
    (config := tmp_path / "data.toml").write_text(entry)
    with following(config) as (_, endpoint, _):
        old = shardwire.connect(endpoint, "a")
        publish([2, 3], [0, 1, 1])
        assert masks(old) == masks(read(endpoint, "a")) == [[1], [1, 0]]
        config.write_text("[datasets]")
        eventually(lambda: not read(endpoint, "a"))
        config.write_text(entry)
        assert masks(eventually(lambda: read(endpoint, "a"))) == [[0, 1], [1]]
        with pytest.raises(DatasetChangedError):
            old[0]
        new = shardwire.connect(endpoint, "a")
        with open(tmp_path / "mask.npy", "r+b") as mask:
            mask.write(b"\1\0")
        with pytest.raises(DatasetChangedError, match=r"mask\.npy"):
            new[0]


def test_a_slow_addition_holds_up_nothing_and_is_waited_for(tmp_path, train_paths, other_paths):
    slow_to_open = """
import os, time
from shardwire_server.catalog.dataset import Dataset

def init(self, name, *rest, init=Dataset.__init__):
    while name == "slow" and not os.path.exists("go"):
        time.sleep(0.01)
    init(self, name, *rest)

Dataset.__init__ = init
SETTINGS = {"config": "data.toml"}
"""
    config = tmp_path / "data.toml"
    config.write_text(toml(train=train_paths))
    with running_code(slow_to_open + SERVE, cwd=tmp_path) as (_, endpoint):
        config.write_text(toml(train=train_paths, slow=other_paths, other=other_paths))
        assert eventually(lambda: read(endpoint, "other")) == OTHER
        with pytest.raises(UnavailableError, match="'slow' is still being opened"):
            shardwire.connect(endpoint, "slow", connect_timeout=0.2)
        threading.Timer(0.3, (tmp_path / "go").touch).start()
        assert read(endpoint, "slow") == OTHER


def test_a_server_stops_without_waiting_for_an_addition(tmp_path, train_paths):
    endless_scan = """
import threading
from concurrent.futures import ThreadPoolExecutor
from shardwire_server.catalog.dataset import Dataset

def init(self, name, *rest, init=Dataset.__init__):
    if name == "slow":
        scan = ThreadPoolExecutor().submit(threading.Event().wait)
        print("scanning", flush=True)
        scan.result()
    init(self, name, *rest)

Dataset.__init__ = init
SETTINGS = {"config": "data.toml", "drain_seconds": 0}
"""
    (tmp_path / "data.toml").write_text(toml(train=train_paths))
    with running_code(endless_scan + SERVE, cwd=tmp_path) as (server, _):
        (tmp_path / "data.toml").write_text(toml(train=train_paths, slow=train_paths))
        assert server.stdout.readline() == "scanning\n"
        server.terminate()
        assert server.wait(30) == 0


def test_a_rollout_is_read_from_whichever_replicas_it_has_reached(tmp_path, train_paths, records):
    configs = [tmp_path / "a.toml", tmp_path / "b.toml"]
    configs[0].write_text(toml(train=train_paths))
    configs[1].write_text("[datasets]")
    with running(*(Node("--config", config, "--keep-going") for config in configs)) as nodes:
        source = shardwire.connect(endpoints(nodes), "train", timeout=30)
        assert list(source) == records
        configs[1].write_text(toml(train=train_paths))
        eventually(lambda: read(nodes[1].endpoint, "train"))
        configs[0].write_text("[datasets]")
        eventually(lambda: not read(nodes[0].endpoint, "train"))
        time.sleep(0.5)  # for as long, a client trusts that a replica still lacks the dataset
        assert list(source) == records


def test_connect_waits_for_a_rollout_to_reach_every_part(tmp_path, train_paths, records):
    configs = [tmp_path / "a.toml", tmp_path / "b.toml"]
    configs[0].write_text(toml(train=train_paths))
    configs[1].write_text("[datasets]")
    nodes = [Node("--config", configs[at], "--keep-going", f"--part={at}/2") for at in range(2)]
    with running(*nodes):
        configs[1].write_text(toml(train=train_paths))
        assert list(shardwire.connect(endpoints(nodes), "train", connect_timeout=30)) == records


def test_connect_says_why_the_holder_has_not_opened_a_dataset(tmp_path, train_paths):
    config = tmp_path / "data.toml"
    config.write_text(toml(train=train_paths, bad=tmp_path / "nope.bag"))
    nodes = [Node("--config", config, "--keep-going", f"--part={at}/2") for at in range(2)]
    with running(*nodes), pytest.raises(UnavailableError, match=r"nope\.bag does not exist"):
        shardwire.connect(endpoints(nodes), "bad", connect_timeout=2)


def test_ls_shows_when_each_dataset_was_last_read(train_paths, other_paths):
    with shardwire.serve({"train": train_paths, "other": other_paths}) as server:
        assert read(server.endpoint, "other") == OTHER
        train, other = json.loads(succeeds("ls", server.endpoint, "--json"))["datasets"]
        lines = succeeds("ls", server.endpoint).splitlines()
    assert train["idle_seconds"] is None and 0 <= other["idle_seconds"] < 120
    assert lines[1].endswith("never") and lines[2].endswith(" s ago")
