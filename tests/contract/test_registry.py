"""Nothing enters the tables of formats and stores without the contract."""

from contract import registry
from shardwire_server.formats import FORMATS
from shardwire_server.storage.remote.store import STORES


def test_every_format_is_registered():
    assert registry.names("formats") == sorted(FORMATS)


def test_every_store_is_registered():
    assert registry.schemes() == sorted(STORES)
