"""The `envpod` command."""

import asyncio
import json
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import asdict

from envpod import logs
from envpod.auth import Tokens
from envpod.settings import Settings
from envpod.supervisor.shard import run_shard
from envpod.tls import Certificate
from envshard.cli import flags
from envshard.cli.running import new_app, run_app
from envshard.env_settings import EnvSettings, parse_names
from envshard.errors import EnvError, StartFailure, with_own_line
from envshard.local_shards import snapshot_key
from envshard.local_shards.source import listen
from envshard.net.stream import require_unix

app = new_app("Serve envs. The token comes from ENVSHARD_TOKEN.")


@app.command()
@flags.with_settings()
def serve(
    env: flags.Env,
    settings: EnvSettings,
    host: flags.Host = flags.HOST,
    port: flags.Port = flags.PORT,
    no_auth: flags.NoAuth = False,
    two_tokens: flags.TwoTokens = False,
    trial_reset: Annotated[
        bool, typer.Option("--trial-reset", help="Reset the env once before serving.")
    ] = False,
    tls: flags.Tls = None,
    allow_plain: flags.AllowPlain = False,
) -> None:
    """Run one shard."""
    certificate = Certificate(tls, not allow_plain) if tls else None
    whole = Settings(
        env,
        **asdict(settings),
        trial_reset=trial_reset,
        name=os.environ.get("ENVSHARD_NAME") or socket.gethostname(),
        snapshot_key=_snapshot_key(settings.snapshot_mode),
        code=os.environ.get("ENVSHARD_CODE") or None,
        factory_fd=_inherited("FACTORY_FD"),
        shared_fds=tuple(map(int, parse_names(os.environ.pop("ENVSHARD_SHARED_FDS", "")))),
        template_fd=_inherited("TEMPLATE_FD"),
        trial_fd=_inherited("TRIAL_FD"),
        cpu=_inherited("CPU"),
    )
    listener, tokens = _prepare(host, port, no_auth, two_tokens)
    siblings = parse_names(os.environ.pop("ENVSHARD_SIBLINGS", ""))
    parent = None if (fd := _inherited("PARENT_FD")) is None else socket.socket(fileno=fd)
    try:
        asyncio.run(run_shard(whole, listener, tokens, parent, siblings, certificate))
    except EnvError as error:
        if parent:  # The parent shows the error, so that many shards do not each print it.
            with suppress(OSError):
                parent.sendall(json.dumps(StartFailure.of(error)).encode())
            sys.exit(1)
        if path := os.environ.get("ENVSHARD_TERMINATION_LOG"):
            print(error.remote_traceback, end="", file=sys.stderr)
            Path(path).write_text(with_own_line(error))
        raise


@app.command()
@flags.with_settings("idle")
def gateway(
    target: flags.Target,
    settings: EnvSettings,
    host: flags.Host = flags.HOST,
    port: flags.Port = flags.PORT,
    no_auth: flags.NoAuth = False,
    drain: Annotated[
        float,
        typer.Option(envvar="ENVSHARD_DRAIN", min=0, help="How long SIGTERM waits for clients."),
    ] = 0,
    peers: Annotated[
        str | None,
        typer.Option(envvar="ENVSHARD_PEERS", help="Gateways that replace it: dns:// or URLs."),
    ] = None,
    wait_for_shards: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How long a request waits for a shard.")
    ] = 0,
    two_tokens: flags.TwoTokens = False,
    tls: flags.Tls = None,
    allow_plain: flags.AllowPlain = False,
    ca: flags.Ca = None,
) -> None:
    """Serve the JSON routes over a whole set of shards, with balance and recovery."""
    from envpod.gateway.run import GatewaySettings, run_gateway  # A shard starts faster without.

    listener, tokens = _prepare(host, port, no_auth, two_tokens)
    own = GatewaySettings(target, settings.idle, drain, peers, wait_for_shards, ca)
    asyncio.run(
        run_gateway(own, listener, tokens, Certificate(tls, not allow_plain) if tls else None)
    )


@app.command(hidden=True)
def unpack(
    parts: Path, into: Path, digest: Annotated[str, typer.Option()], requirements: str | None = None
) -> None:
    """In a pod's init container: unpack `spec.code`, and install its requirements."""
    from envpod.unpack import prepare

    prepare(parts, into, digest, requirements)


def _snapshot_key(mode: str) -> str:
    """Removes the key from the environment, which the env and its children would inherit."""
    key = "" if mode == "never" else snapshot_key.local_key()
    os.environ.pop(snapshot_key.VARIABLE, None)
    return key


def _inherited(name: str) -> int | None:
    """A number from the process that started this local shard."""
    found = os.environ.pop(f"ENVSHARD_{name}", None)
    return None if found is None else int(found)


def _prepare(host: str, port: int, no_auth: bool, two_tokens: bool) -> tuple[socket.socket, Tokens]:
    require_unix("envpod")
    import resource  # Windows has none.

    logs.configure("envpod", "envshard", "uvicorn", "asyncio")
    with suppress(ValueError, OSError):  # The usual soft limit is far below 8,192 connections.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2**16, hard)), hard))
    token = flags.token_for(host, no_auth)
    listener = (
        listen(host, port) if (fd := _inherited("LISTEN_FD")) is None else socket.socket(fileno=fd)
    )
    second = os.environ.get("ENVSHARD_SECOND_TOKEN", "").strip() if two_tokens else None
    return listener, [*filter(None, (token, second))] if token else []


def main() -> None:
    run_app(app, "envpod")
