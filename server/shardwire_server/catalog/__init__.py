"""Knows which datasets are open, and reloads them."""
