"""A shard's flags. Each has a variable, which is how the operator and `envshard up` set them."""

import inspect
import ipaddress
import socket
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from envshard.env_settings import SETTINGS, EnvSettings, Setting
from envshard.targets.source import token_from_environment

Command = Callable[..., None]


def _option(name: str, text: str, **rest: Any) -> Any:
    variable = "ENVSHARD_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", envvar=variable, help=text, **rest)


_ENV_HELP = "A Gymnasium id, module:id or module:callable."
HOST, PORT = "127.0.0.1", 8000

Env = Annotated[str, typer.Argument(envvar="ENVSHARD_ENV", help=_ENV_HELP)]
Target = Annotated[str, typer.Argument(help="k8s://NAMESPACE/NAME, dns://HOST:PORT or URLs.")]
Host = Annotated[str, _option("host", "The address to listen on.")]
Port = Annotated[int, _option("port", "The port to listen on.", min=0, max=65535)]
NoAuth = Annotated[bool, _option("no-auth", "Serve beyond loopback without ENVSHARD_TOKEN.")]
Ca = Annotated[Path | None, typer.Option(help="The CA of shards with TLS (default: ENVSHARD_CA).")]
Tls = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Demand TLS, with its tls.crt and tls.key.")
]
AllowPlain = Annotated[
    bool, typer.Option("--allow-plain", help="With --tls, answer in plain text too.")
]
TwoTokens = Annotated[bool, _option("two-tokens", "Accept ENVSHARD_SECOND_TOKEN too.")]


def with_settings(*names: str) -> Callable[[Command], Command]:
    """Gives a command a flag for each of these settings, or for all, in place of its `settings`."""
    chosen = [SETTINGS[name] for name in names or SETTINGS]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_flags(**given: Any) -> None:
            values = {each.name: each.from_flag(given.pop(each.flag)) for each in chosen}
            command(settings=EnvSettings(**values), **given)

        own = inspect.signature(command).parameters
        parameters = [each for name, each in own.items() if name != "settings"]
        parameters += map(_parameter, chosen)
        vars(with_flags)["__signature__"] = inspect.Signature(parameters)
        with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_flags

    return decorate


def _parameter(setting: Setting) -> inspect.Parameter:
    about, default = setting.about, setting.as_flag(setting.default)
    metavar = "|".join(about.choices) if about.choices else about.metavar
    option = _option(setting.flag.replace("_", "-"), about.help, metavar=metavar, min=about.least)
    annotation = Annotated[str if isinstance(default, str) else setting.kind, option]  # type: ignore[valid-type]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(setting.flag, keyword, default=default, annotation=annotation)


def token_for(host: str, no_auth: bool) -> str | None:
    """The token to demand. Raises ValueError if others could reach `host` without one."""
    token = token_from_environment()
    if not (token or no_auth):
        try:
            addresses = [found[4][0] for found in socket.getaddrinfo(host or "0.0.0.0", None)]
        except OSError as error:
            raise ValueError(f"--host {host} is no address: {error}") from None
        if not all(ipaddress.ip_address(address).is_loopback for address in addresses):
            raise ValueError(f"refusing to serve on {host} without ENVSHARD_TOKEN or --no-auth")
    return token
