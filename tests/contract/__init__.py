"""What every format promises, in every store. `registry.py` says how to add one."""
