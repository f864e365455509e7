"""The options of token files: what a token is, where a document ends, and which files belong."""

from typing import Any, Literal, TypeAlias

import numpy as np

from shardwire_core.errors import ConfigError
from shardwire_server.config.options import Name, Natural, Options, Path, Paths, Positive

# Ends each refusal that the option turns off.
UNLESS_UNCHECKED = "To read the files as they are, set check_tokens=false."

Dtype: TypeAlias = np.dtype[Any]


class TokenOptions(Options):
    dtype: Any = None  # becomes a NumPy type
    vocab_size: Positive | None = None
    eos_token_id: Natural | None = None
    bos_token_id: Natural | None = None
    label_mask_paths: Paths = ()
    max_document_length: Positive | None = None
    long_doc_strategy: Literal["truncate", "fragment"] = "truncate"
    source_permutation_seed: int | None = None
    sidecar: bool = False
    mix_base_dir: Path | None = None
    tokenizer: Name | None = None
    check_tokens: bool = True

    def __post_init__(self) -> None:
        if self.dtype is not None:
            self.dtype = _token_type(self.dtype)

    @property
    def truncate_at(self) -> int | None:
        return self.max_document_length if self.long_doc_strategy == "truncate" else None

    @property
    def fragment_at(self) -> int | None:
        return self.max_document_length if self.long_doc_strategy == "fragment" else None

    @property
    def markers(self) -> tuple[int | None, int | None]:
        """The EOS and BOS that divide the documents. With sidecars, neither does."""
        return (None, None) if self.sidecar else (self.eos_token_id, self.bos_token_id)


def is_token_type(dtype: Dtype) -> bool:
    return dtype.kind in "ui" and dtype == dtype.newbyteorder("<")


def _token_type(value: Any) -> Dtype:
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
