"""`python -m shardwire`, the same as the `shardwire` command."""

from shardwire.cli import main

if __name__ == "__main__":
    main()
