"""Makes a file that is on no disk, for secrets and for containers that can write nowhere."""

import os
import tempfile
from typing import IO


def memory_file() -> IO[bytes]:
    if not hasattr(os, "memfd_create"):  # Python was built against an old C library
        return tempfile.TemporaryFile(buffering=0, dir="/dev/shm")
    return open(os.memfd_create("shardwire"), "r+b", buffering=0)
