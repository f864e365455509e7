"""Version 1 of the protocol: `shardwire.proto` and the code generated from it."""
