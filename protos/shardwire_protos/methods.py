"""The names under which gRPC carries the service's calls and errors."""

SERVICE = "shardwire.v1.Shardwire"
DESCRIBE = f"/{SERVICE}/Describe"
FETCH = f"/{SERVICE}/Fetch"
HEALTH = "/grpc.health.v1.Health/Check"
ERROR_METADATA = "shardwire-error-bin"

# Each side pings the other, so that a frozen or cut-off peer is noticed within about 5 s.
KEEPALIVE_OPTIONS = (
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.http2.ping_timeout_ms", 3000),  # without it the timeout above takes a minute
    ("grpc.http2.max_pings_without_data", 0),
)
