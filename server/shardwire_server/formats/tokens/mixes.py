"""Reads OLMo-core's mixes: lines of `label,path`, with a placeholder for the tokenizer."""

import csv
import importlib
import os

from shardwire_core.errors import ConfigError, unknown_name
from shardwire_core.text import read_text
from shardwire_server.config.paths import locate
from shardwire_server.formats.tokens.options import TokenOptions

_PLACEHOLDER = "{TOKENIZER}"
_TOKEN_SUFFIXES = (".npy", ".bin")
# A hundred times OLMo-core's largest. Anything larger is token data that was taken for a mix.
_LARGEST_BYTES = 256 << 20


def is_mix(item: str, options: TokenOptions) -> bool:
    name = item.strip().lower()
    announced = options.tokenizer is not None or options.mix_base_dir is not None
    return name.endswith(".txt") or (announced and not name.endswith(_TOKEN_SUFFIXES))


def read_mix(item: str, folder: str, options: TokenOptions) -> list[tuple[str, str]]:
    """Returns the label and path of each line of a mix file, or of a built-in mix."""
    tokenizer, base = options.tokenizer, options.mix_base_dir
    if tokenizer is None:
        raise ConfigError(
            f"The mix {item} needs the option `tokenizer`, the name that replaces {_PLACEHOLDER}."
        )
    path = locate(item, folder)
    if os.path.isfile(path):
        lines, base = _parse(path, tokenizer), os.path.dirname(path) if base is None else base
    elif "/" in item or "." in item:
        raise ConfigError(f"There is no mix file {path}.")
    elif base is None:
        raise ConfigError(
            f"There is no mix file {path}, and a built-in mix needs the option `mix_base_dir`."
        )
    else:
        lines = _built_in(item.strip(), tokenizer)
    return [(label, os.path.join(base, file.lstrip("/"))) for label, file in lines]


def _parse(path: str, tokenizer: str) -> list[tuple[str, str]]:
    if os.path.getsize(path) > _LARGEST_BYTES:
        raise ConfigError(
            f"{path} is too large for a mix; if it holds tokens, leave out the options "
            "`tokenizer` and `mix_base_dir`."
        )
    lines = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        fields = _fields(line)
        if not fields or fields[0].startswith("#"):
            continue
        if len(fields) != 2 or not fields[0]:
            raise ConfigError(f"Line {number} of {path} must be label,path but is {line[:200]!r}.")
        if _PLACEHOLDER not in fields[1]:
            raise ConfigError(
                f"Line {number} of {path} must have {_PLACEHOLDER} in its path, but is "
                f"{line[:200]!r}."
            )
        lines.append((fields[0], fields[1].replace(_PLACEHOLDER, tokenizer)))
    if not lines:
        raise ConfigError(f"The mix {path} lists no file.")
    return lines


def _fields(line: str) -> list[str]:
    """Splits a line, without the quotes and empty columns that spreadsheets add."""
    try:
        fields = [field.strip() for field in next(csv.reader([line], skipinitialspace=True))]
    except csv.Error:
        return [line]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _built_in(name: str, tokenizer: str) -> list[tuple[str, str]]:
    """Asks OLMo-core for one of its own mixes, since some of them rename the tokenizer."""
    try:
        mixes = importlib.import_module("olmo_core.data.mixes").DataMix
    except ImportError:
        raise ConfigError(
            f"There is no mix file {name}, and built-in mixes need OLMo-core: "
            "pip install '.[olmo]'."
        ) from None
    try:
        mix = mixes(name)
    except ValueError:
        raise unknown_name("mix", name, [known.value for known in mixes]) from None
    paths, labels = mix.build("/", tokenizer)
    return list(zip(labels, paths, strict=True))
