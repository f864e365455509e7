"""The gRPC service, and the readers that it holds for the shards of its datasets."""
