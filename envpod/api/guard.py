"""What a request must pass before any route sees it: the token, and the limits on its body."""

import re

import numpy as np
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from envpod import auth
from envpod.api.values import respond
from envshard.wire import MAX_DEPTH

MAX_BODY_BYTES = 16 * 2**20
TOO_DEEP = f"the JSON is nested deeper than the limit of {MAX_DEPTH} levels"

_TOO_LARGE = "the body is over the limit of 16 MiB"
_OPEN_PATHS = frozenset({"/healthz", "/readyz", "/metrics", "/health"})
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_BRACKETS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def is_too_deep(text: bytes) -> bool:
    """Counts brackets outside strings, without parsing."""
    if text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return False
    steps = np.frombuffer(_STRING.sub(b"", text).translate(_BRACKETS, _NOT_BRACKETS), np.int8)
    return bool(steps.cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH)


class Guard:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if scope["path"] not in _OPEN_PATHS and not auth.is_authorized(
            headers.items(), self._token
        ):
            refusal = respond({"detail": auth.REFUSAL}, 401, {"WWW-Authenticate": "Bearer"})
            return await refusal(scope, receive, send)
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        body, more = bytearray(), int(headers.get("content-length", 0)) <= MAX_BODY_BYTES
        fits = more
        while more and fits:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message["body"]
            more, fits = message.get("more_body", False), len(body) <= MAX_BODY_BYTES
        if not fits or is_too_deep(whole := bytes(body)):
            return await respond({"detail": TOO_DEEP if fits else _TOO_LARGE}, 413)(
                scope, receive, send
            )
        unread: list[Message] = [{"type": "http.request", "body": whole}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)
