"""Runs one target under atheris: `python -m fuzz.engine TARGET CORPUS_OR_FILE [-FLAG=VALUE]…`."""

import contextlib
import faulthandler
import os
import re
import sys
import tempfile
from pathlib import Path

import atheris  # type: ignore[import-untyped]

from fuzz import sanitized
from fuzz.targets import load

_PACKAGES = ["shardwire", "shardwire_core", "shardwire_protos", "shardwire_server"]


def main() -> None:
    program, name, inputs, *flags = sys.argv
    if name == "loops":
        sanitized.restart()
    faulthandler.enable()
    # libFuzzer ends the process without Python's clean-up, so temporary files stay by the corpus.
    tempfile.tempdir = os.path.abspath(Path(inputs).parent)
    with atheris.instrument_imports(include=_PACKAGES):
        target = load(name)
        seeds = target.seeds()
    from shardwire_core.errors import ShardwireError

    if Path(inputs).is_dir():
        for number, seed in enumerate(seeds):
            Path(inputs, f"seed-{number}").write_bytes(seed)
    options = dict(flag.partition("=")[::2] for flag in flags)
    most_mib = int(options.get("-malloc_limit_mb", 0))

    def run(data: bytes) -> None:
        # libFuzzer sees allocations only under a sanitizer. The peak of the address space shows
        # them too, even those that are never written to.
        peak, before = _address_space_mib()
        with contextlib.suppress(ShardwireError):
            target.run(data)
        after, _ = _address_space_mib()
        if most_mib and after > max(peak, before + most_mib):
            raise MemoryError(f"{len(data):,} bytes of input took {after - before:,} MiB.")

    atheris.Setup([program, inputs, *flags], run)
    atheris.Fuzz()


def _address_space_mib() -> list[int]:
    """Its peak, and its size now."""
    with open("/proc/self/status", "rb", buffering=0) as status:
        return [int(kib) >> 10 for kib in re.findall(rb"Vm(?:Peak|Size):\s*(\d+)", status.read())]


if __name__ == "__main__":
    main()
