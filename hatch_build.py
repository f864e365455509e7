"""Compiles the C extension when the package is built.

The extension keeps to Python's limited API, so one wheel serves 3.11 and every later version. Where
no compiler works, the build asks for the package `ziglang`, which holds one. CC and CFLAGS apply.
"""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

EXTENSION = "shardwire_core/native/_loops.abi3.so"
HEADERS = Path(sysconfig.get_path("include"))
ZIG = (sys.executable, "-m", "ziglang", "cc")

_IN_PLACE = Path(__file__).parent / "core" / EXTENSION
_FLAGS = ("-O3", "-std=gnu11", "-fPIC", "-shared", "-fvisibility=hidden")
_LIMITED_API, _TAG = "-DPy_LIMITED_API=0x030B0000", "cp311-abi3"
_ZIG_REQUIREMENT = "ziglang==0.17.*"
# A `cc` may lack the C library's headers, and on macOS it may only offer to install a compiler.
_PROBE = b"#include <stdatomic.h>\n#include <stdlib.h>\nvoid probe(void) { abort(); }\n"


class Hook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        _require_headers()
        return [] if _installed_compiler() else [_ZIG_REQUIREMENT]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        _require_headers()
        compiler = _installed_compiler() or zig_for_this_system()
        flags = shlex.split(f"{os.environ.get('ARCHFLAGS', '')} {os.environ.get('CFLAGS', '')}")
        if version == "editable":
            compile_extension(compiler, _IN_PLACE, flags)
            return
        self._scratch = tempfile.TemporaryDirectory()
        compile_extension(compiler, built := Path(self._scratch.name, _IN_PLACE.name), flags)
        system = self.build_config.builder.get_best_matching_tag().rpartition("-")[2]
        build_data.update(pure_python=False, tag=f"{_TAG}-{system}")
        build_data["force_include"][str(built)] = EXTENSION


def compile_extension(
    compiler: Sequence[str], output: Path, flags: Sequence[str] = (), headers: Path = HEADERS
) -> None:
    """Replaces `output` in one step, since running programs may have loaded it."""
    command = [*compiler, *_FLAGS, _LIMITED_API, "-isystem", str(headers), *flags]
    if sys.platform == "darwin":
        command += ["-undefined", "dynamic_lookup"]  # the interpreter has Python's symbols
    new = output.with_suffix(f".{os.getpid()}.so")
    command += [*map(str, sorted(_IN_PLACE.parent.glob("*.c"))), "-o", str(new)]
    try:
        if subprocess.run(command).returncode:
            sys.exit(f"shardwire's extension did not compile with: {shlex.join(command)}")
        new.replace(output)
    finally:
        new.unlink(missing_ok=True)


def zig_for_this_system() -> list[str]:
    """Names a target, without which zig would use instructions that only this CPU has."""
    machine = platform.machine().replace("arm64", "aarch64")
    libc = "gnu.2.17" if platform.libc_ver()[0] == "glibc" else "musl"
    system = "macos.11.0" if sys.platform == "darwin" else f"linux-{libc}"
    # It then skips the system's headers, among which Debian keeps the real pyconfig.h.
    return [*ZIG, "-target", f"{machine}-{system}", "-idirafter", str(HEADERS.parent)]


def _installed_compiler() -> list[str] | None:
    if named := os.environ.get("CC"):
        return shlex.split(named)
    with tempfile.TemporaryDirectory() as folder:
        for name in ("cc", "gcc", "clang"):
            command = [name, *_FLAGS, "-x", "c", "-", "-o", f"{folder}/probe.so"]
            try:
                subprocess.run(command, input=_PROBE, capture_output=True, check=True)
            except (OSError, subprocess.CalledProcessError):
                continue
            return [name]
    return None


def _require_headers() -> None:
    if not (HEADERS / "Python.h").exists():
        version = sysconfig.get_python_version()
        sys.exit(
            f"Building shardwire needs Python's headers, but there is no Python.h in {HEADERS}. "
            f"Install libpython{version}-dev (Debian, Ubuntu) or python{version}-devel (Fedora, "
            "RHEL), or use a Python from uv, conda or pyenv. No compiler is needed."
        )
