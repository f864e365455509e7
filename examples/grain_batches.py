"""Feeds a Grain pipeline from a server, stops, and goes on with another batch size.

python examples/grain_batches.py
"""

import json
import tempfile

import bagz
import grain
import numpy as np

import shardwire
import shardwire.grain

RECORDS = 1000


def collate(records):
    return np.stack([np.frombuffer(record, np.int32) for record in records])


def pipeline(source, batch_size, state=None):
    plan = shardwire.Plan(source, batch_size=batch_size, seed=0, state=state)
    batches = shardwire.grain.dataset(source, plan).map(collate)
    return iter(batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=2)))


def main(path):
    with bagz.Writer(path) as writer:
        for index in range(RECORDS):
            writer.write(np.full(16, index, np.int32).tobytes())

    with shardwire.serve({"train": path}) as server, shardwire.connect(server.endpoint) as source:
        batches = pipeline(source, batch_size=64)
        before = np.concatenate([next(batches) for _ in range(5)])
        checkpoint = json.dumps(shardwire.grain.plan_state(batches.get_state()))
        batches.close()

        after = np.concatenate(list(pipeline(source, batch_size=100, state=json.loads(checkpoint))))

    distinct = len({*before[:, 0], *after[:, 0]})
    print(f"{len(before)} records before the checkpoint, {len(after)} after, {distinct} distinct")


if __name__ == "__main__":  # Grain's workers import this file
    with tempfile.TemporaryDirectory() as folder:
        main(f"{folder}/train.bagz")
