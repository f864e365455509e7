"""The options that say what a token is, and where a document ends."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from shardwire_core.errors import ConfigError
from shardwire_server.config import options
from shardwire_server.storage.listing import Listing

OPTIONS = (
    "dtype",
    "vocab_size",
    "eos_token_id",
    "bos_token_id",
    "label_mask_paths",
    "max_document_length",
    "long_doc_strategy",
    "source_permutation_seed",
    "sidecar",
    "mix_base_dir",
    "tokenizer",
    "check_tokens",
)

# Ends each refusal that the option turns off.
UNLESS_UNCHECKED = "To read the files as they are, set check_tokens=false."

Dtype: TypeAlias = np.dtype[Any]


@dataclass(frozen=True)
class Rules:
    dtype: Dtype | None
    vocab_size: int | None
    eos: int | None
    bos: int | None
    sidecar: bool
    checked: bool
    # At most one of these is set.
    truncate_at: int | None
    fragment_at: int | None

    @classmethod
    def of(cls, listing: Listing) -> "Rules":
        eos = options.integer(listing.options, "eos_token_id", least=0)
        bos = options.integer(listing.options, "bos_token_id", least=0)
        sidecar = options.flag(listing.options, "sidecar")
        if bos is not None and eos is None and not sidecar:
            raise ConfigError(
                "bos_token_id needs eos_token_id too. Without either, each file is one document."
            )
        longest = options.integer(listing.options, "max_document_length", least=1)
        strategy = options.choice(listing.options, "long_doc_strategy", ("truncate", "fragment"))
        limits = (longest, None) if strategy == "truncate" else (None, longest)
        vocab_size = options.integer(listing.options, "vocab_size", least=1)
        return cls(_dtype(listing), vocab_size, eos, bos, sidecar, is_checked(listing), *limits)

    @property
    def markers(self) -> tuple[int | None, int | None]:
        """The EOS and BOS that divide the documents, which they do not where sidecars do."""
        return (None, None) if self.sidecar else (self.eos, self.bos)

    @property
    def bare_dtype(self) -> Dtype | None:
        """The type of a file that has no header to tell it."""
        if self.dtype is None and self.vocab_size is not None:
            return np.min_scalar_type(self.vocab_size - 1)
        return self.dtype

    def check_ids_fit(self, dtype: Dtype, path: str) -> None:
        most = np.iinfo(dtype).max
        eos, bos = self.markers
        ids = {
            "eos_token_id": eos,
            "bos_token_id": bos,
            "the last id of vocab_size": self.vocab_size and self.vocab_size - 1,
        }
        for name, value in ids.items():
            if value is not None and value > most:
                raise ConfigError(
                    f"The tokens of {path} are {dtype}, which ends at {most:,}, but {name} is "
                    f"{value:,}."
                )


def is_checked(listing: Listing) -> bool:
    return listing.options.get("check_tokens") is None or options.flag(
        listing.options, "check_tokens"
    )


def is_token_type(dtype: Dtype) -> bool:
    return dtype.kind in "ui" and dtype == dtype.newbyteorder("<")


def _dtype(listing: Listing) -> Dtype | None:
    value: Any = listing.options.get("dtype")
    if value is None:
        return None
    try:
        dtype: Dtype = np.dtype(value.strip() if isinstance(value, str) else value)
        if is_token_type(dtype):
            return dtype
    except (TypeError, ValueError, SyntaxError):
        pass
    raise ConfigError(
        "The option 'dtype' must be a little-endian NumPy integer type, such as uint16 or uint32, "
        f"not {value!r}."
    )
