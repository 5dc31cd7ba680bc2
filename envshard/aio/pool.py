"""An asyncio client's live view of a set of shards."""

import secrets
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from envshard.aio.episode import Episode, Group, begin_group, started
from envshard.aio.opening import Closes, Opening
from envshard.aio.session import LoopSession
from envshard.client import opening
from envshard.client.driver import Driver
from envshard.core import requests
from envshard.core.info import EnvInfo, ShardInfo, Stats
from envshard.formats import OBSERVATION, checkpoints, values
from envshard.net.stream import require_unix
from envshard.protocol import messages as m

Options = dict[str, Any] | None


class Pool(Closes):
    """Made by `connect` or `local`. It belongs to the event loop that opened it."""

    def __init__(self, driver: Driver) -> None:
        self._session = LoopSession(driver)
        self._finalizer = weakref.finalize(self, self._session.abandon)

    def episode(
        self, *, seed: int | None = None, options: Options = None, kwargs: Options = None
    ) -> Opening[Episode]:
        """Begin an episode on the least loaded shard, waiting its turn if all are full."""
        return Opening(partial(self._start_one, seed, options, kwargs))

    def group(
        self,
        n: int,
        *,
        seed: int | None = None,
        options: Options = None,
        kwargs: Options = None,
        check: bool = True,
    ) -> Opening[Group]:
        """Begin `n` copies of one episode, all or none, on as many shards as there are."""
        return Opening(
            partial(self._start, requests.check_count("n", n), seed, options, kwargs, check)
        )

    def restore(self, data: bytes) -> Opening[Episode]:
        """A copy of a saved episode, which continues from where `save` was called."""
        return Opening(partial(self._restore, data))

    def free_slots(self) -> int:
        """The number of free slots, minus the slots that episodes are already waiting for.

        Raises Unavailable if no shard takes new episodes.
        """
        return self._session.core.vacancies()

    @property
    def env_info(self) -> EnvInfo:
        return self._session.core.env_info()

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The env's tools, as OpenAI's function schemas."""
        return self.env_info.tools

    @property
    def shards(self) -> list[ShardInfo]:
        return self._session.core.shards()

    @property
    def stats(self) -> Stats:
        self._session.count_waiting()
        return self._session.core.stats()

    async def close(self) -> None:
        """Free every slot of this pool, and end its local shards."""
        self._finalizer.detach()
        await self._session.close()

    async def _start_one(self, seed: int | None, options: Options, kwargs: Options) -> Episode:
        return (await self._start(1, seed, options, kwargs, False))[0]

    async def _start(
        self, count: int, seed: int | None, options: Options, kwargs: Options, check: bool
    ) -> Group:
        session, core = self._session, self._session.core
        session.check_open()
        drawn = seed is None
        seed = secrets.randbits(31) if seed is None else seed
        reset, encoded = requests.reset(seed, options, drawn), core.encode_kwargs(kwargs)
        core.check_not_vectorized()
        if count > 1:
            core.check_fits(count, "group")
        indices = [next(session.indices) for _ in range(count)]
        slots = core.open(session.owner, dict.fromkeys(indices, encoded), core.wait_timeout)
        episodes = [Episode(session, slot, seed, self) for slot in slots]
        try:
            await begin_group(episodes, reset, check)
        except BaseException:
            await Group(episodes).close()
            raise
        return Group(episodes)

    async def _restore(self, data: bytes) -> Episode:
        session, core = self._session, self._session.core
        session.check_open()
        checkpoint = core.read_checkpoint(data, checkpoints.Episode)
        saved = checkpoint.owner
        assert isinstance(saved, checkpoints.Episode)
        (slot,) = core.restore(session.owner, checkpoint, core.wait_timeout, next(session.indices))
        core.ask(slot, m.Describe(0, 0, False), session.inbox)
        episode = Episode(session, slot, values.decode(saved.seed), self)
        episode.observation, episode.info = map(values.decode, (saved.observation, saved.info))
        await started([episode])
        if saved.lacks_observation:
            episode.observation = await episode.call(OBSERVATION)
        return episode


async def _open(make_driver: Callable[[], Driver]) -> Pool:
    require_unix("the asyncio client")
    pool = Pool(make_driver())
    session = pool._session
    try:
        while not session.driver.is_connected():
            session.progress.clear()
            await session.progress.wait()
    except BaseException:
        await pool.close()
        raise
    return pool


def _opening(start: opening.Start) -> Opening[Pool]:
    return Opening(partial(_open, start))


connect = opening.opener(opening.connect, _opening, __name__)
local = opening.opener(opening.local, _opening, __name__)
