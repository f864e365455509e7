"""Turns texts into token ids, in a worker process or a Ray task that imports little else.

Arguments and results are plain values, which `marshal` can write.
"""

import importlib
import os
from array import array
from typing import Any, TypeAlias

# The tokenizer's JSON, the ids to add to each document, and the type code of an id in `array`.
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
    if setup and not (_loaded and _loaded[0] == setup):
        _loaded = setup, load(setup[0])
    assert _loaded
    (_, ending, code), tokenizer = _loaded
    # Release 0 works out each token's place in the text unless it is asked not to.
    encode_batch = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)
    ids, lengths = array(code), array("i")
    for number, text in enumerate(texts):
        try:
            document = encode_batch([text])[0].ids
        except Exception as error:  # tokenizers has no class of its own
            return number, str(error)
        document += ending
        ids.fromlist(document)
        lengths.append(len(document))
    return ids.tobytes(), lengths.tobytes()
