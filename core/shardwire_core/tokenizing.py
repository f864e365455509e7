"""Turns texts into token ids, in a worker process or a Ray task that imports little else.

Arguments and results are plain values, which `marshal` can write.
"""

import importlib
import os
from typing import Any, TypeAlias

# The tokenizer's JSON, the ids to add to each document, and NumPy's code for the type of an id.
Setup: TypeAlias = tuple[str, list[int], str]
# The ids of all the texts and the count of each; or the number of the text at fault and the cause.
Encoded: TypeAlias = tuple[bytes, bytes] | tuple[int, str]

_loaded: tuple[Setup, Any] | None = None


def load(text: str) -> Any:
    """Makes a tokenizer that encodes on one thread, since there is a worker for each core.

    Release 1 of `tokenizers` is the faster, but `transformers` requires release 0.
    """
    library: Any = importlib.import_module("tokenizers")
    tokenizer = library.Tokenizer.from_str(text)
    if hasattr(tokenizer, "compile"):
        library.set_max_threads(1)
        return tokenizer.compile()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return tokenizer


def encode(setup: Setup | None, texts: list[str]) -> Encoded:
    """Encodes with `setup`, or with that of this process's last call if it is None."""
    global _loaded
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or every worker starts one for each core
    import numpy as np

    if setup and not (_loaded and _loaded[0] == setup):
        _loaded = setup, load(setup[0])
    assert _loaded
    (_, ending, code), tokenizer = _loaded
    end, parts, lengths = np.array(ending, np.int64), list[Any](), []
    ids: Any
    for number, text in enumerate(texts):
        try:
            if hasattr(tokenizer, "encode_batch_fast"):  # release 0, without each token's place
                ids = np.array(tokenizer.encode_batch_fast([text])[0].ids, np.int64)
            else:  # a list of the ids would take twice as long as encoding them
                ids = np.from_dlpack(tokenizer.encode(text).ids_dlpack)
        except Exception as error:  # tokenizers has no class of its own
            return number, str(error)
        parts += ids, end
        lengths.append(len(ids) + len(end))
    return np.concatenate(parts).astype(f"<{code}").tobytes(), np.array(lengths, "<i4").tobytes()
