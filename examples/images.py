"""Trains a small classifier on tars of images in a store. Start it with torchrun.

The same command goes on where a killed run left off, on any number of ranks, with the same crops
and flips. Each test image is counted once.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image, ImageOps
from torch import nn

import shardwire
from shardwire.torch import DataLoader

SIZE, MARGIN = 32, 4  # pixels


# --- data
def decode(sample):
    sample = shardwire.decode_parts(sample)
    image = ImageOps.fit(Image.fromarray(sample["jpg"]), (SIZE, SIZE))
    return np.asarray(image, np.float32).transpose(2, 0, 1) / 127.5 - 1, sample["cls"]


def crop_and_flip(record, rng):
    image, label = record
    padded = np.pad(image, [(0, 0), (MARGIN, MARGIN), (MARGIN, MARGIN)], "reflect")
    top, left = rng.integers(2 * MARGIN + 1, size=2)
    crop = padded[:, top : top + SIZE, left : left + SIZE]
    return (crop[:, :, ::-1] if rng.random() < 0.5 else crop).copy(), label


def make_loaders(folder, batch_size, workers):
    train = shardwire.open(f"{folder}/train-*.tar").map(decode)
    test = shardwire.open(f"{folder}/test-*.tar").map(decode)
    return (
        DataLoader(train, batch_size, shuffle="blocks", augment=crop_and_flip, num_workers=workers),
        DataLoader(test, batch_size, shuffle=False, num_workers=workers),
    )
    # --- end of data


def save(path, parts):
    """Replaces the file in one step, so a kill leaves either the old checkpoint or the new."""
    with open(f"{path}.partial", "wb") as file:
        torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


@torch.no_grad()
def evaluate(model, loader):
    """Returns how many images the ranks got right, and how many they counted."""
    counts = torch.zeros(2, dtype=torch.int64)
    for images, labels in loader:
        counts += torch.tensor([(model(images).argmax(dim=1) == labels).sum(), len(labels)])
    dist.all_reduce(counts)
    return counts.tolist()


def train(args):
    rank = dist.get_rank()
    batch_size = max(args.global_batch_size // dist.get_world_size(), 1)
    loader, test_loader = make_loaders(args.folder, batch_size, args.workers)

    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * (SIZE // 4) ** 2, args.classes))
    optimizer = torch.optim.Adam(model.parameters())
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint).items():
            parts[name].load_state_dict(state)
    parallel_model = nn.parallel.DistributedDataParallel(model)

    for _ in range(loader.epoch, args.epochs):
        for step, (images, labels) in enumerate(loader, start=1):
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel_model(images), labels).backward()
            optimizer.step()
            if rank == 0 and step % args.save_every == 0:
                save(args.checkpoint, parts)
        if rank == 0:
            save(args.checkpoint, parts)

    correct, total = evaluate(model.eval(), test_loader)
    if rank == 0:
        print(f"test accuracy {correct / total:.2%} ({correct} of {total})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="has train-*.tar and test-*.tar, of parts `jpg` and `cls`")
    parser.add_argument("--checkpoint", type=Path, required=True, help="resumed if it exists")
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--global-batch-size", type=int, default=128, help="over all ranks")
    parser.add_argument("--workers", type=int, default=2, help="that decode, for each rank")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    args = parser.parse_args()

    args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    dist.init_process_group("gloo")
    try:
        train(args)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
