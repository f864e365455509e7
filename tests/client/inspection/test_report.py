"""What is found out about a source, and what is left alone to find it."""

import json
import os
import pickle
import random
import tarfile
from collections import OrderedDict
from dataclasses import astuple
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwire
from shardwire.inspection import display, sample
from shardwire.inspection.preview import preview
from shardwire.inspection.report import MOST_COLUMNS, lengths_of, report_on
from support.shards import write_shards


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    monkeypatch.setattr(sample, "MOST_SECONDS", 600)


def lines(path, values):
    path.write_text("".join(f"{json.dumps(value)}\n" for value in values))
    return shardwire.open(path)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(source._repr_html_().encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += f"{data}\n"


def test_the_keys_of_dicts_are_columns(tmp_path):
    values = [
        {"text": "héllo", "id": 1},
        {"text": "", "id": "b", "tags": [1, 2]},
        {"text": None},
        7,
    ]
    report = report_on(lines(tmp_path / "a.jsonl", values)._view)
    assert sorted(map(astuple, report.columns)) == [
        ("id", "int | str", 2, 1, 1),
        ("tags", "list", 1, 2, 2),
        ("text", "str", 2, 0, 5),
    ]
    assert [each.preview for each in report.examples] == list(map(repr, values[:3]))


def test_a_table_has_its_declared_types_and_its_rows_do_not_count_the_schema(tmp_path):
    table = pa.table({"a" * 150: pa.array([1, 2], pa.int64()), "text": ["x" * 1000, None]})
    pq.write_table(table, tmp_path / "a.parquet")
    source = shardwire.open(tmp_path / "a.parquet")
    report = report_on(source._view)
    assert [astuple(each)[1:] for each in report.columns] == [
        ("int64", 2, None, None),
        ("string", 1, 1000, 1000),
    ]
    assert report.lengths["bytes"].min < 40 and 1008 <= report.lengths["bytes"].max < 1040
    assert [each.type for each in report_on(source[:0]._view).columns] == ["int64", "string"]


def test_a_columns_type_names_its_classes(samples):
    source = shardwire.open(samples / "more/arrow/hf_dict/train")
    assert report_on(source._view).columns[1].type == "int64 (oak, fern)"


def test_parts_are_columns_and_a_tars_headers_are_no_part_of_a_length(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name, text in {"one.txt": "hello", "one.cls": "7"}.items():
            (tmp_path / name).write_text(text)
            tar.add(tmp_path / name, name)
    report = report_on(shardwire.open(tmp_path / "a.tar")._view)
    assert [each.name for each in report.columns] == ["__key__", "txt", "cls"]
    assert report.lengths["bytes"].max == 6


def test_keys_that_are_data_do_not_make_endless_columns(tmp_path):
    values = [{f"{at}-{key}": 1 for key in range(150)} for at in range(3)]
    report = report_on(lines(tmp_path / "a.jsonl", values)._view)
    assert (len(report.columns), report.more_columns) == (MOST_COLUMNS, True)


def test_a_huge_source_is_sampled_from_end_to_end_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "MOST_RECORDS", 200)
    source = shardwire.open(write_shards(tmp_path / "a@2.bagz", [b"x" * n for n in range(2000)]))
    report = report_on(source._view)
    assert (report.files, report.records, report.sampled) == (2, 2000, 200)
    assert source.stats()["records"] == 200
    assert 850 < report.lengths["bytes"].median < 1150  # as decompressed
    assert report == report_on(source._view)
    assert "a random sample of 200 records" in Page(shardwire.mix([source], length=10**15)).text


@pytest.mark.parametrize(("limit", "value", "count"), [("BYTES", 2500, 3), ("SECONDS", -1, 1)])
def test_a_sample_ends_with_its_budget(tmp_path, monkeypatch, limit, value, count):
    monkeypatch.setattr(sample, f"MOST_{limit}", value)
    source = shardwire.open(write_shards(tmp_path / "a.bag", [bytes(1000)] * 50))
    assert report_on(source._view).sampled == count


def test_huge_records_are_passed_over(tmp_path):
    with open(tmp_path / "film", "wb") as file:
        file.truncate(900 << 20)
    source = shardwire.open(tmp_path, format="objects")
    assert "It leaves out 1 of over 32 MiB" in Page(source).text
    assert source.stats()["bytes"] == 0
    tokens = shardwire.open(tmp_path / "film", format="tokens", dtype="uint16", check_tokens=False)
    assert report_on(tokens.windows(1 << 28)._view).too_large == 1
    assert tokens.stats()["bytes"] == 0


def test_a_huge_record_among_small_ones_is_not_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "LARGEST_RECORD_BYTES", 100)
    (tmp_path / "a.jsonl").write_text("1\n" * 9 + "[" * 200)
    report = report_on(shardwire.open(tmp_path / "a.jsonl")._view)
    assert (report.sampled, report.too_large, report.failed) == (10, 1, 0)


