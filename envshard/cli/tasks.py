"""`envshard tasks`."""

import asyncio
import os
import sys
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

import envshard.aio
from envshard.cli.running import new_app, one_line

_TERMINAL = "envshard.sandbox:Terminal"
_SHOWN_LINES = 15

app = new_app("Prepare tasks in Harbor's format for sandboxes.")


class Program(StrEnum):
    BUILDAH = auto()
    DOCKER = auto()


@app.command()
def build(
    folder: Annotated[Path, typer.Argument(help="A task, or a folder of them.")],
    registry: Annotated[
        str, typer.Option(envvar="ENVSHARD_REGISTRY", help="Such as ghcr.io/team, or oci:FOLDER.")
    ],
    builder: Annotated[Program | None, typer.Option(help="Default: the first found.")] = None,
) -> None:
    """Build and push each task's image, unless the registry has it."""
    # Late, since sandboxes need Linux, and the other commands must run without it.
    from envshard.adapters.harbor import building, tasks

    paths, maker, failures = tasks.find(folder), building.Builder(builder, registry), 0
    for number, path in enumerate(paths, 1):
        try:
            outcomes = []
            for context in tasks.Task(path).to_build():
                image = tasks.built_image(context, registry)
                exists = maker.exists(image)
                if not exists:
                    maker.build(context, image)
                outcomes.append(f"{'has' if exists else 'built'} {image}")
            outcome = ", ".join(outcomes) or "names its own image"
        except tasks.Unsupported as error:
            outcome = f"left out, since it needs {error.need}"
        except ValueError as error:
            outcome, failures = str(error), failures + 1
        print(one_line(f"[{number}/{len(paths)}] {path.name}: {outcome}"), flush=True)
    if failures:
        sys.exit(f"envshard: {failures} of {len(paths)} tasks failed")


@app.command()
def check(
    folder: Annotated[Path, typer.Argument(help="A task, or a folder of them.")],
    registry: Annotated[
        str | None, typer.Option(envvar="ENVSHARD_REGISTRY", help="The one that `build` got.")
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(envvar="ENVSHARD_TARGET", help="Shards of Terminal. Default: a local one."),
    ] = None,
    parallel: Annotated[
        int | None, typer.Option(min=1, help="Tasks at once. Default: 2 for each CPU or shard.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every result as JSON.")] = False,
) -> None:
    """List the tasks whose solution does not score 1, or where doing nothing does not score 0."""
    verdicts = asyncio.run(_check_all(folder, registry, target, parallel))
    failed = [each for each in verdicts if not each.is_sound]
    if as_json:
        print(msgspec.json.encode(verdicts).decode())
    else:
        for each in failed:
            _print_failure(each)
    if failed:
        sys.exit(f"envshard: {len(failed)} of {len(verdicts)} tasks do not score 1 and 0")


def _print_failure(verdict: Any) -> None:
    print(one_line(f"{verdict.name}: {_summary(verdict)}"))
    if verdict.solution.reward != 1:
        _print_end("  solve.sh: ", verdict.solution.solve_output)
        _print_end("  ", verdict.solution.output)
    if verdict.nothing.reward != 0:
        _print_end("  ", verdict.nothing.output)


def _print_end(prefix: str, output: str) -> None:
    for line in output.splitlines()[-_SHOWN_LINES:]:
        print(f"{prefix}{one_line(line)}".rstrip())


async def _check_all(
    folder: Path, registry: str | None, target: str | None, parallel: int | None
) -> list[Any]:
    from envshard.adapters.harbor import checking, tasks

    paths, verdicts = tasks.find(folder), []
    async with envshard.aio.connect(target) if target else _own_shard() as pool:
        room = asyncio.Semaphore(
            parallel or 2 * (len(pool.shards) if target else os.cpu_count() or 1)
        )
        started = [
            asyncio.create_task(checking.check(pool, each, registry, room)) for each in paths
        ]
        for number, finished in enumerate(asyncio.as_completed(started), 1):
            verdicts.append(verdict := await finished)
            said = f"[{number}/{len(paths)}] {verdict.name}: {_summary(verdict)}"
            print(one_line(said), file=sys.stderr, flush=True)
    return sorted(verdicts, key=lambda each: each.name)


def _own_shard() -> Any:
    """A local shard whose limits are so high that each task gets the sizes that it asks for."""
    sizes: dict[str, Any] = dict.fromkeys(["sandbox_memory", "sandbox_disk"], "1024Gi")
    usual = {"memory": "2Gi", "disk": "1Gi"}
    return envshard.aio.local(_TERMINAL, shards=1, snapshots="never", kwargs=usual, **sizes)


def _summary(verdict: Any) -> str:
    scores = (each.reward for each in (verdict.solution, verdict.nothing))
    solved, idle = ("no reward" if each is None else f"{each:g}" for each in scores)
    return str(verdict.problem or f"its solution gets {solved}, and doing nothing {idle}")
