"""A blocking client's live view of a set of shards."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

from gymnasium.vector import AutoresetMode

from envshard.client import opening
from envshard.client.driver import Driver
from envshard.client.steps import StepInbox
from envshard.core import requests
from envshard.core.info import EnvInfo, ShardInfo, Stats
from envshard.core.slots.state import Kind, Slot
from envshard.core.steps.blocks import Owner
from envshard.formats import checkpoints
from envshard.sync import arguments, saved_rows, shares
from envshard.sync.env import RemoteEnv
from envshard.sync.owned import OwnedSlots
from envshard.sync.results import Results
from envshard.sync.session import BlockingSession
from envshard.sync.vector import RemoteVectorEnv

Opener = Callable[[Owner], list[Slot]]


class Pool:
    """Made by `connect` or `local`. Threads may share it, but not its vectors and envs."""

    def __init__(self, driver: Driver) -> None:
        self._session = session = BlockingSession(driver)
        self._finalizer = weakref.finalize(self, session.close_when_safe)
        try:
            with session:
                session.wait(driver.is_connected)
                session.waited_seconds = 0.0  # That wait was for shards, not for envs.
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
        read_only: Sequence[str] | None = None,
        copy: bool = True,
        observation_mode: Literal["same", "different"] = "same",
    ) -> RemoteVectorEnv:
        """Exactly `n` fresh envs, spread evenly over the shards.

        With `copy=False`, each `step` and `reset` writes its observations into the same arrays.
        """
        core = self._session.core
        n, mode = requests.check_count("n", n), AutoresetMode(autoreset_mode)
        if on_lost not in ("truncate", "raise"):
            raise ValueError(f"on_lost must be 'truncate' or 'raise', not {on_lost!r}")
        if observation_mode not in ("same", "different"):
            raise ValueError(
                f"observation_mode must be 'same' or 'different', not {observation_mode!r}"
            )
        with self._session:
            core.check_fits(n, "vector")
        widths = [1] * n
        if core.env.native_mode:
            shares.check_arguments(core.env.native_mode, mode, kwargs, merge_infos)
            with self._session:
                widths = shares.widths(n, core.count_lasting_shards() or 1)
        each = arguments.per_env("kwargs", kwargs, len(widths))
        names = requests.check_names(read_only)
        settings = checkpoints.Vector(
            mode.value, on_lost, merge_infos, [], names, bool(copy), observation_mode
        )
        return self._vector(len(widths), settings, self._opener(each, widths))

    def env(self, *, kwargs: dict[str, Any] | None = None, reuse: bool = False) -> RemoteEnv:
        """One fresh env. With `reuse`, the env is meant for one episode, and may be an instance
        that an earlier episode used."""
        self._session.core.check_not_vectorized()
        return self._env(self._opener([kwargs], [1]), kind=Kind.EPISODE if reuse else Kind.VECTOR)

    def restore(self, data: bytes) -> Any:
        """A copy of a saved vector or env, which continues from where `save` was called.

        An episode's checkpoint gives a single env.
        """
        core, timeout = self._session.core, self._session.driver.timeout
        with self._session:
            kinds = checkpoints.Vector, checkpoints.Env, checkpoints.Episode
            checkpoint = core.read_checkpoint(data, *kinds)
        self._session.driver.show_warnings()
        opener = partial(core.restore, checkpoint=checkpoint, timeout=timeout)
        if isinstance(saved := checkpoint.owner, checkpoints.Vector):
            return self._vector(len(saved.rows), saved, opener)
        return self._env(opener, isinstance(saved, checkpoints.Env) and saved.needs_reset)

    @property
    def env_info(self) -> EnvInfo:
        return self._session.core.env_info()

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The env's tools, as OpenAI's function schemas."""
        return self.env_info.tools

    @property
    def shards(self) -> list[ShardInfo]:
        with self._session:
            self._session.wait(lambda: False, timeout=0)
            return self._session.core.shards()

    @property
    def stats(self) -> Stats:
        return replace(self._session.core.stats(), waited_seconds=self._session.waited_seconds)

    def close(self) -> None:
        """Free every slot of this pool, and end its local shards."""
        self._finalizer.detach()
        self._session.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled pool connects to the same shards, and holds their token."""
        driver = self._session.driver
        target, token = driver.source.address()
        options: dict[str, Any] = vars(driver.options) | {"min_shards": 1, "token": token}
        options["record"] = driver.options.record or False
        return partial(connect, **options), (target,)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _opener(self, kwargs: Sequence[Any], widths: list[int]) -> Opener:
        core, timeout = self._session.core, self._session.driver.timeout
        encoded = dict(enumerate(map(core.encode_kwargs, kwargs)))
        return partial(core.open, kwargs=encoded, timeout=timeout, widths=widths)

    def _vector(self, count: int, settings: checkpoints.Vector, opener: Opener) -> RemoteVectorEnv:
        """`settings` has rows only if it comes from a checkpoint."""
        core, mode = self._session.core, AutoresetMode(settings.autoreset_mode)
        kind = Kind.SHARE if core.env.native_mode else Kind.VECTOR
        owner = core.owner(kind, Results(count), mode, settings.on_lost == "truncate")
        saved_rows.restore(owner, settings.rows)
        owned = OwnedSlots(
            self._session,
            owner,
            partial(opener, owner),
            self,
            settings.observation_mode == "different",
        )
        return (shares.SharedVectorEnv if kind is Kind.SHARE else RemoteVectorEnv)(owned, settings)

    def _env(self, opener: Opener, needs_reset: bool = True, kind: Kind = Kind.VECTOR) -> RemoteEnv:
        session = self._session
        owner = session.core.owner(kind, StepInbox(session.driver.report_repr))
        return RemoteEnv(OwnedSlots(session, owner, partial(opener, owner), self), needs_reset)


def _open(start: opening.Start) -> Pool:
    return Pool(start())


connect = opening.opener(opening.connect, _open, __name__)
local = opening.opener(opening.local, _open, __name__)
