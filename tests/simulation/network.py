"""Stands for sockets, gRPC and DNS. Real messages cross it, to the server's real fetch pipeline."""

import contextlib
import errno
import socket
from functools import partial
from types import SimpleNamespace
from unittest import mock

import grpc

from shardwire.transport import lookup
from shardwire.transport.call import NoAnswerError
from shardwire.transport.grpc import channels, handshake
from shardwire.transport.lane import link
from shardwire.transport.lane.connection import silence_allowed
from shardwire_core.errors import UnavailableError
from shardwire_protos import lane, methods
from shardwire_protos.checksum import sealed, seed_for
from shardwire_protos.fetch import STILL_LOADING, pack_reply, parse_request
from shardwire_protos.v1 import shardwire_pb2 as pb
from shardwire_server.grpc import service
from shardwire_server.serving.fetch import Fetch
from shardwire_server.serving.reads import LOADING_SECONDS
from simulation.faults import PORT

HOST = "servers.test"
_PING_SECONDS = 5.0  # after which gRPC gives up on a silent server
_RECONNECT_SECONDS = 1.0  # gRPC's longest pause after a refusal, and TCP's after lost packets
_CODES = grpc.StatusCode


class _Failure(grpc.RpcError):
    """The error of a call. It also takes a status as a server's context does."""

    def __init__(self, code=_CODES.UNAVAILABLE, details=""):
        self._status = {"code": code, "details": details, "trailing_metadata": ()}
        for name in self._status:
            setattr(self, name, partial(self._status.get, name))
            setattr(self, f"set_{name}", partial(self._status.__setitem__, name))

    def peer(self):
        return "client"


