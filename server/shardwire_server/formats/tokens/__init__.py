"""Tokens: flat arrays of token ids, as OLMo-core keeps them. A record is a document."""

from shardwire_server.formats.reader import Format
from shardwire_server.formats.tokens.listing import SUFFIXES, list_shards
from shardwire_server.formats.tokens.opening import open_shards
from shardwire_server.formats.tokens.rules import OPTIONS

FORMAT = Format(SUFFIXES, OPTIONS, list_shards, open_shards, "tokens")
