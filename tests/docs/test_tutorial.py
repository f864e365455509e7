"""Follows the tutorial block by block, and runs the README's job on the tutorial's files."""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.commands import environment, serving

pytest.importorskip("torch")
pytestmark = pytest.mark.timeout(600)

ROOT = Path(__file__).parents[2]
ENDPOINT = "127.0.0.1:7470"


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S)


class Reader:
    """Does what a page says in a folder. Only the server's port differs: it takes a free one."""

    def __init__(self, folder, servers):
        self.folder, self.servers, self.endpoint = folder, servers, None

    def save(self, name, program):
        assert self.endpoint or ENDPOINT not in program
        (self.folder / name).write_text(program.replace(ENDPOINT, self.endpoint or ""))

    def type(self, line):
        """The command's exit status and all that it printed."""
        program, *arguments = shlex.split(line, comments=True)
        if [program, arguments[0]] == ["shardwire", "serve"]:
            self.endpoint = self.servers.enter_context(serving(*arguments[1:], cwd=self.folder))
            return 0, ""
        assert program == "python"
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.folder,
            env=environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return done.returncode, done.stdout


@pytest.fixture
def reader(tmp_path):
    with ExitStack() as servers:
        yield Reader(tmp_path, servers)


def test_the_tutorial_prints_what_it_shows(reader):
    shown = None
    for language, text in blocks("docs/tutorial.md"):
        if language == "python":
            reader.save(re.match(r"# (\S+)\n", text)[1], text)
        elif language == "sh":
            assert reader.type(text) == (0, "")
        else:
            for line, shown in re.findall(r"^\$ (.*)\n([^$]*)", text, re.M):
                assert reader.type(line) == (int("--crash-at" in line), shown)
    assert shown == "True\n"


def test_the_job_in_the_readme_learns(reader):
    reader.save("draw.py", blocks("docs/tutorial.md")[0][1])
    assert reader.type("python draw.py") == (0, "")
    readme = blocks("README.md")
    (serve,) = (text for _, text in readme if text.startswith("shardwire serve"))
    (job,) = (text for language, text in readme if language == "python")
    reader.type(serve)
    reader.save("job.py", f"{job}\nprint(loss.item(), loader.state_dict()['records_seen'])")
    status, output = reader.type("python job.py")
    assert status == 0, output
    loss, seen = output.split()
    assert float(loss) < 0.6  # guessing gives 0.69
    assert int(seen) == 3 * 1200
