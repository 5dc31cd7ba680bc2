"""The episodes that HTTP clients name by id: their capacity, their order of steps, their expiry."""

import asyncio
import copy
import hashlib
import logging
import secrets
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple, cast

from envpod.api import values as json_values
from envshard import CapacityError, EnvError, EnvInfo, EpisodeLost, Unavailable, aio
from envshard.errors import UsageError
from envshard.formats import CONTAINS, values
from envshard.net.trust import CaFile

log = logging.getLogger("envpod")

_CONNECT_SECONDS = 10.0
_ENDED_BYTES = 2**26
_ENDED_OVERHEAD = 2**12
_KEPT_KEYS, _KEY_BYTES = 1024, 400
_REFUSAL_SECONDS = 2.0  # For this long, a start that was refused counts as demand.

Step = tuple[Any, Any, bool, bool, dict[str, Any]]


class UnknownEpisode(LookupError):
    pass


class ReusedKey(Exception):
    pass


class LastStep(NamedTuple):
    key: str | None = None  # Its Idempotency-Key.
    action_hash: bytes | None = None
    outcome: Any = None


@dataclass(eq=False)
class Entry:
    episode: aio.Episode
    label: str
    touched: float = field(default_factory=monotonic)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    keys: OrderedDict[str, None] = field(default_factory=OrderedDict)
    last: LastStep = field(default_factory=LastStep)
    size: int = 0
    is_usual: bool = True  # The episode has no kwargs or options, which might change its spaces.
    action_space: Any = None

    def remember(self, last: LastStep) -> None:
        self.last = last
        if last.key is not None:
            self.keys[last.key] = None
            if len(self.keys) > _KEPT_KEYS:
                self.keys.popitem(last=False)


