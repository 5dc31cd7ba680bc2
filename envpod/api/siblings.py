"""Passes the end of a round on to the other shards of `envshard up`, since OpenTinker tells only
the first shard."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote

from envshard.net.http import Route
from envshard.protocol import TOKEN_HEADER

ROUND_OVER_PATH = "/stats/round_over"
_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Siblings:
    urls: list[str]
    token: str | None

    async def end_round(self, job_id: str) -> None:
        target = f"{ROUND_OVER_PATH}?job_id={quote(job_id, '', errors='replace')}"
        headers = {TOKEN_HEADER: self.token} if self.token else {}
        routes = map(Route, self.urls)
        telling = (asyncio.to_thread(each.send, "POST", target, headers) for each in routes)
        with suppress(TimeoutError):
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                await asyncio.gather(*telling, return_exceptions=True)
