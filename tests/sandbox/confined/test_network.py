import http.server
import threading

import pytest

import envshard
from envshard.sandbox import Sandbox, Terminal, site
from envshard.sandbox.network import hosts, proxy
from tests.support.shards import wait_until

FETCH = """
import http.client, sys
way, port = sys.argv[1], int(sys.argv[2])
link = http.client.HTTPConnection("127.0.0.1", port if way == "direct" else 3128)
if way == "tunnel":
    link.set_tunnel("127.0.0.1", port)
link.request("GET", f"http://127.0.0.1:{port}/a?b" if way == "proxy" else "/a?b")
print(link.getresponse().status)
"""


@pytest.fixture
def mocks():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            self.send_response(200)
            self.end_headers()

    servers = [http.server.HTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for each in servers:
        each.asked = []
        threading.Thread(target=each.serve_forever, args=(0.01,)).start()
    yield servers
    for each in servers:
        each.shutdown()
        each.server_close()


def test_a_command_reaches_the_allowed_server_and_no_other(mocks, monkeypatch):
    allowed, other = mocks
    monkeypatch.setattr(site.current, "hosts", [f"127.0.0.1:{allowed.server_port}", "*"])

    def fetch(box, way, server):
        result = box.run(f"python fetch.py {way} {server.server_port}")
        return result.stdout + result.stderr

    with Sandbox({"fetch.py": FETCH}, network=True) as box, Sandbox({"fetch.py": FETCH}) as cut:
        assert box.run("echo $https_proxy").stdout == "http://127.0.0.1:3128\n"
        assert fetch(box, "proxy", allowed) == "200\n"
        assert box.run("sleep 9", timeout=0.05).exceeded  # It then gets another network.
        assert fetch(box, "tunnel", allowed) == "200\n"
        assert fetch(box, "proxy", other) == "403\n" and "403" in fetch(box, "tunnel", other)
        assert "refused" in fetch(box, "direct", allowed)
        assert "refused" in fetch(cut, "proxy", allowed)
    assert (allowed.asked, other.asked) == (["/a?b"] * 2, [])


def test_the_trainer_is_warned_once_of_a_refused_host(mocks, recwarn):
    port = mocks[0].server_port
    with envshard.local(Terminal, shards=1, sandbox_hosts=[]) as pool, pool.env() as env:
        env.reset(options={"network": True, "files": {"fetch.py": FETCH}})
        for _ in range(2):
            assert env.call("bash", f"python fetch.py proxy {port}") == "403\n"
            wait_until(lambda: env.call("bash", "true") or recwarn.list)
    (warning,) = recwarn.list
    assert f"'127.0.0.1:{port}'" in str(warning.message) and not mocks[0].asked


def test_only_a_public_address_is_public():
    private = """127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1
        224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00:ec2::254 fec0::1 ::ffff:10.0.0.1 ::10.0.0.1
        64:ff9b::a00:1 2002:a00:1:: ff02::1"""
    assert [*filter(hosts.is_public, private.split())] == []
    assert all(map(hosts.is_public, ["8.8.8.8", "2606:4700::1111", "64:ff9b::808:808"]))


@pytest.mark.parametrize(
    ("host", "port", "is_allowed"),
    [
        ("PyPI.test.", 443, True),
        ("files.pypi.test", 443, False),
        ("a.b.mirror.test", 80, True),
        ("evilmirror.test", 80, False),
        ("git.test", 443, True),
        ("git.test", 22, False),
    ],
)
def test_a_host_is_allowed_by_its_name(host, port, is_allowed):
    allowed = "pypi.test", "*.mirror.test", "git.test:443"
    assert hosts.is_named(host, port, allowed) == is_allowed
    if not is_allowed:
        with pytest.raises(PermissionError, match="sandbox_hosts"):
            proxy.connect(host, port, allowed)
