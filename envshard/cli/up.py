"""`envshard up`."""

import signal
import threading
from typing import Annotated

import typer

from envshard.cli import flags
from envshard.client.driver import Driver
from envshard.client.options import PoolOptions
from envshard.env_settings import EnvSettings
from envshard.local_shards.source import LocalSource
from envshard.sync.pool import Pool
from envshard.targets.source import http_url


@flags.with_settings()
def up(
    env: flags.Env,
    shards: Annotated[int, typer.Option(min=1, help="How many shards to serve.")],
    settings: EnvSettings,
    host: flags.Host = flags.HOST,
    port: flags.Port = flags.PORT,
    no_auth: flags.NoAuth = False,
) -> None:
    """Serve local shards on consecutive ports until interrupted."""
    variables = settings.variables() | {"ENVSHARD_ENV": env, "ENVSHARD_HOST": host}
    variables["ENVSHARD_NO_AUTH"] = str(no_auth)
    start_timeout = settings.start_timeout
    token = flags.token_for(host, no_auth)
    ports = range(port, port + shards) if port else [0] * shards
    variables["ENVSHARD_SIBLINGS"] = ",".join(http_url(host, each) for each in ports if each)
    source = LocalSource(env, {**variables, "ENVSHARD_LOG_LEVEL": "warning"}, token, ports, host)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.default_int_handler)
    try:
        with Pool(Driver(source, PoolOptions(shards, start_timeout + 60, start_timeout))) as pool:
            print(",".join(sorted(shard.url for shard in pool.shards)), flush=True)
            threading.Event().wait()
    except KeyboardInterrupt:
        source.close()
