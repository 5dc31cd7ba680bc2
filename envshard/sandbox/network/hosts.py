"""Decides where a sandbox's proxy may connect. It does no I/O."""

import ipaddress
import re
from collections.abc import Sequence
from contextlib import suppress

_TRANSLATED = ipaddress.ip_network("64:ff9b::/96")  # Its last bytes are an IPv4 address.


def is_named(host: str, port: int, allowed: Sequence[str]) -> bool:
    """An entry is HOST or *.DOMAIN, with or without :PORT. Such a host may be a private one."""
    host = host.lower().removesuffix(".")
    forms = (f"[{host}]", f"[{host}]:{port}") if ":" in host else (host, f"{host}:{port}")
    for entry in map(str.lower, allowed):
        is_domain = entry.startswith("*.")
        if entry in forms or (is_domain and any(form.endswith(entry[1:]) for form in forms)):
            return True
    return False


def is_entry(entry: str) -> bool:
    """Whether this is valid in a task's list of hosts."""
    return _range(entry) is not None or bool(re.fullmatch(r"(\*\.)?[-\w.]+(:\d+)?", entry))


def in_ranges(addresses: Sequence[str], allowed: Sequence[str]) -> bool:
    """Whether every address lies in an entry that is an address or a range."""
    ranges = [found for found in map(_range, allowed) if found is not None]
    inside = (any(ipaddress.ip_address(each) in r for r in ranges) for each in addresses)
    return bool(addresses) and all(inside)


def has_ranges(allowed: Sequence[str]) -> bool:
    return any(_range(entry) is not None for entry in allowed)


def as_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    return None


def is_own(host: str) -> bool:
    """Whether the host means the local machine."""
    if address := as_address(host):
        return address.is_loopback or address.is_unspecified
    return f".{host}".endswith(".localhost")


def is_public(address: str) -> bool:
    found = ipaddress.ip_address(address)
    if isinstance(found, ipaddress.IPv6Address):
        if found in _TRANSLATED:
            found = ipaddress.IPv4Address(found.packed[-4:])
        elif found.teredo or found.is_site_local:
            return False
        else:
            found = found.ipv4_mapped or found.sixtofour or found
    return found.is_global and not (found.is_multicast or found.is_reserved)


def _range(entry: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    with suppress(ValueError):
        return ipaddress.ip_network(entry)
    return None
