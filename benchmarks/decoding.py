"""Decodes and crops JPEGs with shardwire's loader and with torch's, from the same local files.

Both run the same function on each file's bytes, in workers that persist. Each is given its best
number of workers in each round.
"""

import contextlib
import functools
import io
import os
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import shardwire
from benchmarks import harness
from benchmarks.pytorch import require_torch
from benchmarks.report import TIMES, Row, ratios, spread
from shardwire.workers.randomness import key_globals
from shardwire_core.cores import usable_cores

IMAGES, DISTINCT, CLASSES = 1024, 64, 8
WIDTH, HEIGHT, CROP = 500, 375, 224  # ImageNet's usual sizes
BATCH_SIZE = 64
OUTPUTS = {"normalised float32": True, "uint8": False}


def run(settings: harness.Settings) -> Iterator[Row]:
    require_torch()
    folder = generate(settings.folder / "jpegs", 2 * BATCH_SIZE if settings.quick else IMAGES)
    counts = [usable_cores(), usable_cores() + 1, 2 * usable_cores()]
    for output, as_floats in OUTPUTS.items():
        setups = {
            (loader, count): (_contender, loader, count, folder, as_floats)
            for loader in ("torch", "workers", "threads")
            for count in dict.fromkeys(counts if loader == "torch" else counts[:2])
        }
        rates = harness.race(setups, settings.rounds)
        theirs = _best(rates, "torch")
        what = f"JPEGs of {WIDTH}{TIMES}{HEIGHT}, cropped to {CROP}{TIMES}{CROP} {output}"
        yield Row(f"{what}: torch's loader", spread(theirs, " images/s"))
        for loader in "workers", "threads":
            ours = _best(rates, loader)
            yield Row(
                f"{what}: `shardwire.torch.DataLoader`, {loader}",
                spread(ours, " images/s"),
                ratios(ours, theirs),
                f"{TIMES} torch's",
                at_least=1.15 if as_floats and loader == "workers" else None,
            )
    costs = [harness.in_fresh_process(_keying_microseconds) for _ in range(settings.rounds)]
    yield Row("Seeding `random`, NumPy and torch for one record", spread(costs, " µs"))


def generate(folder: Path, count: int) -> Path:
    """Writes images with detail at every scale, which compress to about 110 KB as photos do."""
    from PIL import Image

    rng, images = np.random.default_rng(0), []
    for _ in range(DISTINCT):
        pixels = np.zeros((HEIGHT, WIDTH, 3))
        for step in 1, 4, 16, 64:
            noise = rng.integers(256, size=(HEIGHT // step, WIDTH // step, 3), dtype=np.uint8)
            pixels += np.asarray(Image.fromarray(noise).resize((WIDTH, HEIGHT))) / 4
        Image.fromarray(pixels.astype(np.uint8)).save(stream := io.BytesIO(), "JPEG", quality=91)
        images.append(stream.getvalue())
    for number in range(count):
        (path := folder / str(number % CLASSES) / f"{number}.jpg").parent.mkdir(0o777, True, True)
        path.write_bytes(images[number % DISTINCT])
    return folder


def transform(as_floats: bool, record: dict[str, Any]) -> tuple[Any, int]:
    """The usual recipe: a random resized crop, a flip, and perhaps floats that are normalised."""
    import torch
    from PIL import Image

    image = Image.open(io.BytesIO(record["image"])).convert("RGB")
    side = int(min(image.size) * random.uniform(0.08, 1) ** 0.5)
    left, top = (random.randint(0, length - side) for length in image.size)
    image = image.crop((left, top, left + side, top + side))
    image = image.resize((CROP, CROP), Image.Resampling.BILINEAR)
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
    if as_floats:
        pixels = pixels.float().div(255).sub_(0.45).div_(0.225)
    return pixels, record["label"]


class _Files:
    """A dataset for torch, in the manner of torchvision's ImageFolder."""

    def __init__(self, folder: Path, function: Callable[[dict[str, Any]], Any]) -> None:
        self._files = [(os.fspath(path), int(path.parent.name)) for path in folder.glob("*/*")]
        self._function = function

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> Any:
        path, label = self._files[index]
        with open(path, "rb") as file:
            return self._function({"image": file.read(), "label": label})


@contextlib.contextmanager
def _contender(
    kind: str, count: int, folder: Path, as_floats: bool
) -> Iterator[Callable[[], float]]:
    """Warms a loader up, and yields a function that gives the images a second of one epoch."""
    import torch.utils.data

    harness.warm_allocator()
    function = functools.partial(transform, as_floats)
    options = {"num_workers": count, "persistent_workers": True, "multiprocessing_context": "fork"}
    if kind == "torch":
        loader = torch.utils.data.DataLoader(_Files(folder, function), BATCH_SIZE, True, **options)
    else:
        source = shardwire.open(folder, format="imagefolder").map(function)
        options = options if kind == "workers" else {"num_threads": count}
        loader = shardwire.torch.DataLoader(source, BATCH_SIZE, **options)

    def epoch() -> float:
        started = time.perf_counter()
        return sum(len(labels) for _, labels in loader) / (time.perf_counter() - started)

    epoch()
    yield epoch


def _best(rates: dict[Any, list[float]], kind: str) -> list[float]:
    own = [each for (loader, _), each in rates.items() if loader == kind]
    return [max(round_) for round_ in zip(*own, strict=True)]


def _keying_microseconds(count: int = 20_000) -> float:
    import torch  # noqa: F401

    started = time.perf_counter()
    for index in range(count):
        key_globals(b"0/0/%d" % index)
    return 1e6 * (time.perf_counter() - started) / count
