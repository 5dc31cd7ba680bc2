"""Encodes *memos*: a gateway's own state of an episode, which its successor needs."""

from typing import Any

import msgspec

from envpod.api.episodes import Entry, LastStep
from envshard import CapacityError, EnvError, EpisodeLost, Unavailable
from envshard.formats import values
from envshard.formats.rewards import by_agent

_ERRORS = EpisodeLost, EnvError, CapacityError, Unavailable

_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode


def of_step(asked: LastStep) -> bytes:
    return _encode((asked.key, asked.action_hash))


def read_step(memo: bytes) -> LastStep:
    return LastStep(*_decode(memo))


def of_episode(entry: Entry) -> bytes:
    outcome = values.encode_info([entry.label, _plain(entry.last.outcome)])
    return _encode((entry.is_usual, [*entry.keys], of_step(entry.last), outcome))


def read_episode(memo: bytes, entry: Entry) -> None:
    entry.is_usual, keys, asked, outcome = _decode(memo)
    entry.label, plain = values.decode(outcome)
    entry.keys.update(dict.fromkeys(keys))
    entry.last = read_step(asked)._replace(outcome=_from_plain(plain))


def _plain(outcome: Any) -> Any:
    if not isinstance(outcome, Exception):
        return outcome
    kind = next(at for at, each in enumerate(_ERRORS) if isinstance(outcome, each))
    return {"kind": kind, "message": str(outcome), "cause": getattr(outcome, "cause", None)}


def _from_plain(plain: Any) -> Any:
    if isinstance(plain, dict):
        error: Any = _ERRORS[plain["kind"]](plain["message"])
        error.cause = plain["cause"]
        return error
    if plain and isinstance(plain[2], dict):
        return *plain[:2], *by_agent(*plain[2:4]), plain[4]
    return plain
