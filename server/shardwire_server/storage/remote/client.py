"""Sends requests to any store: it retries them, joins pages, and looks up many objects at once.

Requests run on an event loop in a thread of their own, which each process starts for itself, so
that they work after a fork and never hold up a server's loop.
"""

import asyncio
import atexit
import contextlib
import copy
import importlib
import logging
import math
import os
import random
import selectors
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, MutableMapping, Sequence
from functools import partial
from typing import Any, TypeVar, TypeVarTuple, cast

from shardwire_core import counters
from shardwire_core.errors import AuthError, ConfigError, UnavailableError
from shardwire_core.extras import require
from shardwire_core.per_process import PerProcess
from shardwire_core.stopwatch import for_store
from shardwire_core.threads import in_thread
from shardwire_server.storage.files import Entry
from shardwire_server.storage.remote.store import (
    CONNECTIONS,
    Access,
    BranchingStore,
    HostsStore,
    NoRangesError,
    Store,
    TransientError,
    WholeStore,
    changed,
    has_whole_bucket,
    kind_of,
)

# A page of a listing costs about as much as looking up this many keys one by one.
_KEYS_WORTH_A_PAGE = 50
# Pauses between the seven tries, before jitter. After the last, the reader's `timeout` takes over.
_PAUSE_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
# A store may ask for a longer pause, up to this.
_LONGEST_PAUSE_SECONDS = 60
_CLOSE_SECONDS = 1.0
_WEB_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "REQUESTS_CA_BUNDLE")

_log = logging.getLogger(__name__)
_jitter = random.SystemRandom()
_loop: PerProcess[asyncio.AbstractEventLoop] = PerProcess()
_clients: PerProcess[dict[tuple[object, ...], "StoreClient"]] = PerProcess()
# Every signed URL has a client of its own, so these last only while they are in use.
_with_secrets: PerProcess[weakref.WeakValueDictionary[tuple[object, ...], "StoreClient"]]
_with_secrets = PerProcess()
_T = TypeVar("_T")
_Ts = TypeVarTuple("_Ts")


def client_for(options: Access, address: str) -> "StoreClient":
    """Returns this process's client for an address. Datasets with equal settings share one."""
    kind = kind_of(address)
    names = (*kind.variables, *_WEB_VARIABLES)
    variables = sorted(item for item in os.environ.items() if item[0].upper().startswith(names))
    clients: MutableMapping[tuple[object, ...], StoreClient] = _clients.get(dict)
    if options.secrets:
        clients = _with_secrets.get(weakref.WeakValueDictionary)
    if not (client := clients.get(key := (kind, options, *variables))):
        for package in ("httptools", "yarl", *kind.packages):
            require(package, kind.extra)
        module = importlib.import_module(f"{__package__}.{kind.module}")
        client = clients.setdefault(key, StoreClient(module.connect(options)))
    return client


