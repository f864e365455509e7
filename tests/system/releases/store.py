"""Writes one of everything that users can store, and what the installed release makes of it.

Run it once for each release, with that release installed: python store.py NEW_FOLDER
"""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from views import DATASETS, SNAPSHOTS, digest, rest_of_run, views

import shardwire


def command(*arguments):
    subprocess.run([sys.executable, "-m", "shardwire", *arguments], check=True)


def write_files():
    for folder in ("objects/b", "tokens", "masks", "table/year=2023", "table/year=2024"):
        os.makedirs(folder)
    for number in range(30):
        Path(f"objects/{'b/' * (number % 3 == 0)}{number}.txt").write_text(f"{number} " * number)
    command("pack", "objects", "--output", "packed@3.bagz")
    Path("lines.txt").write_text("".join(f"line {number}\n" for number in range(12)))
    command("pack", "--lines", "lines.txt", "--output", "lines.bag")
    os.remove("lines.txt")
    for protocol in range(6):
        with shardwire.write_pickles(f"pickles-{protocol}.pkl", protocol) as writer:
            for number in range(3):
                writer.write({"array": np.arange(number + protocol), "text": "é" * number})
    for shard in range(2):
        documents = [[*range(1 + shard, 2 + size), 0] for size in range(11)]
        tokens = np.concatenate(documents).astype("<u2")
        tokens.tofile(f"tokens/{shard}.bin")
        (tokens % 3 > 0).tofile(f"masks/{shard}.bin")
        ends = np.cumsum([0, *map(len, documents)]).tolist()
        lines = "".join(f"{ends[at]},{ends[at + 1]}\n" for at in range(len(documents)))
        Path(f"tokens/{shard}.csv.gz").write_bytes(gzip.compress(lines.encode(), mtime=0))
        ids = range(10 * shard, 10 * shard + 10)
        rows = {"id": ids, "text": [f"row {i}" for i in ids], "list": [[i] * (i % 3) for i in ids]}
        pq.write_table(pa.table(rows), f"table/year={2023 + shard}/part.parquet")
    for name in SNAPSHOTS:
        paths, options = DATASETS[name]
        texts = {key: ",".join(v) if isinstance(v, list) else v for key, v in options.items()}
        flags = [f"--option={key}={value}" for key, value in texts.items()]
        command("snapshot", paths, *flags, "--output", f"{name}.snapshot")
    command("check", "packed@3.bagz", "--write-digests", "packed.digests")
    flags = [f"--option={key}={value}" for key, value in DATASETS["masked"][1].items()]
    command("check", "tokens/*.bin", *flags, "--write-digests", "masked.digests")


def runs(source):
    for shuffle in (True, False):
        plan = shardwire.Plan(source, batch_size=3, seed=7, shuffle=shuffle, epochs=3)
        for k in (2, plan.batches_per_epoch, plan.batches_per_epoch + 1):
            yield {"state": plan.state(k), "rest": rest_of_run(source, plan[k:])}


if __name__ == "__main__":
    os.makedirs(sys.argv[1], exist_ok=True)
    os.chdir(sys.argv[1])
    write_files()
    lines = [
        {"view": name, "fingerprint": source.fingerprint, "records": digest(source), **run}
        for name, source in views().items()
        for run in runs(source)
    ]
    Path("states.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
