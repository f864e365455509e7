"""The ways to get shuffled records that the transport suite compares.

Each is a context manager that starts its server in another process and yields `read(batches)`,
which gives a list of `bytes` for each batch of indices. A peer is set up in the fastest way that
is known to us: when you find a faster one, use it.
"""

import contextlib
import socket
import ssl
import subprocess
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import hiredis
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import flight

from benchmarks.datasets import Batches, Dataset
from benchmarks.harness import HOST, served, spawned, streamed, warm_allocator
from support.ports import free_ports

Read = Callable[[Batches], Iterator[list[bytes]]]

IN_FLIGHT = 4  # requests that a peer's client keeps open, so that neither side idles
RECEIVE_BYTES = 64 << 10  # few system calls, yet a buffer that stays in the processor's cache
REDIS_LOAD_RECORDS = 256  # to one MSET
GATHER_BELOW_BYTES = 2048  # for smaller records, a vectorised copy beats a buffer for each


@contextlib.contextmanager
def shardwire_stream(dataset: Dataset, direct: bool = True) -> Iterator[Read]:
    """shardwire with its defaults, which include a checksum on every message."""
    with served(dataset.path, direct) as source:
        yield partial(streamed, source)


def shardwire_grpc(dataset: Dataset) -> contextlib.AbstractContextManager[Read]:
    """What a client gets that cannot reach the direct lane."""
    return shardwire_stream(dataset, direct=False)


@contextlib.contextmanager
def local_bagz(dataset: Dataset) -> Iterator[Read]:
    """The reference reader in the client's own process."""
    reader = dataset.reader()
    yield lambda batches: map(reader.read_indices, batches)


@contextlib.contextmanager
def redis_mget(dataset: Dataset, pem: Path | None = None) -> Iterator[Read]:
    """Pipelined MGET, with hiredis straight on the socket and no client library above it.

    For TLS, `pem` holds the server's key, its certificate and the CA's.
    """
    with _redis_server(dataset, pem) as port, _connect(port, pem) as connection:
        parser = hiredis.Reader()
        parser.setmaxbuf(0)  # keep the buffer between replies
        buffer = bytearray(RECEIVE_BYTES)

        def send(*command: bytes | int) -> None:
            connection.sendall(hiredis.pack_command(command))

        def receive() -> list[bytes]:
            while (reply := parser.gets()) is False:
                size = connection.recv_into(buffer)
                if not size:
                    raise ConnectionError("redis-server closed the connection.")
                parser.feed(buffer, 0, size)
            if isinstance(reply, hiredis.ReplyError):
                raise reply
            return reply

        reader = dataset.reader()
        for start in range(0, dataset.length, REDIS_LOAD_RECORDS):
            records = reader[start : start + REDIS_LOAD_RECORDS].read()
            send(b"MSET", *(item for pair in enumerate(records, start) for item in pair))
            receive()
        yield _pipelined(lambda batch: send(b"MGET", *batch.tolist()), receive)


