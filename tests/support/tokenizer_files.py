"""Writes a small tokenizer by hand, whose ids a test can work out without the library."""

import json

from support.record_files import json_lines

EOS, BOS, UNKNOWN = 0, 1, 2
SPECIAL = {"</s>": EOS, "<s>": BOS, "?": UNKNOWN}


def write_tokenizer(folder, words=1000, eos_token="</s>", **settings):
    """The word `wN` has the id N. Returns the folder."""
    vocabulary = SPECIAL | {f"w{number}": number for number in range(len(SPECIAL), words)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | settings))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos_token}))
    return folder


def template(*pieces):
    """A post-processor, such as `template("<s>", "A")`, in which A is the text."""
    single = [
        {"Sequence" if piece == "A" else "SpecialToken": {"id": piece, "type_id": 0}}
        for piece in pieces
    ]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {k: {"id": k, "ids": [v], "tokens": [k]} for k, v in SPECIAL.items()},
    }


def documents(count, longest=40):
    """Lists of ids, the first of which is empty."""
    return [[3 + (7 * n + at) % 997 for at in range(n * 13 % longest)] for n in range(count)]


def text_of(ids):
    return " ".join(f"w{number}" for number in ids)


def write_texts(path, documents):
    path.write_bytes(json_lines({"text": text_of(ids)} for ids in documents))
    return path


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
