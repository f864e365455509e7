"""Finds a dataset's servers, and fetches from whichever of them work."""
