"""Refuses token files whose contents contradict the options.

A bare array says nothing of itself, so samples of it are the only evidence. Each check asks for so
much of that evidence that sound tokens do not give it by chance. The samples are 40 KiB of each
file. They show a type that is too narrow or too wide, an id beyond `vocab_size`, and text, offsets,
a mask or zeros in place of tokens. `layout` knows other formats, and `masks` a wrong mask.
"""

import re
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardwire_core.arrays import Ints, rising_set
from shardwire_core.errors import ConfigError, CorruptDataError
from shardwire_server.formats.indexes import Indexes
from shardwire_server.formats.tokens.layout import Layout
from shardwire_server.formats.tokens.options import UNLESS_UNCHECKED, TokenOptions
from shardwire_server.storage.files import chunks_of

# How many of a sidecar's first documents are compared with the EOS, and the fewest that tell.
_COMPARED_DOCUMENTS, _TELLING_DOCUMENTS = 64, 16
# A file is sampled at both ends and at each quarter, where its fingerprint has just been read.
_SAMPLES, _SAMPLE_BYTES = 5, 8 << 10
_WIDEST_BYTES = 8
# Twice the largest vocabularies in use.
_LARGEST_ID = 1 << 19
# Different ids that must fit a wider type: within `vocab_size` if that chose the type, or else.
_FEW_IDS, _MANY_IDS = 3, 16
# Fewer could be all zeros, all ones or all letters by chance.
_TELLING_BYTES, _TELLING_ZEROS = 32, 4096
# The most ids that `_are_pairs` looks at, the fewest that look even, and the gap that is uneven.
_COMPARED_IDS, _TELLING_IDS, _LEAST_GAP = 2048, 64, 0.15
# Even numbers show a gap g among n of them less often than 2 exp(-2 n g^2). This is 4 in 10^9.
_TELLING_GAP = 10
_TEXT = re.compile(rb"[\t\n\r -~]+")

_Tokens: TypeAlias = NDArray[Any]


def check_samples(layout: Layout, options: TokenOptions) -> None:
    if not layout.count:
        return
    path, tokens = layout.path, _sample(layout)
    everything = chunks_of(layout.files, layout.file, layout.start)
    all_zero = layout.count >= _TELLING_ZEROS and not tokens.any()
    if all_zero and not any(np.frombuffer(chunk, np.uint8).any() for chunk in everything):
        raise CorruptDataError(
            f"{path} holds nothing but zeros. Was it allocated and never filled? {UNLESS_UNCHECKED}"
        )
    bare = not layout.typed
    if bare and (found := _other_contents(tokens)):
        raise ConfigError(
            f"{path} holds {found}, not {layout.dtype} tokens; leave it out of the paths. "
            + UNLESS_UNCHECKED
        )
    read_as = f"{path} is read as {layout.dtype}"
    if bare and options.dtype is None:
        read_as += ", going by vocab_size"
    if bare and (wider := _wider_type(tokens, options)):
        raise ConfigError(
            f"{read_as}, but its bytes are those of {wider} numbers; set dtype={wider} if they are "
            f"tokens, and leave the file out if it is an index. {UNLESS_UNCHECKED}"
        )
    if bare and _are_pairs(tokens, options):
        narrow = _halves(tokens)
        while _are_pairs(narrow, options):
            narrow = _halves(narrow)
        raise ConfigError(
            f"{read_as}, which gives ids up to {tokens.max():,}, but its bytes are those of "
            f"{narrow.dtype} tokens; set dtype={narrow.dtype}. {UNLESS_UNCHECKED}"
        )
    if len(beyond := _beyond(tokens, options)):
        advice = "Is vocab_size too small, or is this no token file?"
        for narrow in (tokens.view(f"<u{width}") for width in (1, 2, 4) if width < tokens.itemsize):
            if bare and 2 * len(beyond) >= len(tokens) and not len(_beyond(narrow, options)):
                advice = f"If it is {narrow.dtype}, set dtype={narrow.dtype} instead of vocab_size."
        raise ConfigError(
            f"{read_as}, and holds the id {beyond[0]:,}, but vocab_size is {options.vocab_size:,}. "
            f"{advice} {UNLESS_UNCHECKED}"
        )


def check_documents(layout: Layout, indexes: Indexes, options: TokenOptions) -> bool:
    """Refuses a sidecar that does not fit, and tells whether the file lacks its markers."""
    last_end = indexes.notes[layout.file]["last_end"]
    if options.sidecar:
        count = min(int(indexes.counts[layout.file]), 1 + _COMPARED_DOCUMENTS)
        [first_ends] = indexes.files.read(layout.file, [(0, 8 * count)])
        _check_sidecar(layout, options, np.frombuffer(first_ends, "<i8"), last_end)
    eos, bos = options.markers
    if (eos is None and bos is None) or last_end or not layout.count:
        return False
    first, last = layout.read([(0, 1), (layout.count - 1, 1)]).tolist()
    return bool(first != bos or eos not in (None, last))  # or it is one document


