"""Makes files and folders that do not outlast their process."""

import os
import shutil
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
    """Makes a file that is on no disk, for secrets and for containers that can write nowhere."""
    if not hasattr(os, "memfd_create"):  # Python was built against an old C library
        return tempfile.TemporaryFile(buffering=0, dir="/dev/shm")
    return open(os.memfd_create("shardwire"), "r+b", buffering=0)
