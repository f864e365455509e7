"""Makes each shard's content hash from its own files alone, so that all its holders agree.

Saved plan states depend on every number and step here; docs/specification.md defines them.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from shardwire_core.arrays import Hashes
from shardwire_core.threads import map_in_threads
from shardwire_protos.content import FULLY_HASHED_BYTES
from shardwire_server.formats.format import Host, Opened
from shardwire_server.storage.disk_cache import disk_cache, key_for
from shardwire_server.storage.files import Files, chunks_of

_SAMPLED_FILES, _SAMPLES, _SAMPLE_BYTES = 16, 32, 4 << 10  # of a shard, of a file, of a sample
# Less than this is hashed about as fast as the cache is asked.
_CACHED_BYTES, _CACHED_FILES = 4 << 20, 256
# Enough to hide the waits of a cold or a network disk. Small shards would only fight for the GIL.
_THREADS, _THREADED_SHARD_BYTES = 8, 1 << 20

_File = tuple[Files, int]


def content_hashes(opened: Opened, host: Host) -> Hashes:
    """Returns each shard's hash, or 0 in a store, where every sample would cost a request."""
    if not opened.stored or any(stored.files.remote for stored in opened.stored):
        return np.zeros(len(opened.lengths), np.uint64)
    shards: list[list[_File]] = [[] for _ in opened.lengths]
    known: dict[_File, int | None] = {}
    for files, owners, scanned in opened.stored:
        known |= {(files, file): value for file, value in enumerate(scanned)}
        for file, shard in enumerate(owners.tolist()):
            shards[shard].append((files, file))
    size = int(opened.sizes.sum())
    full = size <= FULLY_HASHED_BYTES
    if size < _CACHED_BYTES and sum(map(len, shards)) < _CACHED_FILES:
        return _hashed(shards, size, full, host, known)
    read = [shard if full else _spread(shard) for shard in shards]
    key = key_for("content 1", full, [[files.identity(at) for files, at in each] for each in read])
    cache, hashes = disk_cache(host.cache_dir, host.cache_size), np.empty(len(shards), np.uint64)
    if not cache.read(key, hashes.nbytes, [(0, hashes.view(np.uint8).data)]):
        hashes = _hashed(shards, size, full, host, known)
        cache.write(key, hashes.tobytes())
    return hashes


def _hashed(
    shards: Sequence[list[_File]], size: int, full: bool, host: Host, known: dict[_File, int | None]
) -> Hashes:
    def hash_of(shard: list[_File]) -> int:
        samples = _half(piece for file in _spread(shard) for piece in _samples(*file))
        if full and len(shard) == 1 and (value := known.get(shard[0])):
            return samples << 32 | (value & 0xFFFFFFFF or 1)
        every = _half(piece for file in shard for piece in chunks_of(*file)) if full else 0
        return samples << 32 | every

    threaded = size > _THREADED_SHARD_BYTES * sum(map(len, shards)) or not full
    with host.progress("Hashing shards", len(shards)) as advance:
        hashes = map_in_threads(hash_of, shards, _THREADS if threaded else 1, advance=advance)
    return np.array(hashes, np.uint64)


def _half(pieces: Iterator[bytes]) -> int:
    digest = xxhash.xxh3_64()
    for piece in pieces:
        digest.update(piece)
    return digest.intdigest() & 0xFFFFFFFF or 1  # 0 stands for no hash


def _spread(shard: list[_File]) -> list[_File]:
    count = min(len(shard), _SAMPLED_FILES)
    return [shard[len(shard) * at // count] for at in range(count)]


def _samples(files: Files, file: int) -> list[bytes]:
    """Reads the middles of equal parts of the file, where a fingerprint does not look."""
    size = int(files.sizes[file])
    if size <= 2 * _SAMPLES * _SAMPLE_BYTES:
        return files.read(file, [(0, size)])
    middles = (size * (2 * at + 1) // (2 * _SAMPLES) for at in range(_SAMPLES))
    return files.read(file, [(middle, _SAMPLE_BYTES) for middle in middles])
