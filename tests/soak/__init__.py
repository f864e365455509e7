"""Trains for a long time on real servers, a store and a Ray pool, while all of them fail."""
