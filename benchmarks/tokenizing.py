"""`shardwire tokenize` against the `tokenizers` library alone, and against `datasets.map`.

All use GPT-2's tokenizer and every core. The library alone starts from texts in memory and ends
with their ids, and `datasets` from a table that it has already converted. shardwire indexes and
parses the JSONL, starts its workers, and writes and syncs its shards. Imports are left out.
"""

import contextlib
import io
import json
import os
import shutil
import sysconfig
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.record_files import LONGEST_TEXT, PEERS_ENVIRONMENT
from benchmarks.report import TIMES, Row, ratios, spread

MODEL = "openai-community/gpt2"
TEXT_BYTES, QUICK_TEXT_BYTES = 12 << 20, 1 << 20
BATCH_SIZE = 1000  # the default of `datasets.map`
CORES = len(os.sched_getaffinity(0))


def run(settings: harness.Settings) -> Iterator[Row]:
    import tokenizers
    from huggingface_hub import hf_hub_download

    tokenizer, texts = hf_hub_download(MODEL, "tokenizer.json"), settings.folder / "texts.jsonl"
    size = write_texts(texts, QUICK_TEXT_BYTES if settings.quick else TEXT_BYTES)
    contenders = {"shardwire": command, "tokenizers": library, "datasets.map": mapping}
    setups = {name: (timed, setup, texts, tokenizer) for name, setup in contenders.items()}
    results = harness.race(setups, settings.rounds)
    if len({tokens for rounds in results.values() for _, tokens in rounds}) != 1:
        raise RuntimeError(f"The contenders made different numbers of tokens: {results}")
    rates = {name: [size / 1e6 / each for each, _ in rounds] for name, rounds in results.items()}
    for peer, target in ("tokenizers", 0.9), ("datasets.map", 1):
        yield Row(
            f"{size / 1e6:.0f} MB of text with tokenizers {tokenizers.__version__}, against {peer}",
            f"{spread(rates['shardwire'], ' MB/s')}; {peer} {spread(rates[peer], ' MB/s')}",
            ratios(rates["shardwire"], rates[peer]),
            f"{TIMES} {peer}",
            at_least=target,
        )


def write_texts(path: Path, size: int) -> int:
    """Writes pieces of the interpreter's own library, and returns their bytes."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(source.read_text("utf-8") for source in sources)
    limits, count = [len(text) - LONGEST_TEXT, LONGEST_TEXT], 2 * size // LONGEST_TEXT
    spans = np.random.default_rng(0).integers(limits, size=(count, 2)).tolist()
    pieces = [text[start : start + length] for start, length in spans]
    with path.open("w") as file:
        file.writelines(json.dumps({"text": piece}) + "\n" for piece in pieces)
        file.flush()
        os.fsync(file.fileno())
    return sum(len(piece.encode()) for piece in pieces)


@contextlib.contextmanager
def timed(setup: Any, texts: Path, tokenizer: str) -> Iterator[Callable[[], tuple[float, int]]]:
    """`setup` gives the work, which gives the function that counts its tokens, without any EOS."""
    output = texts.with_name(setup.__name__)
    os.environ.update(PEERS_ENVIRONMENT, HF_HOME=str(texts.with_name("hf")))
    work = setup(texts, tokenizer, output)

    def round_() -> tuple[float, int]:
        output.mkdir()
        start = time.perf_counter()
        count = work()
        result = time.perf_counter() - start, count()
        shutil.rmtree(output)
        return result

    yield round_


def command(texts: Path, tokenizer: str, output: Path) -> Callable[[], Callable[[], int]]:
    import shardwire.cli.tokenize.job
    from shardwire.cli.tokenize import tokenize

    def count() -> int:
        with shardwire.open(output / "tokens", cache_dir=output / "cache") as source:
            return source.num_tokens - len(source)

    def work() -> Callable[[], int]:
        options = [f"cache_dir={output / 'cache'}"]
        with contextlib.redirect_stdout(io.StringIO()):
            tokenize([str(texts)], tokenizer, f"{output}/tokens", eos="50256", options=options)
        return count

    return work


def encoder(path: str) -> Callable[[list[str]], list[Any]]:
    """The fastest way to the ids in either release of the library."""
    from tokenizers import Tokenizer

    loaded: Any = Tokenizer.from_file(path)
    if not hasattr(loaded, "compile"):
        return lambda texts: [each.ids for each in loaded.encode_batch_fast(texts)]
    loaded = loaded.compile()
    return lambda texts: [np.from_dlpack(each.ids_dlpack) for each in loaded.encode_batch(texts)]


def library(texts: Path, tokenizer: str, output: Path) -> Callable[[], Callable[[], int]]:
    every = [json.loads(line)["text"] for line in texts.read_bytes().splitlines()]
    encoder(tokenizer)

    def work() -> Callable[[], int]:
        encode, starts = encoder(tokenizer), range(0, len(every), BATCH_SIZE)
        total = sum(sum(map(len, encode(every[at : at + BATCH_SIZE]))) for at in starts)
        return lambda: total

    return work


def mapping(texts: Path, tokenizer: str, output: Path) -> Callable[[], Callable[[], int]]:
    import pyarrow.compute as pc
    from datasets import load_dataset

    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # as is advised with `num_proc`
    rows = load_dataset("json", data_files=str(texts), split="train")

    def work() -> Callable[[], int]:
        encode = encoder(tokenizer)
        done = rows.map(
            lambda batch: {"input_ids": encode(batch["text"])},
            batched=True,
            num_proc=CORES,
            remove_columns=["text"],
            cache_file_name=str(output / "tokens.arrow"),
        )
        return lambda: pc.sum(pc.list_value_length(done.data["input_ids"])).as_py()

    return work
