"""How a server is to run, apart from what it serves."""

import secrets
from dataclasses import dataclass, field

from shardwire_core.errors import ConfigError, unknown_name
from shardwire_protos.limits import DEFAULT_PORT
from shardwire_server.config.access import Guard
from shardwire_server.config.placement import Placement

# Two replies of the largest usual size, each in two copies.
SMALLEST_MEMORY_BYTES = 64 << 20
MAX_WORKERS = 256
LOG_FORMATS = ("plain", "json")
LOG_LEVELS = ("warning", "error", "info", "debug")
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
    guard: Guard = field(default_factory=Guard)
    # The file of datasets that it reloads, and whether it starts in spite of bad entries there.
    config: str | None = None
    keep_going: bool = False
    metrics_port: int | None = None
    health_port: int | None = None
    direct: bool = True
    direct_port: int = 0
    # Signs the lane's tickets. It is new at each start, and the same in all workers.
    lane_secret: bytes = field(default_factory=secrets.token_bytes, repr=False)
    log_format: str = LOG_FORMATS[0]
    log_level: str = LOG_LEVELS[0]
    # The IP addresses of `host`. The server looks them up once, when it starts.
    addresses: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.host, str) or not self.host:
            raise ConfigError(f"The host must be a name or an address, not {self.host!r}.")
        others = (self.metrics_port, self.health_port)
        ports = [self.port, self.direct_port, *(port for port in others if port is not None)]
        for port in ports:
            if type(port) is not int or not 0 <= port <= 65535:
                raise ConfigError(f"The port must be an integer from 0 to 65535, not {port!r}.")
            if port and ports.count(port) > 1:
                raise ConfigError(f"The port {port} is given twice; each purpose needs its own.")
        if self.log_format not in LOG_FORMATS:
            raise unknown_name("log format", self.log_format, LOG_FORMATS)
        if self.log_level not in LOG_LEVELS:
            raise unknown_name("log level", self.log_level, LOG_LEVELS)
        if type(self.workers) is not int or not 1 <= self.workers <= MAX_WORKERS:
            raise ConfigError(f"workers must be from 1 to {MAX_WORKERS}, not {self.workers!r}.")
        if self.memory < SMALLEST_MEMORY_BYTES:
            raise ConfigError(f"memory must be at least 64MiB, not {self.memory:,} bytes.")

    @property
    def has_lane(self) -> bool:
        """Whether the server offers the direct lane. It is not encrypted, so TLS turns it off."""
        return self.direct and self.guard.cert is None


@dataclass(frozen=True)
class Listening:
    """Each HOST:PORT at which a server answers."""

    endpoint: str
    health: str | None = None
    metrics: str | None = None
