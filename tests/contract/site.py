"""Puts the datasets of every case in one store, and serves them all from one process."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path

import pytest

import shardwire
from contract import registry
from support.cluster import Node, running
from support.waiting import eventually

WAYS = ("opened", "grpc", "lane")
# The numbers of the records in each shard.
WHOLE = (range(20), range(20, 21), range(21, 40))
OTHER = (range(20), range(20, 21), range(1001, 1020))
LAYOUTS = {
    "whole": WHOLE,
    "gaps": ((), range(5), (), (), range(5, 9), ()),
    "empty": ((), ()),
    "cut-in-half": WHOLE,
    "cut-at-the-end": WHOLE,
    **{f"changing-{way}": WHOLE for way in (*WAYS, "pickled")},
}
CUTS = {"cut-in-half": lambda size: size // 2 | 1, "cut-at-the-end": lambda size: size - 2 | 1}


@dataclass(frozen=True)
class Dataset:
    """Files that were written to `folder`, and copied to the store under `name`."""

    name: str
    format: registry.Format
    folder: Path
    files: list[Path]
    records: list

    def plain(self, records):
        return [self.format.plain(record) for record in records]

    def on_disk(self):
        return shardwire.open(self.folder / self.format.path, **self.format.options)

    def contents(self):
        files = sorted(path for path in self.folder.rglob("*") if path.is_file())
        return {f"{self.name}/{path.relative_to(self.folder)}": path.read_bytes() for path in files}


def written(name, format, folder, layout):
    shards = [[format.record(number) for number in shard] for shard in layout]
    folder.mkdir(parents=True)
    files = format.write(folder, shards)
    return Dataset(name, format, folder, files, [record for shard in shards for record in shard])


class Site:
    """The variants in `fully` get every layout, and the others only the whole one."""

    def __init__(self, store, folder, fully):
        self.store, self.datasets = store, {}
        for variant, format in registry.variants().items():
            if format.needs_listing and not store.lists:
                continue
            for case, layout in (LAYOUTS if variant in fully else {"whole": WHOLE}).items():
                name = f"{variant}-{case}"
                dataset = self.datasets[name] = written(name, format, folder / name, layout)
                if cut := CUTS.get(case):
                    data = dataset.files[-1].read_bytes()
                    dataset.files[-1].write_bytes(data[: cut(len(data))])
                store.write(dataset.contents())
        config = folder / "datasets.toml"
        config.write_text("".join(map(self._entry, self.datasets.values())))
        self.server = Node("--config", config, "--keep-going", "--cache-dir", folder / "cache")

    def dataset(self, variant, case):
        return self.datasets[f"{variant}-{case}"]

    def arguments(self, dataset):
        """What `shardwire.open` and a server's entry take."""
        folder = f"{self.store.root}/{dataset.name}"
        if self.store.lists:
            paths = f"{folder}/{dataset.format.path}"
        else:
            paths = [f"{folder}/{path.relative_to(dataset.folder)}" for path in dataset.files]
        return {"paths": paths, **dataset.format.options, **self.store.options}

    def source(self, dataset, way):
        """A source whose next reads go that way."""
        if way == "opened":
            return shardwire.open(**self.arguments(dataset), timeout=30)
        direct = way == "lane"
        source = shardwire.connect(self.server.endpoint, dataset.name, timeout=30, direct=direct)
        if direct and len(source):  # the lane opens in the background
            eventually(lambda: source.get_batch([0]) and source.stats()["direct_fetches"])
        return source

    def _entry(self, dataset):
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in self.arguments(dataset).items())
        return f"[datasets.{dataset.name}]\n{''.join(lines)}"


@contextlib.contextmanager
def site_in(store, folder, fully=None):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in store.environment.items():
            patch.setenv(name, value)
        site = Site(store, folder, fully or registry.variants())
        with running(site.server):
            yield site
