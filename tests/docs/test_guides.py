"""Keeps the guides' tables as complete as the tables in the code."""

import re
from pathlib import Path

import pytest

from shardwire.order.table import ORDERS
from shardwire_server.config.options import names
from shardwire_server.formats import FORMATS
from shardwire_server.storage.options import COMMON_OPTIONS

DOCS = Path(__file__).parents[2] / "docs"


def quoted_words(*pages):
    text = "".join((DOCS / page).read_text("utf-8") for page in pages)
    return set(re.findall(r"`([\w.-]+)[`=]", text))


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_every_format_suffix_and_option_is_in_a_guide(format):
    quoted = quoted_words("formats.md", "stores.md")
    # A compound suffix may be given by its parts, as in "`.jsonl`, also with `.gz`".
    parts = [
        part for each in set(format.suffixes) - quoted for part in re.split(r"\b(?=\.|-i)", each)
    ]
    assert {format.name, *parts, *names(format.options), *COMMON_OPTIONS} - quoted == set()


def test_every_order_is_specified():
    assert set(ORDERS) <= quoted_words("specification.md")
