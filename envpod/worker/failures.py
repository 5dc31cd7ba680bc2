"""What a client is told when an env's call goes wrong."""

import traceback
from typing import Any

from envshard.errors import InvalidAction, ProtocolError, StartFailure
from envshard.formats import MAX_MESSAGE_BYTES, values

ENV_ERRORS = (BaseException,)
"""What an env may raise without ending the worker. A panic in Rust is no `Exception`."""

_LARGEST_REPLY = MAX_MESSAGE_BYTES - 2**16


class LacksState(Exception):
    """A copy is known to lack some of its original's state, whatever its results may show."""


class Reported(Exception):
    """An error from another process. Its argument is what `start_failure` gave there."""


def describe_failure(error: BaseException, in_call: bool) -> tuple[Any, str, str]:
    """The kind, the message and the traceback of a `Failed`."""
    if isinstance(error, InvalidAction):
        return "action", values.printable(str(error))[:4000], ""
    if isinstance(error, LacksState):
        return "state", str(error), ""
    if isinstance(error, ProtocolError):
        return "request", values.printable(str(error)), ""
    is_missing = in_call and isinstance(error, AttributeError)
    return "attribute" if is_missing else "raised", *explain(error)


def explain(error: BaseException) -> tuple[str, str]:
    """A line that names the error, and its traceback, both short enough to travel."""
    line = traceback.format_exception_only(error)[0].strip()[:4000]
    if isinstance(error, SyntaxError):
        line = f"SyntaxError: {error}"
    trace = "".join(traceback.format_exception(error))[-30_000:]
    return values.printable(line), values.printable(trace)


def start_failure(error: BaseException) -> StartFailure:
    """An error that only another value of a setting avoids names that `setting`."""
    if isinstance(error, Reported):
        return StartFailure(*error.args[0])
    is_ours = type(error).__module__.startswith("envpod.")
    setting = getattr(error, "setting", "") if is_ours else ""
    return StartFailure(*explain(error), setting, values.printable(str(error)) if setting else "")


def check_fits(size: int) -> None:
    if size > _LARGEST_REPLY:
        raise values.CannotTravel(f"a result of {size} bytes is over the message limit of 256 MiB")
