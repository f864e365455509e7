"""Real server processes that can be killed, frozen and restarted on the same port."""

import contextlib
import os
import signal
import subprocess

from support import preloaded
from support.ports import held_port


class Node:
    """One `shardwire serve` process. `prefix` goes before the command, as `ip netns exec` does."""

    def __init__(self, *arguments, host="127.0.0.1", port=0, prefix=()):
        self.arguments, self.host, self.prefix = arguments, host, prefix
        self.port = port or held_port(self, host)
        self.process = None

    def launch(self, *arguments):
        """Starts it without waiting, with other arguments if any are given."""
        self.arguments = arguments or self.arguments
        words = ["serve", *map(str, self.arguments), "--host", self.host, "--port", str(self.port)]
        env = {**os.environ, "SHARDWIRE_NO_DIRECT": ""}  # a test sets that for its clients only
        if self.prefix:
            command = [*self.prefix, *preloaded.COMMAND, *words]
            self.process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE)
        else:
            self.process = preloaded.start(words, env, preloaded.SERVER, stdout=subprocess.PIPE)
        return self

    def await_ready(self):
        with self.process.stdout as output:
            line = output.readline().decode()
        assert line.startswith("listening on "), f"the server ended with {self.process.wait()}"
        self.endpoint = line.split()[-1]
        return self

    def start(self, *arguments):
        return self.launch(*arguments).await_ready()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def terminate(self):
        """Returns its exit status."""
        self.process.terminate()
        return self.process.wait(30)

    def freeze(self):
        os.kill(self.process.pid, signal.SIGSTOP)

    def thaw(self):
        os.kill(self.process.pid, signal.SIGCONT)


@contextlib.contextmanager
def running(*nodes):
    """Starts the nodes side by side, and kills them afterwards."""
    try:
        for node in nodes:
            node.launch()
        yield [node.await_ready() for node in nodes]
    finally:
        for node in nodes:
            node.kill()


def parts(paths, servers, replicas):
    """The nodes of a cluster that serves `paths` as `train`."""
    return [
        Node(f"train={paths}", "--part", f"{part}/{servers}", "--replicas", replicas)
        for part in range(servers)
    ]


def endpoints(nodes):
    return [node.endpoint for node in nodes]


@contextlib.contextmanager
def frozen(node):
    node.freeze()
    try:
        yield
    finally:
        node.thaw()