def test_views_show_their_own_records(tmp_path):
    np.array([5, 0, 6, 7, 8, 0, 9, 0], "uint16").tofile(tmp_path / "a.npy")
    tokens = shardwire.open(tmp_path / "a.npy", dtype="uint16", eos_token_id=0)
    joined = shardwire.concat([tokens[1:2], tokens.windows(5), lines(tmp_path / "a.jsonl", [12])])
    report = report_on(joined._view)
    assert (report.format, report.records, report.tokens) == ("tokens, jsonl", 3, 8)
    assert [each.preview for each in report.examples] == [
        "{'input_ids': uint16[4] [6, 7, 8, 0]}",
        "{'input_ids': uint16[5] [5, 0, 6, 7, 8]}",
        "12",
    ]
    assert report.lengths["tokens"].mean == 4.5 and "bytes" in report.lengths


def test_a_notebook_shows_a_source_that_substitutes_for_damage(tmp_path):
    lines(tmp_path / "a.jsonl", ["intact"])
    source = shardwire.open(tmp_path / "a.jsonl", on_damage=lambda error: None)
    assert "intact" in Page(source).text and "intact" in Page(source.map(len)).text


def test_a_notebook_runs_no_map_and_no_pickle(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "a.pkl").write_bytes(pickle.dumps(Maker()) + pickle.dumps([1, 2]))
    source, calls = shardwire.open(tmp_path / "a.pkl", allow_pickle=True), []
    text = Page(shardwire.concat([source.map(calls.append)[::-1], source])).text
    assert "mkdir" in text and "[1, 2]" in text and "before `map`" in text
    assert not calls and not (tmp_path / "ran").exists()
    report_on(source._view, allow_pickle=True)
    assert (tmp_path / "ran").exists()


def test_text_from_the_data_stays_text_in_a_notebook(tmp_path):
    markup = "</td><script>x()</script><img src=x>&amp;"
    path = tmp_path / os.fsdecode(b"<b>\xff.jsonl")
    path.write_text(json.dumps({markup: markup, "\ud800\u202e": "\ud800"}) + "\nbroken\n")
    page = Page(shardwire.open(path))
    assert page.tags == {"div", "p", "table", "tr", "th", "td"}
    assert page.text.count(markup) == 3 and "\\ud800\\u202e" in page.text
    assert "corrupt\nLine 2 of <b>" in page.text


def test_a_notebook_does_not_wait_for_a_server_that_is_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(display, "_NOTEBOOK_SECONDS", 0.2)
    with shardwire.serve({"a": write_shards(tmp_path / "a.bag", [b"x"] * 9)}) as server:
        source = shardwire.connect(server.endpoint, timeout=3600)
    text = Page(source).text
    assert "sample of 1 record. 1 could not be read." in text and "unavailable" in text


def test_every_length_is_in_the_one_bin_that_spans_it():
    rng = random.Random(0)
    for _ in range(300):
        least, span = (rng.randrange(10 ** rng.randrange(10)) for _ in range(2))
        lengths = [least + rng.randint(0, span) for _ in range(rng.randint(1, 30))]
        bins = lengths_of(lengths).histogram
        assert (bins[0].min, bins[-1].max) == (min(lengths), max(lengths))
        assert [each.min for each in bins[1:]] == [each.max + 1 for each in bins[:-1]]
        for each in bins:
            assert each.records == sum(each.min <= length <= each.max for length in lengths)


def test_a_preview_is_short_whatever_the_value():
    circle, doubled = [], OrderedDict()
    circle.append(circle)
    for _ in range(200):
        doubled = OrderedDict.fromkeys(range(50), doubled)
    wide = np.broadcast_to(np.float32(1), (10**6, 10**6))
    for value in (circle, doubled, wide, 1 << 10**6, "é" * 10**6, bytes(10**6), {1: bytes(10**6)}):
        assert len(preview(value)) < 700
    assert preview("日本語\x1b".encode()) == "b'日本語\\x1b'"
    assert preview(b"ab\xff") == "b'ab\\xff'"
    assert preview(list(range(9))) == "[0, 1, 2, 3, 4, 5, 6, 7, ...]"
