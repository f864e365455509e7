"""Makes sources and servers: `connect`, `open` and `serve`."""
