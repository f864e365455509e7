"""Reads the option `codecs`, which says what the binary columns of a table hold."""

import csv
from collections.abc import Mapping, Sequence

from shardwire_core.errors import ConfigError, unknown_name

ARRAY, COMPRESSED_ARRAY, IMAGE, SCALAR = "ndarray", "compressed_ndarray", "image", "scalar"
# Petastorm's classes, by the codec that each stands for.
CLASSES = {
    "NdarrayCodec": ARRAY,
    "CompressedNdarrayCodec": COMPRESSED_ARRAY,
    "CompressedImageCodec": IMAGE,
    "ScalarCodec": SCALAR,
}
_NAMES = {
    **{name: name for name in CLASSES.values()},
    **{name.lower(): codec for name, codec in CLASSES.items()},
    "npy": ARRAY,
    "array": ARRAY,
    "npz": COMPRESSED_ARRAY,
    "png": IMAGE,
    "jpeg": IMAGE,
    "jpg": IMAGE,
}


def listed(option: str, text: str) -> list[str]:
    """Splits text such as `a, b`. As in CSV, one that has a comma is in double quotes."""
    try:
        rows = list(csv.reader(text.splitlines(), skipinitialspace=True))
    except csv.Error as error:
        raise ConfigError(f"The option {option!r} is not a list with commas: {error}.") from None
    return [item.strip() for row in rows for item in row if item.strip()]


def parse_codecs(value: object, columns: Sequence[str] | None) -> dict[str, str]:
    """Takes a mapping of column to codec, or text such as `image:ndarray,photo:image`."""
    if isinstance(value, str):
        items = [item.replace("=", ":").rpartition(":") for item in listed("codecs", value)]
        value = {name.strip(): codec.strip() for name, _, codec in items}
    if not isinstance(value, Mapping) or not all(isinstance(name, str) and name for name in value):
        raise ConfigError("The option 'codecs' names a codec for each column, as in image:ndarray.")
    for name, codec in value.items():
        if columns is not None and name not in columns:
            raise unknown_name("column", name, columns, " in 'codecs'")
        if str(codec).lower() not in _NAMES:
            raise unknown_name("codec", codec, CLASSES.values(), f" for the column {name!r}")
    return {name: _NAMES[str(codec).lower()] for name, codec in value.items()}
