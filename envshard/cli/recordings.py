"""`envshard view`, `replay` and `export`."""

import secrets
import shutil
import socket
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track

import envshard.recording
from envshard.cli.running import one_line
from envshard.formats import recordings as stored
from envshard.formats import values
from envshard.recording import RecordedEpisode, Recording
from envshard.viewer import exports
from envshard.viewer.replaying import Replayer

Folder = Annotated[Path, typer.Argument(help="The folder of a recording.")]
Env = Annotated[
    str | None,
    typer.Option(metavar="ENV_OR_TARGET", help="Replays on it give what was not stored."),
]

_MOST_SHOWN = 10


def view(
    folder: Folder,
    env: Env = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="By default, any free one.")] = 0,
) -> None:
    """Serve a page with a recording's curves, episodes and transcripts, on this machine only."""
    import uvicorn  # These two are slow to import, and no other command needs them.

    from envshard.viewer.page import create_app

    recording, token = _open(folder), secrets.token_urlsafe(16)
    with (
        socket.create_server(("127.0.0.1", port)) as listener,
        _replayer(recording, env) as replayer,
    ):
        config = uvicorn.Config(create_app(recording, token, replayer), log_level="error")
        print(f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/", flush=True)
        uvicorn.Server(config).run([listener])


def replay(
    folder: Folder,
    env_or_target: Annotated[str, typer.Argument(help="An env to run here, or shards to use.")],
    episode: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only this one (repeatable).")
    ] = None,
) -> None:
    """Play a recording's episodes again. Exit with 1 if the env gives other results."""
    recording, skipped, played, differing = _open(folder), Counter[str](), 0, 0
    if missing := [each for each in episode or () if each not in recording]:
        raise ValueError(f"{folder} has no episode {missing[0]}")
    chosen = [recording[each] for each in episode] if episode else recording
    with _replayer(recording, env_or_target) as replayer:
        assert replayer is not None
        # A folder may hold several envs. A name that it lacks is taken to be a mended one's.
        name = replayer.pool.env_info.id
        is_recorded = any(file.header.env.id == name for file in recording.files())
        for each in _with_progress(chosen, len(chosen), "Replaying"):
            is_of_another = is_recorded and each.file.header.env.id != name
            if why := "it is of another env" if is_of_another else each.why_not_replayable():
                skipped[why] += 1
                continue
            played += 1
            if found := replayer.find_difference(each):
                differing += 1
                if differing <= _MOST_SHOWN:
                    print(f"{each.id} differs at step {found.step}, in {one_line(found.what)}")
                    print(
                        f"  recorded: {one_line(found.recorded)}\n  now:      {one_line(found.now)}"
                    )
    for why, count in skipped.items():
        print(f"{count:,} left out; for each, {why}")
    if not played:
        raise ValueError(f"{folder} has no episode that can be played again")
    print(f"{played:,} played, {differing:,} different")
    if differing:
        raise typer.Exit(1)


def export(
    folder: Folder,
    out: Annotated[Path, typer.Argument(help="A new file, or for atif and minari a new folder.")],
    format: Annotated[str, typer.Option(metavar="|".join(exports.FORMATS))] = "jsonl",
    min_return: Annotated[float | None, typer.Option(help="Leave out lower returns.")] = None,
    ending: Annotated[
        list[str] | None, typer.Option(help="Only episodes that ended so (repeatable).")
    ] = None,
    env: Env = None,
) -> None:
    """Write a recording's episodes as JSON lines, ATIF trajectories or a Minari dataset."""
    endings = [each for each in stored.ENDINGS if each]
    if format not in exports.FORMATS:
        raise ValueError(f"--format must be one of {', '.join(exports.FORMATS)}, not {format}")
    if not set(ending or ()) <= set(endings):
        raise ValueError(f"--ending must be one of {', '.join(endings)}")
    if out.exists():
        raise ValueError(f"{out} exists already")
    total = len(recording := _open(folder))
    chosen = (
        each
        for each in _with_progress(recording, total, "Exporting")
        if each.ending in (ending or endings)
        if min_return is None or each.total_reward >= min_return
    )
    parent = out.absolute().parent  # Minari fails on a relative path.
    parent.mkdir(parents=True, exist_ok=True)
    # So that a failure leaves nothing that looks whole.
    with _replayer(recording, env) as replayer, tempfile.TemporaryDirectory(dir=parent) as scratch:
        if not (count := exports.FORMATS[format](chosen, Path(scratch, out.name), replayer)):
            raise ValueError(
                f"none of the {total:,} episodes matches and can be written as {format}"
            )
        shutil.move(Path(scratch, out.name), out)
    print(f"wrote {count:,} of {total:,} episodes to {out}")


def _open(folder: Path) -> Recording:
    with warnings.catch_warnings(action="ignore"):
        recording = envshard.recording.open(folder)
    for problem in recording.problems.values():
        print(f"envshard: {one_line(problem)}; it is left out", file=sys.stderr)
    return recording


@contextmanager
def _replayer(recording: Recording, env_or_target: str | None) -> Iterator[Replayer | None]:
    if env_or_target is None:
        yield None
        return
    envs = [file.header.env for file in recording.files()]

    def kwargs_of(env: str) -> Any:
        likely = [each for each in envs if each.id == env] or envs
        return values.decode(likely[0].kwargs) if likely else {}

    with closing(Replayer(env_or_target, kwargs_of(env_or_target))) as replayer:
        about = replayer.pool.env_info
        served, kwargs = about.kwargs, kwargs_of(about.id)
        if not replayer.is_local and values.encode_sorted(served) != values.encode_sorted(kwargs):
            problem = f"the shards have the kwargs {served}, and the recording's had {kwargs}"
            print(f"envshard: {one_line(problem)}", file=sys.stderr)
        yield replayer


def _with_progress(
    episodes: Iterable[RecordedEpisode], total: int, text: str
) -> Iterable[RecordedEpisode]:
    console = Console(stderr=True)
    return track(
        episodes, text, total, console=console, transient=True, disable=not console.is_terminal
    )
