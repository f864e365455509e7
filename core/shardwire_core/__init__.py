"""What client and server share besides the protocol: errors, forks, threads and arrays."""
