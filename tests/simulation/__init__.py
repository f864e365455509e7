"""Runs the real client against simulated time, threads and network, all decided by one seed."""
