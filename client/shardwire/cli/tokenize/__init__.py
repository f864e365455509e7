"""`shardwire tokenize`: writes the texts of a dataset as Megatron token shards."""

from typing import Annotated

from shardwire.cli import flags, signals
from shardwire.cli.flags import flag
from shardwire.cli.terminal import say
from shardwire_core.errors import ConfigError
from shardwire_core.extras import require
from shardwire_core.text import counted

_OF = "tokenize"


def tokenize(
    paths: flags.Paths,
    tokenizer: Annotated[
        str,
        flag(
            "--tokenizer NAME|FILE",
            "A tokenizer.json, its folder, or a model on the Hugging Face Hub: NAME[@REVISION].",
            of=_OF,
        ),
    ],
    output: Annotated[
        str, flag("--output PREFIX", "Writes PREFIX-i-of-N.bin and .idx, on a disk.", "-o", of=_OF)
    ],
    column: Annotated[
        str | None, flag("--column NAME", "Where a record has its text. By default `text`.", of=_OF)
    ] = None,
    eos: Annotated[
        str | None, flag("--eos TOKEN|ID", "What ends each document. Digits are an id.", of=_OF)
    ] = None,
    workers: Annotated[
        int | None, flag("--workers N", "Processes. By default one a core.", of=_OF, min=1)
    ] = None,
    ray: Annotated[
        bool, flag("--ray", "Tokenize on the running Ray cluster, or that of RAY_ADDRESS.", of=_OF)
    ] = False,
    shards: Annotated[
        int | None,
        flag("--shards N", "By default one for each GiB of input.", of=_OF, min=1, max=99_999),
    ] = None,
    options: flags.Options = None,
    allow_pickle: flags.AllowPickle = False,
    force: Annotated[bool, flag("--force", "Replace existing shards.", of=_OF)] = False,
) -> None:
    """Tokenize a dataset of texts into Megatron shards, which open by their PREFIX.

    Documents: record i becomes document i, whole and unpadded. It has the special tokens that the
    tokenizer adds, and ends with --eos, else the `eos_token` of tokenizer_config.json, else the
    `eos_token_id` of config.json. That is not added again if the tokenizer ends every text with it.
    Ids are uint16 if all fit, and otherwise int32. The bytes do not depend on --workers or --ray.

    Texts: a column of a row, a key of a JSON object, a part of a tar's sample, or a whole record or
    file. Records of bytes are read as JSON objects or tf.train.Example if the first is one; files
    are, only with --column. Bytes are UTF-8, or UTF-16 with a byte order mark. An empty text is an
    empty document. A null or missing one is an error; for tables, --option where=... skips those.

    Resuming: work is kept in the hidden folder `.PREFIX.tokenizing`, and the same command goes on
    from there after any stop. If the input or the tokenizer has changed, it starts again.

    All or nothing: shards get their names at the end, after --force has removed all older shards of
    that PREFIX. SIGKILL may leave some missing, but never old and new ones mixed. Shards are
    readable only by those who can read every input, within the umask; from a store, by their owner.

    \b
    shardwire tokenize 'c4/*.json.gz' --tokenizer openai-community/gpt2 -o tokens/c4
    shardwire tokenize code/ --column content --tokenizer tokenizer.json --eos 0 -o tokens/code
    """
    if ray and workers:
        raise ConfigError("Give --workers or --ray, not both: Ray uses all its cluster's cores.")
    require("tokenizers", "tokenize")
    require("huggingface_hub", "tokenize")
    if ray:
        require("ray")
    from shardwire.cli.records import options_for_paths
    from shardwire.cli.tokenize.job import write_tokens
    from shardwire.cli.tokenize.output import Output
    from shardwire.cli.tokenize.texts import Texts
    from shardwire.cli.tokenize.tokenizer import load_setup
    from shardwire.cli.tokenize.workers import on_processes, on_ray

    with signals.unwinding(), Output(output, force) as destination:
        setup = load_setup(tokenizer, eos)
        texts = Texts(paths, options_for_paths(options or []), column, allow_pickle)
        with texts.source, on_ray(setup) if ray else on_processes(setup, workers) as pool:
            count, tokens = write_tokens(texts, setup, pool, destination, shards)
    say(
        f"tokenized {counted(len(texts.source), 'document')} into {output} "
        f"({counted(tokens, 'token')}, {counted(count, 'shard')})"
    )
