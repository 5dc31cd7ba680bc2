"""A sandbox's only way out: an HTTP and HTTPS proxy, served by the process that holds it."""

import re
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from envshard.errors import SandboxError
from envshard.sandbox import site
from envshard.sandbox.network import hosts

PORT = 3128
VARIABLES = {
    **dict.fromkeys(["http_proxy", "https_proxy"], f"http://127.0.0.1:{PORT}"),
    "no_proxy": "localhost,127.0.0.1,::1,sandbox",
}
VARIABLES |= {name.upper(): value for name, value in VARIABLES.items()}

_MAX_CONNECTIONS, _MAX_HEAD_BYTES = 64, 2**16
_CONNECT_SECONDS, _IDLE_SECONDS = 30, 600
_HOP_HEADER = re.compile(rb"(proxy-[-a-z]+|connection|keep-alive|host):", re.IGNORECASE)


class Proxy:
    def __init__(self, pid: int, allowed: Sequence[str]) -> None:
        """It listens in the network of the process `pid`."""
        ours, theirs = socket.socketpair()
        program = Path(__file__).with_name("listener.py")
        with ours, theirs:
            command = [sys.executable, "-I", "-S", str(program), str(pid), str(PORT)]
            done = subprocess.run(command, stdin=theirs.fileno(), capture_output=True, text=True)
            if done.returncode:
                raise SandboxError(f"the sandbox cannot be given a network: {done.stderr[-300:]}")
            self._listener = socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])
        self._listener.set_inheritable(False)
        self._allowed, self._room = allowed, threading.Semaphore(_MAX_CONNECTIONS)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener, suppress(OSError):
            while self._room.acquire():
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, suppress(OSError):
            client.settimeout(_IDLE_SECONDS)
            try:
                server = self._open(client)
            except PermissionError as error:
                _refuse(client, "403 Forbidden", error)
            except ValueError as error:
                _refuse(client, "400 Bad Request", error)
            except OSError as error:
                _refuse(client, "502 Bad Gateway", error)
            else:
                with server:
                    _relay(client, server)
        self._room.release()

    def _open(self, client: socket.socket) -> socket.socket:
        head, rest = _read_head(client)
        first, *headers = head.split(b"\r\n")
        method, target, version = first.decode("ascii").split(" ")
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        if not url.hostname or url.scheme not in ("", "http"):
            raise ValueError(f"{target} is no address for a proxy")
        try:
            server = connect(url.hostname, url.port or 80, self._allowed)
        except PermissionError:
            site.current.note_refusal(f"{url.hostname}:{url.port or 80}")
            raise
        if method == "CONNECT":
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            path = (url.path or "/") + (f"?{url.query}" if url.query else "")
            own = f"{method} {path} {version}", f"Host: {url.netloc.rpartition('@')[2]}"
            kept = (each for each in headers if not _HOP_HEADER.match(each))
            rest = b"\r\n".join([*map(str.encode, own), *kept, b"Connection: close", b"", rest])
        server.sendall(rest)
        return server


def connect(host: str, port: int, allowed: Sequence[str]) -> socket.socket:
    """To the very addresses that it has checked, since a name may give others the next time."""
    refusal = f"{host}:{port} is not among the sandbox's hosts (sandbox_hosts), {[*allowed]}"
    is_named = hosts.is_named(host, port, allowed)
    if not (is_named or "*" in allowed):
        raise PermissionError(refusal)
    addresses = [str(each[4][0]) for each in socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)]
    if not (is_named or all(map(hosts.is_public, addresses))):
        raise PermissionError(f"{refusal}, and * stands only for public addresses")
    for address in addresses[:-1]:
        with suppress(OSError):
            return socket.create_connection((address, port), _CONNECT_SECONDS)
    return socket.create_connection((addresses[-1], port), _CONNECT_SECONDS)


def _read_head(client: socket.socket) -> tuple[bytes, bytes]:
    data = b""
    while b"\r\n\r\n" not in data:
        if len(data) > _MAX_HEAD_BYTES or not (more := client.recv(4096)):
            raise ValueError("the request has no end")
        data += more
    head, _, rest = data.partition(b"\r\n\r\n")
    return head, rest


def _refuse(client: socket.socket, status: str, error: Exception) -> None:
    body = f"{error}\n".encode()
    head = f"HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nContent-Length: {len(body)}"
    client.sendall(f"{head}\r\nConnection: close\r\n\r\n".encode() + body)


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
