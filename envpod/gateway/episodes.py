"""A gateway's episodes. Each is kept on its shard too, so any gateway can go on with it."""

import asyncio
import hashlib
import logging
import secrets
import zlib
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from envpod.api.episodes import (
    Entry,
    Episodes,
    LastStep,
    Step,
    UnknownEpisode,
    answer,
    hash_action,
)
from envpod.gateway import memos
from envshard import EnvShardError, EpisodeLost, Unavailable, aio
from envshard.aio.keeping import Answer, Found, Keeper, KeptEpisode
from envshard.errors import UsageError
from envshard.formats import values

log = logging.getLogger("envpod")

T = TypeVar("T")

after_response: ContextVar[list[Callable[[], None]]] = ContextVar("after_response")
"""The functions to call once the response to the current HTTP request has been written."""

_TRIES = 8  # A request is tried again if another gateway takes its episode meanwhile.
_ORPHANS_AT_ONCE = 64
_LOST = "the episode is lost: its shard and its gateway both died, or it expired long ago"
_UNSURE = (
    "the episode is lost: its gateway died while it answered a step with this action, so this may"
    " be a retry or a new step. An Idempotency-Key tells them apart"
)


class _Over:
    """Stands for an episode that has ended on another gateway."""

    done, observation, info = True, None, None

    async def call(self, name: str) -> None:
        raise UsageError("the episode is over")


_NO_EPISODE: Any = _Over()


@dataclass(eq=False)
class _Entry(Entry):
    kept: KeptEpisode | None = None
    is_taken: bool = False
    # How far another gateway got in answering the last step, if that step had no key.
    answer: Answer = Answer.SENT


