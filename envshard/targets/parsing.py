"""Reads a target, and lists the two simple kinds: URLs and a DNS name."""

import os
import re
import socket
from collections.abc import Sequence
from urllib.parse import SplitResult, urlsplit

from envshard.core.shards.link import Endpoint
from envshard.net import trust
from envshard.targets.kube import KubernetesSource
from envshard.targets.source import Publish, Source, http_url, token_from_environment

_FORMS = "k8s://NAMESPACE/NAME, dns://HOST:PORT, or http(s):// URLs"
_KUBERNETES = re.compile(r"k8s://([a-z0-9][-a-z0-9]*)/([a-z0-9][-a-z0-9]*)/?")
_DNS_SECONDS = 2.0


def parse_target(
    target: str | Sequence[str], token: str | None = None, ca: trust.CaFile = None
) -> Source:
    parts = target.split(",") if isinstance(target, str) else target
    if not isinstance(parts, Sequence) or not all(isinstance(part, str) for part in parts):
        raise TypeError(f"a target is text or a list of URLs, not {target!r}")
    parts = [part.strip() for part in parts if part.strip()]
    token = token or token_from_environment()
    given = trust.of_file(ca)
    if len(parts) == 1 and (found := _KUBERNETES.fullmatch(parts[0])):
        return KubernetesSource(found[1], found[2], token, given)
    urls = [_split(part) for part in parts]
    source: Source
    if len(urls) == 1 and urls[0].scheme == "dns" and urls[0].port and len(urls[0].path) <= 1:
        source = DnsSource(urls[0].hostname or "", urls[0].port, token)
        if chosen := given or trust.of_file(os.environ.get(trust.VARIABLE)):
            source.trust = chosen._replace(server_name=urls[0].hostname)
        return source
    if urls and all(url.scheme in ("http", "https") for url in urls):
        source = UrlSource([url.geturl().rstrip("/") for url in urls], token)
        schemes = {url.scheme for url in urls}
        if given or "https" in schemes:
            source.trust = given or trust.of_file(os.environ.get(trust.VARIABLE))
        if source.trust and "http" in schemes:
            raise ValueError("with a CA, the target's URLs must begin with https://")
        return source
    raise ValueError(f"the target {target!r} is none of {_FORMS}")


def parse_set(target: str) -> tuple[str, str]:
    """The namespace and the name."""
    if not (found := _KUBERNETES.fullmatch(target.strip())):
        raise ValueError(f"the target {target!r} is not of the form k8s://NAMESPACE/NAME")
    return found[1], found[2]


def _split(text: str) -> SplitResult:
    if "@" in text:
        raise ValueError("a target holds no credentials; pass token= or set ENVSHARD_TOKEN")
    try:
        url = urlsplit(text)
        if url.hostname and url.port != 0 and not (url.query or url.fragment):
            url.hostname.encode("idna")
            if text.isprintable() and " " not in text:
                return url
    except ValueError:
        pass
    raise ValueError(f"the target {text!r} is none of {_FORMS}")


class UrlSource(Source):
    def __init__(self, urls: list[str], token: str | None) -> None:
        super().__init__(",".join(urls), token)
        self._urls = dict.fromkeys(urls)

    def watch(self, publish: Publish) -> None:
        publish([Endpoint(url, url.partition("://")[2], url) for url in self._urls])


class DnsSource(Source):
    """Every address of a name, such as a headless Service's, is a shard."""

    def __init__(self, host: str, port: int, token: str | None) -> None:
        super().__init__(f"dns://{host}:{port}", token)
        self._host, self._port = host, port

    def watch(self, publish: Publish) -> None:
        while not self.closed.is_set():
            try:
                found = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
            except OSError as error:
                self.trouble = f"{self._host} did not resolve: {error}"
                # If DNS merely failed, the last list stands. If the name is gone, the list is
                # emptied, since other hosts may get its addresses.
                if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):
                    publish([])
            else:
                self.trouble = None
                urls = sorted({http_url(str(address[0]), self._port) for *_, address in found})
                endpoints = [Endpoint(url, url.removeprefix("http://"), url) for url in urls]
                self._workers = {each: self._workers.get(each, "") for each in endpoints}
                publish(endpoints)
            self.closed.wait(_DNS_SECONDS)
