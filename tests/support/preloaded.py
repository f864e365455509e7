"""Starts `python -m shardwire` by forking a process that has already done its imports.

They are most of what a start costs, and the tests make hundreds. A fork is a process of its own,
which runs to the interpreter's exit. Where it could differ from a new interpreter, one is started.
"""

import contextlib
import gc
import importlib
import os
import pickle
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

COMMAND = [sys.executable, "-m", "shardwire"]

# What is imported beforehand. A command under test imports shardwire and gRPC itself.
LIBRARIES = (
    *("asyncio", "google.protobuf.descriptor_pb2", "importlib.metadata", "msgspec", "numpy.typing"),
    *("prometheus_client", "ssl", "tomllib", "typer", "uvloop", "wcmatch.glob", "zstandard"),
    *("pydantic.main", "pydantic.type_adapter"),  # which some releases of typer load
)
SERVER = (
    *LIBRARIES,
    "shardwire.cli",
    "shardwire_server.process.main",
    "shardwire_server.process.worker",
)

# Variables that neither the interpreter nor those modules read while they load.
_READ_LATER = ("SHARDWIRE_", "PYTEST_", "AWS_")
_STREAMS = ("stdin", "stdout", "stderr")
_REQUEST_BYTES = 1 << 20

_environment = None  # that of the processes to fork from
_starters = {}  # each of those, and its socket, by what it has imported
_starting = threading.Lock()


@contextlib.contextmanager
def running():
    """Outside this, as in the benchmarks, every start is that of a new interpreter."""
    global _environment
    _environment = _read_early(os.environ)
    try:
        yield
    finally:
        _environment = None
        while _starters:
            _, (process, requests) = _starters.popitem()
            with process, requests:
                process.kill()


def start(arguments, env, imported=LIBRARIES, **options):
    """Like `subprocess.Popen([*COMMAND, *arguments], env=env, **options)`."""
    arguments = [str(argument) for argument in arguments]
    if _environment == _read_early(env) and options.keys() <= {*_STREAMS, "cwd"}:
        return Forked(_starter(imported), arguments, env, **options)
    return subprocess.Popen([*COMMAND, *arguments], env=env, **options)


def _starter(imported):
    with _starting:
        if imported not in _starters:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            # The command sets this before it imports gRPC.
            env = _environment | ({"GRPC_VERBOSITY": "NONE"} if imported == SERVER else {})
            with theirs:
                command = [sys.executable, "-P", __file__, *imported]
                _starters[imported] = subprocess.Popen(command, env=env, stdin=theirs), ours
        return _starters[imported][1]


def _read_early(env):
    return {name: value for name, value in env.items() if not name.startswith(_READ_LATER)}


class Forked:
    """What the tests use of `subprocess.Popen`, for a process that is not a child of this one."""

    def __init__(self, starter, arguments, env, cwd=".", **streams):
        self.args, self.returncode = [*COMMAND, *arguments], None
        self._lock = threading.Lock()
        self._reports, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        passed = [self._connect(number, streams.get(name)) for number, name in enumerate(_STREAMS)]
        passed.append(theirs.detach())
        os.umask(umask := os.umask(0o022))
        request = pickle.dumps((arguments, dict(env), os.path.abspath(cwd), umask))
        socket.send_fds(starter, [request], passed)
        for descriptor in passed:
            os.close(descriptor)
        self.pid = int(self._reports.recv(32))

    def _connect(self, number, given):
        """Sets one of the streams, and returns the descriptor of its other end."""
        setattr(self, _STREAMS[number], None)
        if given == subprocess.PIPE:
            reading, writing = os.pipe()
            ours = os.fdopen(reading, "rb") if number else os.fdopen(writing, "wb")
            setattr(self, _STREAMS[number], ours)
            return writing if number else reading
        if given == subprocess.DEVNULL:
            return os.open(os.devnull, os.O_RDWR)
        given = number if given is None else given
        return os.dup(given if isinstance(given, int) else given.fileno())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for stream in filter(None, (self.stdout, self.stderr, self.stdin)):
            with contextlib.suppress(BrokenPipeError):
                stream.close()
        self.wait()

    def wait(self, timeout=None):
        with self._lock:
            if self.returncode is None:
                ended = select.poll()
                ended.register(self._reports, select.POLLIN)
                if not ended.poll(timeout and 1000 * timeout):
                    raise subprocess.TimeoutExpired(self.args, timeout)
                with self._reports:
                    self.returncode = int(self._reports.recv(32))
        return self.returncode

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            if not self._lock.locked():
                self.wait(0)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, input=None, timeout=None):
        def feed():
            with contextlib.suppress(BrokenPipeError), self.stdin:
                self.stdin.write(input or b"")

        with ThreadPoolExecutor(3) as threads:
            if self.stdin and not self.stdin.closed:
                threads.submit(feed)
            outputs = [each and threads.submit(each.read) for each in (self.stdout, self.stderr)]
            try:
                self.wait(timeout)
            finally:
                self.kill()  # after a timeout, or the threads would never end
        return tuple(output and output.result() for output in outputs)


def _reap(*signalled):
    """Ignoring the signal would do too, but `time` would then miss what the forks cost."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _await_request():
    """Returns only in a fork, once for each request."""
    signal.signal(signal.SIGCHLD, _reap)
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, descriptors, *_ = socket.recv_fds(requests, _REQUEST_BYTES, 4)
            if not request:
                sys.exit()
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return pickle.loads(request), descriptors
            for descriptor in descriptors:
                os.close(descriptor)


def _fork_and_report(streams, reports):
    """Returns only in the fork. This process stays to send its id, and then its exit status."""
    if not (pid := os.fork()):
        os.close(reports)
        return
    try:
        for descriptor in streams:
            os.close(descriptor)
        os.write(reports, b"%d" % pid)
        os.write(reports, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _take_streams(descriptors):
    for number, (name, descriptor) in enumerate(zip(_STREAMS, descriptors, strict=True)):
        os.dup2(descriptor, number)
        os.close(descriptor)
        old = getattr(sys, name)  # which remembers what kind of file it was opened on
        mode, buffering = "w" if number else "r", 1 if name == "stderr" else -1
        new = os.fdopen(number, mode, buffering, old.encoding, errors=old.errors, closefd=False)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def _main():
    for module in sys.argv[1:]:
        with contextlib.suppress(ImportError):  # a fork that needs it will say so
            importlib.import_module(module)
    gc.freeze()  # so that a fork's collections leave the shared pages alone
    (arguments, env, cwd, umask), (*streams, reports) = _await_request()
    _fork_and_report(streams, reports)
    _take_streams(streams)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    os.umask(umask)
    sys.path.insert(0, cwd)
    sys.argv[1:] = arguments
    runpy.run_module("shardwire", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main()
