"""Reads files on a local or mounted disk."""
