"""Answers gRPC calls."""
