"""A sandbox's only way out: an HTTP and HTTPS proxy, served by the process that holds it."""

import select
import socket
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any
from urllib.parse import SplitResult, urlsplit

import h11
import psutil

from envshard.errors import SandboxError
from envshard.sandbox import site
from envshard.sandbox.network import dialing, hosts
from envshard.sandbox.network.dialing import Link
from envshard.sandbox.runtime import Runtime

PORT = 3128
VARIABLES = {
    **dict.fromkeys(["http_proxy", "https_proxy"], f"http://127.0.0.1:{PORT}"),
    "no_proxy": "localhost,127.0.0.1,::1,0.0.0.0,sandbox",
}
VARIABLES |= {name.upper(): value for name, value in VARIABLES.items()}

_MAX_CONNECTIONS, _IDLE_SECONDS = 64, 600
_PAUSES = 0.2, 0.8  # Before the tests' request is tried again.
_OF_ONE_HOP = b"proxy-", b"connection", b"keep-alive", b"expect", b"upgrade"


class _NoServer(Exception):
    """Nothing listens at one of the sandbox's own addresses."""


@dataclass
class Notes:
    """What became of the requests to the outside, by HOST:PORT."""

    reached: set[str] = field(default_factory=set)
    failed: dict[str, str] = field(default_factory=dict)  # Why each failed or was refused.


class _Peer:
    def __init__(self, sock: socket.socket, role: Any) -> None:
        self.sock, self.http = sock, h11.Connection(role)
        sock.settimeout(_IDLE_SECONDS)
        if sock.family != socket.AF_UNIX:  # A Unix socket stands for a socket in gVisor.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def next(self) -> Any:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(self.sock.recv(2**18))
        return event

    def send(self, *events: Any) -> None:
        for event in events:
            self.sock.sendall(self.http.send(event))


class Proxy:
    def __init__(self, runtime: Runtime, allowed: Sequence[str]) -> None:
        self.wanted: bool | list[str] = True  # What the task allows, within `allowed`.
        self.notes: Notes | None = None  # Set while tests run.
        self._runtime, self._listener = runtime, runtime.listen(PORT)
        self._allowed, self._room = allowed, threading.Semaphore(_MAX_CONNECTIONS)
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._lock = threading.RLock()  # The garbage collector may call `close` in any thread.
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        """Shuts down every socket, or a silent server would keep its connection's thread alive."""
        with self._lock:
            for each in (self._listener, *self._sockets):
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

    def _peer(self, sock: socket.socket, role: Any) -> _Peer:
        with self._lock:
            self._sockets.add(sock)
        return _Peer(sock, role)

    def _accept(self) -> None:
        with closing(self._listener), suppress(OSError, SandboxError):
            while self._room.acquire():
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, sock: socket.socket) -> None:
        with sock, suppress(OSError, h11.ProtocolError, SandboxError, _NoServer):
            client = self._peer(sock, h11.SERVER)
            try:
                while isinstance(request := client.next(), h11.Request):
                    self._pass_on(client, request)
                    client.http.start_next_cycle()  # It raises unless the connection can be reused.
            except PermissionError as error:
                _refuse(client, 403, error)
            except (ValueError, h11.RemoteProtocolError) as error:
                _refuse(client, 400, error)
            except OSError as error:
                _refuse(client, 502, error)
        self._room.release()

    def _pass_on(self, client: _Peer, request: h11.Request) -> None:
        target, is_tunnel = request.target.decode(), request.method == b"CONNECT"
        url = urlsplit(f"//{target}" if is_tunnel else target)
        if not url.hostname or url.scheme not in ("", "http"):
            raise ValueError(f"{target} is no address for a proxy")
        host, port = url.hostname.removesuffix("."), url.port or 80
        link = None if hosts.is_named(host, port, self._allowed) else self._to_own(host, port)
        if link is None and not self._is_wanted(host, port):
            raise PermissionError(f"{host} is not among the task's hosts")
        try:
            with (outer := link or self._to_outside(host, port, is_tunnel)).sock:
                server = self._peer(outer.sock, h11.CLIENT)
                if is_tunnel:
                    _tunnel(client, server, request, outer)
                else:
                    _exchange(client, server, _for_the_server(request, url, outer))
        except _ServerFailed as error:
            if link is None and request.method in (b"GET", b"HEAD", b"CONNECT"):
                self._note(host, port, error)
            raise

    def _to_own(self, host: str, port: int) -> Link | None:
        if not hosts.is_own(address := self._runtime.address_of(host)):
            return None
        address = address if hosts.as_address(address) else "127.0.0.1"
        if sock := self._runtime.connect(address, port, dialing.CONNECT_SECONDS):
            return Link(sock)
        # The command meant the shard's own server, which is refused as an outside host.
        if _is_a_server_of_this_machine(host, port):
            return None
        raise _NoServer

    def _is_wanted(self, host: str, port: int) -> bool:
        if isinstance(wanted := self.wanted, bool):
            return wanted
        if hosts.is_named(host, port, wanted):
            return True
        with suppress(OSError):
            has_ranges = hosts.has_ranges(wanted)
            return has_ranges and hosts.in_ranges(dialing.addresses_of(host, port), wanted)
        return False

    def _to_outside(self, host: str, port: int, is_tunnel: bool) -> Link:
        pauses = [] if self.notes is None else [*_PAUSES]
        while True:
            try:
                link = dialing.connect(host, port, self._allowed, "https" if is_tunnel else "http")
                self._note(host, port, None)
                return link
            except OSError as error:
                if isinstance(error, PermissionError):
                    site.current.note_refusal(f"{host}:{port}")
                elif pauses:
                    time.sleep(pauses.pop(0))
                    continue
                self._note(host, port, error)
                raise

    def _note(self, host: str, port: int, error: OSError | None) -> None:
        if (notes := self.notes) and len(notes.reached) + len(notes.failed) < 10_000:
            if error:
                notes.failed[f"{host}:{port}"] = str(error)
            else:
                notes.reached.add(f"{host}:{port}")


