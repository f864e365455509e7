"""Makes batches on threads, processes or a pool. Indices go in, and batches come out in order."""
