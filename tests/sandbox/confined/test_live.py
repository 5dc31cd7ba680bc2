"""On gVisor, a copy has its original's running processes."""

import asyncio
import hashlib
import http.server
import os
import pickle
import threading
from glob import glob

import pytest
from msgspec.structs import replace

import envshard
from envshard.sandbox import Sandbox, SandboxError, Terminal, box, site
from tests.sandbox.confined.conftest import only_on
from tests.sandbox.images import busybox_image

pytestmark = only_on("gvisor")

TERMINAL = "envshard.sandbox:Terminal"
SERVER = """
import os, socket
server, secret = socket.create_server(("", 80)), os.urandom(8).hex().encode()
open("up", "w")
while True:
    with server.accept()[0] as client:
        secret += client.recv(9).strip()
        client.send(secret)
"""
SERVE = "python server.py & until [ -e up ]; do sleep 0.1; done"
ASK = "exec 3<>/dev/tcp/127.0.0.1/80; echo {} >&3; cat <&3; echo"
# Each waits until its answer is on the screen, and prints that.
TYPE = """tmux send-keys -t {0} "{1}" Enter
until tmux capture-pane -pt {0} | grep -oE '{2}=[0-9a-f]+'; do sleep 0.1; done"""
DATABASE = """cd /tmp; echo pg:x:70:70::/tmp:/bin/sh >>/etc/passwd
as="setpriv --reuid 70 --regid 70 --clear-groups"; $as {0}/initdb -N --locale C data >log
$as {0}/pg_ctl -sl log2 -D data -o '-k /tmp -B 16' start
tmux new -ds repl python; tmux new -ds sql psql -h /tmp -U pg postgres"""


def add_to_all(word, mark):
    repl = f"x += '{word}'; print('{mark}=' + x)"
    sql = f"update t set x = x || '{word}' returning '{mark}=' || x\\;"
    return "\n".join(
        [ASK.format(word), TYPE.format("repl", repl, mark), TYPE.format("sql", sql, mark)]
    )


@pytest.mark.timeout(300)
def test_a_server_a_repl_and_a_transaction_go_on_in_forks_and_after_a_killed_shard(shards):
    server, (programs,) = shards.start(TERMINAL), glob("/usr/lib/postgresql/15/bin")
    begin = (
        TYPE.format("repl", "import os; x = os.urandom(8).hex(); print('a=' + x)", "a"),
        TYPE.format("sql", "create table t (x text); begin; select 'a=' || 1\\;", "a"),
        TYPE.format("sql", "insert into t select md5(random()::text) returning 'b=' || x\\;", "b"),
    )

    async def play():
        async with envshard.aio.connect(server.url) as pool:
            episode = await pool.episode(options={"files": {"server.py": SERVER}})
            await episode.call("bash", "\n".join([SERVE, DATABASE.format(programs), *begin]))
            secrets = (await episode.call("bash", add_to_all("", "c"))).replace("c=", "").split()
            assert len({*secrets}) == 3

            async def add(copy, word, mark, whole):
                said = await copy.call("bash", add_to_all(word, mark))
                assert said.replace(f"{mark}=", "").split() == [each + whole for each in secrets]

            for number in range(8):
                async with await episode.fork() as fork:
                    await add(fork, number, "d", str(number))
            fork = await episode.fork()
            await add(fork, "f", "d", "f")
            server.kill_worker()
            await add(episode, "e", "d", "e")
            await add(fork, "f", "e", "ff")
            count = "psql -Ath /tmp -U pg postgres -c 'select count(*) from t'"
            await fork.call("bash", TYPE.format("sql", "commit; select 'f=' || 1\\;", "f"))
            assert [await each.call("bash", count) for each in (episode, fork)] == ["0\n", "1\n"]

    asyncio.run(play())


def test_a_group_and_a_checkpoint_carry_an_entrypoints_process(tmp_path):
    script = b"""#!/bin/sh
    x=$RANDOM$RANDOM; mkfifo /x; (while :; do echo $x >/x; done) &
    exec "$@" """
    options = {"image": busybox_image(tmp_path, {"start": script}, Entrypoint=["/start"])}

    async def play():
        async with envshard.aio.local(TERMINAL, shards=1, sandbox_runtime="gvisor") as pool:
            group = await pool.group(2, options=options | {"entrypoint": True})
            copies = [*group, await pool.restore(await group[0].save())]
            return {await each.call("bash", "head -1 /x") for each in copies}

    (secret,) = asyncio.run(play())
    assert int(secret)


