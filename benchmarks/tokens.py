"""Shuffled windows and the first scan of a token file, against OLMo-core on the same files.

The page cache is warm. OLMo-core reads the files itself; shardwire's windows come from a server.
"""

import contextlib
import functools
import importlib
import importlib.util
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

import shardwire
from benchmarks import harness
from benchmarks.datasets import Batches
from benchmarks.report import TIMES, Row, ratios, spread

# The vocabulary of GPT-NeoX, whose ids take two bytes.
DTYPE, VOCAB_SIZE, EOS = np.uint16, 50_280, 50_279
MEAN_DOCUMENT_TOKENS = 600  # about that of web text
BLOCK_BYTES = 16_000_000  # generated at a time

WINDOW_TOKENS, BATCH_SIZE, EPOCHS = 2048, 256, 4
WINDOW_FILES, WINDOW_FILE_BYTES = 4, 32_000_000
SCAN_BYTES = 2_000_000_000
QUICK_DIVISOR = 32
SAMPLE_SECONDS = 0.005  # between looks at the heap, which cannot grow by much in that time

Read = Callable[[Batches], Iterator[list[Any]]]


def run(settings: harness.Settings) -> Iterator[Row]:
    if not importlib.util.find_spec("olmo_core"):
        raise harness.MissingToolError(
            "OLMo-core is not installed. Use `make bench`, or name an interpreter that has "
            "shardwire's olmo extra and psutil with --olmo-python."
        )
    peer = f"OLMo-core {metadata.version('ai2-olmo-core')}"
    divisor = QUICK_DIVISOR if settings.quick else 1
    with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
        paths = [Path(folder, f"part-{part}.npy") for part in range(WINDOW_FILES)]
        for seed, path in enumerate(paths):
            _generate(path, WINDOW_FILE_BYTES // divisor, seed)
        yield from shuffled_windows(paths, peer, settings.rounds)
        large = Path(folder, "large.npy")
        _generate(large, SCAN_BYTES // divisor, seed=0)
        yield from first_scan(large, peer, settings.rounds)


def _generate(path: Path, size: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    with path.open("wb") as file:
        for start in range(0, size, BLOCK_BYTES):
            count = min(BLOCK_BYTES, size - start) // DTYPE().itemsize
            ids = rng.integers(0, EOS, count, DTYPE)
            ids[rng.integers(0, count, count // MEAN_DOCUMENT_TOKENS)] = EOS
            ids.tofile(file)
        os.fsync(file.fileno())  # or the kernel writes it out during somebody's round


def _olmo_documents(paths: list[Path], work_dir: Path) -> Any:
    from olmo_core.data import TokenizerConfig
    from olmo_core.data.composable import NumpyDocumentSource

    tokenizer = TokenizerConfig(vocab_size=VOCAB_SIZE, eos_token_id=EOS, pad_token_id=1)
    return NumpyDocumentSource(
        source_paths=paths, dtype=DTYPE, tokenizer=tokenizer, work_dir=work_dir
    )


def shuffled_windows(paths: list[Path], peer: str, rounds: int) -> Iterator[Row]:
    setups = {"ours": (_client, _served_windows, paths), "theirs": (_client, _olmo_windows, paths)}
    ours, theirs = harness.race(setups, rounds).values()
    measure = f"shuffled {WINDOW_TOKENS:,}-token windows, batches of {BATCH_SIZE}"
    yield harness.rate_row(f"{measure}: {peer}, local", theirs)
    yield harness.rate_row(f"{measure}: shardwire, remote", ours, theirs, "OLMo-core", at_least=8)


@contextlib.contextmanager
def _served_windows(paths: list[Path]) -> Iterator[Read]:
    dataset = {"paths": paths, "vocab_size": VOCAB_SIZE, "eos_token_id": EOS}
    with harness.served(dataset, cache_dir=paths[0].parent) as documents:
        yield functools.partial(harness.streamed, documents.windows(WINDOW_TOKENS))


@contextlib.contextmanager
def _olmo_windows(paths: list[Path]) -> Iterator[Read]:
    from olmo_core.data.composable import ConcatAndChunkInstanceSource

    work_dir = paths[0].parent
    windows = ConcatAndChunkInstanceSource(
        _olmo_documents(paths, work_dir), sequence_length=WINDOW_TOKENS, work_dir=work_dir
    )
    yield lambda batches: ([windows[index] for index in batch.tolist()] for batch in batches)


@contextlib.contextmanager
def _client(
    contender: Callable[[list[Path]], contextlib.AbstractContextManager[Read]], paths: list[Path]
) -> Iterator[Callable[[], harness.Timing]]:
    """Checks every window once, which also warms both sides, and yields a timed round."""
    harness.warm_allocator()
    tokens = np.concatenate([np.fromfile(path, DTYPE) for path in paths])
    reference = tokens[: len(tokens) - len(tokens) % WINDOW_TOKENS].reshape(-1, WINDOW_TOKENS)
    batches = list(shardwire.Plan(len(reference), BATCH_SIZE, epochs=EPOCHS))
    with contender(paths) as read:
        epoch = batches[: len(batches) // EPOCHS]
        for batch, windows in zip(epoch, read(epoch), strict=True):
            if not np.array_equal([each["input_ids"] for each in windows], reference[batch]):
                raise RuntimeError(f"{contender.__name__} did not return the planned windows.")
        yield lambda: harness.time_batches(read(batches))


@dataclass(frozen=True)
class Scan:
    documents: int
    seconds: float
    heap_mib: float


def first_scan(path: Path, peer: str, rounds: int) -> Iterator[Row]:
    contenders = {
        "ours": functools.partial(_scan, _our_offsets, "shardwire.entry.open", path),
        "theirs": functools.partial(_scan, _olmo_offsets, "olmo_core.data.composable", path),
    }
    scans = harness.alternate(contenders, rounds)
    if len({scan.documents for each in scans.values() for scan in each}) != 1:
        raise RuntimeError(f"The scans found different numbers of documents: {scans}")
    seconds = {name: [scan.seconds for scan in each] for name, each in scans.items()}
    heap = {name: [scan.heap_mib for scan in each] for name, each in scans.items()}
    measure = f"first scan of a {path.stat().st_size / 1e9:.2g} GB token file"
    yield Row(
        f"{measure}: {peer}",
        f"{spread(seconds['theirs'], ' s')}; heap {spread(heap['theirs'], ' MiB')}",
    )
    yield Row(
        f"{measure}: shardwire",
        spread(seconds["ours"], " s"),
        ratio=ratios(seconds["theirs"], seconds["ours"]),
        unit=f"{TIMES} OLMo-core",
        at_least=1,
    )
    yield Row(f"{measure}: shardwire's heap", "", ratio=heap["ours"], unit=" MiB", under=256)


def _our_offsets(path: Path, cache: Path) -> Iterable[tuple[int, int]]:
    source = shardwire.open(path, vocab_size=VOCAB_SIZE, eos_token_id=EOS, cache_dir=cache)
    return source.get_document_offsets()


def _olmo_offsets(path: Path, cache: Path) -> Iterable[tuple[int, int]]:
    return _olmo_documents([path], cache).get_document_offsets()


def _scan(offsets: Callable[[Path, Path], Iterable[Any]], module: str, path: Path) -> Scan:
    """Watches the heap from outside, since a thread of the scanner would wait for its GIL."""
    with harness.spawned(_scanner, offsets, module, path) as call, ThreadPoolExecutor(1) as pool:
        pid = call("pid")
        peak = before = harness.heap_of(pid)
        scanning = pool.submit(call, "scan")
        while not scanning.done():
            peak = max(peak, harness.heap_of(pid))
            time.sleep(SAMPLE_SECONDS)
        return Scan(*scanning.result(), heap_mib=(peak - before) / (1 << 20))


@contextlib.contextmanager
def _scanner(
    offsets: Callable[[Path, Path], Iterable[Any]], module: str, path: Path
) -> Iterator[Callable[[str], Any]]:
    importlib.import_module(module)  # or the scan would pay for importing torch or gRPC

    def scan() -> tuple[int, float]:
        with tempfile.TemporaryDirectory(dir=path.parent) as cache:
            start = time.perf_counter()
            documents = sum(1 for _ in offsets(path, Path(cache)))
            return documents, time.perf_counter() - start

    yield lambda request: {"pid": os.getpid, "scan": scan}[request]()
