"""Fetches records ahead of their use, and hands them out in order."""
