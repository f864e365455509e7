import re
from pathlib import Path

import shardwire
from shardwire_server.formats import FORMATS

PAGE = Path(__file__).parents[2] / "docs" / "contributing.md"


def test_the_example_format_needs_only_its_line_in_the_table(tmp_path, monkeypatch):
    module = {"__name__": __name__}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.S)[1], module)
    monkeypatch.setitem(FORMATS, "lines", module["FORMAT"])
    (tmp_path / "a.lines").write_bytes(b"name\r\none\n\ntwo")

    assert list(shardwire.open(tmp_path)) == [b"name", b"one", b"", b"two"]
    assert list(shardwire.open(tmp_path, header=True)) == [b"one", b"", b"two"]
