"""One episode on a shard, and a group of them that began alike."""

import asyncio
import copy
import sys
import weakref
from collections import deque
from typing import Any

from gymnasium.spaces import Space

from envshard.aio.opening import Closes, Opening
from envshard.aio.session import LoopSession
from envshard.client.steps import Step, returned
from envshard.core import requests
from envshard.core.slots import outcomes
from envshard.core.slots.state import Slot
from envshard.errors import EnvError, InvalidAction, UsageError
from envshard.formats import checkpoints, spaces, values
from envshard.formats.entries import Call, Reset
from envshard.protocol import messages as m

_COPY = "use check=False, or leave `snapshots` unset so that one start is copied"

Asked = bytes | Call | m.Describe | m.Save
"""An encoded action, or a request that is no step."""


class Episode(Closes):
    """Made by `Pool.episode`, `Pool.group` or `fork`. It frees its slot when it ends or fails."""

    def __init__(self, session: LoopSession, slot: Slot, seed: int, pool: object) -> None:
        self.seed = seed
        self.observation: Any = None
        self.info: dict[str, Any] = {}
        self.done = False
        self._session, self._slot, self._pool = session, slot, pool
        self._finalizer = weakref.finalize(self, session.release_soon, slot)
        self._failure: Exception | None = None
        self._queued: deque[Asked] = deque()  # Requests that wait for a cancelled call to end.
        session.listeners[slot.index] = self._on_outcome
        self._reply: asyncio.Future[Any] = session.loop.create_future()

    @property
    def id(self) -> str:
        """The name of this episode in errors, in the env's output and in a recording."""
        return self._slot.name

    async def step(self, action: Any) -> Step:
        """If a step is cancelled its action still counts; the next call first waits for it."""
        self._ask(values.encode_checked("an action", action))
        step: Step = await self._outcome()
        return step

    async def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """The env's attribute `name`, or what calling it returns. An error here ends nothing."""
        self._ask(requests.call(name, args, kwargs))
        return returned(await self._outcome())

    async def action_space(self) -> Space[Any]:
        """This episode's action space, which its kwargs or options may have changed."""
        self._ask(m.Describe(0, 0, False))
        described = await self._outcome()
        return spaces.build(values.decode(described.spaces)[1])

    def fork(self) -> Opening["Episode"]:
        """An independent copy from here on. Raises EpisodeLost if it would not be exact."""
        return Opening(self._fork)

    async def save(self) -> bytes:
        """A checkpoint, from which `Pool.restore` makes any number of copies, in any process."""
        await self._ensure_snapshot()
        observation, info = map(values.encode_info, (self.observation, self.info))
        own = checkpoints.Episode(values.encode(self.seed), observation, info)
        data = self._session.core.save([self._slot], own)
        self._session.driver.show_warnings()
        return data

    async def close(self) -> None:
        if sys.exception() is None:  # An episode ended by Ctrl-C or a cancellation is not scored.
            self._session.core.note_score(self._slot, is_sure=False)
        self._close()

    def _close(self) -> None:
        self._free()
        if listener := self._session.listeners.pop(self._slot.index, None):
            listener(UsageError("the episode is closed"))

    async def _fork(self) -> "Episode":
        await self._ensure_snapshot()
        session = self._session
        seen = self.observation, self.info
        slot = session.core.fork(self._slot, next(session.indices), session.inbox, seen)
        branch = Episode(session, slot, self.seed, self._pool)
        branch.observation, branch.info = copy.deepcopy(seen)
        await started([branch])
        return branch

    def _ask(self, asked: Asked) -> None:
        """Never suspends, so a request is sent even if its caller is cancelled at once."""
        if self._is_behind_a_cancelled_call():
            self._queued.append(asked)
        else:
            self._check_alive()
            self._send(asked)
        self._reply = self._session.loop.create_future()

    def _send(self, asked: Asked) -> None:
        session, index = self._session, self._slot.index
        if isinstance(asked, bytes):
            session.listeners[index], session.actions[index] = self._on_outcome, asked
        else:
            session.listeners[index] = self._on_answer
            session.core.ask(self._slot, asked, session.inbox)
        session.flush_soon()

    async def _wait_until_idle(self) -> None:
        while self._is_behind_a_cancelled_call():
            self._reply = self._session.loop.create_future()
            await self._reply
        self._check_alive()

    async def _ensure_snapshot(self) -> None:
        await self._wait_until_idle()
        if self._session.core.lacks_fresh_snapshot(self._slot):
            self._ask(m.Save(0, 0, False))
            await self._outcome()

    def _is_behind_a_cancelled_call(self) -> bool:
        self._session.check_open()
        is_busy = self._slot.index in self._session.listeners
        if is_busy and not self._reply.cancelled():
            raise UsageError("the episode is in a step already; await that one first")
        return is_busy

    def _check_alive(self) -> None:
        if self._failure:
            raise self._failure
        if not self._finalizer.alive:
            raise UsageError(f"the episode is {'over' if self.done else 'closed'}")

    def _hand_over(self, outcome: Any) -> None:
        if self._queued and not self.done:
            self._send(self._queued.popleft())
            return
        if self._queued:
            self._queued.clear()
            outcome = self._failure or UsageError("the episode is over")
        if not self._reply.done():
            self._reply.set_result(outcome)

    def _on_outcome(self, outcome: Any) -> None:
        """Runs whether or not the caller still waits, so the episode is always up to date."""
        if type(outcome) is tuple:
            self.observation, _, terminated, truncated, self.info = outcome
            self.done = bool(terminated or truncated)
        elif isinstance(outcome, Exception) and not isinstance(outcome, InvalidAction):
            self._failure, self.done = outcome, True
        # A kept episode is freed by `KeptEpisode.end`, which first tells the shard that it has
        # ended.
        if self.done and not self._slot.kept:
            self._free()
        self._hand_over(outcome)

    def _on_answer(self, answer: Any) -> None:
        if self._slot.loss or not isinstance(answer, EnvError):
            self._on_outcome(self._slot.loss or answer)  # After a loss, a fresh env has answered.
        else:
            self._hand_over(answer)

    async def _outcome(self) -> Any:
        outcome = await self._reply
        self._session.driver.show_warnings()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _free(self) -> None:
        if self._finalizer.detach() and not self._session.loop.is_closed():
            self._session.release(self._slot)
            self._session.flush_soon()


