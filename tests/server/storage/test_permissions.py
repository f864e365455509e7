"""A file that is made from others gains them no readers."""

import os
import struct

import pytest

from shardwire_server.storage.local.permissions import no_wider_than
from support.modes import public_folder

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any group")


@pytest.fixture
def folder():
    with public_folder() as folder:
        yield folder


def made(path, mode=0o644):
    path.parent.mkdir(exist_ok=True)
    path.touch()
    path.chmod(mode)
    return str(path)


@pytest.mark.parametrize(
    ("file", "parent", "wanted"),
    [
        (0o644, 0o755, 0o644),
        (0o444, 0o711, 0o644),
        (0o640, 0o755, 0o640),
        (0o600, 0o755, 0o600),
        (0o604, 0o755, 0o600),
        (0o644, 0o750, 0o640),
        (0o644, 0o700, 0o600),
    ],
)
def test_the_most_private_source_or_folder_above_it_decides(folder, file, parent, wanted):
    sources = [made(folder / "public"), made(folder / "in" / "a", file)]
    (folder / "in").chmod(parent)
    (folder / "link").symlink_to(sources[1])
    assert no_wider_than(sources, folder) == wanted
    assert no_wider_than([str(folder / "link")], folder) == wanted


@as_root
def test_a_group_reads_only_if_the_new_file_will_have_that_group(folder):
    source = made(folder / "a", 0o640)
    assert no_wider_than([source]) == 0o600
    os.chown(source, -1, 4321)
    assert no_wider_than([source], folder) == 0o600
    os.chown(folder, -1, 4321)
    folder.chmod(0o2755)
    assert no_wider_than([source], folder) == 0o640


def test_the_umask_holds(folder):
    source = made(folder / "a")
    os.umask(0o027)
    assert no_wider_than([source]) == 0o640


def test_a_source_with_an_access_control_list_counts_as_private(folder):
    source = made(folder / "a")
    entries = [(1, 6, -1), (2, 0, 4321), (4, 4, -1), (16, 4, -1), (32, 4, -1)]  # all but one user
    rules = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(source, "system.posix_acl_access", rules)
    except OSError:
        pytest.skip("this file system has no access control lists")
    assert no_wider_than([source], folder) == 0o600


@pytest.mark.parametrize("source", ["-", "s3://bucket/key", "/dev/null", "/no/such/file"])
def test_a_source_whose_readers_are_unknown_counts_as_private(folder, source):
    assert no_wider_than([made(folder / "a"), source], folder) == 0o600