class Network:
    def __init__(self, scheduler, rng, scenario, data, note):
        self._scheduler, self._rng, self._note = scheduler, rng, note
        self._servers = {p.address: server for server in scenario.servers for p in server.phases}
        self._catalogs = {
            (phase.copy, phase.placement): data.catalog(
                scenario.suffix, phase.copy, phase.placement
            )
            for server in scenario.servers
            for phase in server.phases
        }
        self._latency = rng.choice([0.0005, 0.005, 0.02])
        self._refused_until = {}

    @contextlib.contextmanager
    def installed(self):
        resolver = SimpleNamespace(getaddrinfo=self._resolve, SOCK_STREAM=socket.SOCK_STREAM)
        with (
            mock.patch.multiple(channels, call=self._grpc, between_forks=contextlib.nullcontext),
            mock.patch.object(channels, "close", lambda target: None),
            mock.patch.object(handshake, "required", lambda address: None),
            mock.patch.object(lookup, "socket", resolver),
            mock.patch.object(link, "LaneSocket", partial(_Lane, self, self._scheduler)),
        ):
            yield

    def _resolve(self, host, port, type):
        self._scheduler.sleep(self._latency)
        phases = (server.at(self._scheduler.now) for server in self._servers.values())
        hosts = [phase.address.split(":")[0] for phase in phases if phase.state != "down"]
        if not hosts:
            raise socket.gaierror
        return [(0, 0, 0, "", (host, port)) for host in hosts]

    def _grpc(self, target, method, request, timeout, token):
        address, now = target.address, self._scheduler.now
        try:
            if now < self._refused_until.get(address, 0):
                self._scheduler.sleep(1e-4)
                raise _Failure(details="Connection refused")
            return self.exchange(address, method, request, timeout, _PING_SECONDS)
        except ConnectionRefusedError:
            self._refused_until[address] = now + self._rng.uniform(0.1, _RECONNECT_SECONDS)
            raise _Failure(details="Connection refused") from None
        except ConnectionResetError:
            raise _Failure(details="Socket closed") from None
        except TimeoutError:
            if timeout < _PING_SECONDS:
                raise _Failure(_CODES.DEADLINE_EXCEEDED) from None
            raise _Failure(details="ping timeout") from None

    def exchange(self, address, method, request, timeout, silence):
        """Carries a request and its reply. Raises a socket's errors, or a server's as gRPC does."""
        started = self._scheduler.now
        outcome, travel = (
            "answered",
            partial(self._travel, address, started + min(timeout, silence)),
        )
        try:
            phase = travel()
            if phase.state == "down" or phase.address != address:
                raise ConnectionRefusedError(errno.ECONNREFUSED, "refused")
            request = self._damaged(request, phase)
            try:
                reply = self._answer(phase, method, request)
            except _Failure as failure:
                reply = failure
            except Exception as error:
                service._report(error, request, reply := _Failure())
            phase = travel()
            troubles = self._servers[address].troubles(started, self._scheduler.now)
            if any(each.state == "down" for each in troubles) or self._strikes(phase, "resets"):
                raise ConnectionResetError(errno.ECONNRESET, "reset")
            if isinstance(reply, bytes):
                return self._damaged(reply, phase)
            reports = reply.trailing_metadata()
            reply.set_trailing_metadata([(k, self._damaged(v, phase)) for k, v in reports])
            raise reply
        except (OSError, _Failure) as error:
            outcome = error.details() if isinstance(error, _Failure) else type(error).__name__
            raise
        finally:
            call = f"{method.rpartition('/')[2]} {seed_for(request) % 10_000:04}"
            self._note(f"{address} {call} of {started:.3f}: {outcome}")

    def _travel(self, address, deadline):
        """Waits for a message to go one way, and returns the phase that it finds the server in."""
        scheduler, server = self._scheduler, self._servers[address]
        phase = self._meet(server)
        seconds = self._latency * self._rng.uniform(0.5, 1.5)
        seconds += phase.strength / 2 * (phase.state == "slow")
        while scheduler.now + seconds < deadline:
            scheduler.sleep(seconds)
            if (phase := self._meet(server)).state != "silent":
                return phase
            seconds = phase.end - scheduler.now
            if phase.fault.kind == "partition":
                seconds += self._rng.uniform(0, _RECONNECT_SECONDS)
        scheduler.sleep(deadline - scheduler.now)
        raise TimeoutError

    def _meet(self, server):
        phase = server.at(self._scheduler.now)
        # A restart counts only if a call finds what the server came back with.
        if phase.fault and not (phase.fault.kind.startswith("restart") and phase.state == "down"):
            phase.fault.met = True
        return phase

    def _strikes(self, phase, state):
        return phase.state == state and self._rng.random() < phase.strength

    def _damaged(self, message, phase):
        if not (message and self._strikes(phase, "flips")):
            return message
        damaged = bytearray(message)
        damaged[self._rng.randrange(len(message))] ^= 1 << self._rng.randrange(8)
        return bytes(damaged)

    def _answer(self, phase, method, message):
        catalog, seed = self._catalogs[phase.copy, phase.placement], seed_for(message)
        if phase.state == "refusing":
            raise _Failure(_CODES.UNAUTHENTICATED, "The token is wrong.")
        if method == methods.DESCRIBE:
            request = parse_request(pb.DescribeRequest, message)
            offer = pb.Lane(port=PORT, grpc_port=PORT, ticket=bytes(lane.TICKET_BYTES))
            described = b"" if request.lane_only else catalog.find(request.dataset).described
            return sealed(described + pb.DescribeResponse(lane=offer).SerializeToString(), seed)
        if phase.state in ("loading", "failing"):
            if self._strikes(phase, "failing"):
                raise UnavailableError("The store does not answer.")
            self._scheduler.sleep(min(LOADING_SECONDS, phase.end - self._scheduler.now))
            if self._scheduler.now < phase.end:
                return pack_reply(STILL_LOADING, seed)
        fetch = Fetch(catalog, message, self._scheduler.now)
        fetch.select()
        return fetch.read()


class _Lane:
    """A connection to a lane, which leaves every error to gRPC."""

    def __init__(self, network, scheduler, host, port, ticket):
        self._exchange = partial(network.exchange, f"{host}:{port}", methods.FETCH)
        self._scheduler, self.used_at = scheduler, scheduler.now

    def fetch(self, call):
        try:
            while True:
                reply = self._exchange(call.message, call.timeout, silence_allowed(call.timeout))
                if (packed := call.unpack(reply)).count or not call.keep_waiting():
                    return packed
        except TimeoutError:
            raise NoAnswerError("no answer in time") from None
        except _Failure:
            return None
        finally:
            self.used_at = self._scheduler.now

    def close(self):
        pass
