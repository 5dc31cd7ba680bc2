"""Asks a registry, or a folder, about an image, and downloads it."""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from envshard.errors import SandboxError
from envshard.sandbox import site
from envshard.sandbox.images import names

SECRETS_VARIABLE = "ENVSHARD_PULL_SECRETS"  # A folder of files in the form of Docker's config.json.

_PULL_SECONDS = 1800
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_MISSING = "manifest unknown", "name unknown", "denied", "unauthorized", "no such file", "no descr"


class Source:
    def __init__(self, image: str) -> None:
        self._image = image
        self._name = None if image.startswith(names.FOLDER) else names.parse(image)

    def resolve(self) -> str:
        """The digest that the name stands for now."""
        if self._name and self._name.digest:
            return self._name.digest
        return "sha256:" + hashlib.sha256(self._inspect(None)).hexdigest()

    def download_bytes(self, digest: str) -> int:
        manifest = json.loads(self._inspect(digest))
        if "manifests" in manifest and self._name:
            return self.download_bytes(self._for_this_machine(manifest["manifests"]))
        return sum(layer["size"] for layer in manifest.get("layers", []))

    def download(self, digest: str, blobs: Path) -> tuple[Any, list[Path]]:
        """Returns its config, and its layers' archives. It skips those that `blobs` has."""
        if self._name is None and self.resolve() != digest:
            raise ValueError(f"the image {self._image!r} is no longer {digest}")

        def path_of(part: Any) -> Path:
            return blobs.joinpath(*part["digest"].split(":"))

        with tempfile.TemporaryDirectory(dir=blobs.parent) as layout:
            options = "--quiet", "--remove-signatures", "--dest-shared-blob-dir", str(blobs)
            self._run("copy", "--src-", *options, self._address(digest), f"oci:{layout}")
            (described,) = json.loads(Path(layout, "index.json").read_bytes())["manifests"]
        manifest = json.loads(path_of(described).read_bytes())
        config = json.loads(path_of(manifest["config"]).read_bytes())
        return config.get("config") or {}, [*map(path_of, manifest["layers"])]

    def _for_this_machine(self, manifests: list[Any]) -> str:
        ours = _ARCHITECTURES.get(platform.machine(), platform.machine())
        for each in manifests:
            if {"os": "linux", "architecture": ours}.items() <= each.get("platform", {}).items():
                return str(each["digest"])
        raise ValueError(f"the image {self._image!r} has no build for linux/{ours}")

    def _address(self, digest: str | None) -> str:
        if (name := self._name) is None:
            return self._image
        return f"docker://{name.repository}" + (f"@{digest}" if digest else f":{name.tag}")

    def _inspect(self, digest: str | None) -> bytes:
        return self._run("inspect", "--", "--raw", self._address(digest))

    def _run(self, verb: str, prefix: str, *arguments: str) -> bytes:
        if not (program := shutil.which("skopeo")):
            raise SandboxError("an image needs skopeo; install it, as with apt install skopeo")
        is_plain = self._name and self._name.is_on_this_machine
        options = [f"{prefix}tls-verify=false"] if is_plain else []
        deadline = time.monotonic() + _PULL_SECONDS
        with (
            _credentials() as variables,
            _start([program, verb, *options, *arguments], variables) as run,
        ):
            while time.monotonic() < deadline:
                site.current.extend_deadline()
                with suppress(subprocess.TimeoutExpired):
                    printed, complaint = run.communicate(timeout=0.1)
                    break
            else:
                raise SandboxError(f"the image {self._image!r} took over {_PULL_SECONDS} s to pull")
        if not run.returncode:
            return printed
        why = complaint.decode(errors="replace").strip().rpartition("msg=")[2][-600:]
        if any(sign in why.lower() for sign in _MISSING):
            raise ValueError(f"the image {self._image!r} was not found, or needs a login: {why}")
        raise SandboxError(f"the image {self._image!r} could not be pulled: {why}")


@contextmanager
def _start(command: list[str], variables: dict[str, str]) -> Iterator["subprocess.Popen[bytes]"]:
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, env=os.environ | variables) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def _credentials() -> Iterator[dict[str, str]]:
    """skopeo reads one file, and a pod may have several pull secrets."""
    if not (folder := os.environ.get(SECRETS_VARIABLE)):
        yield {}
        return
    logins = [
        json.loads(path.read_bytes())["auths"] for path in sorted(Path(folder).glob("*.json"))
    ]
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump({"auths": {host: v for each in logins for host, v in each.items()}}, file)
        file.flush()
        yield {"REGISTRY_AUTH_FILE": file.name}
