"""Reads the text files that users write, and makes text and numbers fit to show."""

import os
import re
from pathlib import Path

import webencodings

from shardwire_core.errors import ConfigError

# Control characters, Unicode's own line breaks, and the marks that reverse the direction of text.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def one_line(text: str) -> str:
    """Escapes whatever would break the line or steer the terminal."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def in_units(size: float) -> str:
    """Writes a number of bytes in the largest decimal unit that leaves a whole one."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.95:
            return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
        size /= 1000
    return f"{size:,.1f} PB"


def read_text(path: str | os.PathLike[str]) -> str:
    """Reads UTF-8, or the UTF-16 that a byte order mark announces, with any line ending."""
    try:
        text: str = webencodings.decode(Path(path).read_bytes(), "utf-8", "strict")[0]
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
