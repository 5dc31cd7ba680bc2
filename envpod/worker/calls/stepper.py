"""Steps and resets one env, and packs what it returns. It knows nothing of clients."""

import logging
import math
from inspect import isawaitable
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from envpod import vitals as v
from envpod.worker.calls.counts import Counts
from envpod.worker.calls.instance import Instance
from envpod.worker.envs import adapting
from envpod.worker.envs.libraries.base import resolved
from envpod.worker.envs.libraries.tools import Tools
from envpod.worker.failures import check_fits, describe_failure
from envshard.errors import LoseEpisode, own_line
from envshard.formats import TOOL_ERROR, layouts, values
from envshard.formats.entries import PLAIN_RESET, Origin, Reset
from envshard.formats.layouts import EMPTY_DICT, NO_LAYOUT, Layout
from envshard.formats.packing import PackedResult
from envshard.formats.rewards import as_number, by_agent
from envshard.net.shared_memory import Cell
from envshard.protocol import messages as m

log = logging.getLogger("envpod")

Order = Any
"""What one slot is to do: a reset, any of `Asked`, or else an action. An action of the type `bytes`
is still encoded: an action that came as a record holds only numbers and arrays."""

_RESET, _STEP, _STEP_THEN_RESET, _RESTART = range(4)  # What the env was asked.
_SURELY_FITS = 2**20
# Discrete actions recur and are immutable, so each is decoded once.
_known_actions: dict[bytes, Any] = {}


class Setup(NamedTuple):
    """What a runner knows of its slot and that slot's client."""

    label: int  # What the env's output calls the slot.
    reuse: bool
    name: str = ""  # With `begun`, it gives the id of the slot's episode.
    begun: int = 0
    origin: Origin | None = None


