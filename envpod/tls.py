"""TLS on the port that also answers probes in plain text. A connection's first byte tells which."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

log = logging.getLogger("envpod")

_HANDSHAKE = b"\x16"
_PATIENCE_SECONDS = 60


class Certificate:
    """A certificate that is read again when its files change, so a renewal restarts nothing."""

    def __init__(self, folder: Path, is_demanded: bool = True) -> None:
        self.is_demanded = is_demanded
        self._files = folder / "tls.crt", folder / "tls.key"
        self._stamp: object = None
        try:
            self._load()
        except OSError as error:
            raise ValueError(
                f"--tls needs a matching tls.crt and tls.key in {folder}: {error}"
            ) from None

    def context(self) -> ssl.SSLContext:
        try:
            self._load()
        except OSError as error:  # In a renewal, one of the two files may be ahead of the other.
            log.warning("kept the former certificate, since the new one is unusable: %s", error)
        return self._context

    def _load(self) -> None:
        stamp = [(each.st_ino, each.st_mtime_ns) for each in map(Path.stat, self._files)]
        if stamp != self._stamp:
            self._stamp, context = stamp, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*self._files)
            self._context = context


def either_way(inner: Callable[..., asyncio.Protocol], certificate: Certificate) -> Any:
    """The class for uvicorn's `http=`. Each connection goes on to `inner`, with TLS or without."""
    tasks: set[asyncio.Task[None]] = set()

    class Sorter(asyncio.Protocol):
        def __init__(self, **arguments: Any) -> None:
            self._arguments = arguments

        def connection_made(self, transport: Any) -> None:
            own = transport.get_extra_info("socket").dup()
            # Before the transport reads anything. The duplicate keeps the connection open.
            transport.abort()
            tasks.add(task := asyncio.create_task(self._sort(own)))
            task.add_done_callback(tasks.discard)

        async def _sort(self, sock: socket.socket) -> None:
            loop, arrived = asyncio.get_running_loop(), asyncio.Event()
            loop.add_reader(sock, arrived.set)
            with suppress(TimeoutError):
                await asyncio.wait_for(arrived.wait(), _PATIENCE_SECONDS)
            loop.remove_reader(sock)
            try:
                sock.setblocking(False)
                is_tls = sock.recv(1, socket.MSG_PEEK) == _HANDSHAKE
                context = certificate.context() if is_tls else None
                await loop.connect_accepted_socket(
                    lambda: inner(**self._arguments), sock, ssl=context
                )
            except OSError:
                sock.close()

    return Sorter
