"""The episodes that HTTP clients name by id: their capacity, their order of steps, their expiry."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, cast

from envpod.api import values as json_values
from envshard import CapacityError, EnvError, EnvInfo, EpisodeLost, Unavailable, aio
from envshard.wire import CONTAINS, values

_CONNECT_SECONDS = 10.0
_ENDED_BYTES = 2**26
_ENDED_OVERHEAD = 2**12
_KEPT_KEYS = 1024

Step = tuple[Any, Any, bool, bool, dict[str, Any]]


class UnknownEpisode(LookupError):
    pass


class ReusedKey(Exception):
    pass


@dataclass(eq=False)
class Entry:
    episode: aio.Episode
    label: str
    touched: float = field(default_factory=monotonic)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    keys: OrderedDict[str, None] = field(default_factory=OrderedDict)
    last: tuple[str | None, Any, Any] = None, None, None  # A step's key, action and outcome.
    size: int = 0


class Episodes:
    def __init__(self, target: str, token: str | None, idle: float) -> None:
        self._target, self._token, self._idle = target, token, idle
        self._pool: aio.Pool | None = None
        self._connecting: asyncio.Task[aio.Pool] | None = None
        self._expiring: asyncio.Task[None] | None = None
        self._live: OrderedDict[Hashable, Entry] = OrderedDict()  # Least recently touched first.
        self._ended: OrderedDict[Hashable, Entry] = OrderedDict()  # For retries of a last step.
        self._ended_bytes = 0

    @property
    def connected(self) -> bool:
        return self._pool is not None

    async def pool(self) -> aio.Pool:
        if self._pool:
            return self._pool
        if self._connecting is None or self._connecting.done():
            self._connecting = asyncio.create_task(self._connect())
        return await asyncio.shield(self._connecting)

    async def served(self) -> EnvInfo:
        await self.pool()
        return self._served

    async def start(
        self,
        name: Hashable,
        seed: int | None,
        options: dict[str, Any] | None,
        kwargs: dict[str, Any] | None = None,
        *,
        label: str = "",
        make_room: Callable[[Entry], bool] | None = None,
    ) -> aio.Episode:
        """Begin an episode, in place of any of that name.

        A full pool raises CapacityError. With `make_room`, it first ends an episode for which that
        is true, or else waits.
        """
        pool = await self.pool()
        await self.end(name)
        if make_room:
            await self.reclaim(make_room, wanted=1)
        elif pool.free_slots() < 1:
            raise CapacityError(f"all {sum(each.slots for each in pool.shards)} slots are in use")
        episode = await pool.episode(seed=seed, options=options, kwargs=kwargs)
        await self.end(name)  # Another start of this name may have finished meanwhile.
        self._live[name] = Entry(episode, label)
        return episode

    def find(self, name: Hashable) -> Entry:
        if entry := self._live.get(name) or self._ended.get(name):
            return entry
        raise UnknownEpisode("there is no such episode, or it has expired")

    async def step(self, name: Hashable, action: Any, key: str | None = None) -> Step:
        """`action` is JSON. A step with the last step's `key` is answered again, not run again."""
        entry = self.find(name)
        async with entry.turn:
            self._touch(name, entry)
            if key not in entry.keys:
                await self._advance(name, entry, action, key)
            last_key, last_action, outcome = entry.last
            if key != last_key or (key is not None and json_values.dumps(action) != last_action):
                raise ReusedKey("this Idempotency-Key belongs to an earlier step or another action")
        if isinstance(outcome, Exception):
            raise outcome.with_traceback(None)
        return cast(Step, outcome)

    async def call(self, name: Hashable, attribute: str) -> Any:
        entry = self.find(name)
        async with entry.turn:
            self._touch(name, entry)
            return await entry.episode.call(attribute)

    async def end(self, name: Hashable) -> bool:
        """Returns whether the episode was under way."""
        if ended := self._ended.pop(name, None):
            self._ended_bytes -= ended.size
        if entry := self._live.pop(name, None):
            await entry.episode.close()
        return entry is not None

    async def reclaim(self, is_stale: Callable[[Entry], bool], wanted: int = 0) -> None:
        """End stale episodes until `wanted` slots are free, beyond those that are waited for."""
        with suppress(Unavailable):  # With no shard, ending an episode frees nothing.
            while self._pool and self._pool.free_slots() < wanted:
                idle = (name for name, entry in self._live.items() if not entry.turn.locked())
                stale = (name for name in idle if is_stale(self._live[name]))
                if not await self.end(next(stale, None)):
                    return

    async def close(self) -> None:
        for task in (self._connecting, self._expiring):
            if task:
                task.cancel()
        if self._pool:
            await self._pool.close()

    async def _connect(self) -> aio.Pool:
        pool = await aio.connect(self._target, token=self._token, timeout=_CONNECT_SECONDS)
        self._served = pool.env_info
        self._pool, self._expiring = pool, asyncio.create_task(self._expire())
        return pool

    async def _advance(self, name: Hashable, entry: Entry, action: Any, key: str | None) -> None:
        if isinstance(entry.last[2], EpisodeLost):
            raise entry.last[2].with_traceback(None)
        if self._live.get(name) is not entry:
            raise UnknownEpisode("the episode is over")
        checked = await self._check(entry, action)
        outcome: Step | Exception
        try:
            outcome = await entry.episode.step(checked)
        except (EnvError, EpisodeLost, CapacityError, Unavailable) as error:
            outcome = error
        entry.last = key, key is not None and json_values.dumps(action), outcome
        if key is not None:
            entry.keys[key] = None
            if len(entry.keys) > _KEPT_KEYS:
                entry.keys.popitem(last=False)
        self._touch(name, entry)
        if entry.episode.done and self._live.get(name) is entry:
            await self._retire(name, entry)

    async def _check(self, entry: Entry, action: Any) -> Any:
        space = self._served.action_space
        if not self._served.details.get("decides_actions"):
            return json_values.parse(space, action, "action")
        parsed = json_values.parse(json_values.with_any_text(space), action, "action")
        if not await entry.episode.call(CONTAINS, parsed):
            raise json_values.InvalidField("action", "the env's action space does not contain it")
        return parsed

    async def _retire(self, name: Hashable, entry: Entry) -> None:
        self._ended[name] = self._live.pop(name)
        entry.size = _ENDED_OVERHEAD + len(
            values.encode_info([entry.episode.observation, entry.episode.info])
        )
        self._ended_bytes += entry.size
        while self._ended_bytes > _ENDED_BYTES:
            await self.end(next(iter(self._ended)))

    def _touch(self, name: Hashable, entry: Entry) -> None:
        if self._live.get(name) is entry:
            entry.touched = monotonic()
            self._live.move_to_end(name)

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(min(1.0, self._idle / 4))
            for table in (self._live, self._ended):
                while table:
                    name, entry = next(iter(table.items()))
                    if entry.touched + self._idle > monotonic():
                        break
                    if entry.turn.locked() and table is self._live:
                        self._touch(name, entry)  # A slow step is no idleness.
                    else:
                        await self.end(name)
