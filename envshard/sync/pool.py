"""A blocking client's live view of a set of shards."""

import weakref
from collections.abc import Sequence
from typing import Any, Literal, Self

from gymnasium.vector import AutoresetMode

from envshard.core import requests
from envshard.core.pool import ShardInfo
from envshard.core.slots import Stats
from envshard.discovery.local import EnvName, LocalSource
from envshard.discovery.targets import parse_target
from envshard.driver import Driver
from envshard.sync import arguments
from envshard.sync.env import RemoteEnv
from envshard.sync.held import Held
from envshard.sync.session import Session
from envshard.sync.vector import RemoteVectorEnv


class Pool:
    """Made by `connect` or `local`. Threads may share it, but not its vectors and envs."""

    def __init__(self, driver: Driver) -> None:
        self._session = session = Session(driver)
        self._finalizer = weakref.finalize(self, session.close_when_safe)
        try:
            with session:
                session.wait(driver.is_connected)
        except BaseException:
            self.close()
            raise

    def vector(
        self,
        n: int,
        *,
        kwargs: dict[str, Any] | Sequence[dict[str, Any] | None] | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        on_lost: Literal["truncate", "raise"] = "truncate",
    ) -> RemoteVectorEnv:
        """Exactly `n` fresh envs, spread evenly over the shards."""
        each = arguments.per_env("kwargs", kwargs, requests.check_count("n", n))
        mode = AutoresetMode(autoreset_mode)
        if on_lost not in ("truncate", "raise"):
            raise ValueError(f"on_lost must be 'truncate' or 'raise', not {on_lost!r}")
        return RemoteVectorEnv(Held(self._session, each, self), mode, on_lost)

    def env(self, *, kwargs: dict[str, Any] | None = None) -> RemoteEnv:
        """One fresh env."""
        return RemoteEnv(Held(self._session, [kwargs], self))

    @property
    def shards(self) -> list[ShardInfo]:
        with self._session:
            self._session.wait(lambda: False, timeout=0)
            return self._session.core.shards()

    @property
    def stats(self) -> Stats:
        return self._session.core.stats()

    def close(self) -> None:
        """Free every slot of this pool, and end its local shards."""
        self._finalizer.detach()
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(
    target: str | Sequence[str],
    *,
    token: str | None = None,
    min_shards: int = 1,
    timeout: float = 60,
    wait_timeout: float = 1800,
) -> Pool:
    """Connect to `k8s://NAMESPACE/NAME`, `dns://HOST:PORT`, or `http(s)://` URLs.

    `timeout` bounds connecting and finding a vector's slots, and `wait_timeout` a recovery's wait
    for a shard. The token comes from the argument, then ENVSHARD_TOKEN, then the set's Secret.
    """
    return Pool(Driver(parse_target(target, token), min_shards, timeout, wait_timeout))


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
) -> Pool:
    """Start shards as child processes, one for each CPU by default. They end with this process."""
    source = LocalSource.of(env, shards, kwargs, slots, step_timeout, replayable)
    return Pool(Driver(source, len(source.ports), timeout, wait_timeout))
