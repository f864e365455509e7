"""The sizes that both sides refuse to go beyond."""

DEFAULT_PORT = 7470

# With its framing, a record must fit gRPC's 2 GiB message.
MAX_RECORD_BYTES = 1 << 30
# What one Fetch answers with at most, unless its first record alone is larger.
MAX_FETCH_BYTES = 16 << 20
# The same for one Get, counted after decompression.
MAX_GET_BYTES = 64 << 20
# A reply to Fetch: the largest record, or many with their sizes and their annex.
MAX_REPLY_BYTES = MAX_RECORD_BYTES + MAX_FETCH_BYTES
# Of a dataset of objects, in one run of the unit "keys".
MAX_KEYS_IN_A_RUN = 4096
# Indices in one request. The Python client cuts longer batches by itself.
MAX_REQUEST_INDICES = 1 << 18
# Runs in one hint, and the units in one run, whose count has 32 bits.
MAX_HINT_RUNS = 1 << 14
MAX_RUN_UNITS = (1 << 32) - 1
# A zstd dictionary, which every description carries. zstd's own tool has the same limit.
MAX_DICTIONARY_BYTES = 32 << 20
# Holds MAX_REQUEST_INDICES indices, each in a shard of its own.
MAX_REQUEST_BYTES = 8 << 20
