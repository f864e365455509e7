"""Text that comes from people: how it is read from their files, and how it is safely shown."""

import codecs
import os
import re
from pathlib import Path

from shardwire_core.errors import ConfigError

# Control characters, Unicode's own line breaks, and the marks that reverse the direction of text.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def one_line(text: str) -> str:
    """Escapes whatever would break the line or steer the terminal."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def read_text(path: str | os.PathLike[str]) -> str:
    """Reads text as editors save it: UTF-8 or UTF-16, with or without a mark, any line ending."""
    try:
        data = Path(path).read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
