"""Shuffled records of Megatron and `save_to_disk` files, against each one's own reader.

The peers write the files, and the page cache is warm. Each peer reads as its data loader has it
do: Megatron's `IndexedDataset` by index, and Hugging Face's `Dataset` by `__getitems__`.
`IndexedDataset` returns views of its file and reads no token, while shardwire copies each document.
So Megatron has a second set of rows, in which both sides also join each batch into one array.
"""

import contextlib
import functools
import importlib.util
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import shardwire
from benchmarks import harness
from benchmarks.datasets import Batches
from benchmarks.report import Row, spread

BATCH_SIZE, QUICK_DIVISOR = 256, 20
DOCUMENTS, MEAN_TOKENS, VOCAB_SIZE = 100_000, 600, 50_280
TEXT_ROWS, MEAN_TEXT_BYTES, TOKEN_ROWS, ROW_TOKENS = 100_000, 1000, 20_000, 256
SHARDS = 4

Read = Callable[[Batches], Iterator[list[Any]]]
Contender = Callable[[Path], contextlib.AbstractContextManager[Read]]


def run(settings: harness.Settings) -> Iterator[Row]:
    for module in "datasets", "megatron":
        if not importlib.util.find_spec(module):
            raise harness.MissingToolError(f"{module} is not installed; use `make bench`.")
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    divisor = QUICK_DIVISOR if settings.quick else 1
    for name, write, count, peer, reader in (
        ("Megatron documents", _write_megatron, DOCUMENTS, "IndexedDataset", _megatron),
        ("Arrow rows of text", _write_text, TEXT_ROWS, "datasets", _hugging_face),
        ("Arrow rows of token lists", _write_tokens, TOKEN_ROWS, "datasets", _hugging_face),
    ):
        with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
            path = Path(folder, "data")
            write(path, count // divisor)
            yield from _race(f"shuffled {name}", path, peer, reader, settings.rounds)
            if reader is _megatron:
                measure = f"shuffled {name}, each batch joined into one array"
                yield from _race(measure, path, peer, reader, settings.rounds, joined=True)
            yield _reopening(name, path, settings.rounds)


def _race(
    measure: str, path: Path, peer: str, reader: Contender, rounds: int, joined: bool = False
) -> Iterator[Row]:
    contenders = {peer: reader, "opened": _opened, "served": _served}
    setups = {label: (_client, each, path, joined) for label, each in contenders.items()}
    timings = harness.race(setups, rounds)
    theirs = timings.pop(peer)
    yield harness.rate_row(f"{measure}: {peer}", theirs)
    for way, ours in timings.items():
        yield harness.rate_row(f"{measure}: shardwire, {way}", ours, theirs, peer, 2)


def _indexed_dataset() -> Any:
    with warnings.catch_warnings(action="ignore"):  # of the GPU libraries that it lacks
        return importlib.import_module("megatron.core.datasets.indexed_dataset")


def _write_megatron(path: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    builder = _indexed_dataset().IndexedDatasetBuilder(f"{path}.bin", np.uint16)
    for length in rng.geometric(1 / MEAN_TOKENS, count).tolist():
        builder.add_document(rng.integers(0, VOCAB_SIZE, length, np.uint16), [length])
    builder.finalize(f"{path}.idx")


def _write_text(path: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    lengths = rng.geometric(2 / MEAN_TEXT_BYTES, count).tolist()
    texts = [rng.bytes(length).hex() for length in lengths]
    _save(path, {"id": np.arange(count), "text": texts, "label": rng.integers(0, 10, count)})


def _write_tokens(path: Path, count: int) -> None:
    ids = np.random.default_rng(0).integers(0, VOCAB_SIZE, (count, ROW_TOKENS), np.int32)
    _save(path, {"input_ids": list(ids), "attention_mask": list(np.ones_like(ids, np.int8))})


def _save(path: Path, columns: dict[str, Any]) -> None:
    dataset = importlib.import_module("datasets").Dataset.from_dict(columns)
    dataset.save_to_disk(path, num_shards=SHARDS)


@contextlib.contextmanager
def _megatron(path: Path) -> Iterator[Read]:
    dataset = _indexed_dataset().IndexedDataset(str(path))
    yield lambda batches: ([dataset[index] for index in batch.tolist()] for batch in batches)


@contextlib.contextmanager
def _hugging_face(path: Path) -> Iterator[Read]:
    dataset = importlib.import_module("datasets").load_from_disk(path)
    yield lambda batches: (dataset.__getitems__(batch.tolist()) for batch in batches)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Read]:
    with shardwire.open(path, cache_dir=path.parent) as source:
        yield functools.partial(harness.streamed, source)


@contextlib.contextmanager
def _served(path: Path) -> Iterator[Read]:
    with harness.served(path, cache_dir=path.parent) as source:
        yield functools.partial(harness.streamed, source)


@contextlib.contextmanager
def _client(
    contender: Contender, path: Path, joined: bool
) -> Iterator[Callable[[], harness.Timing]]:
    """Checks a batch and reads an epoch, which warms both sides, and yields a timed epoch."""
    harness.warm_allocator()
    with shardwire.open(path, cache_dir=path.parent) as source:
        batches = list(shardwire.Plan(len(source), BATCH_SIZE))
        expected = source.get_batch(batches[0])
    with contender(path) as read:
        [first] = read(batches[:1])
        np.testing.assert_equal(
            [each if isinstance(each, dict) else {"input_ids": each} for each in first], expected
        )

        def epoch() -> harness.Timing:
            return harness.time_batches(map(_join, read(batches)) if joined else read(batches))

        epoch()
        yield epoch


def _join(batch: list[Any]) -> list[Any]:
    """Copies a batch's tokens into one array, as a collate function would."""
    np.concatenate([each["input_ids"] for each in batch] if isinstance(batch[0], dict) else batch)
    return batch


def _reopening(name: str, path: Path, rounds: int) -> Row:
    """Counts the bytes that opening asks the kernel for, of which a scan would need them all."""

    def opening(cache: str) -> tuple[float, int]:
        start, before = time.perf_counter(), psutil.Process().io_counters().read_chars
        shardwire.open(path, cache_dir=cache).close()
        read = psutil.Process().io_counters().read_chars - before
        return 1000 * (time.perf_counter() - start), read

    first, again = [], []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            first.append(opening(cache)[0])
            again.append(opening(cache))
    size = sum(file.stat().st_size for file in [*path.parent.glob("data.*"), *path.glob("*.arrow")])
    figures = f"{spread([ms for ms, _ in again], ' ms')}; the first opening {spread(first, ' ms')}"
    shares = [100 * read / size for _, read in again]
    return Row(f"reopening {name}", figures, shares, "% of the bytes read", under=5)
