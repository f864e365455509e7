"""Starts this process anew with an extension that reports its coverage and its overruns."""

import os
import shutil
import sys
from pathlib import Path

import atheris  # type: ignore[import-untyped]

from hatch_build import EXTENSION, compile_extension, zig_for_this_system

_CORE = Path("build/fuzz/core").absolute()
_FLAGS = (
    *("-O1", "-g", "-fsanitize=undefined", "-fsanitize-trap=undefined"),
    # Past the driver, which would look for runtimes. Those of atheris are preloaded instead.
    *("-Xclang", "-fsanitize=address,fuzzer-no-link"),
    "-fsanitize-coverage=inline-8bit-counters,pc-table,trace-cmp",
)


def restart() -> None:
    """Returns only in the new process."""
    runtime = str(Path(atheris.path(), "asan_with_fuzzer.so"))
    if os.environ.get("LD_PRELOAD") == runtime:
        return
    shutil.rmtree(_CORE, ignore_errors=True)
    shutil.copytree("core", _CORE)
    compile_extension(zig_for_this_system(), _CORE / EXTENSION, _FLAGS)
    environment = {
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit
        "PYTHONMALLOC": "malloc",  # within Python's own pools, nobody would notice an overrun
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_CORE), os.environ.get("PYTHONPATH")])),
    }
    os.execve(sys.executable, sys.orig_argv, os.environ | environment)
