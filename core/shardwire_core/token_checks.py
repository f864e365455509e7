"""Decides whether a dataset's token files hold the EOS that they are read with.

One file may be part of one long document, so only all of them together show that the id is wrong.
A server that holds every shard decides, and otherwise the client does.
"""

from collections.abc import Sequence

from shardwire_core.arrays import Ints
from shardwire_core.errors import ConfigError

# The detail of a shard that is 1 if it was searched for an EOS, and no document ends in it.
UNMARKED = "unmarked"
# A smaller dataset may just be an unfinished document.
_TELLING_TOKENS = 1024


def check_marked(names: Sequence[str], num_tokens: Ints, unmarked: Ints) -> None:
    total = int(num_tokens.sum())
    if total >= _TELLING_TOKENS and unmarked[num_tokens > 0].all():
        others = " and the other files" if len(names) > 1 else ""
        raise ConfigError(
            f"No document ends in the {total:,} tokens of {names[0]}{others}: they hold no "
            "eos_token_id, no bos_token_id or, if both are set, no pair. Is an id or the type "
            "wrong? Leave out both ids to make each file one document, or set check_tokens=false."
        )
