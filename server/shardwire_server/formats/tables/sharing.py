"""Decides whether a table's decoded pages go to the disk cache at once, or first fill memory.

A page on the disk is mapped, so all the processes of a user on a host share one copy of it in the
kernel's page cache, and only one of them decodes it.
"""

import contextlib
import os
from pathlib import Path

from shardwire_core.cache import wanted_folder
from shardwire_server.formats.format import Host
from shardwire_server.formats.tables.page_cache import MOST_MAPPED_PAGES
from shardwire_server.storage.cache.room import Room
from shardwire_server.storage.disk_cache import DiskCache

# A table stays whole in a disk cache of which it takes up to this share.
_FITTING_SHARE = 0.8
# Other hosts can delete a file there while it is mapped here, which would end this process.
_NETWORK_FILE_SYSTEMS = (
    *("afs", "beegfs", "ceph", "cifs", "fuse", "gpfs"),
    *("lustre", "nfs", "panfs", "smb", "wekafs"),
)
_MOUNTS = Path("/proc/self/mountinfo")


def shares_pages(host: Host, disk: DiskCache, size: int, pages: int) -> bool:
    """Decides for a table that has that many pages, of `size` bytes in all."""
    if Room.serving:  # its clients share the server itself
        return DiskCache.shared
    memory, folder = host.memory_cache_size, Path(disk._folder)
    if size <= memory and pages > MOST_MAPPED_PAGES:
        return False
    # Where memory is much of the caches' room, a table that is larger than the disk's needs it.
    if size > _FITTING_SHARE * disk.capacity and memory > (1 - _FITTING_SHARE) * disk.capacity:
        return False
    stands_in = folder != wanted_folder(host.cache_dir, folder.name).absolute()
    return not (stands_in or _is_on_network(folder))


def _is_on_network(folder: Path) -> bool:
    with contextlib.suppress(OSError):  # only Linux lists its mounts there
        device = folder.stat().st_dev
        number = f"{os.major(device)}:{os.minor(device)}"
        for mount in _MOUNTS.read_text(errors="replace").splitlines():
            if mount.split()[2] == number:
                return mount.partition(" - ")[2].startswith(_NETWORK_FILE_SYSTEMS)
    return False
