"""Starts a server: takes its ports, opens its datasets, and serves or has workers serve."""

import contextlib
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import uvloop

from shardwire_core import counters
from shardwire_core.errors import ConfigError, ShardwireError
from shardwire_core.progress import Progress, silent
from shardwire_server.catalog.dataset import Dataset
from shardwire_server.catalog.datasets import Catalog, open_dataset
from shardwire_server.catalog.reload import Reloader, abandon_additions
from shardwire_server.config.file import ConfigFile
from shardwire_server.config.settings import Listening, Settings
from shardwire_server.config.spec import DatasetSpec
from shardwire_server.formats.format import Host
from shardwire_server.process import ports
from shardwire_server.process.imports import imported_meanwhile
from shardwire_server.process.shared_state import DATASETS, SharedState, Worker
from shardwire_server.process.supervisor import supervise
from shardwire_server.process.tuning import prepare_process
from shardwire_server.serving import auth, connections, logs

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
    counters.set_level(("start_timestamp_seconds",), time.time())
    state = SharedState(settings.workers)
    config = None if settings.config is None else ConfigFile(settings.config, specs)
    if not (specs or (config and (config.entries or settings.keep_going))):
        raise ConfigError("There is nothing to serve: give paths, or a config file with datasets.")

    def start(reloader: Reloader[_T]) -> None:
        wanted = config.entries if config else specs
        reloader.start(wanted, lambda name: settings.keep_going and name not in specs, progress)
        if wanted and not reloader.live:  # or a rollout would replace every replica with it
            raise ShardwireError("None of the datasets opens; the log says why.")
        if config:
            reloader.watch(config.read_again)

    def check(name: str, spec: DatasetSpec, progress: Progress) -> DatasetSpec:
        _open(settings, name, spec, progress)  # so that a fault is found, and a scan made, once
        return spec

    def ready(listening: Listening) -> None:
        _log.info("Listening on %s.", listening.endpoint)
        on_ready(replace(listening, metrics=metrics))

    addresses = ports.resolve(settings.host)
    guard = auth.guard_for(settings.guard, settings.host, addresses)
    settings = replace(settings, addresses=addresses, guard=guard)
    # The ports come before the datasets, which may take long to open.
    with contextlib.ExitStack() as reservations:
        settings = _reserve(settings, reservations)
        metrics = None
        if (port := settings.metrics_port) is not None:
            from shardwire_server.serving.metrics import serve_metrics  # slow to import

            serve_metrics(ports.listen(addresses, port, False, "metrics_port"), state.totals)
            metrics = connections.address(settings.host, port)
        if settings.workers > 1:
            start(Reloader(check, partial(state.write, DATASETS)))
            state.keep_writing_counts()
            uvloop.run(supervise(settings, state, ready))
        else:
            prepare_process()
            catalog = Catalog()
            waits = any(spec.names_store for spec in specs.values())
            with imported_meanwhile(["shardwire_server.process.worker"] if waits else []):
                start(Reloader(partial(_open, settings), catalog.swap))
            _serve(catalog, state, settings, ready)
    abandon_additions()


def run_worker(settings: Settings, worker: Worker, on_ready: Callable[[Listening], None]) -> None:
    """Serves the datasets that its supervisor writes to the shared state."""
    logs.configure(settings.log_format, settings.log_level)
    prepare_process(settings.workers)
    state, catalog = SharedState(settings.workers, worker), Catalog()
    reloader = Reloader(partial(_open, settings), catalog.swap, in_worker=True)
    wanted = partial(state.read, DATASETS)
    # Without a config file the datasets are fixed, and one that does not open fails the start.
    reloader.start(wanted(), lambda _: settings.config is not None, silent)
    reloader.watch(wanted)
    catalog.catch_up = lambda: reloader.update(wanted)
    state.keep_writing_counts()
    _serve(catalog, state, settings, on_ready)
    abandon_additions()


def _serve(
    catalog: Catalog, state: SharedState, settings: Settings, on_ready: Callable[[Listening], None]
) -> None:
    from shardwire_server.process.worker import serve  # with gRPC, which a supervisor never needs

    uvloop.run(serve(catalog, state, settings, on_ready))


def _open(settings: Settings, name: str, spec: DatasetSpec, progress: Progress) -> Dataset:
    caches = settings.cache_dir, settings.cache_size, settings.memory_cache_size
    return open_dataset(name, spec, Host(progress, settings.placement, *caches))


def _reserve(settings: Settings, reservations: contextlib.ExitStack) -> Settings:
    """Holds every port of the server. Returns settings in which none of them is 0."""
    wanted = {
        "port": settings.port,
        "direct_port": settings.direct_port if settings.has_lane else None,
        "health_port": settings.health_port,
        "metrics_port": settings.metrics_port,
    }
    taken: dict[str, Any] = {}
    # Those with a number come first, or the system might pick that number for another.
    for name, port in sorted(wanted.items(), key=lambda item: not item[1]):
        if port is not None:
            shared = settings.workers > 1 and name != "metrics_port"
            for held in ports.reserve(settings.addresses, port, shared, name):
                taken[name] = reservations.enter_context(held).getsockname()[1]
    if not ports.BINDS_BESIDE_RESERVED:
        reservations.close()
    return replace(settings, **taken)
