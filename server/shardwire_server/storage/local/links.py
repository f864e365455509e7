"""Keeps the files that were found in a folder from being links to somewhere else.

A listing is checked by name, with one real path for each folder and each link. A file is checked
again by its descriptor when it is opened, since it may have been swapped in between.
"""

import os

from shardwire_core.errors import ConfigError

OPTION = "follow_links"


class ServedFolder:
    """A folder that was listed, or the literal root of a glob. It may itself be a link."""

    def __init__(self, path: str) -> None:
        self.path = os.path.join(path, "")
        self._real = os.path.join(os.path.realpath(path), "")
        self._sound_folders: set[str] = set()

    def check(self, path: str) -> None:
        """Raises a ConfigError if `path` leads out of this folder."""
        folder = os.path.dirname(path)
        if folder not in self._sound_folders and self._holds(os.path.realpath(folder)):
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

    def _holds(self, real: str) -> bool:
        return f"{real}/".startswith(self._real)

    def _check_real(self, path: str, real: str) -> None:
        if self._holds(real):
            return
        link, above = path, os.path.dirname(path)
        while len(above) > len(self.path):
            if os.path.islink(above) and not self._holds(os.path.realpath(above)):
                link = above
            above = os.path.dirname(above)
        raise ConfigError(
            f"{link} is a link to {real if link == path else os.path.realpath(link)}, outside the "
            f"served folder {self.path}; remove it, or set the option {OPTION}=true to follow it."
        )
