import grain
import numpy as np
import pytest
from grain._src.core import monitoring
from grain._src.python.dataset.dataset import get_execution_summary

import shardwire.grain
from shardwire.sources.grain_stats import record_read
from support.programs import run_python
from support.waiting import eventually


@pytest.fixture
def counted(monkeypatch):
    """The sizes that reach Grain's counter. Its real exporter would listen on every interface."""
    sizes = []

    def increment(size, label):
        if label == "shardwire":
            sizes.append(size)

    monkeypatch.setattr(monitoring._impl._bytes_read, "IncrementBy", increment)
    return sizes


def test_reads_of_a_source_are_counted(source, records, counted):
    source[3]
    source.get_batch([4, 5])
    assert counted == [len(records[3]), len(records[4] + records[5])]


def test_bytes_of_the_dataset_are_counted_once(source, records, counted):
    batches = shardwire.grain.dataset(source, shardwire.Plan(source, 1000))
    assert sum(map(len, batches)) == len(records)
    assert sum(counted) == sum(map(len, records))


def test_decoded_records_are_counted_by_their_arrays(counted):
    record_read([{"input_ids": np.zeros(10, np.int32)}] * 3, 0.1)
    assert counted == [120]


def test_the_dataset_is_a_stage_of_the_execution_summary(remote):
    mode = grain.experimental.ExecutionTrackingMode.STAGE_TIMING
    options = grain.experimental.DatasetOptions(execution_tracking_mode=mode)
    dataset = shardwire.grain.dataset(remote, shardwire.Plan(remote, 1000))
    batches = iter(grain.experimental.WithOptionsIterDataset(dataset, options))
    assert sum(map(len, batches)) == len(remote)

    def stage():
        stages = {node.name: node for node in get_execution_summary(batches).nodes.values()}
        return stages["shardwire.grain.dataset(train)"]

    eventually(lambda: stage().num_produced_elements == 5)  # Grain adds up every few seconds
    assert stage().total_processing_time_ns > 0


@pytest.mark.parametrize("fate", ["gone", "changed"])
def test_reading_works_without_the_private_hooks(remote, records, monkeypatch, fate):
    if fate == "gone":
        monkeypatch.delattr(monitoring, "record_bytes_read_and_latency")
        monkeypatch.delattr(grain.DatasetIterator, "_stats")
    else:
        monkeypatch.setattr(monitoring, "record_bytes_read_and_latency", lambda: None)
        monkeypatch.setattr(grain.DatasetIterator, "_stats", object())
    plan = shardwire.Plan(remote, 2, shuffle=False)
    assert next(iter(shardwire.grain.dataset(remote, plan))) == records[:2]
    assert remote.get_batch([0, 1]) == records[:2]


def test_reading_does_not_import_grain(train_paths):
    program = """
        import sys, shardwire
        source = shardwire.open(sys.argv[1])
        source[0], source.get_batch([1, 2])
        print("grain" in sys.modules)
    """
    assert run_python(program, train_paths) == "False\n"
