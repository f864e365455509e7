"""Keeps the files that were found in a folder from being links to somewhere else.

A listing is checked by name, with one real path for each folder and each link. A file is checked
again by its descriptor when it is opened, since it may have been swapped in between.

The rule holds on a server, so that whoever can write to a served folder cannot publish the server's
other files; `follow_links=true` lifts it. It covers the files that a folder, a glob, a sharded name
or a snapshot finds, and those beside them. A file that is named outright may be any link.
Hard links and mounts are not noticed.
"""

import os
from collections.abc import Iterable

from shardwire_core.errors import ConfigError
from shardwire_core.hidden import hidden_part
from shardwire_server.storage.files import Entry


class ServedFolder:
    """A folder that was listed, or the literal root of a glob. It may itself be a link.

    Links may lead anywhere below it, but to hidden names only with `hidden`.
    """

    def __init__(self, path: str, hidden: bool) -> None:
        self.path, self._hidden = os.path.join(path, ""), hidden
        self._real = os.path.join(os.path.realpath(path), "")
        self._sound_folders: set[str] = set()

    def check(self, path: str) -> None:
        folder = os.path.dirname(path)
        if folder not in self._sound_folders and not self._fault(folder, os.path.realpath(folder)):
            self._sound_folders.add(folder)
        if folder not in self._sound_folders or os.path.islink(path):
            self._check_real(path, os.path.realpath(path))

    def check_opened(self, path: str, descriptor: int) -> None:
        try:
            real = os.readlink(f"/proc/self/fd/{descriptor}")
        except OSError:  # only Linux tells
            self.check(path)
        else:
            self._check_real(path, real)

    def _fault(self, path: str, real: str) -> str | None:
        """Says where a path leads, if it must not."""
        if not f"{real}/".startswith(self._real):
            return "outside"
        linked = real[len(self._real) :] != path[len(self.path) :]
        if linked and not self._hidden and hidden_part(real, self._real):
            return "hidden in"
        return None

    def _check_real(self, path: str, real: str) -> None:
        if not (fault := self._fault(path, real)):
            return
        link, above = path, os.path.dirname(path)
        while len(above) > len(self.path):
            if os.path.islink(above) and self._fault(above, os.path.realpath(above)):
                link = above
            above = os.path.dirname(above)
        raise ConfigError(
            f"{link} is a link to {real if link == path else os.path.realpath(link)}, {fault} the "
            f"served folder {self.path}; remove it, or follow it with the option follow_links=true."
        )


class LinkGuard:
    """Remembers which folders a dataset has searched, and which one each file must stay within."""

    def __init__(self, follow_links: bool, hidden: bool) -> None:
        self._follow_links, self._hidden = follow_links, hidden
        self.searched: dict[str, ServedFolder | None] = {}
        self.within: dict[str, ServedFolder] = {}

    def folder(self, path: str) -> ServedFolder | None:
        """Notes a folder as searched. Returns None if its links may lead anywhere."""
        path = os.path.join(path, "")
        if path not in self.searched:
            self.searched[path] = None if self._follow_links else ServedFolder(path, self._hidden)
        return self.searched[path]

    def add_found(self, root: str, files: Iterable[str]) -> None:
        """Checks the files that were found in a folder, and holds them to it."""
        if folder := self.folder(root):
            for file in files:
                folder.check(file)
                self.within[file] = folder

    def add_beside(self, file: str, side_file: str) -> None:
        """Holds `side_file` to the same folder as `file`."""
        if folder := self.within.get(file):
            if not side_file.startswith(folder.path):  # above a partition that is served alone
                folder = ServedFolder(os.path.dirname(side_file), self._hidden)
            self.within[side_file] = folder

    def add_snapshot(self, roots: Iterable[str], entries: Iterable[Entry]) -> None:
        """Holds each file to the nearest of the folders above it, or else to its own."""
        served = {os.path.join(root, ""): self.folder(root) for root in roots}
        for file, _, _, key in () if self._follow_links else entries:
            end, folder = len(file), None
            while served and not folder and (end := file.rfind("/", 0, end)) >= 0:
                folder = served.get(file[: end + 1])
            own = file.removesuffix(key) if file.endswith(f"/{key}") else os.path.dirname(file)
            if folder := folder or self.folder(own):
                self.within[file] = folder
