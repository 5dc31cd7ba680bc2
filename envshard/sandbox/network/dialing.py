"""Opens the proxy's connections to the outside, directly or through the shard's own proxy."""

import base64
import socket
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from envshard.sandbox.network import hosts

CONNECT_SECONDS = 30


class Link(NamedTuple):
    sock: socket.socket
    # Set if `sock` leads to the shard's own proxy: the headers to send to that proxy.
    onward: list[tuple[bytes, bytes]] | None = None


def addresses_of(host: str, port: int) -> list[str]:
    return [str(each[4][0]) for each in socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)]


def connect(host: str, port: int, allowed: Sequence[str], scheme: str = "http") -> Link:
    """Connects to the addresses that were checked, since a second lookup may give others."""
    refusal = f"{host}:{port} is not among the sandbox's hosts (sandbox_hosts), {[*allowed]}"
    is_named = hosts.is_named(host, port, allowed)
    if not (is_named or "*" in allowed):
        raise PermissionError(refusal)
    is_direct = hosts.is_own(host) or urllib.request.proxy_bypass(host)
    onward = None if is_direct else urllib.request.getproxies().get(scheme)
    if onward and is_named:
        return _connect_to_a_proxy(onward)
    addresses = []
    try:
        addresses = addresses_of(host, port)
    except socket.gaierror:
        if not onward:  # The shard's own proxy may resolve names that this machine cannot.
            raise
    if not (is_named or all(map(hosts.is_public, addresses))):
        raise PermissionError(f"{refusal}, and * stands only for public addresses")
    if onward:
        return _connect_to_a_proxy(onward)
    for address in addresses[:-1]:
        with suppress(OSError):
            return Link(socket.create_connection((address, port), CONNECT_SECONDS))
    return Link(socket.create_connection((addresses[-1], port), CONNECT_SECONDS))


def _connect_to_a_proxy(address: str) -> Link:
    url = urlsplit(address if "://" in address else f"http://{address}")
    login = base64.b64encode(
        f"{unquote(url.username or '')}:{unquote(url.password or '')}".encode()
    )
    headers = [(b"Proxy-Authorization", b"Basic " + login)] if url.username else []
    return Link(socket.create_connection((url.hostname, url.port or 80), CONNECT_SECONDS), headers)
