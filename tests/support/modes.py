"""For tests of who may read a file. Pytest's own folders are private, and so is all in them."""

import contextlib
import os
import tempfile
from pathlib import Path


@contextlib.contextmanager
def public_folder():
    """A folder that everyone can enter, under the usual umask."""
    umask = os.umask(0o022)
    try:
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            os.chmod(folder, 0o755)
            yield Path(folder)
    finally:
        os.umask(umask)


def mode_of(path):
    return os.stat(path).st_mode & 0o777
