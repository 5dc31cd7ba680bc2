"""Answers the requests that are no step or reset: descriptions, calls and replays."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from inspect import getattr_static
from time import monotonic
from typing import Any

from xxhash import xxh3_64_intdigest

from envpod import vitals as v
from envpod.worker.calls.stepper import Stepper
from envpod.worker.envs import adapting
from envpod.worker.envs.libraries.base import Env, resolved
from envpod.worker.failures import ENV_ERRORS, check_fits
from envshard.errors import ProtocolError
from envshard.formats import CONTAINS, OBSERVATION, PICTURE, columns, is_served, values
from envshard.formats.entries import FAILED_MOVE, Call, Reset, read_failed_move
from envshard.protocol import messages as m

TURN_SECONDS = 0.02

_OUTPUT_CHARACTERS = 2**16
_READS = frozenset({"render", "get_wrapper_attr", "has_wrapper_attr"})
_NO_SNAPSHOTS = "this shard has snapshots off, or the snapshot is not first in its replay"


async def answer(runner: Stepper, env: Env, request: m.Asked) -> m.SlotReply:
    if isinstance(request, m.Save):
        return m.Saved(0, 0, m.Snapshot(problem=_NO_SNAPSHOTS))
    if isinstance(request, m.Replay):
        runner.is_replaying = True
        try:
            return await _replay(runner, env, request)
        finally:
            runner.is_replaying = False
    if isinstance(request, m.Describe):
        runner.changed_spaces(env)
        return m.Described(0, 0, adapting.encode_spaces(env), adapting.encode_details(env))
    method, changed = _find(runner, env, request.call)
    try:
        value = await resolved(method())
    except ENV_ERRORS as error:
        failed = runner.failure(error, in_call=True)
        failed.changed = changed and failed.kind != "timeout"
        runner.count += failed.changed
        return failed
    runner.count += changed
    runner.count_call(env, request.call.name, value)
    try:
        encoded = values.encode(value)
        check_fits(len(encoded))
    except values.CannotTravel as error:
        return m.Failed(0, 0, "value", str(error), "", changed)
    output = _test_output(env) if request.call.name == "get_reward" else ""
    return m.Returned(0, 0, encoded, changed, test_output=output)


def _test_output(env: Env) -> str:
    found = getattr_static(getattr(env, "inner", None), "test_output", None)
    return values.printable(found[-_OUTPUT_CHARACTERS:]) if isinstance(found, str) else ""


def _picture(env: Env) -> Any:
    inner = env.get_wrapper_attr("unwrapped")
    mode, inner.render_mode = inner.render_mode, "rgb_array"
    try:
        return env.get_wrapper_attr("render")()
    finally:
        inner.render_mode = mode


def _find(runner: Stepper, env: Env, call: Call) -> tuple[Callable[[], Any], bool]:
    """Returns a function that makes the call, and whether the call may change the env."""
    args, kwargs = values.decode(call.arguments)
    if call.name == CONTAINS:
        return lambda: bool(env.action_space.contains(*args)), False
    if call.name == OBSERVATION:
        encoded = columns.encoded_record(runner.result.layout, runner.result.record)
        return partial(values.decode, encoded), False
    if call.name == PICTURE:
        return partial(_picture, env), False
    if call.name in ("get_wrapper_attr", "set_wrapper_attr", "has_wrapper_attr"):
        found = getattr(env, call.name)
        # Setting an attribute may change state that cannot be put back.
        runner.reusable &= call.name in _READS
        _check_is_served(args[0] if args else kwargs.get("name"))
    else:
        _check_is_served(call.name)
        found = env.get_wrapper_attr(call.name)
    if not callable(found):
        return lambda: found, False
    return partial(found, *args, **kwargs), not (call.name in _READS or call.read_only)


def _check_is_served(name: object) -> None:
    if not is_served(str(name)):
        raise AttributeError(f"{name!r} is private: names that start with _ are not served")


async def _replay(runner: Stepper, env: Env, request: m.Replay) -> m.SlotReply:
    """Runs entries for one turn, so that a long replay does not hold up the other slots."""
    count, began = 0, monotonic()
    for entry in request.entries:
        runner.instance.heartbeat[v.BEAT] = now = monotonic()
        if count and now > began + TURN_SECONDS:
            break
        if isinstance(entry, m.LoadSnapshot):
            raise ProtocolError(_NO_SNAPSHOTS)
        if isinstance(entry, Reset) and entry.note:
            if not runner.saver:
                raise ProtocolError(_NO_SNAPSHOTS)
            await runner.saver.reset_as_noted(entry, partial(_move, runner, env), request.is_strict)
        elif not isinstance(entry, Call):
            await _move(runner, env, entry)
        elif entry.raised:
            await _fail_again(runner, env, entry)
        else:
            await _call_again(runner, env, entry)
        count += 1
    return m.Replayed(0, 0, count, runner.checksum)


async def _move(runner: Stepper, env: Env, order: Any) -> None:
    await resolved(runner.move(env, order, False))


async def _call_again(runner: Stepper, env: Env, call: Call) -> None:
    method, changed = _find(runner, env, call)
    runner.count_call(env, call.name, value := await resolved(method()))
    runner.count += changed
    if call.result is not None and call.result != xxh3_64_intdigest(values.encode(value)):
        hint = "" if call.is_of_episode else " (a vector's `read_only` methods are not replayed)"
        raise ProtocolError(f"its call of {call.name} gave another result{hint}")


async def _fail_again(runner: Stepper, env: Env, call: Call) -> None:
    """Repeats a call that raised, since the call may have changed the env before it raised."""
    checksum, count = runner.checksum, runner.count
    with suppress(*ENV_ERRORS):
        if call.name == FAILED_MOVE:
            await resolved(runner.move(env, *read_failed_move(call)))
        else:
            await resolved(_find(runner, env, call)[0]())
    runner.checksum, runner.count, runner.reusable = checksum, count + 1, False
