"""Notes what a gateway's drain, its metrics and its episodes need to know of each request."""

from collections import Counter
from collections.abc import Callable
from time import monotonic

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from envpod.api.guard import OPEN_PATHS
from envpod.gateway.episodes import after_response


class Traffic:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.is_draining = False
        self.last_from_a_client = 0.0
        self.responses: Counter[int] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        actions: list[Callable[[], None]] = []
        if is_from_a_client := scope["path"] not in OPEN_PATHS:
            self.last_from_a_client = monotonic()

        async def reply(message: Message) -> None:
            if message["type"] == "http.response.start":
                if is_from_a_client:
                    self.responses[message["status"]] += 1
                if self.is_draining:  # The client's next connection goes to the successor.
                    message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)
            while actions and message["type"] == "http.response.body":
                actions.pop()()

        token = after_response.set(actions)
        try:
            await self._app(scope, receive, reply)
        finally:
            after_response.reset(token)
            for action in actions:
                action()
