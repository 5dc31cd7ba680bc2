"""`envshard view`, `replay` and `export`."""

import hmac
import os
import secrets
import shutil
import socket
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track

import envshard.recording
from envshard.cli.running import one_line
from envshard.formats import recordings as stored
from envshard.formats import values
from envshard.local_shards.snapshot_key import kept_secret
from envshard.recording import RecordedEpisode, Recording
from envshard.viewer import exports, minari_export
from envshard.viewer.replaying import Replayer

Folder = Annotated[Path, typer.Argument(help="The folder of a recording.")]
Env = Annotated[
    str | None,
    typer.Option(metavar="ENV_OR_TARGET", help="Replays on it give what was not stored."),
]

_MOST_SHOWN = 10
_FORMATS = {"jsonl": exports.to_jsonl, "atif": exports.to_atif, "minari": minari_export.to_minari}


def view(
    folder: Folder,
    env: Env = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="By default, the folder's own.")] = 0,
) -> None:
    """Serve a page with a recording's curves, tasks and transcripts, on this machine only."""
    import uvicorn  # These two are slow to import, and no other command needs them.

    from envshard.viewer.page import create_app

    recording, (own_port, token) = _open(folder), _address_of(folder)
    with _listen(port, own_port) as listener, _replayer(recording, env) as replayer:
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
        for each in _with_progress(_sound(recording, chosen), len(chosen), "Replaying"):
            why = each.why_not_replayable() if replayer.is_for(each) else "it is of another env"
            if why:
                skipped[why] += 1
                continue
            played += 1
            if found := replayer.find_difference(each):
                differing += 1
                if differing <= _MOST_SHOWN:
                    print(f"{each.id} differs at step {found.step}, in {one_line(found.what)}")
                    print(f"  recorded: {one_line(found.recorded)}")
                    print(f"  now:      {one_line(found.now)}")
    _print_left_out(skipped)
    if not played:
        raise ValueError(f"{folder} has no episode that can be played again")
    print(f"{played:,} played, {differing:,} different")
    if differing:
        raise typer.Exit(1)


def export(
    folder: Folder,
    out: Annotated[Path, typer.Argument(help="A new file, or for atif and minari a new folder.")],
    format: Annotated[str, typer.Option(metavar="|".join(_FORMATS))] = "jsonl",
    min_return: Annotated[float | None, typer.Option(help="Leave out lower returns.")] = None,
    ending: Annotated[
        list[str] | None, typer.Option(help="Only episodes that ended so (repeatable).")
    ] = None,
    env: Env = None,
) -> None:
    """Write a recording's episodes as JSON lines, ATIF trajectories or a Minari dataset."""
    endings = [each for each in stored.ENDINGS if each]
    if format not in _FORMATS:
        raise ValueError(f"--format must be one of {', '.join(_FORMATS)}, not {format}")
    if not set(ending or ()) <= set(endings):
        raise ValueError(f"--ending must be one of {', '.join(endings)}")
    if out.exists():
        raise ValueError(f"{out} exists already")
    recording = _open(folder)
    total, skipped = len(recording), Counter[str]()

    def chosen(replayer: Replayer | None) -> Iterator[RecordedEpisode]:
        for each in _with_progress(_sound(recording, recording), total, "Exporting"):
            score = each.total_reward
            is_too_low = min_return is not None and not (score is not None and score >= min_return)
            if is_too_low or each.ending not in (ending or endings):
                continue
            if format == "minari" and replayer and not replayer.is_for(each):
                skipped["it is of another env"] += 1
            elif format == "minari" and (why := minari_export.why_left_out(each)):
                skipped[why] += 1
            else:
                yield each

    parent = out.absolute().parent  # Minari fails on a relative path.
    parent.mkdir(parents=True, exist_ok=True)
    # The export is moved into place at the end, so that a failure leaves no partial one.
    with _replayer(recording, env) as replayer, tempfile.TemporaryDirectory(dir=parent) as scratch:
        count = _FORMATS[format](chosen(replayer), Path(scratch, out.name), replayer)
        _print_left_out(skipped)
        if not count:
            raise ValueError(
                f"none of the {total:,} episodes matches and can be written as {format}"
            )
        shutil.move(Path(scratch, out.name), out)
    print(f"wrote {count:,} of {total:,} episodes to {out}")


def _open(folder: Path) -> Recording:
    # The commands print these problems themselves.
    warnings.filterwarnings("ignore", ".*; (it is left out|only what is sound in it is read)")
    recording = envshard.recording.open(folder)
    for problem in recording.problems.values():
        print(f"envshard: {one_line(problem)}; it is left out", file=sys.stderr)
    if not recording.files():
        found = (
            path for depth in ("*/", "*/*/") for path in folder.glob(f"{depth}*{stored.SUFFIX}")
        )
        if runs := sorted({str(path.parent) for path in found}):
            raise ValueError(f"{folder} has no recording itself; name one of {', '.join(runs[:9])}")
    return recording


def _sound(recording: Recording, episodes: Iterable[RecordedEpisode]) -> Iterator[RecordedEpisode]:
    """Yields the episodes that can be read whole, and then prints what was damaged."""
    told = {*recording.problems}
    for each in episodes:
        with recording.noting(each.file):
            _ = each.turns, each.options, each.kwargs
            yield each
    for path in recording.problems.keys() - told:
        problem = one_line(recording.problems[path])
        print(f"envshard: {problem}; that part is left out", file=sys.stderr)


def _print_left_out(reasons: Counter[str]) -> None:
    for why, count in reasons.items():
        print(f"{count:,} left out; for each, {why}")


def _address_of(folder: Path) -> tuple[int, str]:
    """A port and a token. They are the same each time, so that a link outlives the server."""
    secret = secrets.token_urlsafe()
    with suppress(OSError):  # The user's home may be read-only.
        secret = kept_secret("view-key")
    digest = hmac.digest(secret.encode(), os.fsencode(folder.resolve()), "sha256")
    return 20_000 + int.from_bytes(digest[-2:]) % 10_000, digest[:16].hex()


def _listen(port: int, own_port: int) -> socket.socket:
    if not port:
        with suppress(OSError):  # If the folder's own port is taken, any free one will do.
            return socket.create_server(("127.0.0.1", own_port))
    return socket.create_server(("127.0.0.1", port))


@contextmanager
def _replayer(recording: Recording, env_or_target: str | None) -> Iterator[Replayer | None]:
    if env_or_target is None:
        yield None
        return
    envs = [file.header.env for file in recording.files()]

    def kwargs_of(env: str) -> Any:
        likely = [each for each in envs if each.id == env] or envs
        return values.decode(likely[0].kwargs) if likely else {}

    names = {each.id for each in envs}
    with closing(Replayer(env_or_target, kwargs_of(env_or_target), names)) as replayer:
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
