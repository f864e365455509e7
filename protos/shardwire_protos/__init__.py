"""What client and server must agree on: messages, packing, limits and errors."""
