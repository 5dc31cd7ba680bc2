"""What a client is told when an env's call goes wrong."""

import os
import sysconfig
import traceback
from pathlib import Path
from typing import Any

from envshard.errors import OWN_LINE, InvalidAction, ProtocolError, StartFailure
from envshard.fingerprint.sources import OURS
from envshard.formats import MAX_MESSAGE_BYTES, values

ENV_ERRORS = (BaseException,)
"""What an env may raise without ending the worker. A panic in Rust is no `Exception`."""

_LARGEST_REPLY = MAX_MESSAGE_BYTES - 2**16
_OURS = [f"{root}{name}/" for root in ("", f"{Path(__file__).parents[2]}/") for name in OURS]
_NOT_THE_ENVS = "<", *_OURS, *(sysconfig.get_path(name) for name in ("stdlib", "purelib"))


class LacksState(Exception):
    """A copy is known to lack some of its original's state, whatever its results may show."""


class Reported(Exception):
    """An error from another process. Its argument is what `start_failure` returned there."""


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
    """A line that names the error, and its traceback, both short enough to send."""
    line = traceback.format_exception_only(error)[0].strip()[:4000]
    if isinstance(error, SyntaxError):
        line = f"SyntaxError: {error}"
    trace = "".join(traceback.format_exception(error))[-30_000:]
    if place := _own_line(error):
        trace = f"{OWN_LINE}{place}\n{trace}"
    return values.printable(line), values.printable(trace)


def _own_line(error: BaseException) -> str:
    """The last line of the env's own code in the error's traceback. Empty if there is none."""
    places: list[traceback.FrameSummary] = []
    for each in filter(None, (error, error.__cause__)):
        frames = traceback.extract_tb(each.__traceback__)
        places += [frame for frame in frames if not frame.filename.startswith(_NOT_THE_ENVS)]
    if not places:
        return ""
    last = places[-1]
    name = last.filename.removeprefix(os.getcwd() + os.sep)
    return values.printable(f"{name}:{last.lineno}, in {last.name}: {last.line}"[:300])


def start_failure(error: BaseException) -> StartFailure:
    """If only another value of a setting avoids the error, the failure names that setting."""
    if isinstance(error, Reported):
        return StartFailure(*error.args[0])
    is_ours = type(error).__module__.startswith("envpod.")
    setting = getattr(error, "setting", "") if is_ours else ""
    return StartFailure(*explain(error), setting, values.printable(str(error)) if setting else "")


def check_fits(size: int) -> None:
    if size > _LARGEST_REPLY:
        raise values.CannotTravel(f"a result of {size} bytes is over the message limit of 256 MiB")
