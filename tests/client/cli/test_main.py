"""What holds for every command."""

import os
import subprocess
import sys
from importlib import metadata

import pytest
import typer

import shardwire
from shardwire.cli import app
from support.commands import fails, run, succeeds

COMMANDS = typer.main.get_command(app).commands


def test_version_is_that_of_the_distribution():
    assert succeeds("--version") == f"shardwire {metadata.version('shardwire')}\n"


def test_no_command_shows_the_commands_and_is_a_wrong_call():
    result = run()
    assert result.returncode == 2
    for name in ("demo", "serve", "inspect", "ls", "get", "bench", "pack", "check"):
        assert f"\n  {name} " in result.stderr.decode()


def test_help_keeps_its_brackets_and_names_the_variables():
    text = succeeds("serve", "--help")
    assert "[NAME=]PATHS" in text
    assert "[datasets.NAME]" in text
    assert "SHARDWIRE_PORT" in text


def imported_by(*arguments: str) -> set[str]:
    command = [sys.executable, "-X", "importtime", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in log.splitlines()}


def test_help_adds_no_heavy_library_to_those_of_the_package():
    added = imported_by("-m", "shardwire", "--help") - imported_by("-c", "import shardwire")
    assert "typer" in added
    assert not added & {"grpc", "numpy", "bagz", "uvloop", "rich", "shardwire_server"}


def test_each_command_explains_itself_and_all_its_flags():
    for name, command in COMMANDS.items():
        assert "\n\n" in command.help, name
        assert all(parameter.help for parameter in command.params), name


def test_every_flag_has_a_variable_named_after_it():
    for name, command in COMMANDS.items():
        for parameter in command.params:
            if parameter.param_type_name == "option":
                flag = parameter.opts[0].removeprefix("--").replace("-", "_").upper()
                assert parameter.envvar in (f"SHARDWIRE_{flag}", f"SHARDWIRE_{name.upper()}_{flag}")


def test_flags_share_a_variable_only_if_they_mean_the_same():
    meanings = {}
    for command in COMMANDS.values():
        for parameter in command.params:
            if parameter.envvar:
                assert meanings.setdefault(parameter.envvar, parameter.help) == parameter.help


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["srve"], "srve"),
        (["serve", "--prot", "1"], "--port"),
        (["serve", "a.bagz", "--port", "70000"], "70000"),
        (["pack", "a"], "--output"),
        (["ls"], "ENDPOINTS"),
        (["ls", "127.0.0.1:1", "--timeout", "nan"], "positive"),
        (["get", "127.0.0.1:1", "seven"], "'seven'"),
        (["get", "--rwa", "127.0.0.1:1", "0"], "'--raw'"),
        (["demo", "--workers", "0"], "--workers"),
        (["snapshot", "a.bagz", "-o", "s", "--option", "paths=b.bagz"], "not as an option"),
    ],
)
def test_a_wrong_call_gets_one_sentence(arguments, cause):
    assert cause in fails(2, *arguments)


def test_an_error_shows_a_name_as_typed_and_on_one_line(tmp_path):
    sentence = fails(2, "pack", "[/red]:smile:\n\x1b[2J", "-o", "a.bag", cwd=tmp_path)
    assert r"[/red]:smile:\n\x1b[2J" in sentence


def test_output_that_cannot_be_written_is_a_failure():
    with open("/dev/full", "wb") as full:
        assert "No space left" in fails(1, "--version", stdout=full)


def test_a_traceback_is_shown_only_if_its_variable_is_on():
    assert "srve" in fails(2, "srve", env={"SHARDWIRE_TRACEBACK": "0"})
    assert b"Traceback" in run("srve", env={"SHARDWIRE_TRACEBACK": "1"}).stderr


def test_a_missing_extra_is_named_by_commands_and_servers(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['pyarrow'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    (table := tmp_path / "a.parquet").write_bytes(b"PAR1")
    assert "pip install '.[tables]'" in fails(2, "check", table)
    with pytest.raises(shardwire.ConfigError, match=r"'a': .* pip install '\.\[tables\]'"):
        shardwire.serve({"a": table})
