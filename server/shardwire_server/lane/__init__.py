"""The direct lane: Fetch calls over plain sockets. `shardwire_protos.lane` has its frames."""