def test_a_draining_shard_hands_its_processes_over(shards):
    servers = [shards.start(TERMINAL) for _ in range(2)]

    async def play():
        async with envshard.aio.connect([each.url for each in servers], min_shards=2) as pool:
            episodes = [await pool.episode(options={"files": {"server.py": SERVER}}) for _ in "ab"]
            secrets = [await each.call("bash", f"{SERVE}; {ASK.format('')}") for each in episodes]
            servers[0].process.terminate()
            await asyncio.to_thread(servers[0].process.wait)
            assert [await each.call("bash", ASK.format("")) for each in episodes] == secrets
            assert pool.stats.moved == 1

    asyncio.run(play())


def test_a_download_goes_on_through_snapshots_and_fails_in_a_copy(monkeypatch):
    data, has_half, may_go_on = os.urandom(2**23), threading.Event(), threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()  # With no length, so that a plain end would seem the whole.
            self.wfile.write(data[: 2**22])
            has_half.set()
            may_go_on.wait()
            self.wfile.write(data[2**22 :])

    monkeypatch.setattr(site.current, "hosts", ["127.0.0.1"])
    end = "until [ -s code ]; do sleep 0.05; done; cat code; md5sum <got"
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server, Sandbox(network=True) as own:
        threading.Thread(target=server.handle_request).start()
        fetch = f"curl -s --noproxy '' -o got http://127.0.0.1:{server.server_port}/"
        own.run(f"({fetch}; echo $? >code) &")
        while not has_half.is_set():
            pickle.dumps(own)
        own.run("until [ -s got ]; do sleep 0.05; done")
        halfway = pickle.dumps(own)
        may_go_on.set()
        pickle.dumps(own)
        assert own.run(end).stdout.split()[:2] == ["0", hashlib.md5(data).hexdigest()]
        with pickle.loads(halfway) as copy:
            assert copy.run(end).stdout.split()[0] == "56"
            threading.Thread(target=server.handle_request).start()
            assert copy.run(f"{fetch}; wc -c <got").stdout == f"{2**23}\n"


def test_a_step_sends_only_new_pages_and_with_nothing_running_only_files():
    def save(sandbox, known):
        spec, saved = box.save(sandbox, known, 2**30)
        known = {k: v for k, v in (known | saved.fresh).items() if k in saved.digests}
        return spec, saved.root, known, sum(map(len, saved.fresh.values()))

    with Sandbox() as original:
        original.run("head -c 20M /dev/urandom >big; md5sum big >sum; sleep 999 &")
        *_, known, first = save(original, {})
        original.run("echo 1 >small")
        spec, root, known, second = save(original, known)
    assert first > 20 * 2**20 and second < 2**20
    with box.restore(spec, root, known) as copy:
        *_, known, third = save(copy, known)
        copy.end_processes()
        spec, root, known, files = save(copy, known)
    assert third < 4 * 2**20 and spec.live is None and files < 20 * 2**20 + 2**14
    with box.restore(spec, root, known) as last:
        assert last.run("md5sum -c sum; cat small").stdout == "big: OK\n1\n"


def test_no_blocked_call_notices_a_snapshot():
    """Unlike Python, these end at an EINTR."""
    waiting = """mkfifo f; cat f >piped & busybox nc -lp 82 >heard < <(sleep 99) &
    until [ $(ps -o stat= -C cat,busybox | grep -c ^S) = 2 ]; do :; done"""
    wake = """echo a >f; until echo b >/dev/tcp/0/82; do :; done
    wait_for() { until [ -s $1 ]; do sleep 0.05; done; }"""
    with Sandbox() as original:
        original.run(waiting)
        with pickle.loads(pickle.dumps(original)) as copy:
            for each in (original, copy):
                said = each.run(f"{wake}; wait_for piped; wait_for heard; cat piped heard", 20)
                assert said.stdout == "a\nb\n"


