"""The `verbatim` command. It imports what a command needs only when that command runs."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from verbatim.shadowing import shadowed

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        from verbatim.version import __version__

        print(f"verbatim {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Token-exact GRPO post-training of language models on Ray."""


@app.command(context_settings={"ignore_unknown_options": True})  # so that --train.steps=10 gets our own message
def train(
    config: Annotated[Path, typer.Argument(help="A YAML config.", metavar="CONFIG")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Settings to change, such as train.steps=10.", metavar="[KEY=VALUE]...")
    ] = None,
) -> None:
    """Train with GRPO. Run again, it resumes from the last checkpoint."""
    from verbatim import api

    api.train(config, overrides or [])


def main() -> None:
    if message := shadowed():
        print(f"error: {message}", file=sys.stderr)
        sys.exit(2)
    from common.errors import VerbatimError
    from verbatim.text import printable

    try:
        app(prog_name="verbatim")
    except VerbatimError as error:
        print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(error.exit_status)
