"""Takes passwords and queries out of URLs as soon as they are given, so that nothing can show them.

What is left is the name that errors, logs, descriptions, snapshots and the cache use. A query may
also say which file is meant, so a digest of it stands before the host, as in
`https://1a2b3c4d5e6f@host/file`. The clouds' signatures have no part in the digest, so a URL that
is signed anew keeps its name, and what is cached under it.
"""

import hashlib
import re
from typing import TypeAlias

from shardwire_server.config.paths import expand_braces

# A URL's `user:password` and its query, by its name.
Secrets: TypeAlias = dict[str, tuple[str, str]]

_WITH_SECRET = re.compile(r"[,\s]*https?://(.*[?#]|[^/]*@)", re.IGNORECASE | re.DOTALL)
_BEFORE_URL = re.compile(r",(?=\s*https?://)", re.IGNORECASE)
_URL = re.compile(r"(https?)://(?:([^/?#]*)@)?([^?#]*)\??([^#]*)", re.IGNORECASE)
_SIGNING = re.compile(
    r"(x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|expires|signature|policy|key-pair-id"
    r"|sig|sv|ss|srt|sp|se|st|spr|sr|si|sip|sdd|skoid|sktid|skt|ske|sks|skv)=.*",
    re.IGNORECASE,
)
_SIGNATURE = re.compile(r"(^|&)(sig|(x-amz-|x-goog-)?signature)=", re.IGNORECASE)


def has_secret(value: object) -> bool:
    return isinstance(value, str) and bool(_WITH_SECRET.match(value))


def names_of(path: str, secrets: Secrets) -> list[str]:
    """Returns the name of each URL that `path` stands for, and adds to `secrets` what it lost."""
    items = [item.strip(", \t\r\n") for item in _BEFORE_URL.split(path)]
    if not any(map(has_secret, items)):
        return [path]
    return [_name(url, secrets) for item in items if item for url in expand_braces(item, "")]


def _name(url: str, secrets: Secrets) -> str:
    if not (match := _URL.match(url)):
        return url
    scheme, user, rest, query = match.groups("")
    signed = _SIGNATURE.search(query)
    choice = "&".join(p for p in query.split("&") if not (signed and _SIGNING.fullmatch(p)))
    digest = hashlib.sha256(choice.encode(errors="replace")).hexdigest()[:12]
    name = f"{scheme.lower()}://{digest + '@' if choice else ''}{rest}"
    secrets[name] = user, query
    return name