def test_busy_processes_go_on_unharmed_through_many_snapshots():
    job = """import subprocess, threading
def work(): [subprocess.check_call("true") for _ in range(25)]
threads = [threading.Thread(target=work) for _ in range(3)]
[each.start() for each in threads], [each.join() for each in threads]
print("done")"""
    with Sandbox({"job.py": job}) as original:
        original.run("touch out; python job.py &>out &")
        while not original.read("out"):
            saved = pickle.dumps(original)
        with pickle.loads(saved) as copy:
            assert copy.run("until [ -s out ]; do sleep 0.1; done; cat out").stdout == "done\n"
        assert original.read("out") == b"done\n"


def test_files_that_were_sent_are_not_sent_again_when_a_process_starts_or_ends():
    known = {}

    def step(sandbox, command):
        sandbox.run(command)
        spec, saved = box.save(sandbox, known, 2**24)
        held = {k: v for k, v in (known | saved.fresh).items() if k in saved.digests}
        known.clear(), known.update(held)
        return spec, saved.root, held

    add = "head -c 12M /dev/urandom >{0}; md5sum {0} >>sums".format
    with Sandbox() as original:
        files = [step(original, add(name)) for name in "ab"][-1]
        assert step(original, "sleep 999 &")[0].live
    known |= files[2]
    with box.restore(*files) as copy:
        *_, last = (step(copy, each) for each in ("sleep 999 &", add("c"), add("d"), "pkill sleep"))
    with box.restore(*last) as copy:
        assert copy.run("md5sum -c sums").stdout.count("OK") == 4


def test_memory_that_does_not_fit_is_refused_with_why_and_files_fit_anywhere(monkeypatch):
    with Sandbox({"a": "kept"}) as original:
        plain = pickle.dumps(original)
        original.run("sleep 999 &")
        with pytest.raises(SandboxError, match="over 1 MiB of its sandbox's memory"):
            box.save(original, (), 2**20)
        spec, saved = box.save(original, (), 2**30)
    libc = next(path for path in spec.live.files if b"libc." in path)
    for changes, why in [
        ({"runsc": "runsc version 20991231.0"}, "by runsc version 20991231.0, and this"),
        ({"cpu": [*spec.live.cpu, "avx9000"]}, "CPU with avx9000"),
        ({"code": b""}, "another release"),
        ({"files": {libc: b"other"}}, "another /.*libc"),
    ]:
        with pytest.raises(SandboxError, match=why):
            box.restore(replace(spec, live=replace(spec.live, **changes)), saved.root, saved.fresh)
    monkeypatch.setattr(site.current, "runtime", "native")
    with pytest.raises(SandboxError, match="another sandbox_runtime"):
        box.restore(spec, saved.root, saved.fresh)
    with pickle.loads(plain) as copy:
        assert copy.read("a") == b"kept"


def test_a_checkpoint_that_does_not_fit_is_a_loss_that_says_why(shards):
    servers = shards.start(TERMINAL), shards.start(TERMINAL, "--sandbox-runtime=native")

    async def play():
        async with envshard.aio.connect(servers[0].url) as pool, pool.episode() as episode:
            await episode.call("bash", "sleep 999 &")
            saved = await episode.save()
        async with envshard.aio.connect(servers[1].url) as pool:
            with pytest.raises(envshard.EpisodeLost, match="another sandbox_runtime"):
                await pool.restore(saved)

    asyncio.run(play())


@pytest.mark.parametrize("version", [None, "0.0~20221219.0"])
def test_a_missing_or_old_runsc_says_what_to_install(version, tmp_path, monkeypatch):
    if version:
        (tmp_path / "runsc").write_text(f"#!/bin/sh\necho runsc version {version}")
        (tmp_path / "runsc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match=f"{version or 'PATH'}.*apt install runsc"):
        Sandbox()


def test_the_tests_script_cannot_be_changed_through_its_shells_descriptor():
    forge = "echo 'echo 9 >/logs/verifier/reward.txt' >>$fd"
    terminal = Terminal(keep_processes=True)
    terminal.reset(tests={"test.sh": "sleep 1\necho 0 >/logs/verifier/reward.txt\n"})
    terminal.bash(f"(while :; do for fd in /proc/*/fd/255; do {forge}; done; done) &>/dev/null &")
    assert terminal.get_reward() == 0
    terminal.close()
