from contract.registry import Format


def record(number):
    return {"image": b"image %04d;" % number * (1 + number % 5), "label": int(number >= 3)}


def write(folder, shards):
    paths = []
    for at, each in enumerate(each for records in shards for each in records):
        paths.append(folder / ("cat", "dog")[each["label"]] / f"{at:03}.jpg")
        paths[-1].parent.mkdir(exist_ok=True)
        paths[-1].write_bytes(each["image"])
    return paths


VARIANTS = {
    "plain": Format(
        record,
        write,
        options={"format": "imagefolder"},
        shows_cuts=False,
        may_be_empty=False,
        needs_listing=True,
    )
}
