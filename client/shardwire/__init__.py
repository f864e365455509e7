"""shardwire."""
