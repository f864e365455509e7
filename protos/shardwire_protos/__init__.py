"""Defines the protocol: messages, frames, checksums, descriptions and limits."""
