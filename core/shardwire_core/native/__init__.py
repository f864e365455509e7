"""The inner loops, in C: `_loops.pyi` describes them. They decide nothing and start no threads."""
