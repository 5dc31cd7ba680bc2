"""A company's proxy on loopback, which itself answers for the hosts that the tasks install from."""

import hashlib
import http.server
import ssl
import subprocess
import threading
from contextlib import contextmanager

from tests.support.certificates import issue

HOSTS = "mirror.test", "astral.sh"

_CONTROL = (
    "Package: greeter\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: serves\n"
)
_POSTINST = """#!/bin/sh -e
useradd --system --user-group greeter
install -d -o greeter -g greeter -m 700 /var/lib/greeter
su greeter -c 'id -un >/var/lib/greeter/who'
start-stop-daemon --start --background --chuid greeter --chdir /var/lib/greeter \\
  --pidfile /run/greeter.pid --make-pidfile --startas /usr/bin/python3 -- -m http.server 8080
until curl -fs localhost:8080/who; do sleep 0.05; done
"""
_INSTALL_UV = b"""mkdir -p ~/.local/bin; cd ~/.local/bin; echo 'PATH=~/.local/bin:$PATH' >env
printf '#!/bin/sh\\nshift 4; exec "$@"' >uvx; chmod +x uvx"""


def _repository(folder):
    (package := folder / "package/DEBIAN").mkdir(parents=True)
    (package / "control").write_text(_CONTROL)
    (package / "postinst").write_text(_POSTINST)
    (package / "postinst").chmod(0o755)
    subprocess.run(["dpkg-deb", "-b", package.parent, folder / "a.deb"], check=True)
    data = (folder / "a.deb").read_bytes()
    listed = f"Filename: a.deb\nSize: {len(data)}\nSHA256: {hashlib.sha256(data).hexdigest()}\n"
    return {"a.deb": data, "Packages": (_CONTROL + listed).encode()}


@contextmanager
def internet(folder):
    """Yields its address, and the file of the CA that its certificate is from."""
    files = _repository(folder) | {"install.sh": _INSTALL_UV}
    ca, context = issue(folder, "DNS:astral.sh"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "tls.crt", folder / "tls.key")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if (body := files.get(self.path.rpartition("/")[2])) is None:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        def do_CONNECT(self):
            self.send_response(200)
            self.end_headers()
            with context.wrap_socket(self.connection.dup(), server_side=True) as inner:
                Handler(inner, self.client_address, self.server)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", ca
        server.shutdown()
