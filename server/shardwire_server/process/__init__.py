"""Starts, supervises and stops a server's processes."""
