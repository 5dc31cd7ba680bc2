"""The `envshard` command."""

import sys
from typing import Annotated

import typer

from envshard import compiled
from envshard.cli import tasks
from envshard.cli.check import check
from envshard.cli.deploy import delete, deploy, list_sets, logs
from envshard.cli.recordings import export, replay, view
from envshard.cli.run import run
from envshard.cli.running import new_app, run_app
from envshard.cli.status import status
from envshard.cli.up import up
from envshard.formats import RELEASE

app = new_app("Run, serve and inspect reinforcement-learning envs on shards.")
for command in (run, check, deploy, status, logs, delete, up, view, replay, export):
    app.command()(command)
app.command("list")(list_sets)
app.add_typer(tasks.app, name="tasks")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"{RELEASE} ({compiled.STATE})")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    sys.path.insert(0, "")  # As `python -m` does, so that `my_game:make_env` is found right here.
    run_app(app, "envshard")