@contextlib.contextmanager
def _redis_server(dataset: Dataset, pem: Path | None) -> Iterator[int]:
    [port] = free_ports(1)  # to Redis, port 0 means no TCP at all
    command = ["redis-server", "--bind", HOST, "--port", "0" if pem else str(port)]
    if pem:
        command += [
            "--tls-port",
            str(port),
            "--tls-cert-file",
            str(pem),
            "--tls-key-file",
            str(pem),
        ]
        # gRPC's cipher, which is faster than Redis's default.
        command += ["--tls-auth-clients", "no", "--tls-ciphersuites", "TLS_AES_128_GCM_SHA256"]
    command += ["--save", "", "--appendonly", "no", "--dir", str(dataset.path.parent)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while "Ready to accept connections" not in log:
                if not (line := process.stdout.readline()):
                    raise RuntimeError(f"redis-server did not start:\n{log}")
                log += line
            yield port
        finally:
            process.kill()


@contextlib.contextmanager
def arrow_flight(dataset: Dataset) -> Iterator[Read]:
    """One DoExchange stream, answered by Arrow's `take` on the mapped file."""
    with spawned(_flight_server, dataset) as port, flight.connect((HOST, port())) as client:
        writer, reader = client.do_exchange(flight.FlightDescriptor.for_command(b"take"))

        def receive() -> list[bytes]:
            return reader.read_chunk().data.column(0).to_numpy(zero_copy_only=False).tolist()

        with writer:
            yield _pipelined(lambda batch: writer.write_metadata(pa.py_buffer(batch)), receive)


@contextlib.contextmanager
def _flight_server(dataset: Dataset) -> Iterator[Callable[[], int]]:
    warm_allocator()
    table = pa.record_batch([_map_records(dataset)], names=["record"])

    class Server(flight.FlightServerBase):
        def do_exchange(self, context, descriptor, reader, writer):
            writer.begin(table.schema)
            for request in reader:
                writer.write_batch(table.take(np.frombuffer(request.app_metadata, np.int64)))

    with Server(f"grpc://{HOST}:0") as server:
        yield lambda: server.port


@contextlib.contextmanager
def bare_socket(dataset: Dataset) -> Iterator[Read]:
    """What Python can move over TCP with no checksum, no validation and no recovery.

    A request is a count and the indices. A reply is the count, the sizes and the records.
    """
    with (
        spawned(_socket_server, dataset) as port,
        _connect(port()) as connection,
        _buffered(connection) as replies,
    ):
        yield _pipelined(
            lambda batch: connection.sendall(_pack_array(batch)),
            lambda: list(map(replies.read, _read_array(replies).tolist())),
        )


@contextlib.contextmanager
def _socket_server(dataset: Dataset) -> Iterator[Callable[[], int]]:
    warm_allocator()
    with socket.create_server((HOST, 0)) as listener:
        arguments = (listener, _map_records(dataset))
        thread = threading.Thread(target=_answer_requests, args=arguments, daemon=True)
        thread.start()
        yield lambda: listener.getsockname()[1]
        thread.join()


def _answer_requests(listener: socket.socket, records: pa.LargeBinaryArray) -> None:
    _, offset_buffer, data_buffer = records.buffers()
    offsets, data = np.frombuffer(offset_buffer, np.int64), memoryview(data_buffer)
    gather = offsets[-1] < GATHER_BELOW_BYTES * len(records)
    connection, _ = listener.accept()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with connection, _buffered(connection) as requests:
        while len(indices := _read_array(requests)):
            starts, ends = offsets[indices], offsets[indices + 1]
            if gather:
                pieces = [records.take(indices).buffers()[2]]
            else:
                pieces = [data[a:b] for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]
            connection.sendmsg([_pack_array(ends - starts), *pieces])  # blocks until all is sent


def _pack_array(values: NDArray[np.int64]) -> bytes:
    return len(values).to_bytes(8, "little") + values.tobytes()


def _read_array(stream: BinaryIO) -> NDArray[np.int64]:
    """Returns an empty array at the end of the stream."""
    return np.frombuffer(stream.read(8 * int.from_bytes(stream.read(8), "little")), np.int64)


def _buffered(connection: socket.socket) -> BinaryIO:
    # Unlike socket.makefile, this runs no Python code for a read.
    return open(connection.fileno(), "rb", buffering=RECEIVE_BYTES, closefd=False)


def _connect(port: int, pem: Path | None = None) -> socket.socket:
    connection = socket.create_connection((HOST, port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if pem:
        return ssl.create_default_context(cafile=pem).wrap_socket(connection, server_hostname=HOST)
    return connection


def _map_records(dataset: Dataset) -> pa.LargeBinaryArray:
    """Lays an Arrow array over the mapped file, which ends with the end offset of each record."""
    data = pa.memory_map(str(dataset.path)).read_buffer()
    ends = np.frombuffer(data, np.int64, offset=data.size - 8 * dataset.length)
    offsets = pa.py_buffer(np.concatenate([[0], ends]))
    return pa.Array.from_buffers(pa.large_binary(), dataset.length, [None, offsets, data])


def _pipelined(
    send: Callable[[NDArray[np.int64]], object], receive: Callable[[], list[bytes]]
) -> Read:
    def read(batches: Batches) -> Iterator[list[bytes]]:
        for batch in batches[:IN_FLIGHT]:
            send(batch)
        for following in range(IN_FLIGHT, len(batches) + IN_FLIGHT):
            records = receive()
            if following < len(batches):
                send(batches[following])
            yield records

    return read
