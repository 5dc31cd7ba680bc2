"""What a sandbox's root has beside its image: mount points, and with no image a plain system."""

import os
import secrets
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from envshard.sandbox import site
from envshard.sandbox.inside.messages import DEVICES, Contents, Item
from envshard.sandbox.runtimes import fork_server

WORKSPACE = "/workspace"

_SYSTEM = "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"
# Not all of /etc, where a pod's secrets and a machine's logins are.
_OF_ETC = "alternatives ld.so.cache os-release ssl/certs terminfo java-* R services protocols"
_OF_PYTHON = "bin", "include", "lib", "lib64", "share", "ssl", "pyvenv.cfg"

# By path: a folder's mode, a file's contents, or a link's target.
_Parts = dict[str, int | bytes | str]
_ALWAYS: _Parts = {
    **dict.fromkeys(["", "/proc", "/sys", "/dev", "/dev/pts", "/dev/shm"], 0o755),
    **{f"/dev/{name}": b"" for name in DEVICES},
    **{f"/dev/std{name}": f"/proc/self/fd/{n}" for n, name in enumerate(["in", "out", "err"])},
    "/dev/fd": "/proc/self/fd",
    "/dev/ptmx": "pts/ptmx",
    "/etc/hosts": b"127.0.0.1 localhost sandbox\n::1 localhost\n",
    "/etc/hostname": b"sandbox\n",
    "/etc/mtab": "/proc/mounts",
    "/tmp": 0o1777,
}
_WITH_NO_IMAGE: _Parts = {
    **dict.fromkeys(["/root", "/home", "/opt", "/run", "/srv", "/var/log", WORKSPACE], 0o755),
    **dict.fromkeys(["/var/tmp", "/run/lock"], 0o1777),
    "/var/run": "/run",
    "/var/lock": "/run/lock",
    "/etc/passwd": b"root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/nonexistent:/bin/false\n",
    "/etc/group": b"root:x:0:\nnogroup:x:65534:\n",
}
_WITH_A_NETWORK: _Parts = {  # Or `sudo apt-get` would not find the proxy.
    "/etc/sudoers.d/proxy": b'Defaults env_keep += "*_proxy *_PROXY"\n',
}


def search_path(has_image: bool) -> str:
    system = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    return system if has_image else f"{os.path.dirname(sys.executable)}:{system}"


@cache
def shown() -> list[Path]:
    """The machine's folders to mount. Single files are copied, since each mount slows a start."""
    return [path for path in _wanted() if path.is_dir()]


@cache
def _wanted() -> list[Path]:
    """The system's and Python's own paths. Not a whole prefix, which may be a project's folder."""
    paths = [Path(each) for each in _SYSTEM if not os.path.islink(each)]
    paths += (path for pattern in _OF_ETC.split() for path in Path("/etc").glob(pattern))
    prefixes = {sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)}
    paths += (Path(prefix, name) for prefix in prefixes - {"/"} for name in _OF_PYTHON)
    return _outermost({path for path in paths if path.exists()})


def hidden() -> list[Path]:
    """The paths that commands must not see, each under every name that it has in the sandbox."""
    return _hidden(Path("/usr/src"), *site.current.hidden())


def top_layer(has_image: bool, has_network: bool) -> Path:
    """The layer above the image. It has every mount point, so no image can make one a link."""
    name = "system" if not has_image else "networked" if has_network else "image"
    if not (folder := site.current.folder / name).exists():
        parts = _ALWAYS | (_WITH_A_NETWORK if name == "networked" else {})
        new = fork_server.make_own(folder.parent) / secrets.token_hex(8)
        items = _items(parts if has_image else parts | _of_this_machine())
        fork_server.current().feed(("unpack", str(new), False), (), items)
        with suppress(OSError):  # Another process was quicker.
            new.rename(folder)
    return folder


@cache
def _hidden(*wanted: Path) -> list[Path]:
    real = [path.resolve() for path in wanted if path.exists()]
    pairs = ((top, path) for top in shown() for path in real if top.resolve() in path.parents)
    return _outermost({top / path.relative_to(top.resolve()) for top, path in pairs})


def _outermost(paths: set[Path]) -> list[Path]:
    return sorted(path for path in paths if paths.isdisjoint(path.parents))


def _of_this_machine() -> _Parts:
    links: _Parts = {each: os.readlink(each) for each in filter(os.path.islink, _SYSTEM)}
    own: _Parts = {str(path): 0o755 if path.is_dir() else path.read_bytes() for path in _wanted()}
    return _WITH_NO_IMAGE | links | own


def _items(parts: _Parts) -> Iterator[tuple[Item, Contents]]:
    for name, part in sorted(parts.items()):
        path = os.fsencode(name)
        if isinstance(part, int):
            yield Item(path, stat.S_IFDIR | part), ()
        elif isinstance(part, str):
            yield Item(path, stat.S_IFLNK, target=os.fsencode(part)), ()
        else:
            yield Item(path, stat.S_IFREG | (0o440 if "sudoers" in name else 0o644)), [part]
