"""Calls one server over gRPC."""
