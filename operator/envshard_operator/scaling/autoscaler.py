"""Polls the pods of autoscaled sets, and has a set reconciled when its size should change."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic

from envshard_operator.names import Object
from envshard_operator.scaling.loads import PodReader, is_running
from envshard_operator.scaling.sizing import Size, Sizer
from envshard_operator.workqueue import Key

log = logging.getLogger(__name__)

_POLL_SECONDS = 2.0


@dataclass
class _Followed:
    uid: str
    sizer: Sizer
    shards: Sequence[Object] = ()
    gateways: Sequence[Object] = ()
    is_polled: bool = False
    trouble: str | None = None  # Why the set's load is not known.


class Autoscaler:
    def __init__(self, reader: PodReader, reconcile_soon: Callable[[Key], None]) -> None:
        self._reader, self._reconcile_soon = reader, reconcile_soon
        self._sets: dict[Key, _Followed] = {}

    async def size(
        self,
        key: Key,
        shard_set: Object,
        current: int,
        shards: Sequence[Object],
        gateways: Sequence[Object],
    ) -> Size:
        """The size that the set should have now. From here on, these pods are the ones polled."""
        spec, uid = shard_set["spec"], shard_set["metadata"]["uid"]
        if key not in self._sets or self._sets[key].uid != uid:
            self._sets[key] = _Followed(uid, Sizer(spec, current, monotonic()))
        followed = self._sets[key]
        followed.sizer.spec, followed.sizer.current = spec, current
        followed.shards = [*filter(is_running, shards)]
        followed.gateways = [*filter(is_running, gateways)]
        if followed.sizer.size().shards < current:  # A client may have come since the last poll.
            await self._measure(followed)
        return followed.sizer.size()

    def trouble(self, key: Key) -> str | None:
        return self._sets[key].trouble if key in self._sets else None

    def forget(self, key: Key) -> None:
        self._sets.pop(key, None)

    def wake(self, key: Key, shards: int) -> None:
        """A wake for a set that is not followed yet is dropped, since the client repeats it."""
        if followed := self._sets.get(key):
            followed.sizer.wake(shards, monotonic())
            self._check(key, followed)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as polls:
            while True:
                for key, followed in self._sets.items():
                    if not followed.is_polled:
                        followed.is_polled = True
                        polls.create_task(self._poll(key, followed))
                await asyncio.sleep(_POLL_SECONDS)

    async def _poll(self, key: Key, followed: _Followed) -> None:
        before = followed.trouble
        try:
            await self._measure(followed)
            self._check(key, followed)
        except Exception as error:  # One set's error must not end the polls of the others.
            log.exception("%s: its load could not be read", key)
            followed.trouble = f"its load could not be read: {error!r}"
        followed.is_polled = False
        if followed.trouble != before:
            self._reconcile_soon(key)

    def _check(self, key: Key, followed: _Followed) -> None:
        if followed.sizer.size().shards != followed.sizer.current:
            self._reconcile_soon(key)

    async def _measure(self, followed: _Followed) -> None:
        pods = followed.shards
        problems: list[str] = []
        reading = (self._reader.loads(each, problems) for each in (pods, followed.gateways))
        shards, gateways = await asyncio.gather(*reading)
        followed.trouble = min(problems, default=None)
        pairs = [(_is_leaving(pod), load) for pod, load in zip(pods, shards, strict=True)]
        staying = [load for is_leaving, load in pairs if not is_leaving]
        now = monotonic()
        followed.sizer.observe([*filter(None, staying)], [*filter(None, gateways)], now)
        # The set must not shrink while a shard's load is unknown, or while a leaving shard has
        # slots, which are about to move to the other shards.
        if None in staying or any(is_leaving and load and load.used for is_leaving, load in pairs):
            followed.sizer.hold(now)


def _is_leaving(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"]
