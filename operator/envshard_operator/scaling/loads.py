"""What the operator asks of pods themselves, on routes that need no token."""

import asyncio
import logging
import math
from collections.abc import Sequence

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from envshard_operator.names import Object
from envshard_operator.objects.pods import PORT
from envshard_operator.scaling.sizing import PodLoad

log = logging.getLogger(__name__)

_TIMEOUT = aiohttp.ClientTimeout(total=3)
_MAX_BYTES = 2**16
_METRICS = "slots_used", "slots_wanted", "busy_ratio", "resets_total"


def is_running(pod: Object) -> bool:
    """Any other pod holds no slot, and has nobody to answer."""
    containers = pod["status"].get("containerStatuses", [])
    running = (each["name"] for each in containers if "running" in each.get("state", {}))
    return "podIP" in pod["status"] and "envpod" in running


class PodReader:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def loads(self, pods: Sequence[Object]) -> list[PodLoad | None]:
        """None for a pod that did not answer."""
        return await asyncio.gather(*map(self._load, pods))

    async def _load(self, pod: Object) -> PodLoad | None:
        try:
            families = text_string_to_metric_families(await self._get(pod, "/metrics"))
            found = {sample.name: sample.value for each in families for sample in each.samples}
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            log.debug("pod %s did not give its load: %r", pod["metadata"]["name"], error)
            return None
        used, wanted, busy, resets = read = [found.get(f"envshard_{n}", 0.0) for n in _METRICS]
        if not all(math.isfinite(each) and each >= 0 for each in read):
            return None
        return PodLoad(int(used), int(wanted), busy, resets)

    async def _get(self, pod: Object, path: str) -> str:
        address = pod["status"]["podIP"]
        url = f"http://{f'[{address}]' if ':' in address else address}:{PORT}{path}"
        # A pod runs its owner's code, which must not redirect the operator or fill its memory.
        async with self._session.get(url, timeout=_TIMEOUT, allow_redirects=False) as response:
            body = b""
            async for part in response.content.iter_any():
                body += part
                if len(body) > _MAX_BYTES:
                    raise ValueError("the answer is too long")
            if response.status != 200:
                raise ValueError(f"HTTP {response.status}")
            return body.decode()
