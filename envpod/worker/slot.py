"""One env instance, and how each request moves it."""

import struct
import traceback
from time import monotonic
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest as checksum

from envpod import vitals as v
from envpod.worker import envs, global_random
from envpod.worker.instances import Instances
from envpod.worker.start import StartingState
from envshard.errors import ProtocolError
from envshard.wire import MAX_MESSAGE_BYTES, values
from envshard.wire import messages as m

TURN_SECONDS = 0.005

Row = tuple[bytes, float, bool, bool, bytes, int, bytes | None, m.Result | None]
"""The fields of a `Result`, after its slot and sequence number."""

_LARGEST_REPLY = MAX_MESSAGE_BYTES - 2**16
_ARRAY = np.ndarray
_READS = frozenset({"render", "get_wrapper_attr", "has_wrapper_attr"})
_outcome = struct.Struct("<d??").pack
# Discrete actions recur and are immutable, so each is decoded once.
_known_actions: dict[bytes, Any] = {}


class Slot:
    def __init__(
        self, opened: m.Open, instances: Instances, vitals: v.Vitals, replayable: bool
    ) -> None:
        self.number, self.seq = opened.slot, 0
        self.reply: m.SlotReply | Row | None = None  # To `seq`, kept in case it is sent again.
        self.closed = False
        self.slow = False  # Its last call took more than a turn.
        self._kwargs, self._reuse = opened.kwargs, opened.reuse
        self._instances, self._vitals, self._replayable = instances, vitals, replayable
        self._streams = global_random.Streams()
        self._env: envs.Env | None = None
        self._checksum = 0
        self._dtype: Any = None

    def run(self, request: m.SlotRequest) -> m.SlotReply:
        if type(request) is m.Step:
            row = self.advance(request.action, request.then_reset)
            return m.Result(self.number, self.seq, *row) if isinstance(row, tuple) else row
        global_random.current = self._streams
        try:
            return self._run_other(self._make() if self._env is None else self._env, request)
        except (Exception, SystemExit) as error:
            return self._failure(error, isinstance(request, m.Call))

    def advance(self, action: bytes | None, then_reset: bool) -> Row | m.Failed:
        """A step, or a plain reset if there is no action."""
        global_random.current = self._streams
        try:
            env = self._make() if self._env is None else self._env
            if action is None:
                return self._reset(env, None, None)
            row = self._step(env, action)
            if then_reset and (row[2] or row[3]):
                self._vitals[v.BEAT] = monotonic()
                restart = m.Result(self.number, self.seq, *self._reset(env, None, None))
                _check_fits(row[0], row[4], restart.observation, restart.info)
                return (*row[:-1], restart)
            return row
        except (Exception, SystemExit) as error:
            return self._failure(error)

    def close(self, abandoned: bool = False) -> None:
        self.closed = True
        if self._env is None:
            return
        if self._reuse and not abandoned:
            self._instances.keep(self._kwargs, self._env)
        else:
            self._instances.unwanted.append(self._env)

    def _make(self) -> envs.Env:
        env = self._instances.take(self._kwargs, self._reuse)
        self._env, self._start = env, StartingState(env, self._streams)
        return env

    def _run_other(self, env: envs.Env, request: m.SlotRequest) -> m.SlotReply:
        if isinstance(request, m.Reset):
            return m.Result(self.number, self.seq, *self._reset_as(env, request))
        if isinstance(request, m.Replay):
            return self._replay(env, request)
        if isinstance(request, m.Call):
            value, changed = self._call(env, request)
            try:
                encoded = values.encode(value)
                _check_fits(encoded)
            except values.CannotTravel as error:
                return m.Failed(self.number, self.seq, "value", str(error), "", changed)
            return m.Returned(self.number, self.seq, encoded, changed)
        details = envs.encode_details(env)
        return m.Described(self.number, self.seq, envs.encode_spaces(env), details)

    def _step(self, env: envs.Env, encoded: bytes) -> Row:
        action = _known_actions.get(encoded)
        if action is None:
            action = _decode_action(encoded)
        observation, reward, terminated, truncated, info = env.step(action)
        self._vitals[v.STEPS] += 1.0
        return self._row(observation, float(reward), bool(terminated), bool(truncated), info, None)

    def _reset_as(self, env: envs.Env, reset: m.Reset) -> Row:
        seed, options = values.decode(reset.seed), values.decode(reset.options)
        if reset.start:
            self._start.restore(reset.start)
        if seed is not None:
            self._streams.seed(seed)
        if reset.drawn and isinstance(env, envs.Game):
            seed = None
        return self._reset(env, seed, options)

    def _reset(self, env: envs.Env, seed: Any, options: Any) -> Row:
        start = self._start.save(seeded=seed is not None) if self._replayable else b""
        returned = env.reset(seed=seed, options=options)
        if not isinstance(returned, (tuple, list)) or len(returned) != 2:
            raise TypeError(
                f"reset must return (observation, info), not a {type(returned).__name__}"
            )
        self._vitals[v.RESETS] += 1.0
        self._checksum = 0
        return self._row(returned[0], 0.0, False, False, returned[1], start)

    def _row(
        self,
        observation: Any,
        reward: float,
        terminated: bool,
        truncated: bool,
        info: Any,
        start: bytes | None,
    ) -> Row:
        if (
            type(observation) is _ARRAY
            and observation.dtype is self._dtype
            and observation.shape == self._shape
        ):  # A small array like the last one, in a sixth of the general encoder's time.
            encoded = self._header + observation.tobytes()
        else:
            encoded = self._encode_observation(observation)
        if type(info) is dict and not info:
            encoded_info = values.EMPTY_DICT
        elif isinstance(info, dict):
            encoded_info = values.encode_info(info)
            _check_fits(encoded, encoded_info)
        else:
            raise TypeError(f"info must be a dict, not a {type(info).__name__}")
        if self._replayable:
            outcome = checksum(_outcome(reward, terminated, truncated), self._checksum)
            self._checksum = checksum(encoded, outcome)
        return encoded, reward, terminated, truncated, encoded_info, self._checksum, start, None

    def _encode_observation(self, observation: Any) -> bytes:
        encoded = values.encode(observation)
        _check_fits(encoded)
        if type(observation) is _ARRAY and observation.dtype.kind in "biuf" and len(encoded) < 4096:
            self._dtype, self._shape = observation.dtype, observation.shape
            self._header = values.array_header(self._dtype, self._shape)
        return encoded

    def _call(self, env: envs.Env, call: m.Call) -> tuple[Any, bool]:
        """The result, and whether the env may have changed."""
        args, kwargs = values.decode(call.arguments)
        names = [call.name]
        if call.name in ("get_wrapper_attr", "set_wrapper_attr", "has_wrapper_attr"):
            names.append(args[0] if args else kwargs.get("name"))
            found = getattr(env, call.name)
        for name in names:
            if str(name).startswith("_"):
                raise AttributeError(f"{name!r} is private: names that start with _ are not served")
        if len(names) == 1:
            found = env.get_wrapper_attr(call.name)
        if not callable(found):
            return found, False
        return found(*args, **kwargs), call.name not in _READS

    def _replay(self, env: envs.Env, request: m.Replay) -> m.Replayed:
        """Runs entries for one turn, so that a long replay does not hold up the other slots."""
        count, began = 0, monotonic()
        for entry in request.entries:
            self._vitals[v.BEAT] = now = monotonic()
            if count and now > began + TURN_SECONDS:
                break
            if isinstance(entry, bytes):
                self._step(env, entry)
            elif isinstance(entry, m.Reset):
                self._reset_as(env, entry)
            else:
                self._call(env, entry)
            count += 1
        return m.Replayed(self.number, self.seq, count, self._checksum)

    def _failure(self, error: BaseException, in_call: bool = False) -> m.Failed:
        self._reuse = False
        self._vitals[v.ERRORS] += 1
        if isinstance(error, ProtocolError):
            return m.Failed(self.number, self.seq, "request", values.printable(str(error)))
        missing = in_call and isinstance(error, AttributeError)
        return m.Failed(
            self.number, self.seq, "attribute" if missing else "raised", *explain(error)
        )


def _check_fits(*parts: bytes) -> None:
    if (size := sum(map(len, parts))) > _LARGEST_REPLY:
        raise values.CannotTravel(f"a result of {size} bytes is over the message limit of 256 MiB")


def _decode_action(encoded: bytes) -> Any:
    action = values.decode(encoded)
    if len(encoded) < 32 and isinstance(action, int | np.integer) and len(_known_actions) < 4096:
        _known_actions[encoded] = action
    return action


def explain(error: BaseException) -> tuple[str, str]:
    """A line that names the error, and its traceback, both short enough to travel."""
    line = traceback.format_exception_only(error)[0].strip()[:4000]
    if isinstance(error, SyntaxError):
        line = f"SyntaxError: {error}"
    trace = "".join(traceback.format_exception(error))[-30_000:]
    return values.printable(line), values.printable(trace)
