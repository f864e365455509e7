"""Reads texts in order, has a pool encode them, and writes the results in the same order."""

import contextlib
import hashlib
import json
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice, pairwise

import numpy as np
import tokenizers

from shardwire.cli.terminal import progress, warn
from shardwire.cli.tokenize.output import Output
from shardwire.cli.tokenize.shard import Shard
from shardwire.cli.tokenize.texts import Texts
from shardwire.cli.tokenize.workers import Pool, WorkerError
from shardwire_core.errors import ConfigError, ShardwireError
from shardwire_core.progress import Advance
from shardwire_core.tokenizing import Encoded, Setup

_VERSION = "tokenize-1"  # of the unfinished files
_SHARD_BYTES = 1 << 30  # of input, as stored
_BATCH_CHARACTERS = 1 << 18  # about a tenth of a second's work
_TEXT_CHARACTERS = 32  # what a text costs besides its own
_RECOUNT_SECONDS = 1  # a cluster may grow
_LOG_SECONDS = 30


def write_tokens(
    texts: Texts, setup: Setup, pool: Pool, output: Output, count: int | None
) -> tuple[int, int]:
    """Writes and publishes `count` shards. Returns how many that is, and their tokens."""
    length = len(texts.source)
    if count and count > length:
        raise ConfigError(f"--shards is {count:,}, but the input has only {length:,} records.")
    count = count or min(length, max(1, -(-texts.source.shard_map.size // _SHARD_BYTES)))
    recipe = [_VERSION, tokenizers.__version__, texts.identity, setup, count]
    digest = hashlib.sha256(json.dumps(recipe, sort_keys=True, default=str).encode()).hexdigest()
    stems = output.begin(digest, count, texts.files)

    edges = (length * number // count for number in range(count + 1))
    shards = [
        Shard(stem, stop - start, np.dtype(setup[2]))
        for stem, (start, stop) in zip(stems, pairwise(edges), strict=True)
    ]
    if not output.is_complete:
        done = 0
        for shard in shards:
            done += shard.recover()
            if shard.missing:
                break
        if done:
            warn(f"Resuming after {done:,} of {length:,} records.")
        with (
            _progress(done, length) as advance,
            contextlib.closing(texts.read(range(done, length))) as unread,
        ):
            batches = _batches(unread, [(shard, shard.missing) for shard in shards])
            for shard, size, result in _started(batches, pool):
                shard.append(*_outcome(result, texts, range(done, done + size)))
                done += size
                advance(size)
    size = sum(path.stat().st_size for path in output.publish() if path.suffix == ".bin")
    return count, size // np.dtype(setup[2]).itemsize


def _batches(
    texts: Iterator[str], wanted: list[tuple[Shard, int]]
) -> Iterator[tuple[Shard, list[str]]]:
    for shard, count in wanted:
        batch, size = [], 0
        for text in islice(texts, count):
            batch.append(text)
            if (size := size + len(text) + _TEXT_CHARACTERS) >= _BATCH_CHARACTERS:
                yield shard, batch
                batch, size = [], 0
        if batch:
            yield shard, batch


def _started(
    batches: Iterator[tuple[Shard, list[str]]], pool: Pool
) -> Iterator[tuple[Shard, int, Callable[[], Encoded]]]:
    """Yields each batch's shard, size and result, once enough later ones are under way."""
    started = deque[tuple[Shard, int, Callable[[], Encoded]]]()
    capacity, due = 0, 0.0
    for shard, batch in batches:
        started.append((shard, len(batch), pool.submit(batch)))
        if (now := time.monotonic()) >= due:
            capacity, due = pool.capacity(), now + _RECOUNT_SECONDS
        while len(started) > capacity:
            yield started.popleft()
    yield from started


def _outcome(result: Callable[[], Encoded], texts: Texts, records: range) -> tuple[bytes, bytes]:
    try:
        encoded = result()
    except WorkerError as error:
        raise ShardwireError(
            f"A worker failed on records {records[0]} to {records[-1]}; {error}. "
            "The same command goes on from there."
        ) from None
    if isinstance(encoded[0], int):
        raise ShardwireError(f"{texts.name(records[encoded[0]])} does not tokenize: {encoded[1]}.")
    return encoded


@contextlib.contextmanager
def _progress(done: int, length: int) -> Iterator[Advance]:
    """Shows a bar on a terminal. A batch job's log gets a line now and then instead."""
    due = time.monotonic() + _LOG_SECONDS

    def log(amount: int) -> None:
        nonlocal done, due
        done += amount
        if (now := time.monotonic()) >= due:
            due = now + _LOG_SECONDS
            warn(f"Tokenized {done:,} of {length:,} records ({100 * done // length}%).")

    with progress("Tokenizing", length - done) as advance:
        yield advance if sys.stderr.isatty() else log
