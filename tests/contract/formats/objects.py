from contract.registry import Format


def record(number):
    return b"object %04d;" % number * (1 + number % 5)


def plain(found):
    return found.data


def write(folder, shards):
    paths = []
    for shard, records in enumerate(shards):
        (folder / str(shard)).mkdir()
        for number, data in enumerate(records):
            paths.append(folder / str(shard) / f"{number:03}.dat")
            paths[-1].write_bytes(data)
    return paths


VARIANTS = {
    "nested": Format(
        record,
        write,
        plain,
        {"format": "objects"},
        shows_cuts=False,
        may_be_empty=False,
        needs_listing=True,
    )
}
