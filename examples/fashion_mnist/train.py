"""Trains a small classifier on served Fashion-MNIST. Start it with torchrun.

A checkpoint holds the loader's position beside the weights, so the same command goes on where a
killed run left off, on any number of ranks.
"""

import argparse
import json
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import shardwire
from shardwire.torch import DataLoader


def decode(record):
    pixels = np.frombuffer(record, np.uint8, offset=1).astype(np.float32)
    return pixels / 127.5 - 1, record[0]


def save_checkpoint(path, parts):
    """Replaces the file in one step, so a kill leaves either the old checkpoint or the new."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def load_checkpoint(path, parts):
    saved = torch.load(path, weights_only=True)
    for name, part in parts.items():
        part.load_state_dict(saved[name])


@torch.no_grad()
def evaluate(model, source):
    """Returns how many records the ranks got right, and how many they counted."""
    counts = torch.zeros(2, dtype=torch.int64)
    loader = DataLoader(source, batch_size=500, shuffle=False, with_info=True)
    for (images, labels), _, valid in loader:
        correct = (model(images).argmax(dim=1) == labels)[valid]  # without the padding
        counts += torch.tensor([correct.sum(), len(correct)])
    dist.all_reduce(counts)
    return counts.tolist()


def train(args):
    rank = dist.get_rank()
    report = print if rank == 0 else lambda *_, **__: None
    train_source = shardwire.connect(args.endpoint, "train").map(decode)
    test_source = shardwire.connect(args.endpoint, "test").map(decode)

    # Every world size takes the same steps, so a resumed run needs no other learning rate.
    batch_size = max(args.global_batch_size // dist.get_world_size(), 1)
    loader = DataLoader(train_source, batch_size=batch_size, shuffle=True, seed=0, with_info=True)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(28 * 28, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters())
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if args.checkpoint.exists():
        load_checkpoint(args.checkpoint, parts)
        report(f"resuming after {loader.state_dict()['records_seen']} records", flush=True)
    parallel_model = nn.parallel.DistributedDataParallel(model)

    for epoch in range(loader.epoch, args.epochs):
        optimizer.param_groups[0]["lr"] = 1e-3 / 2**epoch
        for step, ((images, labels), indices, valid) in enumerate(loader, start=1):
            if args.trace:
                with (args.trace / f"rank-{rank}.jsonl").open("a") as file:
                    print(json.dumps(indices[valid].tolist()), file=file)
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel_model(images), labels).backward()
            optimizer.step()
            if rank == 0 and step % args.save_every == 0:
                save_checkpoint(args.checkpoint, parts)
        if rank == 0:
            save_checkpoint(args.checkpoint, parts)
        report(f"finished epoch {epoch + 1} of {args.epochs}", flush=True)

    correct, total = evaluate(model, test_source)
    report(f"test accuracy {correct / total:.2%} ({correct} of {total})")


def main():
    parser = argparse.ArgumentParser(description="Trains a classifier on served Fashion-MNIST.")
    parser.add_argument("--endpoint", default="127.0.0.1:7470", help="serves train and test")
    parser.add_argument("--checkpoint", type=Path, required=True, help="resumed if it exists")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--global-batch-size", type=int, default=128, help="over all ranks")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--trace", type=Path, help="a folder for the indices of each step")
    args = parser.parse_args()

    args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    if args.trace:
        args.trace.mkdir(parents=True, exist_ok=True)
    dist.init_process_group("gloo")
    try:
        train(args)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