class Stepper:
    def __init__(self, instance: Instance, counts: Counts, setup: Setup, replayable: bool) -> None:
        self.instance, self.counts, self.replayable = instance, counts, replayable
        self.reusable = setup.reuse
        streams, self._begun = instance.streams, setup.begun
        streams.slot, streams.name, streams.begun = setup.label, setup.name, setup.begun
        streams.begin(setup.origin, 0 if setup.reuse else setup.label)
        self.length, self.total_reward, self.is_counted = 0, 0.0, False  # Of the episode.
        self.is_replaying = False
        self.saver: Any = None  # If the shard takes snapshots.
        # Whether the next reset should note the lasting state, and whether this reset does.
        self.wants_note = self._is_noting = False
        self.result = PackedResult()  # Each step and reset writes it anew.
        self.cell: Cell | None = None  # Where the client wants this request's observation.
        self.is_handed_over = False  # Another shard now has the env, with whatever the env owns.
        self.checksum = self.count = 0  # Of the episode's results, and of its journal's entries.
        self._start = b""  # The starting state of the reset that is running.
        self._follows_spaces, self._encoded_spaces = not setup.reuse, b""
        self._observation_space = self._action_space = None
        self._layout = self._info_layout = NO_LAYOUT  # The latest layouts, which are tried first.
        # Other layouts of infos, since a reset's and an ending's may differ.
        self._other_layouts: list[Layout] = []

    def move(self, env: Any, order: Order, then_reset: bool) -> Any:
        """Runs a step or a reset. Returns the result, or a coroutine for it if the env's call must
        be awaited. Raises what the env raises."""
        if type(order) is Reset:
            return self._go_on(env, _RESET, self._call_reset(env, order))
        returned = env.step(_decode(order) if type(order) is bytes else order)
        return self._go_on(env, _STEP_THEN_RESET if then_reset else _STEP, returned)

    def count_call(self, env: Any, name: str, value: Any) -> None:
        """A tool class is stepped by calling its tools, and ends with `get_reward`."""
        if isinstance(env, Tools) and name in env.names:
            self.length += 1
        elif isinstance(env, Tools) and name == "get_reward" and value is not None:
            self.total_reward = as_number(value)
            self._count_ending()

    def failure(self, error: BaseException, in_call: bool = False) -> m.Failed:
        if isinstance(error, LoseEpisode):
            message = values.printable(str(error))[:4000]
            return self.dropped(f"gave its episode up ({message})", error.cause, "given up")
        kind, message, trace = describe_failure(error, in_call)
        if kind == "action":  # The env has refused the action, and is unchanged.
            return m.Failed(0, 0, kind, message)
        return self.failed(kind, message, trace)

    def failed(self, kind: Any, message: str, trace: str = "") -> m.Failed:
        self.reusable = False
        self.counts.errors += 1
        if kind != "attribute":  # Callers ask for attributes only to see whether they exist.
            told = f"{own_line(trace)} {message[:1000]}".strip()
            log.warning("slot %s failed: %r", self.instance.streams.slot, told)
        return m.Failed(0, 0, kind, message, trace)

    def dropped(self, message: str, cause: m.Cause, ending: m.Ending) -> m.Failed:
        """The reply for an env that is of no more use. `message` completes "its call ..."."""
        failed = self.failed("timeout", message)
        failed.cause, failed.ending = cause, ending
        return failed

    def changed_spaces(self, env: Any) -> bytes | None:
        """The encoded spaces if they have changed. The same objects count as unchanged."""
        observation_space = getattr(env, "observation_space", None)
        action_space = getattr(env, "action_space", None)
        if observation_space is self._observation_space and action_space is self._action_space:
            return None
        self._observation_space, self._action_space = observation_space, action_space
        before = self._encoded_spaces
        self._encoded_spaces = adapting.encode_spaces(env)
        return None if before == self._encoded_spaces else self._encoded_spaces

    def _go_on(self, env: Any, asked: int, returned: Any) -> Any:
        if type(returned) is not tuple and isawaitable(returned):
            return self._go_on_later(env, asked, returned)
        if asked == _RESET:
            self._after_reset(env, returned)
        elif asked == _RESTART:
            self._after_restart(env, returned)
        elif self._after_step(returned) and asked == _STEP_THEN_RESET:
            self.instance.heartbeat[v.BEAT] = monotonic()
            self.result.unshare()  # The reset writes to the same cell.
            return self._go_on(env, _RESTART, self._call_reset(env, PLAIN_RESET))
        return self.result

    async def _go_on_later(self, env: Any, asked: int, pending: Any) -> Any:
        return await resolved(self._go_on(env, asked, await pending))

    def _call_reset(self, env: Any, reset: Reset) -> Any:
        start, seed, options = self.instance.start, None, None
        self.instance.streams.begun = self._begun if self.is_replaying else self._begun + 1
        self._is_noting = self.wants_note and not self.is_replaying
        if self._is_noting:
            self.saver.begin_note()
            self.wants_note = False
        if reset is not PLAIN_RESET:
            if reset.start:
                start.restore(reset.start)
            if reset.seed != values.NONE:
                self.instance.streams.seed(seed := values.decode(reset.seed))
                if reset.drawn and not getattr(env, "takes_drawn_seeds", True):
                    seed = None
            options = values.decode(reset.options)
        self._start = start.save(seed is not None) if self.replayable else b""
        return env.reset(seed=seed, options=options)

    def _after_reset(self, env: Any, returned: Any) -> None:
        if not isinstance(returned, (tuple, list)) or len(returned) != 2:
            raise TypeError(
                f"reset must return (observation, info), not a {type(returned).__name__}"
            )
        self.counts.resets += 1
        self.checksum, self.count = 0, 1
        self.length, self.total_reward, self.is_counted = 0, 0.0, False
        if not self.is_replaying:
            self._begun += 1
        self.result.set_score(0.0, False, False)
        self._pack(returned[0], returned[1])
        self.result.start, self.result.start_checksum = self._start, self.checksum
        changed = self.changed_spaces(env) if self._follows_spaces else None
        note = self.saver.finish_note() if self._is_noting else None
        self.result.event = m.Event(spaces=changed, note=note) if changed or note else None

    def _after_step(self, returned: Any) -> bool:
        """Returns whether the episode has ended."""
        if type(returned) is tuple and len(returned) != 5:
            returned = _from_four(returned)
        observation, reward, terminated, truncated, info = returned
        self.counts.steps += 1
        self.count += 1
        result = self.result
        result.start = result.event = None
        is_odd = isinstance(terminated, dict) or isinstance(truncated, dict)
        if is_odd:
            terminated, truncated = by_agent(terminated, truncated)
        try:
            number = math.nan if is_odd else float(reward)
        except (TypeError, ValueError, RuntimeError):  # The last is from a tensor.
            number, is_odd = math.nan, True
        has_ended = result.set_score(number, terminated, truncated)
        if is_odd:
            result.event = self._odd_reward(reward, terminated, truncated)
            number = as_number(reward)
        self._pack(observation, info)
        self.length += 1
        self.total_reward += number
        if has_ended:
            self._count_ending()
        return has_ended

    def _count_ending(self) -> None:
        if not (self.is_counted or self.is_replaying):
            self.counts.endings.append((self.length, self.total_reward))
        self.is_counted = True

    def _after_restart(self, env: Any, returned: Any) -> None:
        """The result has the last step's score, and the next episode's observation and info."""
        last, self.result = self.result, PackedResult()
        self._after_reset(env, returned)
        self.result.keep_score_of(last)
        size = len(last.record) + len(last.info_record) + len(self.result.info_record)
        if (size := size + len(self.result.record)) > _SURELY_FITS:
            check_fits(size)
        self.result.event = event = self.result.event or m.Event()
        event.final = last.layout.name, last.record, last.info_layout.name, last.info_record
        event.score = last.event and last.event.score

    def _odd_reward(self, reward: Any, terminated: Any, truncated: Any) -> m.Event:
        """Sends a reward that is no number, or flags that are by agent, in an event."""
        flags = (dict(terminated), dict(truncated)) if isinstance(terminated, dict) else ()
        odd = values.encode((reward, *flags))
        check_fits(len(odd))
        self.checksum = xxh3_64_intdigest(odd, self.checksum) if self.replayable else 0
        return m.Event(score=odd)

    def _pack(self, observation: Any, info: Any) -> None:
        """Copies both, since the env may change them at its next call."""
        result, layout = self.result, self._layout
        record: bytes | None
        result.cell = None
        if self.cell is not None and self.cell.write(observation):
            result.cell, layout, record = self.cell, self.cell.layout, b""
        elif (record := layout.pack(observation)) is None:
            layout, record = layouts.pack(observation)
            self._layout = layout
            record = values.encode(observation) if record is None else record
            check_fits(len(record))
        result.layout, result.record = layout, record
        if type(info) is dict and not info:
            result.info_layout, result.info_record = EMPTY_DICT, b""
        else:
            result.info_record = self._pack_info(info, layout.width or len(record))
            result.info_layout = self._info_layout
        if self.replayable:  # The checksum covers the encoded observation, whatever its layout.
            pieces: list[Any] = [layout.header, record]
            if result.cell is not None or not (layout.header or layout is NO_LAYOUT):
                pieces.clear()
                layout.encode(observation, pieces)
            self.checksum = result.extend_checksum(self.checksum, pieces)

    def _pack_info(self, info: Any, beside: int) -> bytes:
        if not isinstance(info, dict):
            raise TypeError(f"info must be a dict, not a {type(info).__name__}")
        if TOOL_ERROR in info:
            self.counts.tool_errors += 1
        if (record := self._info_layout.pack(info)) is not None:
            return record
        for layout in self._other_layouts:
            if (record := layout.pack(info)) is not None:
                self._info_layout = layout
                if beside + len(record) > _SURELY_FITS:
                    check_fits(beside + len(record))
                return record
        self._info_layout, record = layouts.pack(info)
        if record is None:
            record = values.encode_info(info)
        else:
            self._other_layouts = [*self._other_layouts[-3:], self._info_layout]
        check_fits(beside + len(record))
        return record


def _from_four(returned: Any) -> Any:
    """Gym before 0.26 had one flag, and said in the info whether a time limit had set it."""
    if len(returned) != 4:
        raise ValueError(f"step's values do not fit: expected 5, got {len(returned)}")
    observation, reward, done, info = returned
    is_cut = isinstance(info, dict) and bool(info.get("TimeLimit.truncated"))
    return observation, reward, False if is_cut else done, is_cut, info


def _decode(order: bytes) -> Any:
    if (action := _known_actions.get(order)) is not None:
        return action
    action = values.decode(order)
    if len(order) < 32 and isinstance(action, int | np.integer) and len(_known_actions) < 4096:
        _known_actions[order] = action
    return action
