"""A blocking client's live view of a set of shards."""

import weakref
from collections.abc import Sequence
from typing import Any, Literal, Self

from gymnasium.vector import AutoresetMode

from envshard.core import requests
from envshard.core.pool import EnvInfo, ShardInfo
from envshard.core.slots import Stats
from envshard.core.state import Kind
from envshard.discovery.local import EnvName, LocalSource
from envshard.discovery.targets import parse_target
from envshard.driver import Driver
from envshard.env_settings import EnvSettings
from envshard.steps import Steps
from envshard.sync import arguments, shares
from envshard.sync.env import RemoteEnv
from envshard.sync.held import Held
from envshard.sync.results import Results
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
        merge_infos: bool = True,
    ) -> RemoteVectorEnv:
        """Exactly `n` fresh envs, spread evenly over the shards."""
        session, core = self._session, self._session.core
        n, mode = requests.check_count("n", n), AutoresetMode(autoreset_mode)
        if on_lost not in ("truncate", "raise"):
            raise ValueError(f"on_lost must be 'truncate' or 'raise', not {on_lost!r}")
        if not core.welcome.native_mode:
            holder = core.holder(Kind.VECTOR, Results(n), mode, on_lost == "truncate")
            held = Held(session, holder, arguments.per_env("kwargs", kwargs, n), self)
            return RemoteVectorEnv(held, merge_infos)
        shares.check_arguments(core.welcome.native_mode, mode, kwargs, merge_infos)
        with session:
            widths = shares.widths(n, core.count_lasting_shards() or 1)
        holder = core.holder(Kind.SHARE, Results(len(widths)), mode, on_lost == "truncate")
        return shares.SharedVectorEnv(Held(session, holder, [kwargs] * len(widths), self, widths))

    def env(self, *, kwargs: dict[str, Any] | None = None) -> RemoteEnv:
        """One fresh env."""
        session = self._session
        session.core.check_not_vectorized()
        holder = session.core.holder(Kind.VECTOR, Steps(session.driver.report_repr))
        return RemoteEnv(Held(session, holder, [kwargs], self))

    @property
    def env_info(self) -> EnvInfo:
        return self._session.core.env_info()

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
    vectorized: bool = False,
    concurrency: int | None = None,
) -> Pool:
    """Start shards as child processes, one for each CPU by default. They end with this process."""
    settings = EnvSettings(replayable, vectorized, concurrency)
    source = LocalSource.of(env, shards, kwargs, slots, step_timeout, settings)
    return Pool(Driver(source, len(source.ports), timeout, wait_timeout))
