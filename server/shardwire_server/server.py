"""Starts a server: takes its ports, opens its datasets, and serves or has workers serve."""

import contextlib
import ipaddress
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

import uvloop

from shardwire_protos.errors import ConfigError, ShardwireError
from shardwire_protos.memory_file import memory_file
from shardwire_server import board as slots
from shardwire_server import logs, ports, tally, worker
from shardwire_server.board import Board
from shardwire_server.catalog import Catalog, open_dataset
from shardwire_server.config import DatasetSpec
from shardwire_server.config_file import ConfigFile
from shardwire_server.dataset import Dataset
from shardwire_server.follower import Follower, abandon_additions
from shardwire_server.formats.reader import Host
from shardwire_server.metrics import serve_metrics
from shardwire_server.progress import Progress, silent
from shardwire_server.settings import Listening, Settings
from shardwire_server.supervisor import supervise

_log = logging.getLogger(__name__)
_T = TypeVar("_T")


def run(
    specs: Mapping[str, DatasetSpec],
    settings: Settings,
    on_ready: Callable[[Listening], None],
    progress: Progress = silent,
) -> None:
    """Serves until SIGTERM or SIGINT. It tunes the whole process, so give it one of its own."""
    if os.getpid() == 1:  # a container's first process is not ended by a signal that it ignores
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    logs.configure(settings.log_format, settings.log_level)
    tally.set_level(("start_timestamp_seconds",), time.time())
    board = Board(_board_file(), settings.workers, slots.SUPERVISOR)
    config = None if settings.config is None else ConfigFile(settings.config, specs)
    if not (specs or (config and (config.entries or settings.keep_going))):
        raise ConfigError("There is nothing to serve: give paths, or a config file with datasets.")

    def start(follower: Follower[_T]) -> None:
        wanted = config.entries if config else specs
        follower.start(wanted, lambda name: settings.keep_going and name not in specs, progress)
        if wanted and not follower.live:  # or a rollout would replace every replica with it
            raise ShardwireError("None of the datasets opens; the log says why.")
        if config:
            follower.follow(config.read_again)

    def check(name: str, spec: DatasetSpec, progress: Progress) -> DatasetSpec:
        _open(settings, name, spec, progress)  # so that a fault is found, and a scan made, once
        return spec

    def ready(listening: Listening) -> None:
        _log.info("Listening on %s.", listening.endpoint)
        on_ready(replace(listening, metrics=metrics))

    # The ports come before the datasets, which may take long to open.
    with contextlib.ExitStack() as reservations:
        reserved = _reserve(settings, reservations)
        metrics = None
        if settings.metrics_port is not None:
            metrics = serve_metrics(settings.host, settings.metrics_port, board.totals)
        if settings.workers > 1:
            start(Follower(check, partial(board.post, slots.DATASETS)))
            board.keep_posting()
            uvloop.run(supervise(reserved, board, ready))
            abandon_additions()
            return
    worker.prepare_process()
    catalog = Catalog()
    start(Follower(partial(_open, settings), catalog.swap))
    worker.serve(catalog, board, settings, ready)
    abandon_additions()


def run_worker(
    settings: Settings, descriptor: int, number: int, on_ready: Callable[[Listening], None]
) -> None:
    """Serves the datasets that a supervisor posts on the board with that descriptor."""
    logs.configure(settings.log_format, settings.log_level)
    worker.prepare_process()
    board, catalog = Board(descriptor, settings.workers, slots.FIRST_WORKER + number), Catalog()
    follower = Follower(partial(_open, settings), catalog.swap, obedient=True)
    posted = partial(board.read, slots.DATASETS)
    # Without a config file the datasets are fixed, and one that does not open fails the start.
    follower.start(posted(), lambda _: settings.config is not None, silent)
    follower.follow(posted)
    catalog.catch_up = lambda: follower.update(posted)
    board.keep_posting()
    worker.serve(catalog, board, settings, on_ready)
    abandon_additions()


def _open(settings: Settings, name: str, spec: DatasetSpec, progress: Progress) -> Dataset:
    caches = settings.cache_dir, settings.cache_size, settings.memory_cache_size
    return open_dataset(name, spec, Host(progress, settings.placement, *caches))


def _board_file() -> int:
    """A descriptor that stays open for good, since threads use it until the process ends."""
    with memory_file() as file:
        return os.dup(file.fileno())


def _reserve(settings: Settings, reservations: contextlib.ExitStack) -> Settings:
    """Holds the ports that workers listen on. Returns settings in which none of them is 0."""

    def reserve(port: int) -> tuple[str, int]:
        held = ports.reserve(settings.host, port, shared=settings.workers > 1)
        host, port = reservations.enter_context(held).getsockname()[:2]
        return host, port

    host, port = reserve(settings.port)
    if settings.guard.admits_anyone and not ipaddress.ip_address(host).is_loopback:
        _log.warning(
            "Listening on %s with no token or client certificate: whoever can reach it can read "
            "every record. See --token-file and --tls-client-ca.",
            settings.host,
        )
    health_port = None if settings.health_port is None else reserve(settings.health_port)[1]
    direct_port = reserve(settings.direct_port)[1] if settings.has_lane else 0
    return replace(settings, port=port, health_port=health_port, direct_port=direct_port)
