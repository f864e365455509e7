import json
import pickle
from datetime import date

import shardwire
from support.commands import fails, run, succeeds
from support.shards import write_shards


def test_files_are_described_with_no_server(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "ab"}\n{"text": "abc"}')
    (tmp_path / "b.jsonl").write_text('{"text": "abcd"}')
    printed = succeeds("inspect", "a.jsonl", "b.jsonl", "--records=1", cwd=tmp_path)
    lines = [" ".join(line.split()) for line in printed.splitlines() if line]
    assert lines[1].startswith("default jsonl 2 3 46 B v1-")
    assert lines[2:5] == [
        "What follows is from every record.",
        "COLUMN TYPE PRESENT MEDIAN LENGTH MAX LENGTH",
        "text str 3/3 3 4",
    ]
    assert lines[-2:] == ["INDEX RECORD", "0 {'text': 'ab'}"]


def test_servers_give_the_same_report_as_their_files(tmp_path):
    paths = write_shards(tmp_path / "a@2.bagz", [b"x" * 500, b"", b"abc"])
    opened = json.loads(succeeds("inspect", paths, "--json"))
    with shardwire.serve({"a": paths, "b": paths}) as server:
        assert json.loads(succeeds("inspect", server.endpoint, "--dataset=a", "--json")) == opened
    assert (opened["format"], opened["files"], opened["sampled"]) == ("bagz", 2, 3)
    assert [opened["lengths"]["bytes"][key] for key in ("min", "median", "max")] == [0, 3, 500]
    assert opened["examples"][2] == {"index": 2, "preview": "b'abc'"}


def test_a_damaged_record_is_shown_and_no_text_steers_the_terminal(tmp_path):
    path = tmp_path / "a\x1b[2J.jsonl"
    path.write_text(json.dumps({"\x1b]0;k\x07\n": "\x1b[31m\x9b\u202e\ud800"}) + "\n{broken\n")
    for flags in (["--json"], []):
        result = run("inspect", path, *flags)
        assert result.returncode == 1
        assert result.stderr == b"shardwire: 1 of 2 sampled records could not be read.\n"
        assert result.stdout.decode().replace("\n", "").isprintable()
    assert b"1  corrupt  Line 2 of a\\x1b[2J.jsonl is not JSON" in result.stdout


def test_a_pickle_is_loaded_only_when_asked(tmp_path):
    (path := tmp_path / "a.data").write_bytes(pickle.dumps(date(2020, 1, 2)))
    assert "needs 'datetime.date'" in succeeds("inspect", path, "--option", "format=pickle")
    assert "date(2020, 1, 2)" in succeeds(
        "inspect", path, "--option=format=pickle", "--allow-pickle"
    )


def test_a_path_is_told_from_an_endpoint(tmp_path):
    (tmp_path / "run:1").mkdir()
    write_shards(tmp_path / "run:1" / "a.bag", [b"here"])
    assert "b'here'" in succeeds("inspect", "run:1", cwd=tmp_path)
    assert "gone.bag does not exist" in fails(2, "inspect", "gone.bag", cwd=tmp_path)
