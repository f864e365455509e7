"""Runs `torchrun`, with everything that listens bound to 127.0.0.1.

torchrun's store listens on every interface, whatever address it is given. But stores of one
process share a server for each port, so one that is opened first, on a socket of ours, is used.
"""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil

TESTS = Path(__file__).parents[2]
SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])),
}


@contextlib.contextmanager
def start_ranks(ranks, program, *arguments):
    """Yields torchrun's process, with its two outputs in one pipe."""
    command = [sys.executable, __file__, f"--nproc-per-node={ranks}", program, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), env=os.environ | SETTINGS, **pipes) as process:
        try:
            yield process
        finally:
            kill_ranks(process)


def run_ranks(ranks, program, *arguments):
    """Returns the exit status and the output."""
    with start_ranks(ranks, program, *arguments) as process:
        output, _ = process.communicate()
    return process.returncode, output


def kill_ranks(process):
    """Sends SIGKILL to torchrun and to its ranks, which are in process groups of their own."""
    if process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()


def main():
    from torch.distributed import TCPStore, run

    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = TCPStore(
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    run.main([f"--master-addr={host}", f"--master-port={store.port}", *sys.argv[1:]])


if __name__ == "__main__":
    main()
