"""Reads the name of an image, and decides whether it may be used. It does no I/O."""

import re
from collections.abc import Sequence
from fnmatch import fnmatch
from typing import NamedTuple

FOLDER = "oci:"

_HUB = "docker.io"
_WORD = r"[a-z0-9]+(?:[._-]+[a-z0-9]+)*"
_NAME = re.compile(
    rf"(?P<repository>(?:[A-Za-z0-9][-.A-Za-z0-9]*(?::\d+)?/)?{_WORD}(?:/{_WORD})*)"
    r"(?::(?P<tag>\w[-.\w]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)


class Name(NamedTuple):
    repository: str  # With its registry.
    tag: str
    digest: str | None

    @property
    def is_on_this_machine(self) -> bool:
        return re.split("[:/]", self.repository)[0] in ("localhost", "127.0.0.1")


def parse(image: str) -> Name:
    if not (found := len(image) <= 512 and _NAME.fullmatch(image)):
        raise ValueError(f"the image {image!r} is no name such as ghcr.io/team/task:1")
    return Name(_with_registry(found["repository"]), found["tag"] or "latest", found["digest"])


def check_allowed(image: str, allowed: Sequence[str], has_folders: bool) -> None:
    if image.startswith(FOLDER):
        if not has_folders:
            raise ValueError(f"the image {image!r} names a folder, which only local() allows")
        if "*" in allowed or any(image == e or image.startswith(f"{e}:") for e in allowed):
            return
    else:
        repository = parse(image).repository
        for each in allowed:
            whole = _with_registry(each)
            if each == "*" or repository == whole:
                return
            if each.endswith("/") and repository.startswith(whole):
                return
    raise ValueError(
        f"the image {image!r} is not among the allowed ones, {[*allowed]}; add its repository to "
        "sandbox_images (--sandbox-images, spec.sandbox.images)"
    )


def is_within(repository: str, place: str) -> bool:
    """`place` is a key of a pull secret, such as https://index.docker.io/v1/ or *.gcr.io/team."""
    host, _, path = re.sub(r"^https?://|/v[12]/?$", "", place).partition("/")
    own_host, _, own_path = repository.partition("/")
    host = _HUB if host in ("index.docker.io", "registry-1.docker.io") else host
    return fnmatch(own_host, host) and f"{own_path}/".startswith(f"{path.rstrip('/')}/".lstrip("/"))


def _with_registry(name: str) -> str:
    """As Docker reads it: `python` is docker.io/library/python."""
    first, slash, rest = name.partition("/")
    if not (slash and ("." in first or ":" in first or first == "localhost")):
        first, rest = _HUB, name
    is_official = first == _HUB and rest and "/" not in rest
    return f"{first}/library/{rest}" if is_official else f"{first}/{rest}"