class Group(tuple[Episode, ...], Closes):
    """Episodes with one seed and equal first observations."""

    async def close(self) -> None:
        for episode in self:
            await episode.close()


async def started(episodes: list[Episode]) -> None:
    """Wait for each episode's first outcome. If one episode fails, all are closed."""
    try:
        for episode in episodes:
            episode._session.flush_soon()
            await episode._outcome()
    except BaseException:
        await Group(episodes).close()
        raise


async def begin_group(episodes: list[Episode], reset: Reset, check: bool) -> None:
    """Resets the first episode and copies its snapshot to the others. Without a snapshot, each
    episode is reset."""
    first, *others = episodes
    core, owner = first._session.core, first._slot.owner
    may_copy = core.env.snapshots in ("auto", "step") and core.slots.replayable
    leaders = [first] if may_copy else episodes
    core.flights.reset(owner, {episode._slot.index: reset for episode in leaders})
    await started([first])
    if not others:
        return
    if may_copy and first._slot.journal.is_at_snapshot:
        seen = first.observation, first.info
        for other in others:
            core.copy(first._slot, other._slot, first._session.inbox, seen)
            other.observation, other.info = copy.deepcopy(seen)
    elif may_copy:  # The first episode's snapshot failed.
        core.flights.reset(owner, {episode._slot.index: reset for episode in others})
    await started(others)
    if not check:
        return
    for other in others:
        if values.encode(other.observation) != values.encode(first.observation):
            problem = first._slot.journal.unsaved
            way_out = (
                f"one start cannot be copied ({problem}); use check=False" if problem else _COPY
            )
            raise EnvError(
                f"the episodes of a group began differently with the seed {other.seed}, so the env "
                f"draws from something that its seed does not set; {way_out}",
                **outcomes.evidence(other._slot),
            )
