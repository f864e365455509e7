"""Nothing enters the tables of formats and stores without the contract."""

from contract import registry
from shardwire_server.formats import FORMATS


def test_every_format_is_registered():
    assert registry.names("formats") == sorted(FORMATS)
