"""Tokens: flat arrays of token ids, as OLMo-core keeps them. A record is a document."""

from shardwire_server.formats.format import Format
from shardwire_server.formats.tokens.listing import SUFFIXES, list_shards
from shardwire_server.formats.tokens.opening import open_shards
from shardwire_server.formats.tokens.options import TokenOptions

FORMAT = Format(
    "tokens",
    "tokens",
    SUFFIXES,
    TokenOptions,
    open_shards,
    list_shards,
    choosing_options=("mix_base_dir", "tokenizer"),
)
