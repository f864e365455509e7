"""The handler of SIGBUS takes its own faults, and leaves the rest to whoever had them before."""

import os
import signal
import subprocess
import sys

import pytest

# It needs no NumPy, so that each of these programs starts at once.
PROGRAM = """
import array, faulthandler, mmap, os, resource, signal, sys, threading
from shardwire_core.native import _loops

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
file, mappings = open(sys.argv[1], "w+b"), _loops.Mappings(1)
file.truncate(9)
mappings.map(0, file.fileno(), 9, False)
foreign = mmap.mmap(file.fileno(), 9)
file.truncate(0)

def ours():
    zero, nine = array.array("q", [0]), array.array("q", [9])
    assert mappings.gather(zero, zero, nine, bytearray(9)) is False
"""


def outcome(tmp_path, steps):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONFAULTHANDLER": ""}
    command = [sys.executable, "-u", "-c", PROGRAM + steps, tmp_path / "file"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    return done.returncode, done.stdout, done.stderr.count("Fatal Python error: Bus error")


@pytest.mark.parametrize("last", ["foreign[0]", "os.kill(os.getpid(), signal.SIGBUS)"])
@pytest.mark.parametrize(
    ("steps", "reports"),
    [
        ("", 0),
        ("faulthandler.enable()", 1),
        ("ours(); faulthandler.enable()", 1),
        ("ours(); faulthandler.enable(); ours(); faulthandler.disable()", 0),
        ("faulthandler.enable(); ours(); faulthandler.disable()", 0),
        ("for _ in range(20): ours(); faulthandler.enable(); ours(); faulthandler.disable()", 0),
        ("ours(); signal.signal(signal.SIGBUS, signal.SIG_DFL)", 0),
    ],
)
def test_any_other_bus_error_ends_the_process_as_it_would_have(tmp_path, steps, reports, last):
    steps += f"\nours(); print('alive'); {last}"
    assert outcome(tmp_path, steps) == (-signal.SIGBUS, "alive\n", reports)


@pytest.mark.parametrize(
    ("handler", "printed"), [("lambda *_: print('got')", "got\n" * 2), ("signal.SIG_IGN", "")]
)
def test_a_program_keeps_its_own_way_with_the_signal(tmp_path, handler, printed):
    steps = f"""
ours()
signal.signal(signal.SIGBUS, {handler})
for _ in range(2):
    ours()
    signal.raise_signal(signal.SIGBUS)
"""
    assert outcome(tmp_path, steps) == (0, printed, 0)


def test_a_thread_that_blocks_the_signal_touches_nothing(tmp_path):
    steps = "ours(); signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGBUS]); ours()"
    assert outcome(tmp_path, steps) == (0, "", 0)


def test_threads_and_forked_children_survive_their_own_faults(tmp_path):
    steps = """
threading.excepthook = lambda _: os._exit(1)
threads = [threading.Thread(target=lambda: [ours() for _ in range(500)]) for _ in range(4)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
if not (child := os.fork()):
    ours()
    os._exit(0)
print(os.waitpid(child, 0)[1])
"""
    assert outcome(tmp_path, steps) == (0, "0\n", 0)
