"""The options that say what a token is, and where a document ends."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from shardwire_protos.errors import ConfigError
from shardwire_server import options
from shardwire_server.config import DatasetSpec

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
)

Dtype: TypeAlias = np.dtype[Any]


@dataclass(frozen=True)
class Rules:
    dtype: Dtype | None
    vocab_size: int | None
    # Both are None where sidecars list the documents.
    eos: int | None
    bos: int | None
    # At most one of these is set.
    truncate_at: int | None
    fragment_at: int | None

    @classmethod
    def of(cls, spec: DatasetSpec) -> "Rules":
        eos = options.integer(spec, "eos_token_id", least=0)
        bos = options.integer(spec, "bos_token_id", least=0)
        if options.flag(spec, "sidecar"):
            eos = bos = None
        elif eos is None:
            raise ConfigError(
                "Token files need the option eos_token_id, the id that ends a document, or else "
                "sidecar=true."
            )
        longest = options.integer(spec, "max_document_length", least=1)
        strategy = options.choice(spec, "long_doc_strategy", ("truncate", "fragment"))
        limits = (longest, None) if strategy == "truncate" else (None, longest)
        return cls(_dtype(spec), options.integer(spec, "vocab_size", least=1), eos, bos, *limits)

    @property
    def sidecar(self) -> bool:
        return self.eos is None

    @property
    def bare_dtype(self) -> Dtype | None:
        """The type of a file that has no header to tell it."""
        if self.dtype is None and self.vocab_size is not None:
            return np.min_scalar_type(self.vocab_size - 1)
        return self.dtype

    def check_ids_fit(self, dtype: Dtype, path: str) -> None:
        most = np.iinfo(dtype).max
        ids = {
            "eos_token_id": self.eos,
            "bos_token_id": self.bos,
            "the last id of vocab_size": self.vocab_size and self.vocab_size - 1,
        }
        for name, value in ids.items():
            if value is not None and value > most:
                raise ConfigError(
                    f"The tokens of {path} are {dtype}, which ends at {most:,}, but {name} is "
                    f"{value:,}."
                )


def is_token_type(dtype: Dtype) -> bool:
    return dtype.kind in "ui" and dtype == dtype.newbyteorder("<")


def _dtype(spec: DatasetSpec) -> Dtype | None:
    value: Any = spec.options.get("dtype")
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
