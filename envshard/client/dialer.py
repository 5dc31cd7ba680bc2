"""Probes and dials shards. Both may block, so each runs on a thread and posts its result."""

import socket
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from envshard.core.recovery.fleet import Fleet, ProbeFailure
from envshard.core.shards.link import Link, Order
from envshard.errors import AuthError, ProtocolError
from envshard.net.http import StatusError
from envshard.targets.source import NOT_A_SHARD, CutOff, Source


class Dialer:
    def __init__(
        self,
        source: Source,
        fleet: Fleet,
        post: Callable[[Callable[[], Any]], None],
        adopt: Callable[[Link, socket.socket], None],
    ) -> None:
        self._source, self._fleet, self._post, self._adopt = source, fleet, post, adopt

    def start(self, order: Order, link: Link) -> None:
        job = self._probe if order is Order.PROBE else self._dial
        threading.Thread(target=lambda: self._post(job(link)), name="envshard", daemon=True).start()

    def _probe(self, link: Link) -> Callable[[], None]:
        fleet = self._fleet
        try:
            return partial(fleet.probed, link, self._source.probe(link.endpoint))
        except (AuthError, ProtocolError) as error:
            return partial(fleet.probe_rejected, link, error)
        except msgspec.DecodeError:
            message = f"{link.endpoint.url} {NOT_A_SHARD}"
            return partial(fleet.probe_rejected, link, ProtocolError(message))
        except Exception as error:  # Whatever went wrong, the core must hear of it.
            return partial(fleet.probe_failed, link, str(error) or repr(error), _failure(error))

    def _dial(self, link: Link) -> Callable[[], None]:
        try:
            return partial(self._adopt, link, self._source.dial(link.endpoint))
        except AuthError as error:
            return partial(self._fleet.reject, link, error)
        except Exception as error:
            trouble = error.body if isinstance(error, StatusError) else str(error)
            return partial(self._fleet.dropped, link, f"it took no stream: {trouble}")


def _failure(error: Exception) -> ProbeFailure:
    if isinstance(error, CutOff):
        return ProbeFailure.CUT_OFF
    return (
        ProbeFailure.REFUSED if isinstance(error, ConnectionRefusedError) else ProbeFailure.SILENT
    )
