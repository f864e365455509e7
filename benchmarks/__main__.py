"""Runs the chosen suites and prints their results as Markdown.

A suite is a module of this package with `run(settings)`, which yields the rows of its table.
"""

import argparse
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.harness import MissingToolError, Settings

SUITES = (
    "transport",
    "tls",
    "reads",
    "prefetch",
    "pytorch",
    "decoding",
    "grain_reads",
    "scale",
    "faults",
    "pool",
    "greedy",
    "tokens",
    "packing",
    "tokenizing",
    "pickles",
    "record_files",
    "s3",
    "store_requests",
    "tables",
    "indexed_files",
    "sample_files",
    "loaders",
)
# Suites whose peers cannot share an environment with the rest, and the name of the one they need.
ENVIRONMENTS = {"tokens": "olmo", "loaders": "loaders", "sample_files": "loaders"}
ROUNDS = 5  # enough for a median to shrug off two disturbed rounds


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="little data: only shows that it runs")
    parser.add_argument("--rounds", type=int, help=f"default: {ROUNDS}, or 1 with --quick")
    for environment in dict.fromkeys(ENVIRONMENTS.values()):
        suites = [name for name, needed in ENVIRONMENTS.items() if needed == environment]
        parser.add_argument(
            f"--{environment}-python",
            metavar="PYTHON",
            help=f"runs {' and '.join(suites)} (default: this interpreter)",
        )
    parser.add_argument("--rows-only", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    for name in args.suites:
        if name not in SUITES:
            parser.error(f"there is no suite {name!r}; choose from {', '.join(SUITES)}")
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    rounds = args.rounds or (1 if args.quick else ROUNDS)

    if not args.rows_only:
        print(report.machine(), end="\n\n")
        print(f"Rounds: {rounds}. Figures are medians, with the lowest and highest in brackets.")
        if args.quick:
            print("This is a quick run, too short for its figures to be quoted.")

    status = 0
    with tempfile.TemporaryDirectory(prefix="shardwire-bench-") as folder:
        settings = Settings(Path(folder), rounds, args.quick)
        for name in args.suites or SUITES:
            if not args.rows_only:
                print(f"\n### {name}\n\n{report.HEADER}", flush=True)
            if python := getattr(args, f"{ENVIRONMENTS.get(name)}_python", None):
                status |= run_under(python, name, settings)
            else:
                status |= run_here(name, settings)
    return status


def run_here(name: str, settings: Settings) -> int:
    try:
        for row in importlib.import_module(f"benchmarks.{name}").run(settings):
            print(row, flush=True)
    except MissingToolError as error:
        print(f"Cannot run {name}: {error}", file=sys.stderr)
        return 1
    return 0


def run_under(python: str, name: str, settings: Settings) -> int:
    """Has another interpreter print the suite's rows."""
    flags = ["--rows-only", f"--rounds={settings.rounds}", *(["--quick"] if settings.quick else [])]
    return int(subprocess.call([python, "-m", "benchmarks", name, *flags]) != 0)


if __name__ == "__main__":
    sys.exit(main())
