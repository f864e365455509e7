"""Prints the tables of `ls`."""

from collections.abc import Iterator

from shardwire.cli.ls.summary import Server, Summary
from shardwire.cli.terminal import print_table, say
from shardwire_core.errors import list_some
from shardwire_core.text import counted, in_units


def show(datasets: list[Summary], servers: list[Server], shards: bool) -> None:
    if datasets:
        print_table(map(_dataset_row, datasets))
        say("")
    print_table(_server_row(server, datasets) for server in servers)
    if shards and datasets:
        say("")
        print_table(row for each in datasets for row in _shard_rows(each))
    if problems := [problem for each in datasets for problem in _problems(each)]:
        for line in ("", *problems):
            say(line)


def _dataset_row(dataset: Summary) -> dict[str, str]:
    return {
        "DATASET": dataset.name,
        "FORMAT": dataset.format,
        **_amounts(dataset.records, dataset.bytes),
        ">SHARDS": f"{len(dataset.shards):,}",
        ">HOLDERS": f"{sum(map(bool, dataset.holders.values())):,}",
        "FINGERPRINT": dataset.fingerprint or "-",
        "LAST READ": _ago(dataset.idle_seconds),
    }


def _server_row(server: Server, datasets: list[Summary]) -> dict[str, str]:
    name, reason = server.endpoint, f" ({server.reason})" if server.reason else ""
    held = [f"{each.name} {each.holders[name]:,}" for each in datasets if name in each.holders]
    return {"SERVER": name, "HEALTH": server.health + reason, "SHARDS HELD": ", ".join(held) or "-"}


def _shard_rows(dataset: Summary) -> Iterator[dict[str, str]]:
    for shard in dataset.shards:
        holders = (", ".join(shard.holders) or "nobody") + " (differ)" * shard.copies_differ
        amounts = _amounts(shard.records, shard.bytes)
        yield {"DATASET": dataset.name, "SHARD": shard.name, **amounts, "HOLDERS": holders}


def _amounts(records: int | None, size: int | None) -> dict[str, str]:
    if records is None or size is None:
        return {">RECORDS": "-", ">BYTES": "-"}
    return {">RECORDS": f"{records:,}", ">BYTES": in_units(size)}


def _ago(seconds: float | None) -> str:
    if seconds is None:
        return "never"
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit} ago"
    return f"{seconds:.0f} s ago"


def _problems(dataset: Summary) -> Iterator[str]:
    if dataset.disagreement:
        yield f"{dataset.name}: {dataset.disagreement}"
    for who, names in (
        ("nobody holds", dataset.missing),
        (f"fewer than {dataset.replicas} servers hold", dataset.too_few_holders),
    ):
        if names:
            yield f"{dataset.name}: {who} {counted(len(names), 'shard')}: {list_some(names, 3)}"
