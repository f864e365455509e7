from pathlib import Path

import pytest

from support.commands import fails, on_a_terminal, run, succeeds
from support.shards import write_bag


def shard(number: int) -> Path:
    return Path(f"t-{number:05}-of-00004.bagz")


@pytest.fixture(autouse=True)
def four_shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(4):
        write_bag(shard(number), (b"record %d" % index for index in range(600)))


def spoil(path: Path, *records: int) -> None:
    """Overwrites the zstd magic number of those records."""
    data = bytearray(path.read_bytes())
    table = int.from_bytes(data[-8:], "little")
    starts = [0, *memoryview(bytes(data[table:])).cast("Q")]
    for record in records:
        data[starts[record] : starts[record] + 4] = b"oops"
    path.write_bytes(data)


def problems(*arguments) -> list[str]:
    result = run("check", *arguments)
    lines = result.stdout.decode().splitlines()
    assert result.returncode == 1, result.stderr
    assert result.stderr.decode().startswith(f"shardwire: Found {len(lines)} problem")
    return lines


def test_intact_data_passes():
    write_bag(Path("none.bag"), [])
    assert succeeds("check", "t@4.bagz", "none.bag") == "ok: 2,400 records in 5 shards\n"
    assert succeeds("check", "none.bag") == "ok: 0 records in 1 shard\n"


@pytest.mark.parametrize("options", [[], ["--option", "layout=interleaved"]])
def test_every_damaged_record_is_reported(options):
    spoil(shard(0), 0, 1)
    spoil(shard(3), 599)
    lines = problems("t@4.bagz", *options)
    for line, (number, record) in zip(lines, [(0, 0), (0, 1), (3, 599)], strict=True):
        assert f"Record {record} of {shard(number)}" in line


@pytest.mark.parametrize("paths", ["t@4.bagz", "t@*.bagz"])
def test_a_cut_or_missing_file_does_not_hide_other_damage(paths):
    shard(0).write_bytes(shard(0).read_bytes()[:-3])
    shard(1).unlink()
    shard(2).write_text("This is not a bag at all.")
    spoil(shard(3), 7)
    lines = problems(paths)
    assert len(lines) == 4
    for number, line in enumerate(lines):
        assert str(shard(number)) in line


def test_sound_files_that_do_not_fit_together_are_refused():
    write_bag(shard(0), [b"too few"])
    [line] = problems("t@4.bagz", "--option", "layout=interleaved")
    assert "Interleaved" in line


def test_a_wrong_call_is_not_damage():
    assert "'layout'" in fails(2, "check", "t@4.bagz", "--option", "layuot=interleaved")
    assert "nothing.bagz" in fails(2, "check", "nothing.bagz")


def test_problems_go_to_the_output_while_a_bar_is_on_the_terminal():
    spoil(shard(1), 5)
    output, shown = on_a_terminal("check", "t@4.bagz")
    assert f"Record 5 of {shard(1)}" in output
    assert "Checking" in shown
