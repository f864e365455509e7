"""Compiles the extension for every system with warnings as errors, and tests it under sanitizers.

Usage: python .ci/native-test.py PYTHON_WITH_PYTEST [PYTEST_ARGUMENT]...
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

sys.path.insert(0, ".")
from hatch_build import EXTENSION, HEADERS, ZIG, compile_extension

WARNINGS = ("-Wall", "-Wextra", "-Wshadow", "-Wvla", "-Wformat=2", "-Werror")
SANITIZERS = ("-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
TARGETS = {
    "x86_64-linux-gnu.2.17": (),
    "aarch64-linux-gnu.2.17": (),
    "x86_64-macos.11.0": ("-undefined", "dynamic_lookup"),
    "aarch64-macos.11.0": ("-undefined", "dynamic_lookup"),
}
ENVIRONMENT = {
    # Python frees little at exit, and the tests raise SIGBUS and ask for too much on purpose.
    "ASAN_OPTIONS": "detect_leaks=0:handle_sigbus=0:allocator_may_return_null=1",
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "PYTHONMALLOC": "malloc",  # within Python's own pools, nobody would notice an overrun
}


def cross_compile(scratch: Path) -> None:
    # This system's pyconfig.h fits the others, which are all little-endian and 64-bit. Debian's
    # only picks the real one by the target's name.
    headers = Path(shutil.copytree(HEADERS, scratch / "include"))
    real = HEADERS.parent / (sysconfig.get_config_var("MULTIARCH") or "") / HEADERS.name
    shutil.copy((real if real.is_dir() else HEADERS) / "pyconfig.h", headers)
    for target, flags in TARGETS.items():
        compiler = (*ZIG, "-target", target)
        compile_extension(compiler, scratch / f"{target}.so", (*WARNINGS, *flags), headers)
        print(f"The extension compiles for {target}.", flush=True)


def run_sanitized(scratch: Path, python: str, arguments: list[str]) -> int:
    core = Path(shutil.copytree("core", scratch / "core"))
    compile_extension(["gcc"], core / EXTENSION, WARNINGS)  # some warnings need the optimizer
    compile_extension(["gcc"], core / EXTENSION, SANITIZERS)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    path = os.pathsep.join(filter(None, [str(core), os.environ.get("PYTHONPATH")]))
    environment = os.environ | ENVIRONMENT | {"LD_PRELOAD": runtime, "PYTHONPATH": path}
    which = "from shardwire_core.native import _loops; print(_loops.__file__, end='')"
    loaded = subprocess.check_output([python, "-c", which], env=environment, text=True)
    if loaded != str(core / EXTENSION):
        sys.exit(f"The tests would load {loaded}, which has no sanitizers.")
    # A sanitizer ends the process, so a report that pytest had captured would be lost.
    command = [python, "-m", "pytest", "--capture=sys", "tests/core/native", *arguments]
    return subprocess.run(command, env=environment).returncode


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        cross_compile(Path(folder))
        sys.exit(run_sanitized(Path(folder), sys.argv[1], sys.argv[2:]))
