"""Translates a source's indices into reads of its datasets."""
