"""What a request must pass before any route sees it: TLS, the token, and the limits on its body."""

import json
import re

import numpy as np
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from envpod import auth
from envpod.api.values import respond
from envshard.formats import MAX_DEPTH

MAX_BODY_BYTES = 16 * 2**20
# An empty array is two bytes of JSON, and takes far more memory once it is parsed.
MAX_CONTAINERS = 300_000

TOO_DEEP = f"the JSON is nested deeper than the limit of {MAX_DEPTH} levels"
_TOO_WIDE = f"the JSON has more than the limit of {MAX_CONTAINERS:,} arrays and objects"
_TOO_LARGE = "the body is over the limit of 16 MiB"
_MAX_UNFINISHED_BYTES = 2**29
OPEN_PATHS = frozenset({"/healthz", "/readyz", "/metrics", "/health"})
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_BRACKETS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def find_excess(text: bytes) -> str | None:
    """Says which limit the JSON exceeds, if any. It is not parsed: brackets outside strings are
    counted."""
    if not (encoding := json.detect_encoding(text)).startswith("utf-8"):  # As `json.loads` does.
        text = text.decode(encoding, "replace").encode(errors="replace")
    if text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return None
    steps = np.frombuffer(_STRING.sub(b"", text).translate(_BRACKETS, _NOT_BRACKETS), np.int8)
    if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
        return TOO_DEEP
    return _TOO_WIDE if np.count_nonzero(steps > 0) > MAX_CONTAINERS else None


def replaying(body: bytes, receive: Receive) -> Receive:
    """A `receive` that gives the next application a body which has been read already."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


class Guard:
    def __init__(self, app: ASGIApp, tokens: auth.Tokens, needs_tls: bool = False) -> None:
        self._app, self._tokens, self._needs_tls = app, tokens, needs_tls
        self._unfinished_bytes = 0  # Of all the bodies that are being read.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, is_open = Headers(scope=scope), scope["path"] in OPEN_PATHS
        caller = (scope.get("client") or ["an unknown address"])[0]
        if self._needs_tls and not (is_open or scope["scheme"] in ("https", "wss")):
            return await respond({"detail": auth.NEEDS_TLS}, 403)(scope, receive, send)
        if not (is_open or auth.is_authorized(headers.items(), self._tokens, caller)):
            refusal = respond({"detail": auth.REFUSAL}, 401, {"WWW-Authenticate": "Bearer"})
            return await refusal(scope, receive, send)
        if is_open or scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)  # None of these routes reads a body.
        body = await self._read(int(headers.get("content-length", 0)), receive)
        if isinstance(body, bytes):
            return await self._app(scope, replaying(body, receive), send)
        return await body(scope, receive, send)

    async def _read(self, declared: int, receive: Receive) -> bytes | ASGIApp:
        """The body, or the response that refuses it."""
        body, more = bytearray(), True
        try:
            while more and max(declared, len(body)) <= MAX_BODY_BYTES:
                if self._unfinished_bytes > _MAX_UNFINISHED_BYTES:
                    problem = "too many large bodies are arriving at once"
                    return respond({"detail": problem}, 503, {"Retry-After": "1"})
                message = await receive()
                if message["type"] == "http.disconnect":
                    return respond({"detail": "the body was cut off"}, 400)
                body += message["body"]
                self._unfinished_bytes += len(message["body"])
                more = message.get("more_body", False)
        finally:
            self._unfinished_bytes -= len(body)
        if max(declared, len(body)) > MAX_BODY_BYTES:
            return respond({"detail": _TOO_LARGE}, 413)
        whole = bytes(body)
        return respond({"detail": excess}, 413) if (excess := find_excess(whole)) else whole
