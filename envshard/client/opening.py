"""The arguments of `connect` and `local`, for the blocking client and the asyncio one alike.

Each function checks its arguments, and returns a function that starts the pool's driver.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Literal, ParamSpec, TypeVar

from envshard.client.driver import Driver
from envshard.client.options import PoolOptions
from envshard.env_settings import EnvSettings
from envshard.local_shards.source import EnvName, LocalSource
from envshard.net.trust import CaFile
from envshard.recording.settings import RecordArgument, record_of
from envshard.targets.parsing import parse_target

Start = Callable[[], Driver]
P = ParamSpec("P")
T = TypeVar("T")


def connect(
    target: str | Sequence[str],
    *,
    token: str | None = None,
    min_shards: int = 1,
    timeout: float = 60,
    wait_timeout: float = 1800,
    on_new_code: Literal["warn", "raise"] = "warn",
    name: str | None = None,
    record: RecordArgument = None,
    ca: CaFile = None,
) -> Start:
    """Connect to `k8s://NAMESPACE/NAME`, `dns://HOST:PORT`, or `http(s)://` URLs.

    `timeout` limits the wait to connect, and to get a vector's slots. `wait_timeout` limits a
    recovery's wait for a shard, and an episode's wait for a slot.
    The token comes from the argument, then ENVSHARD_TOKEN, then the set's Secret.
    Others see `name` as the owner of this pool's slots; by default it is user@host:process.
    """
    options = PoolOptions(
        min_shards, timeout, wait_timeout, on_new_code, name, record_of(record), ca
    )
    return lambda: Driver(parse_target(target, token, ca), options)


def local(
    env: EnvName,
    *,
    shards: int | None = None,
    kwargs: dict[str, Any] | None = None,
    slots: int = 1024,
    step_timeout: float = 60,
    replayable: bool = True,
    timeout: float = 60,
    wait_timeout: float = 1800,
    vectorized: bool = False,
    concurrency: int | None = None,
    snapshots: Literal["auto", "never", "periodic", "step"] = "auto",
    reuse: bool = True,
    on_new_code: Literal["warn", "raise"] = "warn",
    isolation: Literal["none", "process"] = "none",
    instance_memory: str | None = None,
    context: Literal["spawn", "fork"] = "spawn",
    sandbox_images: Sequence[str] | None = None,
    sandbox_hosts: Sequence[str] | None = None,
    sandbox_memory: str = "2Gi",
    sandbox_disk: str = "1Gi",
    sandbox_runtime: Literal["native", "gvisor"] = "native",
    record: RecordArgument = None,
) -> Start:
    """Start shards as child processes, one for each CPU by default. They end with this process."""
    settings, recording = EnvSettings.among(locals()), record_of(record)

    def start() -> Driver:
        source = LocalSource.of(env, shards, kwargs, context, settings)
        waits = timeout, wait_timeout
        return Driver(source, PoolOptions(len(source.ports), *waits, on_new_code, record=recording))

    return start


def opener(
    arguments: Callable[P, Start], finish: Callable[[Start], T], module: str
) -> Callable[P, T]:
    """Makes a client's `connect` or `local`, to be published in `module`."""

    @wraps(arguments)
    def open_pool(*args: P.args, **kwargs: P.kwargs) -> T:
        return finish(arguments(*args, **kwargs))

    open_pool.__module__ = module  # Where pickle looks for the function.
    return open_pool
