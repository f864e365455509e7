"""Stands in for a training job whose records are transformed on a pool of Ray actors.

The token comes from SHARDWIRE_* variables, here and in each actor, so no code names it.
"""

import argparse
import zlib

import shardwire

STARTUP_SECONDS = 600  # the servers may have been started at the same moment as the job


def transform(record: bytes) -> bytes:
    """Stands in for decoding. It is sent to the actors, which do not have this file."""
    return zlib.compress(record)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("endpoints")
    parser.add_argument("dataset")
    parser.add_argument("--workers", type=int, required=True)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    source = shardwire.connect(args.endpoints, args.dataset, connect_timeout=STARTUP_SECONDS)
    plan = shardwire.Plan(source, batch_size=64, epochs=args.epochs)
    with source, shardwire.ray.pool(args.workers) as pool:
        records = sum(map(len, source.map(transform).stream(plan, pool=pool)))
    print(f"transformed {records} records")


if __name__ == "__main__":
    main()
