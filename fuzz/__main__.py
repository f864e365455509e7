"""Fuzzes one target after another, each in a process of its own, and reports what they found."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from fuzz.targets import MOST_INPUT_BYTES, NAMES

_OUTPUT = Path("build/fuzz")
_RESIDENT_MIB = 2048
_ALLOCATION_MIB = 512
_INPUT_SECONDS = 10
# The defaults reserve gigabytes of addresses, which would count as allocations.
_ALLOCATORS = {"ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_ARENA_MAX": "1"}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"any of {', '.join(NAMES)}; by default all")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(NAMES):
        parser.error(f"there is no target {min(unknown)}; choose from {', '.join(NAMES)}")
    if arguments.seconds < 1:
        parser.error("--seconds must be 1 or more")
    clean = [_fuzz(name, arguments.seconds) for name in arguments.targets or NAMES]
    return 0 if all(clean) else 1


def _fuzz(name: str, seconds: int) -> bool:
    folder = _OUTPUT / name
    corpus, log = folder / "corpus", folder / "log"
    corpus.mkdir(parents=True, exist_ok=True)
    flags = {
        "max_total_time": seconds,
        "max_len": MOST_INPUT_BYTES,
        "timeout": _INPUT_SECONDS,
        "rss_limit_mb": _RESIDENT_MIB,
        "malloc_limit_mb": _ALLOCATION_MIB,
        "artifact_prefix": f"{folder}/",
        "print_final_stats": 1,
    }
    command = [sys.executable, "-m", "fuzz.engine", name, str(corpus)]
    command += [f"-{flag}={value}" for flag, value in flags.items()]
    with log.open("wb") as output:
        done = subprocess.run(command, stdout=output, stderr=output, env=os.environ | _ALLOCATORS)
    text = log.read_text(errors="replace")
    runs = re.search(r"number_of_executed_units: (\d+)", text)
    outcome = f"FAILED, see {log}" if done.returncode else f"no finding in {seconds} s"
    print(f"{name:<13}{int(runs[1]) if runs else 0:>11,} runs  {outcome}", flush=True)
    return not done.returncode


if __name__ == "__main__":
    sys.exit(main())
