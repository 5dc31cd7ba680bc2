"""Of the operator's pods, the one that holds a Lease acts. Another takes over if its node dies.

No two pods' clocks are compared. The holder acts for `_ACTING_SECONDS` after each renewal. The
others wait longer, `_LEASE_SECONDS`, from when they last saw the Lease change.
"""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from time import monotonic

import aiohttp

from envshard_operator.api import Api
from envshard_operator.names import Object

log = logging.getLogger(__name__)

_RENEW_SECONDS, _ACTING_SECONDS, _LEASE_SECONDS = 2.0, 10.0, 15


class Leadership:
    def __init__(self, api: Api, namespace: str, name: str, on_lost: Callable[[], None]) -> None:
        self._api, self._namespace, self._name, self._on_lost = api, namespace, name, on_lost
        self._own, self._holding = socket.gethostname(), asyncio.Event()
        self._lease: Object | None = None  # As it was last seen.
        self._changed_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def wait(self) -> None:
        await self._holding.wait()

    async def run(self) -> None:
        while True:
            try:
                async with asyncio.timeout(_ACTING_SECONDS / 2):
                    await self._take_or_renew()
            except (OSError, aiohttp.ClientError) as error:
                log.warning("could not take or renew the Lease %s: %r", self._name, error)
            await asyncio.sleep(_RENEW_SECONDS)

    async def release(self) -> None:
        """Gives the Lease up, so that a successor need not wait for it to expire."""
        with suppress(OSError, aiohttp.ClientError):
            async with asyncio.timeout(_RENEW_SECONDS):
                lease = await self._api.get("Lease", self._namespace, self._name)
                if lease and lease["spec"].get("holderIdentity") == self._own:
                    await self._api.replace(lease | {"spec": {}})

    async def _take_or_renew(self) -> None:
        lease = await self._api.get("Lease", self._namespace, self._name)
        if lease != self._lease:
            self._lease, self._changed_at = lease, monotonic()
        holder = lease and lease["spec"].get("holderIdentity")
        if holder and holder != self._own and monotonic() < self._changed_at + _LEASE_SECONDS:
            return
        now, began = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"), monotonic()
        spec = {
            "holderIdentity": self._own,
            "leaseDurationSeconds": _LEASE_SECONDS,
            "renewTime": now,
        }
        if lease:
            await self._api.replace(lease | {"spec": spec})
        else:
            metadata = {"name": self._name, "namespace": self._namespace}
            kind = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
            await self._api.create(kind | {"metadata": metadata, "spec": spec})
        if self._timer:
            self._timer.cancel()
        if not self._holding.is_set():
            log.info("%s is the operator that acts", self._own)
        self._holding.set()
        left = began + _ACTING_SECONDS - monotonic()
        self._timer = asyncio.get_running_loop().call_later(left, self._lose)

    def _lose(self) -> None:
        self._holding.clear()
        self._on_lost()