class _ServerFailed(OSError):
    """The server failed, as opposed to the client going away."""


def _is_a_server_of_this_machine(host: str, port: int) -> bool:
    sockets = psutil.net_connections("tcp") if hosts.as_address(host) else []
    is_any = host in ("0.0.0.0", "::")
    return not is_any and any(e.status == "LISTEN" and e.laddr == (host, port) for e in sockets)


def _for_the_server(request: h11.Request, url: SplitResult, link: Link) -> h11.Request:
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    headers = [(b"Host", url.netloc.rpartition("@")[2].encode()), (b"Connection", b"close")]
    headers += (each for each in _end_to_end(request) if each[0].lower() != b"host")
    target = path.encode() if link.onward is None else request.target
    return h11.Request(method=request.method, target=target, headers=headers + (link.onward or []))


def _end_to_end(message: h11.Request | h11.Response) -> list[tuple[bytes, bytes]]:
    return [
        each for each in message.headers.raw_items() if not each[0].lower().startswith(_OF_ONE_HOP)
    ]


def _heard_from(server: _Peer) -> Any:
    try:
        while isinstance(event := server.next(), h11.InformationalResponse):
            pass
        return event
    except (OSError, h11.RemoteProtocolError) as error:
        raise _ServerFailed(f"the server broke off: {error}") from None


def _exchange(client: _Peer, server: _Peer, request: h11.Request) -> None:
    if client.http.they_are_waiting_for_100_continue:
        client.send(h11.InformationalResponse(status_code=100, headers=[]))
    server.send(request)
    while server.http.our_state is h11.SEND_BODY:
        server.send(client.next())
    head = _heard_from(server)
    client.send(
        h11.Response(status_code=head.status_code, reason=head.reason, headers=_end_to_end(head))
    )
    while client.http.our_state is h11.SEND_BODY:
        client.send(_heard_from(server))


def _tunnel(client: _Peer, server: _Peer, request: h11.Request, link: Link) -> None:
    client.next()  # The end of the request.
    early = b""
    if link.onward is not None:
        headers = [(b"Host", request.target), *link.onward]
        server.send(h11.Request(method=b"CONNECT", target=request.target, headers=headers))
        server.send(h11.EndOfMessage())
        if (code := _heard_from(server).status_code) != 200:
            raise _ServerFailed(f"the shard's own proxy answered {code}")
        early = server.http.trailing_data[0]
    client.send(h11.Response(status_code=200, reason=b"OK", headers=[]))
    client.sock.sendall(early)
    server.sock.sendall(client.http.trailing_data[0])
    _relay(client.sock, server.sock)


def _refuse(client: _Peer, status: int, error: Exception) -> None:
    body = f"{error}\n".encode()
    headers = [("Content-Length", str(len(body))), ("Connection", "close")]
    head = h11.Response(status_code=status, reason=HTTPStatus(status).phrase, headers=headers)
    client.send(head, h11.Data(body), h11.EndOfMessage())


def _relay(client: socket.socket, server: socket.socket) -> None:
    ways = {client.fileno(): (client, server), server.fileno(): (server, client)}
    events = select.poll()
    for fileno in ways:
        events.register(fileno, select.POLLIN)
    while ways and (ready := events.poll(1000 * _IDLE_SECONDS)):
        for fileno, _ in ready:
            source, sink = ways[fileno]
            if data := source.recv(2**16):
                sink.sendall(data)
            else:
                events.unregister(fileno)
                del ways[fileno]
                sink.shutdown(socket.SHUT_WR)
