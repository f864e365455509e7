"""Nothing enters the tables of formats and stores without the contract."""

from contract import registry, shares
from contract.cases import Contract
from shardwire_server.formats import FORMATS
from shardwire_server.storage.remote.store import STORES


def test_every_format_is_registered():
    assert registry.names("formats") == sorted(FORMATS)


def test_every_store_is_registered():
    assert registry.schemes() == sorted(STORES)


def test_each_store_has_a_share_and_each_variant_is_in_one():
    homes = [shares.at_home_in(store) for store in registry.names("stores")]
    assert all(homes)
    assert sorted(variant for home in homes for variant in home) == sorted(registry.variants())
    assert hasattr(Contract, shares.READING[0])
