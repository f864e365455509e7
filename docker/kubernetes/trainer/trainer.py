"""Stands in for a training job: reads its rank's share of a few shuffled epochs.

The token and the certificate authority come from SHARDWIRE_* variables, so no code names them.
"""

import argparse
import os

import shardwire

STARTUP_SECONDS = 600  # the servers may have been started at the same moment as the job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("endpoints")
    parser.add_argument("dataset")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    with shardwire.connect(args.endpoints, args.dataset, connect_timeout=STARTUP_SECONDS) as source:
        plan = shardwire.Plan(
            source,
            batch_size=64,
            epochs=args.epochs,
            rank=rank,
            world_size=world_size,
            tail="exact",
        )
        records = size = 0
        with source.stream(plan) as batches:
            for batch in batches:
                records += len(batch)
                size += sum(map(len, batch))
    print(f"rank {rank} of {world_size} read {records} records, {size} bytes")


if __name__ == "__main__":
    main()
