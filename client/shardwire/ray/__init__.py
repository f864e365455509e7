"""Sources as Ray datasets."""

from shardwire_protos.extras import require

require("ray")
require("pyarrow", "ray")

from shardwire.ray.reading import read  # noqa: E402

__all__ = ["read"]
