"""The `dustgen` command."""

import atexit
import gc
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from dustgen.cli.protection import protecting_inputs
from dustgen.errors import DustgenError, memory_errors
from dustgen.version import __version__

COMMANDS = (
    "demo",
    "simulate",
    "galaxy",
    "inspect",
    "fit",
    "generate",
    "validate",
    "observe",
    "spectra",
    "constrain",
    "separate",
    "denoise",
)
"""Each is the function of that name in the module of that name."""

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for name in COMMANDS:
    module = import_module(f"dustgen.cli.{name}")
    command, epilog = getattr(module, name), getattr(module, "EPILOG", None)
    app.command(name, short_help=command.__doc__, epilog=epilog)(protecting_inputs(command))


@app.callback(invoke_without_command=True)
def dustgen(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Make statistically faithful realisations of dust maps from one example."""
    if version or context.invoked_subcommand is None:
        typer.echo(f"dustgen {__version__}" if version else context.get_help())
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status.

    That is 1 for a result that fails its own test, 2 for a user's mistake, and 130 after Ctrl-C.
    """
    if arguments is None:
        # The process is ours. Full collections of torch's objects, on import and at exit, would
        # take half a second.
        gc.set_threshold(700, 10, 1000)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As stderr does. Redirected output on Windows has no β, ℓ or ′.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with memory_errors():
            return app(arguments, prog_name="dustgen", standalone_mode=False) or 0
    except DustgenError as error:
        message = str(error)
    except typer.TyperException as error:
        message = error.format_message()
    print("error:", *message.split(), file=sys.stderr)
    return 2