class GatewayEpisodes(Episodes):
    """The tables are keyed by the SHA-256 of each name, which is all that shards know of it."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.adopted_count = 0
        self.takes_orphans = True
        self._mark = secrets.token_hex(4)  # Tells this gateway's episode ids from those of others.
        self._keeper: Keeper
        self._fetching: dict[bytes, asyncio.Task[bool]] = {}
        self._orphans: dict[bytes, None] = {}
        self._adopters: set[asyncio.Task[None]] = set()

    def new_id(self) -> str:
        return _with_check(super().new_id() + self._mark)

    async def start(
        self, name: Hashable, *arguments: Any, is_kept: bool = True, **rest: Any
    ) -> Any:
        key = _key(name)
        if not is_kept:
            return await super().start(key, *arguments, **rest)
        # The client chose this name, so a shard may keep an earlier episode under it.
        if not isinstance(name, str):
            await self._wait_for_pool()
            if fetching := self._fetching.get(key):
                await asyncio.wait([fetching])
            await self._end(key)
            self._keeper.forget(key)
        episode = await super().start(key, *arguments, **rest)
        entry: Any = self._live[key]
        entry.kept = self._keeper.keep(key, episode, partial(memos.of_episode, entry))
        async with entry.lock:  # Once the shard answers, it has the base that `keep` sent.
            with suppress(EnvShardError):  # The first step will report the error.
                entry.action_space = await episode.action_space()
        return episode

    async def find(self, name: Hashable) -> Entry:
        key = _key(name)
        is_lost = not await self._fetch(key) and self._is_of_another_gateway(name)
        if is_lost and key not in self._ended:
            self._lose(key, _Entry(_NO_EPISODE, ""), _LOST)
        return await super().find(key)

    async def step(self, name: Hashable, action: Any, key: str | None = None) -> Step:
        hashed = _key(name)

        async def attempt(entry: _Entry) -> Step:
            before, entry.answer = entry.answer, Answer.SENT
            may_be_retry = key is None and before is not Answer.SENT
            try:
                if may_be_retry and entry.last.action_hash == hash_action(action):
                    if before is Answer.SENDING and self._live.get(hashed) is entry:
                        self._lose(hashed, self._live.pop(hashed), _UNSURE)
                    return answer(entry.last.outcome)
                return await self._step(hashed, entry, action, key)
            finally:
                if key is None and entry.kept:
                    # A closed gateway must not answer: the shard would not hear of it, and the next
                    # gateway would give the same answer again.
                    self._check_open()
                    entry.kept.note(Answer.SENDING)
                    _after_response(partial(entry.kept.note, Answer.SENT))

        return await self._as_owner(name, attempt)

    async def call(self, name: Hashable, attribute: str) -> Any:
        async def attempt(entry: _Entry) -> Any:
            value = await self._call(_key(name), entry, attribute)
            if entry.kept:
                entry.kept.send_base()  # The call may have been added to the episode's journal.
            return value

        return await self._as_owner(name, attempt)

    async def end(self, name: Hashable) -> bool:
        await self._fetch(key := _key(name))
        return await self._end(key)

    async def close(self) -> None:
        for task in (*self._adopters, *self._fetching.values()):
            task.cancel()
        await super().close()

    def _new_entry(self, episode: aio.Episode, label: str, is_usual: bool) -> Entry:
        return _Entry(episode, label, is_usual=is_usual)

    async def _connect(self) -> aio.Pool:
        pool = await super()._connect()
        self._keeper = Keeper(pool, self._on_taken, self._on_orphans)
        return pool

    async def _run(self, name: Hashable, entry: Any, action: Any, asked: LastStep) -> None:
        if kept := entry.kept:
            encoded = values.encode_checked("an action", action)
            kept.begin_step(encoded, memos.of_step(asked), is_repeatable=asked.key is not None)
        before = entry.last
        try:
            await super()._run(name, entry, action, asked)
        finally:
            if kept:
                kept.end_step()
                has_moved = entry.last is not before and type(entry.last.outcome) is tuple
                if not (has_moved or entry.episode.done):  # The action was refused.
                    kept.send_base()

    def _lose(self, name: Hashable, entry: Entry, why: str) -> None:
        log.warning("%s", why)
        self._keeper.count_loss()
        entry.last = LastStep(outcome=EpisodeLost(why))
        self._retire(name, entry)

    def _retire(self, name: Hashable, entry: Any) -> None:
        if entry.kept:
            entry.kept.end()
        super()._retire(name, entry)

    async def _end(self, name: Hashable) -> bool:
        entry: Any = self._live.get(name) or self._ended.get(name)
        # The shard notes the end, or another gateway would report the episode as lost.
        if entry and entry.kept:
            entry.last, entry.keys = LastStep(), type(entry.keys)()
            entry.kept.end()
        return await super()._end(name)

    async def _as_owner(self, name: Hashable, attempt: Callable[[Any], Awaitable[T]]) -> T:
        for _ in range(_TRIES):
            entry: Any = await self.find(name)
            try:
                return await attempt(entry)
            except (UsageError, UnknownEpisode):
                if not entry.is_taken:
                    raise
        raise Unavailable("another gateway keeps taking the episode; send one request at a time")

    async def _fetch(self, key: Any) -> bool:
        """Returns whether the episode is known, here or to a shard."""
        if key not in self._fetching:
            if key in self._live or key in self._ended or not isinstance(key, bytes):
                return True
            self._fetching[key] = asyncio.create_task(self._search(key))
        return await asyncio.shield(self._fetching[key])

    async def _search(self, key: bytes) -> bool:
        try:
            await self._wait_for_pool()
            for _ in range(_TRIES):
                if (found := await self._keeper.find(key)) is None:
                    return False
                if key in self._live or await self._take(key, found):
                    return True
            raise Unavailable("another gateway keeps taking the episode")
        finally:
            del self._fetching[key]

    async def _take(self, key: bytes, found: Found) -> bool:
        """Returns False if another gateway was quicker."""
        memos.read_episode(found.memo, entry := _Entry(_NO_EPISODE, ""))
        asked = [memos.read_step(step.memo) for step in found.steps]
        for each in asked[:-1]:
            entry.remember(each)
        last = asked[-1] if asked else entry.last
        entry.answer = found.answer if last.key is None else Answer.SENT
        if found.journal is None:
            if entry.last.outcome is not None:
                super()._retire(key, entry)
            return True
        entry.kept = kept = self._keeper.adopt(found, partial(memos.of_episode, entry))
        entry.episode, self._live[key] = kept.episode, entry
        async with entry.lock:
            with suppress(EnvShardError):  # The episode's next step will report the error.
                if asked:
                    await super()._run(key, entry, values.decode(found.steps[-1].action), last)
                    kept.end_step()
                await kept.take_snapshot()
        if not entry.is_taken:
            kept.end_step()
            kept.send_base()
            self.adopted_count += 1
        return not entry.is_taken

    def _on_taken(self, key: bytes) -> None:
        entry: Any = self._live.pop(key, None) or self._drop_ended(key)
        if entry:
            entry.is_taken = True
            if entry.kept:
                entry.kept.let_go()

    def _on_orphans(self, keys: list[bytes]) -> None:
        """Adopts the episodes of a gateway that is gone. It does so at once, since an episode with
        no gateway would be lost with its shard."""
        if self.takes_orphans:
            self._orphans |= dict.fromkeys(keys)
        while len(self._adopters) < min(len(self._orphans), _ORPHANS_AT_ONCE):
            self._adopters.add(task := asyncio.create_task(self._adopt_orphans()))
            task.add_done_callback(self._adopters.discard)

    async def _adopt_orphans(self) -> None:
        while self._orphans:
            with suppress(EnvShardError):  # The shard will offer the episode again.
                await self._fetch(self._orphans.popitem()[0])

    def _is_of_another_gateway(self, name: Hashable) -> bool:
        if not (isinstance(name, str) and name.isascii()):
            return False
        return name == _with_check(name[:40]) and not name[:40].endswith(self._mark)


def _with_check(text: str) -> str:
    return f"{text}{zlib.crc32(text.encode()):08x}"


def _key(name: Hashable) -> Any:
    if isinstance(name, str | tuple):
        return hashlib.sha256(ascii(name).encode()).digest()
    return name


def _after_response(action: Callable[[], None]) -> None:
    if (actions := after_response.get(None)) is None:
        action()
    else:
        actions.append(action)
