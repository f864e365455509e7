"""Decides which records each rank reads at each step, and saves the position.

`plan` is the public face. `cut` and `steps` turn a step into positions of an epoch, and an order
turns positions into indices. Each order is one module and one line in `table`.
"""
