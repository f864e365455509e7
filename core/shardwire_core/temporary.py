"""Makes files and folders that do not outlast their process."""

import os
import shutil
import sys
import tempfile
import weakref
from typing import IO


def temporary_folder(owner: object) -> str:
    """Makes a folder that goes with `owner` or with this process, but not with a forked one."""
    folder, process = tempfile.mkdtemp(prefix="shardwire-"), os.getpid()

    def remove() -> None:
        if os.getpid() == process:
            shutil.rmtree(folder, ignore_errors=True)

    weakref.finalize(owner, remove)
    return folder


def memory_file() -> IO[bytes]:
    """Makes a file that is on no disk, for secrets and for containers that can write nowhere.

    Only Linux has such files. Elsewhere it is a temporary file without a name.
    """
    if sys.platform != "linux":
        return tempfile.TemporaryFile(buffering=0)
    if not hasattr(os, "memfd_create"):  # Python was built against an old C library
        return tempfile.TemporaryFile(buffering=0, dir="/dev/shm")
    return open(os.memfd_create("shardwire"), "r+b", buffering=0)


def path_for_reading(file: IO[bytes]) -> str:
    """Names an open file for a library that takes only paths."""
    if sys.platform == "linux":
        return f"/proc/self/fd/{file.fileno()}"
    file.seek(0)  # on macOS, whoever opens the path shares this position
    return f"/dev/fd/{file.fileno()}"
