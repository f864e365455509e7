"""The `shardwire` command: the table of subcommands, and the one place where errors become text.

A command raises and never prints its own failure. It imports gRPC, NumPy and the server inside
its function, so that `--help` waits for none of them.
"""

import io
import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

from shardwire.cli import (
    bench,
    check,
    demo,
    get,
    health,
    inspect,
    ls,
    pack,
    serve,
    snapshot,
    tokenize,
    top,
)
from shardwire.cli.access import with_access
from shardwire.cli.terminal import warn
from shardwire_core.arguments import is_set
from shardwire_core.errors import ConfigError, ShardwireError
from shardwire_protos.methods import QUIET_GRPC

FAILURE = 1
WRONG_CALL = 2

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,  # rich would read the brackets of [NAME=]PATHS as a style
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(demo.demo)
app.command()(serve.serve)
app.command()(with_access(inspect.inspect))
app.command()(with_access(ls.ls))
# To the parser, the index -1 is an unknown option.
app.command(context_settings={"ignore_unknown_options": True})(with_access(get.get))
app.command()(with_access(bench.bench))
app.command()(with_access(top.top))
app.command()(with_access(health.health, without="token_file"))
app.command()(pack.pack)
app.command()(tokenize.tokenize)
app.command()(snapshot.snapshot)
app.command()(check.check)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False,
) -> None:
    """Serve the records of your files to training jobs that read them shuffled.

    Results go to standard output. An error is one sentence on standard error; set
    SHARDWIRE_TRACEBACK=1 for the traceback. Progress bars appear only on a terminal.

    The exit status is 0 for success, also of a server that was asked to stop; 1 for a failure,
    such as damaged data, a dead endpoint, a full disk or a closed pipe; 2 for a wrong call, such as
    an unknown flag or dataset, a missing file or a busy port; and 128 + N after signal N.

    Each flag has an environment variable, and wins over it. A switch's variable takes 1 or 0. The
    values such as SHARDWIRE_PORT=tcp://... that Kubernetes sets for a Service are ignored.
    """
    if version:
        from importlib import metadata

        print(f"shardwire {metadata.version('shardwire')}", flush=True)
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help(), file=sys.stderr)
        raise typer.Exit(WRONG_CALL)


def main() -> NoReturn:
    """Runs the command that `sys.argv` names, and exits."""
    os.environ.update({key: value for key, value in QUIET_GRPC.items() if key not in os.environ})
    _forget_service_links()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path need not fit the locale
    try:
        status = app(prog_name="shardwire", standalone_mode=False)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except Exception as error:
        if is_set("SHARDWIRE_TRACEBACK"):
            raise
        sentence, status = _explain(error)
        warn(sentence)
    try:
        sys.stdout.flush()
    except OSError:  # already reported; the interpreter would try again, and print a traceback
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


def _forget_service_links() -> None:
    """Drops the SHARDWIRE_PORT=tcp://IP:PORT that Kubernetes sets for a Service of that name."""
    for name, value in list(os.environ.items()):
        if name.startswith("SHARDWIRE_") and name.endswith("_PORT") and value.startswith("tcp://"):
            del os.environ[name]


def _explain(error: Exception) -> tuple[str, int]:
    if isinstance(error, typer.TyperException):
        return error.format_message(), error.exit_code
    if isinstance(error, ConfigError | IndexError | ModuleNotFoundError):
        return str(error), WRONG_CALL
    if isinstance(error, ShardwireError):
        return str(error), FAILURE
    if isinstance(error, OSError) and error.strerror:
        where = f": {error.filename}" if error.filename else ""
        return f"{error.strerror}{where}.", FAILURE
    return f"Unexpected {error!r}; set SHARDWIRE_TRACEBACK=1 to see where.", FAILURE
