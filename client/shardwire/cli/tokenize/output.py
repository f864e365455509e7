"""Keeps unfinished shards in a private folder, and gives them their names together.

The folder's `recipe` says what they are made from. `complete` says that all are written and that
the old shards are gone, so a run that finds it only has to go on renaming.
"""

import fcntl
import os
import re
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from shardwire.cli import signals
from shardwire.cli.terminal import warn
from shardwire_core.errors import ConfigError, list_some
from shardwire_server.storage.local.permissions import no_wider_than

_SUFFIXES = ".idx", ".bin"


class Output:
    """The shards of a prefix. While this is entered, no other run can write them."""

    def __init__(self, prefix: str, force: bool) -> None:
        _check_prefix(prefix)
        path = Path(prefix).expanduser()
        self._prefix, self._force = prefix, force
        self._folder, self._name = path.parent, path.name
        self._work = self._folder / f".{self._name}.tokenizing"
        self._recipe, self._complete = self._work / "recipe", self._work / "complete"
        self._family = re.compile(rf"{re.escape(self._name)}(-\d+-of-\d+)?\.(?i:bin|idx)")

    def __enter__(self) -> Self:
        self._made = [path for path in self._work.parents if not path.exists()]
        self._folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            self._work.mkdir(0o700)
        status = self._work.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise ConfigError(f"{self._work} is not a folder of yours; choose another output.")
        # A file, since NFS cannot lock a folder.
        self._lock = (self._work / "lock").open("wb")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise ConfigError(f"Another run is writing {self._prefix} now.") from None
        except OSError:  # such as Lustre without its option `flock`
            warn(f"{self._folder} has no locks, so start only one run for {self._prefix}.")
        try:
            if not self.is_complete:
                self._old_shards()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        with signals.deferred():
            has_work = any(path.stat().st_size for path in self._work.glob("*.bin"))
            with self._lock:
                if not has_work:
                    self._clear()
                    Path(self._lock.name).unlink(missing_ok=True)
            for folder in self._work, *self._made:
                with suppress(OSError):  # it is not empty
                    folder.rmdir()

    @property
    def is_complete(self) -> bool:
        return self._complete.exists()

    def begin(self, recipe: str, count: int, inputs: Sequence[str]) -> list[Path]:
        """Drops the work of any other recipe. Returns each shard's path, without its suffix."""
        real = os.path.realpath(self._folder)
        for path in inputs:
            folder, name = os.path.split(path)
            if self._family.fullmatch(name) and os.path.realpath(folder) == real:
                raise ConfigError(f"{path} is both an input and part of the output.")
        if not self._recipe.exists() or self._recipe.read_bytes() != recipe.encode():
            self._old_shards()
            if self._recipe.exists():
                warn("The input, a flag, the tokenizer or its library changed; this starts again.")
            self._clear()
            self._recipe.write_text(recipe)
            _sync(self._recipe)
        self._mode = no_wider_than(inputs, self._folder)
        self._stems = [self._work / f"{number:05}-of-{count:05}" for number in range(count)]
        return self._stems

    def publish(self) -> list[Path]:
        """Returns the final paths. Old shards all leave first, since readers refuse only a gap."""
        staged = [stem.with_suffix(suffix) for suffix in _SUFFIXES for stem in self._stems]
        final = [self._folder / f"{self._name}-{path.name}" for path in staged]
        with signals.deferred():
            if not self.is_complete:
                _sync(self._work)
                for old in self._old_shards():  # tokenizing may have taken hours
                    old.unlink()
                _sync(self._folder)
                self._complete.touch()
                _sync(self._work)
            for path, name in zip(staged, final, strict=True):
                if path.exists():
                    path.chmod(self._mode)
                    path.replace(name)
            _sync(self._folder)
        return final

    def _old_shards(self) -> list[Path]:
        """Lists all that the prefix would open, if it may be replaced."""
        old = sorted(path for path in self._folder.iterdir() if self._family.fullmatch(path.name))
        for path in old:
            if path.exists() and not path.is_file():
                raise ConfigError(f"{path} exists and is not a file; choose another output.")
        if old and not self._force:
            taken = list_some(map(str, old), 2)
            raise ConfigError(f"The output exists ({taken}); --force replaces it.")
        return old

    def _clear(self) -> None:
        self._recipe.unlink(missing_ok=True)  # first, so that what a kill leaves is never used
        for path in self._work.glob("*"):
            if path.name != "lock":
                path.unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _check_prefix(prefix: str) -> None:
    if "://" in prefix:
        raise ConfigError(f"The output must be a local path, not {prefix}.")
    name = os.path.basename(prefix)
    if not name or name[0] == "." or re.search(r"[,*?\[{@]|\.(?i:bin|idx)$", name):
        raise ConfigError(
            "The output must end in a plain name without a suffix, as tokens/web does, "
            f"but is {prefix!r}."
        )
    if os.path.isdir(os.path.expanduser(prefix)):
        raise ConfigError(f"{prefix} is a folder; give a prefix, such as {prefix}/web.")
