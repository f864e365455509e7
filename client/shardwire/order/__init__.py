"""Decides which records each rank reads at each step, and saves the position."""
