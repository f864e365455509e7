"""Makes the shards that `pack` writes appear together, or not at all.

Shards are written in a hidden folder beside their final place, and then renamed. A rename leaves
the old file's contents alone, so a server that has mapped them is not harmed; writing in place
would kill it with SIGBUS.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from shardwire.cli import signals
from shardwire_core.errors import ConfigError, ShardwireError, list_some
from shardwire_server.config.paths import shard_names

STAGING_PREFIX = ".shardwire-pack-"

_SHARD_NUMBER = re.compile(r"-\d{5,}-of-\d{5,}(?=\.[^@]*$)")


class Destination:
    """The files that a name such as `data/train@8.bagz` stands for, checked before any work."""

    def __init__(self, name: str, *, force: bool = False) -> None:
        _check_name(name)
        self.name = name
        self.shards = [Path(path) for path in shard_names(os.path.expanduser(name))]
        self._force = force
        self._folder = self.shards[0].parent
        self._real_folder = os.path.realpath(self._folder)
        self._family = _family(self.shards[0].name)
        try:
            self._real_folder.encode()
        except UnicodeEncodeError:
            raise ConfigError(f"bagz cannot write in {self._real_folder}: not UTF-8.") from None
        self._check_free()

    def owns(self, path: str) -> bool:
        """Says whether this is output of the same name, old or unfinished, or a link to it."""
        places = [path, os.path.realpath(path)] if os.path.islink(path) else [path]
        return os.path.basename(path).startswith(STAGING_PREFIX) or any(
            _family(name) == self._family and os.path.realpath(folder) == self._real_folder
            for folder, name in map(os.path.split, places)
        )

    def other_shards(self) -> list[str]:
        """Lists the files left by packing the same name into another number of shards."""
        ours = {shard.name for shard in self.shards}
        names = set(os.listdir(self._folder)) - ours
        return sorted(name for name in names if _family(name) == self._family)

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Makes a folder to write in, on the same file system, and removes it after the block."""
        missing = [path for path in (self._folder, *self._folder.parents) if not path.exists()]
        folder = None
        try:
            with signals.deferred():
                self._folder.mkdir(parents=True, exist_ok=True)
                folder = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=self._real_folder))
            yield folder
        except OSError as error:
            reason = error.strerror
            if isinstance(error, FileExistsError):  # what mkdir says of a file in the way
                reason = f"{error.filename} is not a folder"
            raise ShardwireError(f"Cannot write {self.name}: {reason}.") from error
        finally:
            with signals.deferred():
                if folder:
                    shutil.rmtree(folder, ignore_errors=True)
                for path in missing:
                    with suppress(OSError):  # not empty: it holds the dataset
                        path.rmdir()

    def publish(self, staged: Sequence[Path]) -> None:
        """Gives the staged files their final names. On an error, puts back what was there."""
        self._check_free()  # packing may have taken hours
        with signals.deferred(), ExitStack() as undo:
            # Old shards all leave before a new one comes. Even SIGKILL then leaves a gap, which
            # readers refuse, and never a mix of old and new, which they could not tell.
            if len(self.shards) > 1:
                for shard, new in zip(self.shards, staged, strict=True):
                    if os.path.lexists(shard):
                        old = new.with_name(f"old-{shard.name}")
                        os.replace(shard, old)
                        undo.callback(os.replace, old, shard)
            for shard, new in zip(self.shards, staged, strict=True):
                os.replace(new, shard)
                undo.callback(os.replace, shard, new)
            undo.pop_all()

    def _check_free(self) -> None:
        taken = [str(shard) for shard in self.shards if os.path.lexists(shard)]
        for path in taken:
            if os.path.exists(path) and not os.path.isfile(path):
                raise ConfigError(f"{path} exists and is not a file; choose another output.")
        if taken and not self._force:
            raise ConfigError(f"The output exists ({list_some(taken, 2)}); --force replaces it.")


def _check_name(name: str) -> None:
    if "://" in name:
        raise ConfigError(f"The output must be a local path, not {name}.")
    base = os.path.basename(name)
    if Path(base).suffix not in (".bag", ".bagz"):
        raise ConfigError(f"The output must be a name that ends in .bagz or .bag, not {name!r}.")
    if "," in base or "*" in base:
        raise ConfigError(
            f"The output must be one name such as train.bagz or train@8.bagz, not {name!r}."
        )


def _family(name: str) -> str:
    """Returns a file name without its shard's number and count."""
    return _SHARD_NUMBER.sub("@*", name)
