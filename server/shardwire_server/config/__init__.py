"""Reads what to serve and how: settings, dataset specs, options and placement."""
