"""Runs a command so that an expected failure is one line and an exit code."""

import sys

import typer
from rich.console import Console

from envshard.errors import EnvShardError, own_line


def new_app(help_text: str) -> typer.Typer:
    return typer.Typer(
        help=help_text,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def run_app(app: typer.Typer, name: str) -> None:
    try:
        app(prog_name=name)
    except (EnvShardError, ValueError, OSError) as error:
        if place := own_line(getattr(error, "remote_traceback", "")):
            print(one_line(place), file=sys.stderr)
        sys.exit(f"{name}: {one_line(str(error))}")


def console() -> Console:
    """In a pipe, no width is known, and no cell should be cut."""
    return Console(width=None if sys.stdout.isatty() else 1000)


def one_line(text: str) -> str:
    """Text from an env or a shard cannot add lines or move the terminal's cursor."""
    return as_text(" ".join(text.split()))


def as_text(line: str) -> str:
    """Escapes the control characters, which a terminal would act on."""
    return "".join(c if c.isprintable() or c == "\t" else repr(c)[1:-1] for c in line)
