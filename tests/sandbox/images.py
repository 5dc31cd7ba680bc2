"""Small OCI images, and a registry to put them in."""

import hashlib
import io
import json
import os
import platform
import socket
import subprocess
import tarfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.shards import free_port, wait_until

_OCI = "application/vnd.oci.image"


def layer(files):
    """By name: bytes, the type of a link and its target, or `data` with a member's fields."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, given in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(given, bytes | dict):
                fields = {"data": given} if isinstance(given, bytes) else {"data": b"", **given}
                member.size, member.mode = len(data := fields.pop("data")), 0o755
                archive.addfile(replaced(member, fields), io.BytesIO(data))
            else:
                member.type, member.linkname = given
                archive.addfile(member)
    return packed.getvalue()


def replaced(member, fields):
    for name, value in fields.items():
        setattr(member, name, value)
    return member


def busybox_image(folder, *layers, machine=None, **config):
    """An image with a shell, and these layers over it. Returns its name."""
    programs = subprocess.check_output(["/bin/busybox", "--list"], text=True).split()
    base = {f"bin/{name}": (tarfile.SYMTYPE, "busybox") for name in programs if name != "busybox"}
    base["bin/busybox"] = Path("/bin/busybox").read_bytes()
    base["etc/passwd"] = b"root:x:0:0::/root:/bin/sh\nweb:x:33:33::/srv:/bin/sh\n"
    base["etc/group"] = b"root:x:0:\nweb:x:33:\nstaff:x:50:web\n"
    (blobs := folder / "blobs/sha256").mkdir(parents=True)

    def add(kind, data):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        (blobs / (digest := hashlib.sha256(data).hexdigest())).write_bytes(data)
        return {"mediaType": f"{_OCI}.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    parts = [add("layer.v1.tar", layer(each)) for each in (base, *layers)]
    ours = "amd64" if "86" in platform.machine() else "arm64"
    machine = {"os": "linux", "architecture": machine or ours}
    files = {"type": "layers", "diff_ids": [each["digest"] for each in parts]}
    described = add("config.v1+json", machine | {"config": config, "rootfs": files})
    manifest = add("manifest.v1+json", {"schemaVersion": 2, "config": described, "layers": parts})
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [manifest]}))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{folder}"


def push(source, name, *options):
    command = ["skopeo", "copy", "-q", "--dest-tls-verify=false", *options, source]
    subprocess.run([*command, f"docker://{name}"], check=True)


@contextmanager
def registry(folder, port=None, **settings):
    """Yields its address."""
    port = port or free_port()
    config = {
        "version": "0.1",
        "log": {"level": "error", "accesslog": {"disabled": True}},
        "storage": {"filesystem": {"rootdirectory": str(folder)}},
        "http": {"addr": f"127.0.0.1:{port}"},
    }
    (folder / "config.yml").write_text(json.dumps(config | settings))
    command = ["docker-registry", "serve", folder / "config.yml"]

    def is_up():
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, env={"PATH": os.environ["PATH"]}) as server:
        try:
            wait_until(is_up)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()
