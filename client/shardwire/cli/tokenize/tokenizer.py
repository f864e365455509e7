"""Loads a tokenizer, and finds the token that ends a document."""

import contextlib
import json
import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from shardwire_core.errors import ConfigError
from shardwire_core.text import read_text
from shardwire_core.tokenizing import Setup, load

_Find: TypeAlias = Callable[[str], str | None]  # the path of a model's file, if it has that one

_FILE = "tokenizer.json"
_GIVE_EOS = "Name the token that ends a document with --eos TOKEN or --eos ID."


def load_setup(name: str, eos: str | None) -> Setup:
    path, find = _locate(name)
    # A file may ask for any of these three. Dropout would give other ids in every run.
    settings = _json_object(path) | {"truncation": None, "padding": None}
    if isinstance(model := settings.get("model"), dict) and "dropout" in model:
        model["dropout"] = None
    text = json.dumps(settings)
    try:
        tokenizer = load(text)
    except Exception as error:  # tokenizers has no class of its own
        raise ConfigError(f"{path} is not a {_FILE} of Hugging Face tokenizers: {error}.") from None
    vocabulary: dict[str, int] = tokenizer.get_vocab()
    end = _eos_id(vocabulary, name, eos, find)
    framed = _framed(tokenizer, vocabulary, end)
    fits = max(*vocabulary.values(), *framed, end) < 2**16
    return text, [] if framed[-1:] == [end] else [end], "H" if fits else "i"


def _framed(tokenizer: Any, vocabulary: dict[str, int], end: int) -> list[int]:
    """Encodes some text that does not itself end in `end`, to show what the tokenizer adds."""
    for text in vocabulary:
        with contextlib.suppress(Exception):  # a piece of a word need not be a known word
            if tokenizer.encode(text, add_special_tokens=False).ids[-1] != end:
                return list(tokenizer.encode(text).ids)
    return []


def _locate(name: str) -> tuple[str, _Find]:
    local = os.path.expanduser(name)
    if os.path.isfile(local):
        return local, partial(_in_folder, os.path.dirname(local))
    if os.path.isdir(local):
        find = partial(_in_folder, local)
    elif local.startswith((".", "/")) or local.endswith(".json"):
        raise ConfigError(f"There is no tokenizer at {name}.")
    else:
        find = partial(_on_hub, name)
    if not (path := find(_FILE)):
        raise ConfigError(
            f"{name} has no {_FILE}. Write one with transformers: "
            "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
        )
    return path, find


def _in_folder(folder: str, file: str) -> str | None:
    return path if os.path.lexists(path := os.path.join(folder, file)) else None


def _on_hub(name: str, file: str) -> str | None:
    from huggingface_hub import errors, hf_hub_download

    model, _, revision = name.partition("@")
    try:
        return str(hf_hub_download(model, file, revision=revision or None))
    except Exception as error:  # whose classes depend on the release's HTTP library
        # Only the Hub can say that a file is absent. Otherwise an outage might change the EOS.
        unreached = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not unreached:
            return None
        cause = " ".join(str(error).split())
        raise ConfigError(
            f"{name} is no file or folder here, and the Hub did not give its {file}: {cause}"
        ) from None


def _eos_id(vocabulary: dict[str, int], name: str, given: str | None, find: _Find) -> int:
    eos: object
    if given is not None:
        eos, origin = int(given) if given.isascii() and given.isdigit() else given, "--eos"
    elif (eos := _setting(find("tokenizer_config.json"), "eos_token")) is not None:
        eos = eos.get("content") if isinstance(eos, dict) else eos
        origin = "The eos_token of tokenizer_config.json"
    elif (eos := _setting(find("config.json"), "eos_token_id")) is not None:
        eos = eos[0] if isinstance(eos, list) and len(eos) == 1 else eos
        origin = "The eos_token_id of config.json"
    else:
        raise ConfigError(
            f"{name} has neither an eos_token in tokenizer_config.json nor an eos_token_id in "
            f"config.json. {_GIVE_EOS}"
        )
    if isinstance(eos, str) and eos in vocabulary:
        return vocabulary[eos]
    if type(eos) is int and eos in vocabulary.values():
        return eos
    raise ConfigError(f"{origin} is {eos!r}, which is not one token of {name}. {_GIVE_EOS}")


def _setting(path: str | None, key: str) -> Any:
    return None if path is None else _json_object(path).get(key)


def _json_object(path: str) -> dict[str, Any]:
    try:
        settings = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path} is not JSON: {error}.") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} is not a JSON object.")
    return settings
