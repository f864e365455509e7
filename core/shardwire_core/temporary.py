"""Makes a temporary folder that a forked worker leaves to its parent."""

import os
import shutil
import tempfile
import weakref


def temporary_folder(owner: object) -> str:
    """Makes a folder that is removed when `owner` is dropped, or else when this process ends."""
    folder = tempfile.mkdtemp(prefix="shardwire-")
    weakref.finalize(owner, _remove, folder, os.getpid())
    return folder


def _remove(folder: str, process: int) -> None:
    if os.getpid() == process:
        shutil.rmtree(folder, ignore_errors=True)
