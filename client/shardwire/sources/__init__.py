"""`Source`, and what each kind of record adds to it."""