class Episodes:
    def __init__(
        self,
        target: str,
        token: str | None,
        idle: float,
        name: str,
        wait_for_shards: float = 0,
        ca: CaFile = None,
    ) -> None:
        """`wait_for_shards` is how many seconds a request waits if there is no shard."""
        self._name, self._wait_for_shards, self._ca = name, wait_for_shards, ca
        self._waiting = 0
        self._refused_at: deque[float] = deque(maxlen=2**14)
        self._is_closed = False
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

    @property
    def live_count(self) -> int:
        return len(self._live)

    @property
    def lost_count(self) -> int:
        return self._pool.stats.lost if self._pool else 0

    def wanted(self) -> int:
        """How many more slots could be used now."""
        refused = sum(at > monotonic() - _REFUSAL_SECONDS for at in self._refused_at)
        try:
            queued = max(0, -self._pool.free_slots()) if self._pool else 0
        except Unavailable:
            queued = len(self._live)
        return self._waiting + refused + queued

    async def connect(self) -> aio.Pool:
        self._check_open()
        if self._pool:
            return self._pool
        if self._connecting is None or self._connecting.done():
            self._connecting = asyncio.create_task(self._connect())
        await asyncio.wait([connecting := self._connecting])
        self._check_open()
        return connecting.result()

    async def served(self) -> EnvInfo:
        if not self._pool:
            await self._wait_for_pool()
        return self._served

    def new_id(self) -> str:
        return secrets.token_hex(16)

    async def start(
        self,
        name: Hashable,
        seed: int | None,
        options: dict[str, Any] | None,
        kwargs: dict[str, Any] | None = None,
        *,
        label: str = "",
        make_room: Callable[[Entry], bool] | None = None,
        is_kept: bool = True,
    ) -> aio.Episode:
        """Begin an episode, in place of any of that name. One that `is_kept` outlives its gateway.

        A full pool raises CapacityError. With `make_room`, a full pool ends an episode for which
        `make_room` is true instead, or waits for a slot if there is no such episode.
        """
        pool = await self._wait_for_pool()
        await self._end(name)
        if make_room:
            await self.reclaim(make_room, wanted=1)
        elif pool.free_slots() < 1:
            self._refused_at.append(monotonic())
            log.warning("refused an episode to an HTTP client: every slot is in use")
            raise CapacityError(f"all {sum(each.slots for each in pool.shards)} slots are in use")
        try:
            episode = await pool.episode(seed=seed, options=options, kwargs=kwargs)
        except UsageError:
            self._check_open()
            raise
        await self._end(name)  # Another start of this name may have finished meanwhile.
        self._live[name] = self._new_entry(episode, label, not (kwargs or options))
        return episode

    async def find(self, name: Hashable) -> Entry:
        if entry := self._live.get(name) or self._ended.get(name):
            return entry
        raise UnknownEpisode("there is no such episode, or it has expired")

    async def step(self, name: Hashable, action: Any, key: str | None = None) -> Step:
        """`action` is JSON. A step with the last step's `key` is answered again, not run again."""
        return await self._step(name, await self.find(name), action, key)

    async def call(self, name: Hashable, attribute: str) -> Any:
        return await self._call(name, await self.find(name), attribute)

    async def end(self, name: Hashable) -> bool:
        """Returns whether the episode was under way."""
        return await self._end(name)

    async def reclaim(self, is_stale: Callable[[Entry], bool], wanted: int = 0) -> None:
        """End stale episodes until `wanted` slots are free, beyond those that are waited for."""
        with suppress(Unavailable):  # With no shard, ending an episode frees nothing.
            while self._pool and self._pool.free_slots() < wanted:
                idle = (name for name, entry in self._live.items() if not entry.lock.locked())
                stale = (name for name in idle if is_stale(self._live[name]))
                if not await self._end(next(stale, None)):
                    return

    async def close(self) -> None:
        self._is_closed = True
        for task in (self._connecting, self._expiring):
            if task:
                task.cancel()
        if self._pool:
            await self._pool.close()

    def _new_entry(self, episode: aio.Episode, label: str, is_usual: bool) -> Entry:
        return Entry(episode, label, is_usual=is_usual)

    async def _end(self, name: Hashable) -> bool:
        self._drop_ended(name)
        if entry := self._live.pop(name, None):
            await entry.episode.close()
        return entry is not None

    def _drop_ended(self, name: Hashable) -> Entry | None:
        if ended := self._ended.pop(name, None):
            self._ended_bytes -= ended.size
        return ended

    def _check_open(self) -> None:
        if self._is_closed:
            raise Unavailable("this server is shutting down")

    async def _wait_for_pool(self) -> aio.Pool:
        """A request that waits here counts as demand, so the operator wakes an autoscaled set."""
        if not self._wait_for_shards:
            return await self.connect()
        deadline = monotonic() + self._wait_for_shards
        self._waiting += 1
        try:
            while True:
                try:
                    pool = await self.connect()
                    pool.free_slots()  # Raises Unavailable while there is no shard.
                    return pool
                except Unavailable:
                    if self._is_closed or monotonic() > deadline:
                        raise
                await asyncio.sleep(0.2)
        finally:
            self._waiting -= 1

    async def _connect(self) -> aio.Pool:
        pool = await aio.connect(
            self._target,
            token=self._token,
            timeout=_CONNECT_SECONDS,
            name=self._name,
            record=False,
            ca=self._ca,
        )
        self._served = pool.env_info
        self._pool, self._expiring = pool, asyncio.create_task(self._expire())
        return pool

    async def _step(self, name: Hashable, entry: Entry, action: Any, key: str | None) -> Step:
        async with entry.lock:
            self._touch(name, entry)
            if key not in entry.keys:
                await self._advance(name, entry, action, key)
            last_key, last_action, outcome = entry.last
            if key != last_key or (key is not None and hash_action(action) != last_action):
                raise ReusedKey("this Idempotency-Key belongs to an earlier step or another action")
        return answer(outcome)

    async def _call(self, name: Hashable, entry: Entry, attribute: str) -> Any:
        async with entry.lock:
            self._touch(name, entry)
            return await entry.episode.call(attribute)

    async def _advance(self, name: Hashable, entry: Entry, action: Any, key: str | None) -> None:
        if isinstance(entry.last.outcome, EpisodeLost):
            raise copy.copy(entry.last.outcome)
        if self._live.get(name) is not entry:
            raise UnknownEpisode("the episode is over")
        checked = await self._check(entry, action)
        await self._run(name, entry, checked, LastStep(key, hash_action(action)))

    async def _run(self, name: Hashable, entry: Entry, action: Any, asked: LastStep) -> None:
        outcome: Step | Exception
        try:
            outcome = await entry.episode.step(action)
        except (EnvError, EpisodeLost) as error:
            error.actions = error.options = None  # No response shows them, and they may be large.
            outcome = error.with_traceback(None)
        except (CapacityError, Unavailable) as error:
            outcome = error.with_traceback(None)
        except UsageError:
            self._check_open()
            raise
        entry.remember(asked._replace(outcome=outcome))
        self._touch(name, entry)
        if entry.episode.done and self._live.get(name) is entry:
            self._retire(name, self._live.pop(name))

    async def _check(self, entry: Entry, action: Any) -> Any:
        if entry.action_space is None:
            usual = self._served.action_space
            entry.action_space = usual if entry.is_usual else await entry.episode.action_space()
        space = entry.action_space
        if not self._served.details.get("decides_actions"):
            return json_values.parse(space, action, "action")
        parsed = json_values.parse(json_values.with_any_text(space), action, "action")
        if not await entry.episode.call(CONTAINS, parsed):
            raise json_values.InvalidField("action", "the env's action space does not contain it")
        return parsed

    def _retire(self, name: Hashable, entry: Entry) -> None:
        self._ended[name], outcome = entry, entry.last.outcome
        if isinstance(outcome, Exception):
            outcome = entry.episode.observation, entry.episode.info, str(outcome), vars(outcome)
        kept = len(values.encode_info([repr(name), entry.label, *outcome]))
        entry.size = _ENDED_OVERHEAD + _KEY_BYTES * len(entry.keys) + kept
        self._ended_bytes += entry.size
        while self._ended_bytes > _ENDED_BYTES:
            self._drop_ended(next(iter(self._ended)))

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
                    if entry.lock.locked() and table is self._live:
                        self._touch(name, entry)  # An episode in a slow step is not idle.
                    else:
                        await self._end(name)


def answer(outcome: Any) -> Step:
    if isinstance(outcome, Exception):
        raise copy.copy(outcome)  # The stored error must not gain this request's traceback.
    return cast(Step, outcome)


def hash_action(action: Any) -> bytes:
    return hashlib.sha256(json_values.dumps(action).encode()).digest()
