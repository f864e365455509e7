"""Reads and checks tokens, certificates and keys. No error here quotes what it has read."""

import os
import re
from typing import NoReturn, TypeAlias

from shardwire_core.errors import ConfigError
from shardwire_core.temporary import memory_file, path_for_reading
from shardwire_core.text import read_text

# A path, or the PEM text itself.
Pem: TypeAlias = str | bytes | os.PathLike[str]

TOKEN_VARIABLE, TOKEN_FILE_VARIABLE = "SHARDWIRE_TOKEN", "SHARDWIRE_TOKEN_FILE"
# gRPC drops a call whose metadata exceeds 8 KiB.
_LONGEST_TOKEN = 4096
_PEM_MARK = "-----BEGIN "
# U+FEFF is the mark at the start of a file that has been appended to another.
_COMMENT = re.compile(r"(?:^|[\s\ufeff])#.*")


def checked_token(token: object, where: str = "The token") -> str:
    """Checks a token, and returns it without the white space around it."""
    if isinstance(token, bytes):
        token = token.decode("latin-1")
    if not isinstance(token, str):
        raise ConfigError(f"{where} must be text, not {type(token).__name__}.")
    if not (token := token.strip()):
        raise ConfigError(f"{where} is empty.")
    if len(token) > _LONGEST_TOKEN or not re.fullmatch(r"[ -~]+", token):
        raise ConfigError(
            f"{where} must be one line of at most {_LONGEST_TOKEN:,} ASCII characters."
        )
    return token


def read_tokens(path: str | os.PathLike[str]) -> tuple[str, ...]:
    """Reads the tokens of a file, one a line. A `#` that starts a word starts a comment."""
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"token_file is a path, not {type(path).__name__}.")
    lines = [_COMMENT.sub("", line) for line in _read(path, "token").split("\n")]
    if not (lines := [line for line in lines if line.strip()]):
        raise ConfigError(f"The token file {path} is empty, or has only # comments.")
    return tuple(checked_token(line, f"The token in {path}") for line in lines)


def find_tokens(
    token: str | None = None, token_file: str | os.PathLike[str] | None = None
) -> tuple[str, ...]:
    """Returns the token, or those in the file, or else any that the environment gives."""
    if token is not None and token_file is not None:
        raise ConfigError("Give token or token_file, not both.")
    if token is not None:
        return (checked_token(token),)
    if token_file is not None:
        return read_tokens(token_file)
    if path := os.environ.get(TOKEN_FILE_VARIABLE):
        return read_tokens(path)
    if token := os.environ.get(TOKEN_VARIABLE):
        return (checked_token(token, TOKEN_VARIABLE),)
    return ()


def read_authorities(source: Pem) -> bytes:
    import ssl  # slow to load, and most programs have no certificates

    pem, name = _read_pem(source, "CA certificate")
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=pem.decode("ascii", "ignore"))  # bundles have comments
    except ssl.SSLError:
        raise ConfigError(f"There is no certificate in {name}.") from None
    return pem


def read_identity(cert: Pem | None, key: Pem | None) -> tuple[bytes, bytes]:
    """Reads a certificate and its key, and tries them, since gRPC would not say what is wrong."""
    import ssl

    if cert is None or key is None:
        raise ConfigError("A TLS certificate and its key go together; give both.")
    (cert_pem, cert_name), (key_pem, key_name) = (
        _read_pem(cert, "certificate"),
        _read_pem(key, "key"),
    )
    if b"CERTIFICATE-----" not in cert_pem:
        raise ConfigError(f"There is no certificate in {cert_name}.")
    if b"PRIVATE KEY-----" not in key_pem:
        raise ConfigError(f"There is no private key in {key_name}.")

    def locked() -> NoReturn:
        raise ConfigError(f"gRPC cannot use {key_name}, which has a passphrase; remove that.")

    with memory_file() as cert_file, memory_file() as key_file:
        cert_file.write(cert_pem)
        key_file.write(key_pem)
        paths = path_for_reading(cert_file), path_for_reading(key_file)
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(*paths, locked)
        except ssl.SSLError as error:
            reason = (error.reason or "one is damaged").lower().replace("_", " ")
            raise ConfigError(f"Cannot use {key_name} with {cert_name}: {reason}.") from None
    return cert_pem, key_pem


def _read(path: str | os.PathLike[str], what: str) -> str:
    path = os.path.expanduser(path)
    # It may be the secret itself, given in the place of its file.
    if not os.path.lexists(path) and not os.path.isdir(os.path.dirname(path)):
        raise ConfigError(f"The {what} file does not exist; check its path.")
    return read_text(path)


def _read_pem(source: Pem, what: str) -> tuple[bytes, str]:
    """Returns the PEM text, and what errors call it."""
    if not isinstance(source, str | bytes | os.PathLike):
        raise ConfigError(f"A TLS {what} is a path or PEM text, not {type(source).__name__}.")
    text = source.decode("latin-1") if isinstance(source, bytes) else os.fspath(source)
    name = f"the {what} given"
    if not (isinstance(source, bytes) or "-----" in text or "\n" in text):
        text, name = _read(text, what), text
    if _PEM_MARK not in text:
        raise ConfigError(f"A TLS {what} must be in PEM format, but {name} is not.")
    return text.encode(), name
