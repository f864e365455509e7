"""Fetches from one server over its direct lane."""