def _check_sidecar(layout: Layout, options: TokenOptions, first_ends: Ints, last_end: int) -> None:
    path, eos = layout.path, options.eos_token_id
    if last_end < layout.count:
        raise CorruptDataError(
            f"The sidecar of {path} covers {last_end:,} of its {layout.count:,} tokens. Is the "
            f"type wrong, or is it cut short or the sidecar of another file? {UNLESS_UNCHECKED}"
        )
    lengths, ends = np.diff(first_ends), first_ends[1:]
    ends = ends[(lengths > 0) & (lengths != options.fragment_at) & (ends < layout.count)]
    if eos is None or len(ends) < _TELLING_DOCUMENTS:
        return
    # Some writers put the marker first, and some list parts of documents.
    around = layout.read([(end - 1, 2) for end in ends.tolist()]).reshape(-1, 2)
    marked = int((around == eos).any(axis=1).sum())
    if 8 * marked < len(ends) and (_sample(layout) == eos).any():
        raise CorruptDataError(
            f"Only {marked} of the first {len(ends)} documents in the sidecar of {path} end at an "
            f"EOS ({eos}). Is it the sidecar of another file? If its documents "
            "need no EOS, leave out eos_token_id."
        )


def _sample(layout: Layout) -> _Tokens:
    """Reads the samples. Each starts where a token of any wider type would."""
    count, step = _SAMPLE_BYTES // layout.dtype.itemsize, _WIDEST_BYTES // layout.dtype.itemsize
    if layout.count <= _SAMPLES * count:
        return layout.read([(0, layout.count)])
    last = (layout.count - count) // step * step
    inner = [layout.count * at // (_SAMPLES - 1) // step * step for at in range(_SAMPLES - 1)]
    return layout.read([*((at, count) for at in inner), (last, layout.count - last)])


def _other_contents(tokens: _Tokens) -> str | None:
    """Recognizes text and masks, except in tokens of one byte, which may well look like them."""
    stored = tokens.tobytes()
    if tokens.itemsize == 1 or len(stored) < _TELLING_BYTES:
        return None
    if _TEXT.fullmatch(stored) and re.search(rb'\n|": ?', stored) and len(set(stored)) > 8:
        return "text"
    if b"\1\1\1" in stored and not stored.translate(None, b"\0\1"):
        return "a label mask's bytes of 0 and 1"
    return None


def _beyond(tokens: _Tokens, options: TokenOptions) -> _Tokens:
    """Returns the ids outside the vocabulary, except the EOS and BOS, which often follow it."""
    if options.vocab_size is None:
        return tokens[:0]
    outside: _Tokens = tokens[(tokens < 0) | (tokens > options.vocab_size - 1)]
    for marker in (options.eos_token_id, options.bos_token_id):
        if marker is not None and marker <= np.iinfo(tokens.dtype).max:
            outside = outside[outside != marker]
    return outside


def _wider_type(tokens: _Tokens, options: TokenOptions) -> np.dtype[Any] | None:
    """Returns the widest type as which the bytes are small numbers, with empty upper parts."""
    for width in (8, 4, 2):
        if width <= tokens.itemsize or tokens.nbytes % width:
            continue
        wide = tokens.view(f"<u{width}")
        if options.dtype is None and not len(_beyond(wide, options)):
            least = _FEW_IDS
        elif options.eos_token_id == 0 and wide.all() and width == 2 * tokens.itemsize:
            continue  # documents of one token and the EOS
        elif _are_small(wide):
            least = _MANY_IDS
        else:
            continue
        if len(rising_set(tokens[:: width // tokens.itemsize])) >= least:
            return wide.dtype
    return None


def _are_small(wide: _Tokens) -> bool:
    if wide.itemsize == _WIDEST_BYTES and wide.max() < 1 << 32 and (wide[1:] > wide[:-1]).all():
        return True  # offsets
    if wide.itemsize == 2:
        return bool(wide.max() < 1 << 8)
    return bool(wide.max() < _LARGEST_ID and 8 * (wide < 1 << 16).sum() >= len(wide))


def _are_pairs(tokens: _Tokens, options: TokenOptions) -> bool:
    """Tells whether each id is really two ids of half the width.

    Ids that need their upper halves have evenly spread lower halves. Pairs do not. Their two halves
    are distributed alike, or they make numbers beyond any vocabulary.
    """
    if tokens.itemsize == 1:
        return False
    ids = tokens[tokens != 0].view(f"<u{tokens.itemsize}")
    ids = rising_set(ids[:: 1 + len(ids) // _COMPARED_IDS])
    lower, upper = _halves(ids).reshape(-1, 2).T
    wide, variety = np.sort(lower[upper > 0]), len(rising_set(upper[upper > 0]))
    if variety < _FEW_IDS:
        return False
    even = np.linspace(0, np.iinfo(lower.dtype).max, _COMPARED_IDS)
    if (gap := _gap(wide, even)) < _LEAST_GAP and len(wide) >= _TELLING_IDS:
        return False
    if len(wide) * gap**2 >= _TELLING_GAP and _gap(np.sort(lower), upper) < _LEAST_GAP:
        return True
    huge = options.vocab_size is None and 8 * (ids >= _LARGEST_ID).sum() > len(ids)
    return bool(huge and variety >= min(_MANY_IDS, len(ids) // 8))


def _halves(tokens: _Tokens) -> _Tokens:
    return tokens.view(f"<u{tokens.itemsize // 2}")


def _gap(one: _Tokens, other: _Tokens) -> float:
    """Returns the Kolmogorov-Smirnov distance of two sorted samples."""
    both = np.concatenate([one, other])
    shares = [np.searchsorted(each, both, side="right") / len(each) for each in (one, other)]
    return float(np.abs(shares[0] - shares[1]).max())
