"""Which HTTP proxy leads to a Kubernetes API server, by the rules that kubectl follows."""

import base64
import ipaddress
import os
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit


@dataclass(frozen=True)
class Proxy:
    host: str
    port: int
    headers: dict[str, str] = field(repr=False)


def choose(server: str, proxy_url: str | None) -> Proxy | None:
    """A kubeconfig's `proxy-url` always wins. Raises ValueError for a proxy that cannot be used."""
    if proxy_url:
        return _parse(proxy_url, "proxy-url")
    url = urlsplit(server)
    name, port = f"{url.scheme.upper()}_PROXY", url.port or (443 if url.scheme == "https" else 80)
    if not _variable(name) or is_exempt(url.hostname or "", port, _variable("NO_PROXY")):
        return None
    return _parse(_variable(name), name)


def is_exempt(host: str, port: int, no_proxy: str) -> bool:
    address = None
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
    if host == "localhost" or (address and address.is_loopback):
        return True
    for entry in filter(None, map(str.strip, no_proxy.lower().split(","))):
        name = entry.removesuffix(f":{port}") if entry.count(":") == 1 or "]" in entry else entry
        if address:
            with suppress(ValueError):
                if address in ipaddress.ip_network(name.strip("[]"), strict=False):
                    return True
        # "a.org" covers itself and what is under it; ".a.org" and "*.a.org" only the latter.
        elif host == name or host.endswith("." + name.removeprefix("*").removeprefix(".")):
            return True
        if entry == "*":
            return True
    return False


def _variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.lower(), "")


def _parse(text: str, origin: str) -> Proxy:
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        host, port = url.hostname, url.port or 80
    except ValueError:  # The error's message may quote the password.
        host = None
    if not host:
        raise ValueError(f"{origin} is no URL")
    if url.scheme != "http":
        raise ValueError(f"{origin} names a {url.scheme}:// proxy, and only http:// is supported")
    headers = {}
    if url.username is not None:
        secret = f"{unquote(url.username)}:{unquote(url.password or '')}".encode()
        headers["Proxy-Authorization"] = f"Basic {base64.b64encode(secret).decode()}"
    return Proxy(host, port, headers)
