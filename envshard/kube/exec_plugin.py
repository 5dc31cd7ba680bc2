"""Runs a kubeconfig's exec plugin as kubectl does: it may prompt, and its credential is kept."""

import codecs
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections import deque
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

import msgspec

from envshard.errors import AuthError

_STDERR_SECONDS = 1


class Credential(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None

    @property
    def has_expired(self) -> bool:
        expiry = self.expiration_timestamp
        return expiry is not None and expiry.astimezone(UTC) <= datetime.now(UTC)


def run(plugin: dict[str, Any], cluster: dict[str, Any], folder: Path) -> Credential:
    """`folder` is where the kubeconfig lies."""
    may_ask = os.isatty(0) and plugin.get("interactiveMode") != "Never"
    spec: dict[str, Any] = {"interactive": may_ask}
    if plugin.get("provideClusterInfo"):
        spec["cluster"] = _cluster_info(cluster)
    about = {"apiVersion": plugin.get("apiVersion"), "kind": "ExecCredential", "spec": spec}
    variables = os.environ | {each["name"]: each["value"] for each in plugin.get("env") or ()}
    try:
        command = [plugin["command"], *(plugin.get("args") or ())]
        printed = _output_of(
            command, variables | {"KUBERNETES_EXEC_INFO": json.dumps(about)}, folder, may_ask
        )
        credential = msgspec.convert(json.loads(printed)["status"], Credential)
        if not (credential.token or credential.client_key_data):
            raise ValueError("it gave neither a token nor a certificate")
    except (OSError, ValueError, LookupError, TypeError) as error:
        hint = plugin.get("installHint") or "install it, or log in with it"
        raise AuthError(
            f"the exec plugin {plugin.get('command')!r} of the kubeconfig failed: {error}; {hint}"
        ) from None
    return credential


def _output_of(command: list[str], variables: dict[str, str], folder: Path, may_ask: bool) -> bytes:
    """The plugin's standard error is shown as it comes, since it may hold a prompt or a link."""
    said: deque[str] = deque(maxlen=16)

    def show(errors: IO[bytes]) -> None:
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        with errors:
            while part := errors.read(4096):
                said.append(decode(part))
                print(said[-1], end="", file=sys.stderr, flush=True)

    stdin, pipe = None if may_ask else subprocess.DEVNULL, subprocess.PIPE
    with tempfile.TemporaryFile() as printed:
        process = subprocess.Popen(
            command, bufsize=0, stdin=stdin, stdout=printed, stderr=pipe, cwd=folder, env=variables
        )
        (showing := threading.Thread(target=show, args=[process.stderr], daemon=True)).start()
        process.wait()
        showing.join(_STDERR_SECONDS)  # A browser that the plugin opened may keep the pipe open.
        if process.returncode:
            words = " ".join("".join(said.copy())[-1000:].split())
            raise ValueError(f"it exited with {process.returncode}: {words}")
        printed.seek(0)
        return printed.read()


def _cluster_info(cluster: dict[str, Any]) -> dict[str, Any]:
    extensions = {each["name"]: each["extension"] for each in cluster.get("extensions") or ()}
    own = {name: value for name, value in cluster.items() if name != "extensions"}
    return own | {"config": extensions.get("client.authentication.k8s.io/exec")}