def run(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Runs a coroutine on this process's loop for stores, and waits for it."""
    call = asyncio.run_coroutine_threadsafe(coroutine, _loop.get(_start_loop))
    try:
        with for_store():
            return call.result()
    finally:
        call.cancel()  # after Ctrl-C


def when_dropped(owner: object, call: Callable[[], object]) -> None:
    """Has the loop for stores make a call once `owner` is gone, in this process only."""
    loop, process = _loop.get(_start_loop), os.getpid()

    def schedule() -> None:  # takes no lock, since the garbage collector may call it anywhere
        if os.getpid() == process:
            loop.call_soon_threadsafe(call)

    weakref.finalize(owner, schedule).atexit = False


class StoreClient:
    """Belongs to one process. `read` is for coroutines on the loop for stores."""

    def __init__(self, store: Store) -> None:
        self._store, self.place = store, store.place
        when_dropped(self, lambda: asyncio.create_task(store.close()))

    def pinned(self, commits: dict[str, str]) -> "StoreClient":
        """Returns a client that lists and looks up at these commits, if the store has any."""
        if not isinstance(self._store, BranchingStore):
            return self
        other = copy.copy(self)
        other._store = self._store.pinned(commits)
        return other

    def advice_on_host(self, address: str) -> str:
        return self._store.advice_on_host(address) if isinstance(self._store, HostsStore) else ""

    def under(self, prefix: str, most_pages: float = math.inf) -> list[Entry]:
        """Lists the objects whose address starts with this text, in byte order."""
        return run(self._under(prefix, most_pages))

    def look_up(self, addresses: Sequence[str]) -> list[Entry | None]:
        """Returns each object, or None for one that does not exist."""
        return run(self._look_up(addresses))

    async def _under(self, prefix: str, most_pages: float) -> list[Entry]:
        found: list[Entry] = []
        page = ""
        while True:
            entries, page = await _retried(prefix, partial(self._store.list, prefix, page))
            found += (entry for entry in entries if not entry.path.endswith("/"))  # no folders
            if not page or (most_pages := most_pages - 1) <= 0:
                return sorted(found)  # code points sort as their UTF-8 does; stores differ

    async def _look_up(self, addresses: Sequence[str]) -> list[Entry | None]:
        listed: dict[str, Entry] = {}
        shared = os.path.commonprefix(addresses)  # noqa: RUF071
        listable = has_whole_bucket(shared) and kind_of(shared).lists
        if listable and len(addresses) > _KEYS_WORTH_A_PAGE:
            with contextlib.suppress(AuthError):  # reading may be allowed where listing is not
                entries = await self._under(shared, len(addresses) // _KEYS_WORTH_A_PAGE)
                listed = {entry.path: entry for entry in entries}
        found = [listed.get(address) for address in addresses]
        queue = ((at, address) for at, address in enumerate(addresses) if not found[at])

        async def work() -> None:
            for at, address in queue:
                with contextlib.suppress(FileNotFoundError):
                    found[at] = await _retried(address, partial(self._store.stat, address))

        workers = [asyncio.create_task(work()) for _ in range(min(CONNECTIONS, len(addresses)))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        return found

    async def read(self, entry: Entry, start: int, size: int) -> memoryview:
        """Reads a range of the object as it was listed, or raises DatasetChangedError.

        After a NoRangesError, `read_whole` works.
        """

        async def whole_range() -> memoryview:
            data = await self._store.read(entry, start, size)
            counters.add(("store_bytes",), len(data))
            _check_size(entry, len(data), size)
            return data

        try:
            return await _retried(entry.path, whole_range)
        except FileNotFoundError:
            raise changed(entry.path, "deleted") from None
        except NoRangesError:
            if isinstance(self._store, WholeStore):
                raise
            raise ConfigError(f"The store of {entry.path} does not serve byte ranges.") from None

    async def read_whole(
        self, entry: Entry, block_bytes: int, receive: Callable[[int, memoryview], Awaitable[None]]
    ) -> None:
        """Passes on each block of the object with its start. After a failure, blocks come again."""
        store = cast(WholeStore, self._store)

        async def all_blocks() -> None:
            start, held = 0, bytearray()
            async with contextlib.aclosing(store.read_whole(entry)) as chunks:
                async for chunk in chunks:
                    counters.add(("store_bytes",), len(chunk))
                    held += chunk
                    if start + len(held) > entry.size:
                        break
                    while len(held) > block_bytes:
                        await receive(start, memoryview(held[:block_bytes]))
                        del held[:block_bytes]
                        start += block_bytes
            _check_size(entry, start + len(held), entry.size)
            await receive(start, memoryview(held))

        try:
            await _retried(entry.path, all_blocks)
        except FileNotFoundError:
            raise changed(entry.path, "deleted") from None


@atexit.register
def _close_clients() -> None:
    async def close_all() -> None:
        signed = [each() for each in _with_secrets.get(weakref.WeakValueDictionary).valuerefs()]
        for client in filter(None, [*_clients.get(dict).values(), *signed]):
            await client._store.close()

    if loop := _loop.peek():  # a forked child leaves its parent's connections
        with contextlib.suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(close_all(), loop).result(_CLOSE_SECONDS)


def _check_size(entry: Entry, arrived: int, size: int) -> None:
    if arrived > size:  # which only a reply without a length can be
        raise changed(entry.path)
    if arrived < size:
        raise TransientError(f"{arrived:,} of {size:,} bytes arrived")


async def _retried(address: str, send: Callable[[], Awaitable[_T]]) -> _T:
    pauses = iter(_PAUSE_SECONDS)
    while True:
        try:
            counters.add(("store_requests",))
            return await send()
        except TransientError as error:
            reason, asked = str(error).rstrip("."), min(error.seconds, _LONGEST_PAUSE_SECONDS)
        if (pause := next(pauses, None)) is None:
            raise UnavailableError(
                f"The store does not deliver {address}: {reason}.", shard=address
            )
        _log.info("Trying %s again: %s", address, reason)
        await asyncio.sleep(asked + _jitter.uniform(pause / 2, pause))


class _Loop(asyncio.SelectorEventLoop):
    """Serves threads that outlive the main one, whose end shuts every executor down."""

    def run_in_executor(
        self, executor: Any, func: Callable[[*_Ts], _T], *args: *_Ts
    ) -> asyncio.Future[_T]:
        try:
            return super().run_in_executor(executor, func, *args)
        except RuntimeError:
            return asyncio.wrap_future(in_thread(lambda: func(*args)), loop=self)


def _start_loop() -> asyncio.AbstractEventLoop:
    # Not epoll, whose set of sockets a forked child shares, and would empty as it exits.
    loop = _Loop(selectors.PollSelector())
    # Readers get every failure. What comes here is about connections that an exit left behind.
    loop.set_exception_handler(lambda _, context: _log.debug("%s", context["message"]))
    threading.Thread(target=loop.run_forever, name="shardwire-stores", daemon=True).start()
    return loop
