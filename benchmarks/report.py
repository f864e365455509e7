"""Turns the values of several rounds into rows of a Markdown table."""

import contextlib
import os
import platform
import re
import shutil
import statistics
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

HEADER = "| measure | figures | ratio | target | result |\n|---|---|---|---|---|"
PACKAGES = ("shardwire", "grpcio", "protobuf", "numpy", "bagz", "pyarrow", "hiredis")
TIMES = "\N{MULTIPLICATION SIGN}"


def spread(values: Sequence[float], unit: str) -> str:
    """Formats the median and the range, as in `2.51 ms (2.40 to 2.77)`."""
    median = _number(statistics.median(values)) + unit
    if len(values) == 1:
        return median
    return f"{median} ({_number(min(values))} to {_number(max(values))})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.{1 if value >= 10 else 2}f}"


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Divides round by round, so that a slow spell of the machine cancels out."""
    return [a / b for a, b in zip(ours, theirs, strict=True)]


@dataclass(frozen=True)
class Row:
    """One measure. `ratio` has a value for each round, and its median is held to the target."""

    measure: str
    figures: str
    ratio: Sequence[float] = ()
    unit: str = TIMES
    at_least: float | None = None
    under: float | None = None
    at_most: float | None = None

    def __str__(self) -> str:
        ratio = spread(self.ratio, self.unit) if self.ratio else ""
        return f"| {' | '.join([self.measure, self.figures, ratio, *self._verdict()])} |"

    def _verdict(self) -> tuple[str, str]:
        if self.at_least is not None:
            target, met = (
                f"at least {self.at_least:g}",
                statistics.median(self.ratio) >= self.at_least,
            )
        elif self.under is not None:
            target, met = f"under {self.under:g}", statistics.median(self.ratio) < self.under
        elif self.at_most is not None:
            target, met = f"at most {self.at_most:g}", statistics.median(self.ratio) <= self.at_most
        else:
            return "", ""
        return target + self.unit, "met" if met else "**missed**"


def machine() -> str:
    """Names the processor, and the versions that the figures depend on."""
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    versions = [f"Linux {platform.release()}", f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    if shutil.which("redis-server"):
        banner = subprocess.check_output(["redis-server", "--version"], text=True)
        versions += [f"Redis {version}" for version in re.findall(r"v=(\S+)", banner)]
    processor = model[1] if model else platform.machine()
    return f"{processor}, {len(os.sched_getaffinity(0))} cores. {', '.join(versions)}."
