"""Everything that a pool raises, apart from ValueError and TypeError for a wrong argument."""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import gymnasium

Cause = Literal["timeout", "crash", "memory", "shard"]
"""Why an episode was lost. All but "shard" mean that the episode's own call was at fault."""


OWN_LINE = "Raised at "
"""How a traceback from a shard begins, if it passes through the env's own code."""

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


def as_text(message: str, one_line: bool = False) -> str:
    """Escapes control characters. An env's message may quote a model, and must not control a
    terminal or forge a line of a log."""
    text = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], message)
    return text.replace("\n", "\\n") if one_line else text


def own_line(traceback: str) -> str:
    return traceback.partition("\n")[0] if traceback.startswith(OWN_LINE) else ""


def with_own_line(error: Exception) -> str:
    """The message and the line of the env that raised, for output that shows no traceback."""
    place = own_line(getattr(error, "remote_traceback", ""))
    return f"{place}\n{error}" if place else str(error)


class EnvShardError(Exception):
    """The base of EnvShard's errors."""


class EpisodeError(EnvShardError):
    """A failure of one episode, with what it takes to reproduce it on a local env."""

    def __init__(
        self,
        message: str,
        *,
        env_id: int | None = None,
        shard: str | None = None,
        seed: int | None = None,
        options: dict[str, Any] | None = None,
        actions: Sequence[Any] | None = None,
        cause: Cause | None = None,
        episode_id: str | None = None,
    ) -> None:
        message = as_text(message)
        super().__init__(f"{message} [episode {episode_id}]" if episode_id else message)
        self.episode_id = episode_id
        self.cause = cause
        self.env_id = env_id
        self.shard = shard
        self.seed = seed
        self.options = options
        self.actions = actions


class EnvError(EpisodeError):
    """The env raised, or could not be made. It has a `cause` if a reset or a call ended the env."""

    def __init__(self, message: str, *, remote_traceback: str = "", **evidence: Any) -> None:
        super().__init__(message, **evidence)
        self.remote_traceback = remote_traceback
        if remote_traceback:
            self.add_note(f"On the shard:\n{as_text(remote_traceback.rstrip())}")


class WrongSetting(EnvError):
    """The env cannot be served with the value that `setting` has."""

    def __init__(self, message: str, setting: str = "", reason: str = "", **rest: Any) -> None:
        super().__init__(message, **rest)
        self.setting, self.reason = setting, reason


class StartFailure(NamedTuple):
    """Why a shard cannot serve its env, as it is passed from one process to another."""

    message: str
    traceback: str = ""
    setting: str = ""  # As in `WrongSetting`.
    reason: str = ""

    @classmethod
    def of(cls, error: EnvError) -> "StartFailure":
        setting = (error.setting, error.reason) if isinstance(error, WrongSetting) else ()
        return cls(str(error), error.remote_traceback, *setting)

    def error(self, shard: str) -> EnvError:
        rest: dict[str, Any] = {"shard": shard, "remote_traceback": self.traceback}
        if self.setting:
            return WrongSetting(self.message, self.setting, self.reason, **rest)
        return EnvError(self.message, **rest)


class EpisodeLost(EpisodeError):
    """An episode could not be rebuilt exactly, or its own call ended it. `cause` says which."""

    cause: Cause

    def __init__(self, message: str, *, cause: Cause = "shard", **evidence: Any) -> None:
        super().__init__(as_text(message, one_line=True), cause=cause, **evidence)


class NotSaved(EpisodeLost):
    """No exact checkpoint can be made."""

    def __init__(self, message: str, reason: str = "", **evidence: Any) -> None:
        super().__init__(message, **evidence)
        self.reason = reason


class LoseEpisode(EnvShardError):
    """An env or one of its tools raises it to give its episode up, which is then reported lost."""

    def __init__(self, message: str, cause: Cause = "crash") -> None:
        if cause not in get_args(Cause):
            raise ValueError(f"cause must be one of {get_args(Cause)}, not {cause!r}")
        super().__init__(message)
        self.cause = cause


class SandboxError(EnvShardError):
    """A sandbox cannot be made on this machine, or cannot be saved as it is."""


class CapacityError(EnvShardError):
    """The shards have too few free slots."""


class AuthError(EnvShardError):
    """A shard or the Kubernetes API refused the caller's credentials."""


class Unavailable(EnvShardError):
    """No usable shard could be reached."""


class ProtocolError(EnvShardError):
    """A peer sent something that the protocol does not allow."""


class RemoteAttributeError(EnvError, AttributeError):
    """The remote env has no such attribute."""


class InvalidAction(EnvShardError, ValueError):
    """The env refused an action before it moved, so its episode goes on."""

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason or message  # Without the slot and the shard, to show to a model.


class UsageError(EnvShardError, RuntimeError):
    """A call came at the wrong time, such as a step after `close`. No env has moved."""


class ResetNeeded(UsageError, gymnasium.error.ResetNeeded):
    """An env was stepped outside an episode."""
