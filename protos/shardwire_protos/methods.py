"""The names under which gRPC carries the service's calls, errors and tokens."""

SERVICE = "shardwire.v1.Shardwire"
DESCRIBE = f"/{SERVICE}/Describe"
FETCH = f"/{SERVICE}/Fetch"
HINT = f"/{SERVICE}/Hint"
STATS = f"/{SERVICE}/Stats"
HEALTH = "/grpc.health.v1.Health/Check"
ERROR_METADATA = "shardwire-error-bin"
TOKEN_METADATA, TOKEN_SCHEME = "authorization", "Bearer"
# For our own processes. gRPC would write lines, in no log's format, for what errors already say.
QUIET_GRPC = {"GRPC_VERBOSITY": "NONE"}


def keepalive_options(timeout_ms: int) -> tuple[tuple[str, int], ...]:
    """Returns the options that ping a peer, and give up if it takes this long to answer."""
    return (
        ("grpc.keepalive_time_ms", 2000),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),  # without it the one above takes a minute
        ("grpc.http2.max_pings_without_data", 0),
    )
