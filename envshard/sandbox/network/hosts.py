"""Decides where a sandbox's proxy may connect. It does no I/O."""

import ipaddress
from collections.abc import Sequence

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
