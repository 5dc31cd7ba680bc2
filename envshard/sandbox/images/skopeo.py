"""Downloads an image from a registry, or from a folder."""

import base64
import json
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from envshard.errors import SandboxError
from envshard.sandbox import site
from envshard.sandbox.images import names

SECRETS_VARIABLE = "ENVSHARD_PULL_SECRETS"  # A folder of files in the form of Docker's config.json.

_PULL_SECONDS = 1800
_PAUSES = 0.5, 1, 2, 4  # Before each further try.
_DENIED = "denied", "unauthorized", "invalid username"
_MISSING = *_DENIED, "manifest unknown", "name unknown", "no such file", "no descr"
_OTHER_PLATFORM = "no image found in"


class Download(NamedTuple):
    digest: str  # Of the image's build for this machine's platform.
    config: dict[str, Any]
    archives: list[Path]


def download(image: str, digest: str | None, blobs: Path, most_bytes: int) -> Download:
    """It asks for the manifest once, since Docker Hub counts that, and skips what `blobs` has."""

    def path_of(part: Any) -> Path:
        return blobs.joinpath(*part["digest"].split(":"))

    if not (program := shutil.which("skopeo")):
        raise SandboxError("an image needs skopeo; install it, as with apt install skopeo")
    command = [program, "copy", "--quiet", "--remove-signatures", "--preserve-digests"]
    command += "--dest-shared-blob-dir", str(blobs)
    address, logins = image, []
    if not image.startswith(names.FOLDER):
        name = names.parse(image)
        if name.is_on_this_machine:
            command.append("--src-tls-verify=false")
        address = f"docker://{name.repository}" + (f"@{digest}" if digest else f":{name.tag}")
        logins = _logins(name.repository)
    with tempfile.TemporaryDirectory(dir=blobs.parent) as layout:
        _copy(image, [*command, address, f"oci:{layout}"], logins, Path(layout), most_bytes)
        (described,) = json.loads(Path(layout, "index.json").read_bytes())["manifests"]
    if address == image and digest not in (None, described["digest"]):
        raise ValueError(f"the image {image!r} is no longer {digest}")
    manifest = json.loads(path_of(described).read_bytes())
    config = json.loads(path_of(manifest["config"]).read_bytes())
    return Download(described["digest"], config, [*map(path_of, manifest["layers"])])


def _copy(image: str, command: list[str], logins: list[Any], layout: Path, most: int) -> None:
    pauses = [*_PAUSES]
    while why := _run(image, command, logins[0] if logins else None, layout, most):
        if logins[1:] and any(sign in why.lower() for sign in _DENIED):
            logins = logins[1:]
        elif _OTHER_PLATFORM in why:
            raise ValueError(f"the image {image!r} has no build for this machine: {why}")
        elif any(sign in why.lower() for sign in _MISSING):
            raise ValueError(f"the image {image!r} was not found, or needs a login: {why}")
        elif pauses and not image.startswith(names.FOLDER):
            for _ in range(int(10 * pauses.pop(0))):
                site.current.extend_deadline()
                time.sleep(0.1)
        else:
            raise SandboxError(f"the image {image!r} could not be pulled: {why}")


def _run(image: str, command: list[str], login: Any, layout: Path, most_bytes: int) -> str:
    """Returns what went wrong, or "" on success."""
    deadline = time.monotonic() + _PULL_SECONDS
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump({"auths": login}, file)
        file.flush()
        variables = os.environ | ({"REGISTRY_AUTH_FILE": file.name} if login else {})
        with subprocess.Popen(command, stderr=subprocess.PIPE, env=variables) as process:
            try:
                while time.monotonic() < deadline:
                    site.current.extend_deadline()
                    with suppress(subprocess.TimeoutExpired):
                        said = process.communicate(timeout=0.1)[1].decode(errors="replace")
                        why = said.strip().rpartition("msg=")[2][-600:] or "skopeo was ended"
                        return why if process.returncode else ""
                    with suppress(FileNotFoundError):  # `layout` holds the downloads under way.
                        if sum(each.stat().st_size for each in layout.iterdir()) > most_bytes:
                            raise OverflowError
            finally:
                process.kill()
    raise SandboxError(f"the image {image!r} took over {_PULL_SECONDS} s to pull")


def _logins(repository: str) -> list[Any]:
    """The pod's pull secrets that match the repository. Like the kubelet, we try each in turn."""
    folder, found = os.environ.get(SECRETS_VARIABLE), []
    for path in sorted(Path(folder).glob("*.json")) if folder else ():
        for place, login in json.loads(path.read_bytes())["auths"].items():
            if names.is_within(repository, place):
                pair = f"{login.get('username')}:{login.get('password')}".encode()
                auth = login.get("auth") or base64.b64encode(pair).decode()
                found.append({repository.partition("/")[0]: login | {"auth": auth}})
    return found
