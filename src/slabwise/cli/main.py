"""The ``slabwise`` command. Each subcommand imports the heavy modules only when it runs."""

import atexit
import gc
import io
import json
import os
import signal
import sys
import warnings
from typing import Any

import click

from slabwise.cli import (
    analysis,
    compress,
    cp,
    demo,
    factorgraph,
    ingest,
    parafac2,
    predict,
    ranks,
    recommend,
    regress,
    stores,
)
from slabwise.cli.group import Commands
from slabwise.errors import InputError, SlabwiseError, note, without_secrets
from slabwise.version import __version__


@click.group(
    cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, prog_name="slabwise")
def commands() -> None:
    """Factorise tensors that are too big for memory. Try `slabwise demo`."""


for command in (
    demo.demo,
    ingest.ingest,
    ingest.append,
    stores.info,
    cp.cp,
    ranks.ranks,
    analysis.update,
    analysis.split_half,
    analysis.residuals,
    analysis.project,
    analysis.impute,
    compress.tucker,
    compress.tensor_train,
    compress.paracomp,
    parafac2.parafac2,
    cp.hopm,
    factorgraph.factor_graph,
    stores.export,
    recommend.implicit_als,
    recommend.explicit_als,
    recommend.recommend,
    regress.regress,
    predict.predict,
):
    commands.add_command(command)


def main(arguments: list[str] | None = None) -> None:
    """Run the command. Exit 2 is bad input and 1 any other failure; neither shows a traceback."""
    if sys.platform == "win32" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a pipe or a file would get the code page
    atexit.register(gc.freeze)  # or Python would end by searching every library for garbage
    # A batch queue sends SIGTERM. Like Ctrl-C, it should leave a checkpoint and no scratch.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            # The readers expand patterns. click would do so first on Windows, even in quotes.
            options: Any = {"standalone_mode": False, "windows_expand_args": False}
            sys.exit(commands.main(arguments, "slabwise", **options) or 0)
    except Exception as error:
        if os.environ.get("SLABWISE_TRACEBACK") and not isinstance(error, click.ClickException):
            raise
        sys.exit(_report(error, "--json" in (sys.argv if arguments is None else arguments)))
    finally:
        signal.signal(signal.SIGTERM, previous)


def _report(error: Exception, as_json: bool) -> int:
    """Tell of a failure, and return the exit code."""
    message, code = _message(error), 2 if isinstance(error, InputError | click.UsageError) else 1
    if isinstance(error, click.ClickException):
        error.show()
    else:
        click.echo(message if isinstance(error, click.Abort) else f"Error: {message}", err=True)
    if as_json:
        kind = "InputError" if code == 2 else type(error).__name__
        click.echo(json.dumps({"error": message, "type": kind, "exit_code": code}))
    return code


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    note(f"Warning: {message}")


def _message(error: Exception) -> str:
    if isinstance(error, click.ClickException):
        return without_secrets(error.format_message())
    if isinstance(error, click.Abort):
        return "Aborted!"
    if isinstance(error, SlabwiseError | OSError):
        return without_secrets(str(error))
    if isinstance(error, MemoryError):
        return "Out of memory. State a smaller budget with --memory."
    fault = without_secrets(f"{type(error).__name__}: {error}")
    return f"{fault}. Set SLABWISE_TRACEBACK=1 to see where."
