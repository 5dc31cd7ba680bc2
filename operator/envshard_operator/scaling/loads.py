"""Reads the load of a set's pods from their /metrics, which needs no token."""

import asyncio
import logging
import re
from collections.abc import Sequence

import aiohttp

from envshard_operator.names import Object
from envshard_operator.objects.pods import PORT
from envshard_operator.scaling.sizing import PodLoad

log = logging.getLogger(__name__)

_TIMEOUT = aiohttp.ClientTimeout(total=3)
_MAX_BYTES = 2**16
_AT_ONCE = 32  # Requests to the pods of one set.
_METRICS = "slots_used", "slots_wanted", "busy_ratio", "resets_total"
_SAMPLE = re.compile(rf"^envshard_({'|'.join(_METRICS)}) (.*)$", re.MULTILINE)
_LARGEST = 2.0**53


def is_running(pod: Object) -> bool:
    """Whether the pod's envpod container runs. Only then can it hold slots or answer."""
    containers = pod["status"].get("containerStatuses", [])
    running = (each["name"] for each in containers if "running" in each.get("state", {}))
    return "podIP" in pod["status"] and "envpod" in running


class PodReader:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def loads(
        self, pods: Sequence[Object], problems: list[str] | None = None
    ) -> list[PodLoad | None]:
        """None for a pod with no usable answer. A bad answer is also added to `problems`."""
        limit = asyncio.Semaphore(_AT_ONCE)

        async def load(pod: Object) -> PodLoad | None:
            name = pod["metadata"]["name"]
            try:
                async with limit:
                    return _parse(await self._get(pod, "/metrics"))
            except (aiohttp.ClientError, OSError) as error:
                log.debug("pod %s did not give its load: %r", name, error)
            except ValueError as error:
                if problems is not None:
                    problems.append(f"pod {name} gives no usable /metrics: {str(error)[:200]}")
            return None

        return await asyncio.gather(*map(load, pods))

    async def _get(self, pod: Object, path: str) -> str:
        address = pod["status"]["podIP"]
        url = f"http://{f'[{address}]' if ':' in address else address}:{PORT}{path}"
        # A pod runs its owner's code, which must not redirect the operator or fill its memory.
        async with self._session.get(
            url, timeout=_TIMEOUT, allow_redirects=False, auto_decompress=False
        ) as response:
            body = b""
            async for part in response.content.iter_any():
                body += part
                if len(body) > _MAX_BYTES:
                    raise ValueError("the answer is too long")
            if response.status != 200:
                raise ValueError(f"HTTP {response.status}")
            return body.decode()


def _parse(text: str) -> PodLoad:
    found = {name: float(value) for name, value in _SAMPLE.findall(text)}
    for name, value in found.items():
        if not 0 <= value < _LARGEST:
            raise ValueError(f"envshard_{name} is {value:g}")
    used, wanted, busy, resets = (found.get(name, 0.0) for name in _METRICS)
    return PodLoad(int(used), int(wanted), busy, resets)
