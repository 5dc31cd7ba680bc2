"""The other gateways of a set. There are some only while one replaces another.

Each greets the others every second. A greeting also tells an older gateway where its successor is,
which DNS may be slow to do.
"""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from itertools import product
from time import monotonic
from typing import Annotated

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response
from websockets.asyncio.client import ClientConnection

from envpod.api import relay
from envpod.auth import Tokens
from envpod.gateway import sockets
from envshard.core.shards.link import Endpoint
from envshard.net.trust import Trust
from envshard.targets.parsing import parse_target
from envshard.targets.source import http_url

_PATH = "/gateway/greetings"
_GREETING_SECONDS, _PATIENCE_SECONDS, _FORGOTTEN_SECONDS = 1.0, 3.0, 15.0
_MAX_PEERS = 64


class Greeting(msgspec.Struct):
    id: str
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    takes_episodes: bool


@dataclass
class _Peer:
    heard_at: float
    successor_since: float | None = None


class Peers:
    def __init__(
        self,
        target: str | None,
        tokens: Tokens,
        port: int,
        takes_episodes: Callable[[], bool],
        trust: Trust | None,
    ) -> None:
        self._trust = trust
        self._source = parse_target(target) if target else None
        self.has_greeted = self._source is None
        self._id, self._port = secrets.token_hex(8), port
        self._tokens: list[str | None] = [*tokens] or [None]
        self._takes_episodes = takes_episodes
        self._listed: list[Endpoint] | None = None
        self._own_urls: set[str] = set()
        self._peers: dict[str, _Peer] = {}

    @property
    def urls(self) -> list[str]:
        """The last that was heard from comes first, since one that has left is slow to ask."""
        return sorted(self._peers, key=lambda url: -self._peers[url].heard_at)

    @property
    def successor(self) -> str | None:
        return next((url for url, peer in self._peers.items() if peer.successor_since), None)

    @property
    def successor_seconds(self) -> float:
        """For how long another gateway has taken new episodes."""
        known = (peer.successor_since for peer in self._peers.values())
        return monotonic() - min(filter(None, known), default=monotonic())

    @property
    def may_be_replaced(self) -> bool:
        """It is not once their name is gone, which it is when the set has been deleted."""
        return self._source is not None and self._source.trouble is None

    async def ask_in_turn(self, urls: list[str], request: relay.Message) -> relay.Message | None:
        """The response of the one that has the episode. If none says so, any failure is raised."""
        failure = None
        for url in urls:
            try:
                response = await self.ask(url, request)
            except OSError as error:  # It may have been leaving, with no episode.
                failure = error
                continue
            if response and response.start != HTTPStatus.MISDIRECTED_REQUEST:
                return response
        if failure:
            raise failure
        return None

    async def ask(self, url: str, request: relay.Message) -> relay.Message | None:
        """None if it has left. A step may take long, so this waits while it answers greetings."""
        asking = asyncio.create_task(self._exchange(url, request))
        # Another request may find it gone while this one is still connecting, which is no failure.
        patient_until = monotonic() + _FORGOTTEN_SECONDS
        try:
            while not (await asyncio.wait([asking], timeout=_GREETING_SECONDS))[0]:
                if url not in self._peers and monotonic() > patient_until:
                    raise ConnectionError(f"{url} has gone silent")
            return asking.result()
        except relay.NotThere:
            self._peers.pop(url, None)
            return None
        finally:
            asking.cancel()

    async def connect(self, target: str, headers: relay.Headers) -> ClientConnection | None:
        """A WebSocket to the first that accepts it."""
        for url, token in product(self.urls, self._tokens):
            if connection := await sockets.connect(url, target, token, headers, self._trust):
                return connection
        return None

    async def run(self) -> None:
        if not (source := self._source):
            return
        source.start(lambda listed: setattr(self, "_listed", listed), lambda _: None)
        while self._listed is None and not source.trouble:
            await asyncio.sleep(0.05)
        while True:
            urls = {each.url for each in self._listed or ()} | self._peers.keys()
            await asyncio.gather(*map(self._greet, urls - self._own_urls))
            self.has_greeted = True
            await asyncio.sleep(_GREETING_SECONDS)

    def routes(self) -> APIRouter:
        router = APIRouter(include_in_schema=False)

        @router.post(_PATH)
        async def greet(request: Request) -> Response:
            try:
                greeting = msgspec.json.decode(await request.body(), type=Greeting)
            except msgspec.DecodeError as error:
                raise HTTPException(422, str(error)) from None
            if request.client and greeting.id != self._id:
                host = request.client.host.removeprefix("::ffff:")
                self._note(http_url(host, greeting.port), greeting)
            return Response(self._greeting(), media_type="application/json")

        return router

    async def _greet(self, url: str) -> None:
        request = relay.Message((b"POST", _PATH.encode()), body=self._greeting())
        with suppress(OSError, msgspec.DecodeError):  # It may be starting or gone.
            async with asyncio.timeout(_PATIENCE_SECONDS):
                response = await self._exchange(url, request)
            self._note(url, msgspec.json.decode(response.body, type=Greeting))
            return
        if peer := self._peers.get(url):
            peer.successor_since = None
            if monotonic() > peer.heard_at + _FORGOTTEN_SECONDS:
                del self._peers[url]

    async def _exchange(self, url: str, request: relay.Message) -> relay.Message:
        """During a rotation, the other gateway may know only one of the two tokens."""
        for token in [*self._tokens]:
            response = await relay.exchange(url, token, request, self._trust)
            if response.start != HTTPStatus.UNAUTHORIZED:
                self._tokens.remove(token)
                self._tokens.insert(0, token)
                break
        return response

    def _greeting(self) -> bytes:
        return msgspec.json.encode(Greeting(self._id, self._port, self._takes_episodes()))

    def _note(self, url: str, greeting: Greeting) -> None:
        now = monotonic()
        if greeting.id == self._id:
            self._own_urls.add(url)
        elif url in self._peers or len(self._peers) < _MAX_PEERS:
            peer = self._peers.setdefault(url, _Peer(now))
            peer.heard_at = now
            peer.successor_since = (
                (peer.successor_since or now) if greeting.takes_episodes else None
            )
