"""Builds a task's image with the user's own docker or buildah, and pushes it."""

import shutil
import subprocess
from pathlib import Path

from envshard.sandbox.images import names

_LOG_CHARACTERS = 1500
_SHORT_NAMES = (
    '; for names of Docker Hub, put unqualified-search-registries = ["docker.io"] in '
    "~/.config/containers/registries.conf"
)


class Builder:
    def __init__(self, program: str | None, registry: str) -> None:
        choices = [program] if program else ["buildah", "docker"]
        if not (found := next(filter(shutil.which, choices), None)):
            raise ValueError(f"building needs {' or '.join(choices)}, which is not on the PATH")
        self._program, self._to_folder = found, registry.startswith(names.FOLDER)
        if found == "docker" and self._to_folder:
            raise ValueError(f"only buildah can write to {registry}")
        if found == "buildah" and not shutil.which("skopeo"):
            raise ValueError("with buildah, finding what is built already needs skopeo")
        is_local = (
            not self._to_folder and names.parse(f"{registry.rstrip('/')}/task").is_on_this_machine
        )
        plain = "--insecure" if found == "docker" else "--tls-verify=false"
        self._plain = [plain] if is_local else []

    def exists(self, image: str) -> bool:
        if self._program == "docker":
            command = ["docker", "manifest", "inspect", *self._plain, image]
        else:
            command = ["skopeo", "inspect", "--raw", *self._plain, self._address(image)]
        return subprocess.run(command, capture_output=True).returncode == 0

    def build(self, context: Path, image: str) -> None:
        """Raises ValueError with the end of the builder's log."""
        if self._program == "docker":
            self._run("build", "--tag", image, str(context))
            self._run("push", image)
        else:
            own = f"localhost/envshard-task:{image.rpartition(':')[2]}"
            # In its own format, buildah drops SHELL and HEALTHCHECK.
            self._run("build", "--layers", "--format=docker", "--tag", own, str(context))
            self._run("push", *self._plain, own, self._address(image))

    def _address(self, image: str) -> str:
        return image if self._to_folder else f"docker://{image}"

    def _run(self, *arguments: str) -> None:
        command, pipe = [self._program, *arguments], subprocess.PIPE
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.STDOUT, errors="replace")
        if done.returncode:
            log = done.stdout[-_LOG_CHARACTERS:].strip()
            hint = _SHORT_NAMES if "short-name" in log else ""
            raise ValueError(f"{self._program} {arguments[0]} failed: {log}{hint}")
