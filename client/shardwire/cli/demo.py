"""`shardwire demo`: packs, serves and reads files that every machine has.

Each worker gets the source by pickle and its share of the order from a `Plan`, as the ranks of a
training job do. The clock starts once all are ready, so that it times reading and not imports.
"""

import os
import secrets
import sysconfig
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import shardwire
from shardwire.cli import signals
from shardwire.cli.flags import flag
from shardwire.cli.terminal import progress, rate, say
from shardwire_core.errors import CorruptDataError, ShardwireError
from shardwire_core.text import counted, in_units

if TYPE_CHECKING:
    from multiprocessing.connection import Connection


SHARDS = 8
BATCH_RECORDS = 32
# The library is small: one epoch would be over too soon to time.
EPOCHS = 10

_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "__pycache__"}


def demo(
    workers: Annotated[
        int, flag("--workers N", "Reading processes.", of="demo", min=1, max=64)
    ] = 3,
) -> None:
    """Pack, serve, read and check Python's own library.

    Packs the library's `.py` files into 8 shards in a temporary folder, and serves them on a free
    local port. Each worker reads its rank's share of 10 shuffled epochs, and compares every record
    with its file. The rate counts decompressed bytes. Nothing is left behind.
    """
    from shardwire.cli.pack.destination import Destination
    from shardwire.cli.pack.shards import write_dataset

    library = sysconfig.get_path("stdlib")
    files = sorted(_python_files(library))
    if not files:
        raise ShardwireError(f"This interpreter has no .py files in {library} to pack.")

    # Credentials in the environment are for other servers, and need not fit each other here.
    for variable in list(os.environ):
        if variable.startswith(("SHARDWIRE_TOKEN", "SHARDWIRE_TLS", "SHARDWIRE_ALLOW_ANONYMOUS")):
            del os.environ[variable]

    with signals.unwinding(), tempfile.TemporaryDirectory(prefix="shardwire-demo-") as folder:
        name = os.path.join(folder, f"library@{SHARDS}.bagz")
        _, stored = write_dataset(files, Destination(name))
        say(f"packed {len(files):,} files of {library} into {SHARDS} shards ({in_units(stored)})")

        token = secrets.token_hex(16)
        with (
            shardwire.serve({"library": name}, token=token) as server,
            shardwire.connect(server.endpoint, "library", token=token) as source,
        ):
            say(f"serving them on {server.endpoint}")
            with progress("Reading", None):
                shares, seconds = _run(source, files, workers)

    reads = Counter(index for share in shares for index in share)
    if reads != dict.fromkeys(range(len(files)), EPOCHS):
        raise ShardwireError("The workers did not read every record once in each epoch.")
    size = EPOCHS * sum(map(os.path.getsize, files))
    say(
        f"read {EPOCHS} shuffled epochs with {counted(workers, 'worker')}: "
        f"all {reads.total():,} records match their files"
    )
    say(f"{rate(reads.total(), size, seconds)} ({in_units(size)} in {seconds:.2f} s)")


def _python_files(library: str) -> Iterator[str]:
    for folder, folders, names in os.walk(library):
        folders[:] = set(folders) - _NOT_THE_LIBRARY
        paths = (os.path.join(folder, name) for name in names if name.endswith(".py"))
        yield from filter(os.path.isfile, paths)  # a distribution may leave dangling links


def _run(
    source: "shardwire.Source", files: list[str], workers: int
) -> tuple[list[list[int]], float]:
    """Runs the workers, and returns the indices that each has read, and the seconds."""
    import multiprocessing.resource_tracker

    def exchange(message: object) -> list[Any]:
        for pipe in pipes:
            pipe.send(message)
        answers = [pipe.recv() for pipe in pipes]
        for error in (answer for answer in answers if isinstance(answer, Exception)):
            raise error
        return answers

    multiprocessing.resource_tracker.ensure_running()  # its start would unblock Ctrl-C below
    context, pipes = multiprocessing.get_context("spawn"), []
    with ExitStack() as stack:
        for rank in range(workers):
            ours, theirs = context.Pipe()
            pipes.append(stack.enter_context(ours))
            process = context.Process(target=_work, args=(theirs, rank, workers), daemon=True)
            with theirs, signals.hidden_from_children():
                process.start()
                stack.callback(process.join)
                stack.callback(process.kill)
        try:
            exchange((source, files))
            start = time.perf_counter()
            return exchange("go"), time.perf_counter() - start
        except (EOFError, ConnectionError):
            raise ShardwireError("A worker ended early; did the memory run out?") from None


def _work(pipe: "Connection", rank: int, workers: int) -> None:
    try:
        source, files = pipe.recv()
        expected, read = [Path(file).read_bytes() for file in files], []
        plan = shardwire.Plan(
            source, BATCH_RECORDS, epochs=EPOCHS, rank=rank, world_size=workers, tail="exact"
        )
        source[0]  # connects
        pipe.send("ready")
        pipe.recv()
        with source._scan(plan) as batches:
            for indices, batch in zip(plan, batches, strict=True):
                for index, record in zip(indices.tolist(), batch, strict=True):
                    if record != expected[index]:
                        raise CorruptDataError(f"Record {index} differs from {files[index]}.")
                    read.append(index)
        pipe.send(read)
    except Exception as error:
        with suppress(ConnectionError):  # the demo itself is gone
            pipe.send(error)
