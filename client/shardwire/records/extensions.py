"""Decodes a record's parts by their extensions, as `source.map(shardwire.decode_parts)`."""

import io
import json
import struct
import zipfile
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import msgspec
import numpy as np

from shardwire.records import excerpt
from shardwire.records.cells import read_array
from shardwire.records.pickles import load_pickle
from shardwire_core.arguments import checked_flag
from shardwire_core.errors import ConfigError, CorruptDataError, ShardwireError, unknown_name
from shardwire_core.extras import require
from shardwire_core.tar import KEY
from shardwire_core.unpacking import GZIP, unpacked
from shardwire_protos.limits import MAX_RECORD_BYTES

# Some of Pillow's other formats start programs.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF")
_NUMPY_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_PIXELS_HEAD = struct.Struct("<III")


def decode_parts(
    record: Mapping[str, Any],
    decoders: Mapping[str, str | Callable[[bytes], Any]] | None = None,
    *,
    image_mode: str | None = "RGB",
    allow_pickle: bool = False,
) -> dict[str, Any]:
    """Returns the record with each part decoded by the last extension of its name.

    Parts with other names, and values other than bytes or lists of bytes, stay as they are.

    | extension | gives |
    |---|---|
    | `jpg`, `jpeg`, `png`, `webp`, `bmp`, `gif`, `ppm`, `pgm`, `tif`, `tiff`, `image` | an array |
    | `pil`, the raw pixels of MDS | an array |
    | `txt`, `text`, `transcript` | `str` |
    | `cls`, `cls2`, `id`, `index`, `inx` | `int` |
    | `json`, `jsn`; `mp`, `msg` (MessagePack); `pkl`, `pickle`, `pyd`; `pth` | the value |
    | `npy`; `npz` | an array; a dict of arrays |
    | `gz`, as in `json.gz` | what the name gives without it |

    Args:
        record: A record of WebDataset, MDS or an image folder.
        decoders: For a part's name or extension, a function of its bytes, or an extension above.
        image_mode: Pillow's mode for every image. None keeps the stored one, as a mask needs.
        allow_pickle: Lets pickles and `pth` run code. Otherwise only plain values and arrays load.
    """
    known = _known(image_mode, checked_flag("allow_pickle", allow_pickle))
    given = {}
    for name, decoder in (decoders or {}).items():
        if isinstance(decoder, str) and decoder not in known:
            raise unknown_name("extension", decoder, known)
        given[name.lower().lstrip(".")] = known[decoder] if isinstance(decoder, str) else decoder

    def decoded(name: str, value: Any) -> Any:
        if isinstance(value, list) and all(isinstance(item, bytes) for item in value):
            return [decoded(name, item) for item in value]
        if not isinstance(value, bytes):
            return value
        rest, _, extension = name.rpartition(".")
        if decoder := given.get(name) or given.get(extension) or known.get(extension):
            return decoder(value)
        return decoded(rest, _gunzipped(value)) if extension == "gz" else value

    if not isinstance(record, Mapping):
        raise ConfigError(f"decode_parts takes a dict of parts, not {type(record).__name__}.")
    parts = {}
    for name, value in record.items():
        try:
            parts[name] = decoded(name.lower(), value)
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            where = f"The part {name!r}" + (f" of {record[KEY]!r}" if KEY in record else "")
            if isinstance(error, ShardwireError):
                raise error.replace(f"{where} does not decode: {error}") from error
            reason = excerpt(error).rstrip(".") or type(error).__name__
            raise CorruptDataError(f"{where} does not decode ({reason}).") from error
    return parts


@cache
def _known(image_mode: str | None, allow_pickle: bool) -> dict[str, Callable[[bytes], Any]]:
    groups: dict[str, Callable[[bytes], Any]] = {
        "jpg jpeg png webp bmp gif ppm pgm tif tiff image": partial(_image, image_mode),
        "pil": partial(_image, image_mode, raw=True),
        "txt text transcript": _text,
        "cls cls2 id index inx": lambda data: int(_text(data)),
        "json jsn": json.loads,
        "mp msg": msgspec.msgpack.decode,
        "pkl pickle pyd": lambda data: load_pickle(data, allow_pickle, "It"),
        "pth": partial(_tensors, allow_pickle),
        "npy": lambda data: read_array(io.BytesIO(data), len(data)),
        "npz": _arrays,
    }
    return {name: decoder for names, decoder in groups.items() for name in names.split()}


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig")


def _image(mode: str | None, data: bytes, raw: bool = False) -> np.ndarray:
    require("PIL", "images")
    from PIL import Image

    if mode and mode not in Image.MODES:
        raise unknown_name("image_mode", mode, Image.MODES)
    if raw:
        width, height, letters = _PIXELS_HEAD.unpack_from(data)
        stored, pixels = data[_PIXELS_HEAD.size :][:letters], data[_PIXELS_HEAD.size + letters :]
        if width * height > 8 * len(pixels):
            raise ValueError("it has too few pixels for its size")
        image = Image.frombytes(stored.decode(), (width, height), pixels)
    else:
        image = Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
    return np.array(image.convert(mode) if mode and mode != image.mode else image)


def _arrays(data: bytes) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        # zipfile puts no bound on what its other methods inflate to.
        known = all(each.compress_type in _NUMPY_METHODS for each in members)
        if not known or sum(each.file_size for each in members) > MAX_RECORD_BYTES:
            raise ValueError("its arrays are over 1 GiB, or NumPy did not compress them")
        return {
            each.filename.removesuffix(".npy"): read_array(archive.open(each), each.file_size)
            for each in members
        }


def _tensors(allow_pickle: bool, data: bytes) -> Any:
    require("torch")
    import torch

    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=not allow_pickle)


def _gunzipped(data: bytes) -> bytes:
    whole = io.BytesIO()
    for chunk in unpacked([data], GZIP, "it"):
        if whole.write(chunk) and whole.tell() > MAX_RECORD_BYTES:
            raise ValueError("it unpacks to more than the limit of 1 GiB")
    return whole.getvalue()
