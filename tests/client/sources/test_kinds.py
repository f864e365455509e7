"""A client goes by a description's kind of record, and by no format's name."""

import json
import pickle
from dataclasses import replace

import pytest

import shardwire
from shardwire.cli.records import as_bytes, for_inspection
from shardwire.sources.kinds import KINDS, Kind, source_for
from shardwire.sources.scan import as_row
from shardwire_protos.fetch import Records
from support.shards import write_shards

VALUES = [{"a": 1}, [2], None]
STORED = [json.dumps(value).encode() for value in VALUES]


def described_as(path, **changes):
    [dataset] = shardwire.open(write_shards(path, STORED))._view.datasets
    return source_for(replace(dataset.description, **changes), dataset.transport, False)


@pytest.mark.parametrize("name", ["a.bag", "a.bagz"])
def test_a_new_format_of_a_known_kind_needs_no_new_client(tmp_path, name):
    assert list(described_as(tmp_path / name, format="new")) == STORED


def test_a_new_kind_is_one_decoder_and_one_line(tmp_path, monkeypatch):
    class Decoder:
        expands = apart = False

        def __call__(self, packed, shards, indices, max_bytes):
            return Records([json.loads(record) for record in packed[:]], packed.size)

    with pytest.raises(shardwire.ConfigError, match=r"the kind 'trial'.*same release"):
        described_as(tmp_path / "a.bag", kind="trial")
    monkeypatch.setitem(KINDS, "trial", lambda: Kind(lambda *_: Decoder()))
    source = described_as(tmp_path / "b.bag", kind="trial")
    assert list(pickle.loads(pickle.dumps(source))) == source.get_batch(range(3)) == VALUES
    assert (list(for_inspection(source, False)), list(as_bytes(source))) == (VALUES, STORED)


def test_a_record_of_any_kind_has_named_columns():
    records = [b"a", shardwire.Object("b", "k", b"a"), {"x": 1}, [1]]
    assert list(map(as_row, records)) == [
        {"data": b"a"},
        {"bucket": "b", "key": "k", "data": b"a"},
        {"x": 1},
        {"item": [1]},
    ]


def test_a_blank_record_has_the_fields_and_types_of_all(tmp_path):
    (tmp_path / "a.bin").write_bytes(bytes([1, 0, 2, 0]))
    tokens = shardwire.open(tmp_path / "a.bin", format="tokens", dtype="uint16")
    others = [described_as(tmp_path / f"{k}.bag", kind=k) for k in ("bytes", "object", "pickle")]
    ids, *blanks = (source._view.blank() for source in (tokens, *others))
    assert [(key, len(each), each.dtype) for key, each in ids.items()] == [("input_ids", 0, "u2")]
    assert blanks == [b"", shardwire.Object("", "", b""), None]
