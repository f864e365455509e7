"""How a server is to run, apart from what it serves."""

import re
from dataclasses import dataclass, field

from shardwire_protos.errors import ConfigError
from shardwire_protos.limits import DEFAULT_PORT
from shardwire_server.placement import Placement

# Two replies of the largest usual size, each in two copies.
SMALLEST_MEMORY_BYTES = 64 << 20
MAX_WORKERS = 256
DEFAULT_CACHE_BYTES = 10 << 30
DEFAULT_MEMORY_CACHE_BYTES = 1 << 30


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    workers: int = 1
    placement: Placement = field(default_factory=Placement)
    # Bytes that each worker may spend on replies.
    memory: int = 1 << 30
    # After SIGTERM it goes on serving for this long, so that health checks can see it leave.
    drain_seconds: float = 1.0
    cache_dir: str | None = None
    cache_size: int = DEFAULT_CACHE_BYTES
    memory_cache_size: int = DEFAULT_MEMORY_CACHE_BYTES

    def __post_init__(self) -> None:
        if not isinstance(self.host, str) or not self.host:
            raise ConfigError(f"The host must be a name or an address, not {self.host!r}.")
        if type(self.port) is not int or not 0 <= self.port <= 65535:
            raise ConfigError(f"The port must be an integer from 0 to 65535, not {self.port!r}.")
        if type(self.workers) is not int or not 1 <= self.workers <= MAX_WORKERS:
            raise ConfigError(f"workers must be from 1 to {MAX_WORKERS}, not {self.workers!r}.")
        if self.memory < SMALLEST_MEMORY_BYTES:
            raise ConfigError(f"memory must be at least 64MiB, not {self.memory:,} bytes.")


def parse_size(size: str | int) -> int:
    """Bytes, from a number or from text such as `10GiB`, `500 MB` or `2Gi`."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(size), re.IGNORECASE)
    if not match:
        raise ConfigError(f"A size is written like 10GiB or 500MB, not {size!r}.")
    power = " kmgt".index((match[2] or " ").lower())
    unit: int = (1024 if match[3] else 1000) ** power
    return int(float(match[1]) * unit)
