"""The Ray actor that keeps one server process running on its node.

Ray restarts an actor with its first arguments and nothing else. So the port is drawn from the ids
of the actor and the node, and an actor that comes back on the same node draws the same one.
"""

import itertools
import logging
import os
import random
import shutil
import tempfile
import threading
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ray

from shardwire.entry.serve import Server, serve
from shardwire.ray.job import node_address
from shardwire_core.errors import ConfigError, ShardwireError

# Above the ports of Ray's workers, and below those of Kubernetes and of outgoing connections.
_PORTS = range(20_000, 30_000)
_PORTS_TO_TRY = 32
# How long a restart waits for its old port, which the process before it may still hold.
_OLD_PORT_SECONDS = 15.0
_POLL_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 10.0
_EVERY_INTERFACE = ("0.0.0.0", "[::]")

_log = logging.getLogger("shardwire")


@dataclass(frozen=True, repr=False)  # its arguments may hold a token
class ServerSpec:
    """What to give `shardwire.serve`, and the driver's working folder."""

    datasets: Mapping[str, Any]
    arguments: Mapping[str, Any]
    folder: str


class ShardwireServer:  # Ray shows this name in its logs and its dashboard
    def __init__(self, spec: ServerSpec) -> None:
        context = ray.get_runtime_context()
        self._spec = spec
        self._node_address = node_address()
        draw = random.Random(f"{context.get_actor_id()} {context.get_node_id()}")
        port = spec.arguments.get("port")
        self._ports = itertools.cycle([port] if port else draw.sample(_PORTS, _PORTS_TO_TRY))
        self._port = next(self._ports)
        with warnings.catch_warnings(action="ignore"):  # Ray warns of its own deprecated call
            self._restarting = bool(context.was_current_actor_reconstructed)
        self._empty_root = _enter(spec.folder)
        self._server: Server | None = None
        self._failure: ShardwireError | None = None
        self._tried, self._stopping = threading.Event(), threading.Event()
        threading.Thread(target=self._keep_running, daemon=True).start()

    def started(self) -> ShardwireError | None:
        """Waits for the first try. Its error is returned, since Ray wraps one that is raised."""
        self._tried.wait()
        return self._failure

    def endpoints(self) -> tuple[str, str | None] | None:
        """Returns the endpoints of the server and its metrics, or None until it has started."""
        if (server := self._server) is None:
            return None
        metrics = server.metrics_endpoint
        return self._reachable(server.endpoint), metrics and self._reachable(metrics)

    def stop(self) -> None:
        self._stopping.set()
        if self._server:
            self._server.close()
        if self._empty_root:
            shutil.rmtree(self._empty_root, ignore_errors=True)

    def _reachable(self, endpoint: str) -> str:
        host, _, port = endpoint.rpartition(":")
        if host in _EVERY_INTERFACE:
            host = f"[{self._node_address}]" if ":" in self._node_address else self._node_address
        return f"{host}:{port}"

    def _keep_running(self) -> None:
        pause = _POLL_SECONDS
        while not self._stopping.is_set():
            try:
                server = self._server = self._start()
            except Exception as error:
                self._failure = self._explained(error)
                if not self._restarting:  # the driver raises it
                    self.stop()
                    self._tried.set()
                    return
                _log.error("The server cannot start, and will be tried again: %s", self._failure)
                self._stopping.wait(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
                continue
            self._failure, self._restarting, pause = None, True, _POLL_SECONDS
            self._tried.set()
            while (status := server._child.process.poll()) is None:
                time.sleep(_POLL_SECONDS)
            server.close()
            if not self._stopping.is_set():
                _log.warning("%s ended with status %d; restarting.", server.endpoint, status)

    def _start(self) -> Server:
        arguments = {"host": self._node_address, **self._spec.arguments}
        old_port_until = time.monotonic() + (_OLD_PORT_SECONDS if self._restarting else 0)
        others_left = 0 if arguments.get("port") else _PORTS_TO_TRY
        while True:
            try:
                return serve(self._spec.datasets, **{**arguments, "port": self._port})
            except ConfigError as error:
                if error.reason != "port_in_use" or not others_left:
                    raise
            if time.monotonic() < old_port_until:
                time.sleep(_POLL_SECONDS)
            else:
                self._port, others_left = next(self._ports), others_left - 1

    def _explained(self, error: Exception) -> ShardwireError:
        if not isinstance(error, ShardwireError):
            error = ShardwireError(f"{type(error).__name__}: {error}")
        text = f"On the node {self._node_address}: {error}"
        if self._empty_root and self._empty_root in text:
            text = text.replace(self._empty_root, "")
            text += f" Relative paths start at {self._spec.folder}, which this node does not have."
        return error.replace(text)


def _enter(folder: str) -> str | None:
    """Makes relative paths start at `folder`.

    Where there is no such folder they must find nothing, while absolute ones still work. They then
    start at an empty copy of it, within the temporary folder that is returned.
    """
    try:
        os.chdir(folder)
    except OSError:
        root = os.path.realpath(tempfile.mkdtemp(prefix="shardwire-"))
        os.makedirs(root + folder)
        os.chdir(root + folder)
        return root
    return None
