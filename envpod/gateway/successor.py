"""Finds out whether another gateway has taken the place of one that is leaving."""

import asyncio
from contextlib import closing, suppress

from envshard.core.shards.link import Endpoint
from envshard.net.http import Route
from envshard.targets.parsing import parse_target

STAYING = b"ready\n"
"""What /readyz says, unless the gateway is leaving."""

_POLL_SECONDS = 0.5


async def wait_for(peers: str) -> bool:
    """Waits for a gateway that is not leaving. Returns False if none will come: the DNS name of the
    gateways is gone once their set is deleted."""
    listed: list[Endpoint] = []

    def publish(found: list[Endpoint]) -> None:
        nonlocal listed
        listed = found

    with closing(parse_target(peers)) as source:
        source.start(publish, fail=lambda _: None)
        while not source.trouble:
            if any(await asyncio.gather(*(asyncio.to_thread(_stays, each) for each in listed))):
                return True
            await asyncio.sleep(_POLL_SECONDS)
    return False


def _stays(gateway: Endpoint) -> bool:
    with suppress(OSError):  # Probes need no TLS.
        return Route(f"http://{gateway.url.partition('://')[2]}").get("/readyz", 2) == STAYING
    return False
