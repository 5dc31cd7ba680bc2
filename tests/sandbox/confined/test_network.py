import http.server
import threading
from contextlib import closing

import pytest

import envshard
from envshard.sandbox import Sandbox, Terminal, site
from envshard.sandbox.network import dialing, hosts
from tests.sandbox.confined.conftest import RUNTIME
from tests.support.shards import free_port, wait_until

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
            if len(self.server.asked) > self.server.breaks:
                self.send_response(200)
                self.end_headers()

        def do_POST(self):
            self.do_GET()
            self.wfile.write(self.rfile.read(int(self.headers["Content-Length"])))

    servers = [http.server.HTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for each in servers:
        each.asked, each.breaks = [], 0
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
        assert box.run("sleep 9", timeout=0.05).exceeded
        assert fetch(box, "tunnel", allowed) == "200\n"
        assert fetch(box, "proxy", other) == "403\n" and "403" in fetch(box, "tunnel", other)
        assert "refused" in fetch(box, "direct", allowed)
        assert "refused" in fetch(cut, "proxy", allowed)
    assert (allowed.asked, other.asked) == (["/a?b"] * 2, [])


def test_the_trainer_is_warned_once_of_a_refused_host(mocks, recwarn):
    port = mocks[0].server_port
    with (
        envshard.local(Terminal, shards=1, sandbox_runtime=RUNTIME, sandbox_hosts=[]) as pool,
        pool.env() as env,
    ):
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
            dialing.connect(host, port, allowed)


def test_a_task_narrows_the_shards_hosts_and_each_phase_has_its_own(mocks, monkeypatch):
    first, second = (each.server_port for each in mocks)
    monkeypatch.setattr(site.current, "hosts", ["127.0.0.1"])
    both = f"for port in {first} {second}; do python fetch.py proxy $port; done"
    terminal = Terminal(files={"fetch.py": FETCH}, network=["127.0.0.0/8"])
    with closing(terminal):
        terminal.reset()
        assert terminal.bash(both) == "200\n200\n"
        tests = {"test.sh": f"{both}; echo 0 >/logs/verifier/reward.txt"}
        own = {"agent_network": [f"127.0.0.1:{first}"], "test_network": [f"127.0.0.1:{second}"]}
        terminal.reset(tests=tests, **own)
        assert terminal.bash(both) == "200\n403\n"
        assert (terminal.get_reward(), terminal.test_output) == (0, "403\n200\n")


def test_its_own_server_is_reached_by_any_of_its_addresses():
    with Sandbox({"page": "own"}, network=True) as box:
        box.run("echo 127.0.0.9 shop.test >>/etc/hosts; python -u -m http.server 80 >log 2>&1 &")
        box.run("until grep -q Serving log; do sleep 0.01; done")
        for host in ("localhost", "0.0.0.0", "127.0.0.2", "$HOSTNAME", "shop.test", "a.localhost"):
            for way in ("", "--noproxy ''", "--noproxy '' --proxytunnel"):
                assert box.run(f"curl -fsS {way} http://{host}/page").stdout == "own", (host, way)
        assert box.run("curl -sS http://shop.test:81/").exit_code


def test_bodies_pass_whole_and_one_connection_serves_several_hosts(mocks, monkeypatch):
    monkeypatch.setattr(site.current, "hosts", ["127.0.0.1"])
    urls = " ".join(f"http://127.0.0.1:{each.server_port}/{n}" for n, each in enumerate(mocks))
    with Sandbox(network=True) as box:
        box.run("head -c 3M /dev/urandom >a")
        sent = box.run(f"curl -sS --noproxy '' --data-binary @a {urls} >b; cat a a | cmp - b")
        assert (sent.exit_code, [each.asked for each in mocks]) == (0, [["/0"], ["/1"]])
        bad = r"exec 3<>/dev/tcp/127.0.0.1/3128; printf 'GET\r\n\r\n' >&3; head -1 <&3"
        assert box.run(bad).stdout == "HTTP/1.1 400 Bad Request\r\n"


def reward_with(port, *commands):
    fetch = f"curl -fsS --noproxy '' http://127.0.0.1:{port}/"
    script = f". ./extra; {fetch} && [ -e done ]; echo $((! $?)) >/logs/verifier/reward.txt"
    with closing(Terminal(network=True, tests={"test.sh": script})) as terminal:
        terminal.reset()
        for command in commands:
            terminal.bash(command)
        return terminal.get_reward()


def test_a_host_that_the_tests_lack_is_a_loss_unless_the_agent_asked_for_it(mocks, monkeypatch):
    allowed, blocked, down = *(each.server_port for each in mocks), free_port()
    monkeypatch.setattr(site.current, "hosts", [f"127.0.0.1:{allowed}", f"127.0.0.1:{down}"])
    assert (reward_with(allowed, "touch done"), reward_with(allowed)) == (1, 0)
    for port in (blocked, down):
        with pytest.raises(envshard.LoseEpisode, match=f"not reach 127.0.0.1:{port}") as lost:
            reward_with(port, "touch done")
        assert lost.value.cause == "shard"
    ask = f"curl -s --noproxy '' http://127.0.0.1:{blocked}/"
    assert reward_with(allowed, f'echo "{ask}" >extra') == 0
    for port in (blocked, down):  # It does not get a second run, in which it would win.
        again = f"[ -e ran ] && touch done; touch ran; curl --noproxy '' http://127.0.0.1:{port}/"
        assert reward_with(allowed, f'echo "{again}" >extra') == 0
    assert reward_with(free_port()) == 0  # A server that the agent should have started.


def test_a_failure_that_passes_is_tried_again(mocks, monkeypatch):
    monkeypatch.setattr(site.current, "hosts", ["127.0.0.1"])
    mocks[0].breaks = 1
    assert reward_with(mocks[0].server_port, "touch done") == 1
    assert len(mocks[0].asked) == 3  # For the tests, the untouched task, and the tests again.
