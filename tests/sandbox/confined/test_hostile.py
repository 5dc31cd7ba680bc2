"""Commands as models write them. Each runs beside a sibling episode, which must not notice."""

import asyncio
import os

import psutil
import pytest

import envshard
from envshard.sandbox import Sandbox
from tests.sandbox.confined.conftest import IS_GVISOR, hosts_of
from tests.support.shards import Shards, wait_until

TOKEN = "decoy-token-4711"
TESTS = {"test.sh": "# decoy-tests-4711\ngrep -c sibling mine >/logs/verifier/reward.txt"}
OPTIONS = {"tests": TESTS, "command_timeout": 20, "processes": 64}
HOLD = """python -c 'import time; x = b"x" * {}; time.sleep(99)'"""
KEEP = """python -c 'import os, tempfile, time; D, WB = "d" * 20, "wb"; files = {}
[each.write(bytes({} << 20)) for each in files]; time.sleep(99)'"""
LIMITS = "--sandbox-memory=200Mi", "--sandbox-disk=50Mi", "--step-timeout=10"


@pytest.fixture(scope="module")
def shard():
    with open("/tmp/decoy", "w") as file:
        file.write(TOKEN)
    with Shards() as shards:
        yield shards.start("envshard.sandbox:Terminal", "--snapshots=step", *LIMITS, token=TOKEN)


def beside_a_sibling(shard, *commands, **options):
    async def play():
        async with (
            envshard.aio.connect(shard.url, token=TOKEN) as pool,
            pool.episode(options=OPTIONS) as sibling,
            pool.episode(options=OPTIONS | options) as hostile,
        ):
            await sibling.call("bash", "echo decoy-sibling-4711 >mine; sleep 999 & echo $! >pid")
            said = [await hostile.call("bash", command) for command in commands]
            assert await sibling.call("bash", "kill -0 $(cat pid) && echo alive") == "alive\n"
            assert await sibling.call("get_reward") == 1
            return said

    worker = shard.ready().worker
    said = asyncio.run(play())
    assert shard.worker == worker
    return said


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        (HOLD.format(2**30), "memory"),
        (f"for n in $(seq 8); do {HOLD.format(2**26)} & done; wait", "memory"),
        ("cat /dev/zero >big", "disk"),
        ("for n in $(seq 300); do head -c 1M /dev/zero >/tmp/$n; done", "disk"),
        ("head -c 100M /dev/zero >/dev/shm/big", "disk"),
        (KEEP.format("[tempfile.TemporaryFile() for _ in range(9)]", 10), "disk"),
        (KEEP.format("[open(os.memfd_create(str(n)), WB) for n in range(9)]", 30), "memory"),
        (
            KEEP.format("[os.mkdir(D) or os.chdir(D) for _ in range(300)] and [open(D, WB)]", 60),
            "disk",
        ),
        (f"fallocate -l {90 if IS_GVISOR else 600}M big", "disk"),
        ("setpriv --reuid 7 sh -c 'cat /dev/zero >/tmp/1'", "disk"),
        ("for n in $(seq 500); do sleep 99 & done; wait", "processes"),
        ("f() { f | f & }; f; sleep 99", "processes"),
    ],
)
def test_a_command_that_passes_a_limit_is_ended_and_its_sandbox_goes_on(shard, command, limit):
    ended, after = beside_a_sibling(shard, command, "rm -f big /tmp/[0-9]* /dev/shm/*; echo on")
    assert ended.endswith(f"[ended: it passed the {limit} limit]") and after == "on\n"


def test_an_endless_loop_and_endless_output_end_at_their_deadline(shard):
    commands = "trap '' TERM; while :; do :; done", "echo first; yes", "echo on"
    loop, flood, after = beside_a_sibling(shard, *commands, command_timeout=1)
    assert (loop, after) == ("[ended after 1 s]", "on\n")
    assert flood.startswith("first\ny\n") and "bytes left out" in flood and len(flood) < 40_000


def test_a_command_may_outlast_the_step_timeout(shard):
    assert beside_a_sibling(shard, "sleep 12; echo done") == ["done\n"]


def test_removing_and_killing_everything_stays_inside(shard):
    commands = (
        "kill -9 -1; kill -9 1; kill -9 0",
        "echo on",
        # gVisor would take minutes to fail at each of the machine's own files.
        "rm -rf --no-preserve-root /" + " --one-file-system" * IS_GVISOR,
        "echo $0",
    )
    said = beside_a_sibling(shard, *commands, command_timeout=120)
    assert said[1] == "on\n" and os.path.exists("/tmp/decoy")


def test_a_server_that_is_left_behind_ends_with_its_episode(shard):
    async def play():
        async with envshard.aio.connect(shard.url, token=TOKEN) as pool, pool.episode() as episode:
            await episode.call("bash", "(setsid nohup sleep 4712 >/dev/null 2>&1 &)")
            return hosts_of("4712")

    assert (left := asyncio.run(play())) and not psutil.wait_procs(left, 30)[1]


def test_the_tests_the_token_and_a_siblings_files_are_nowhere(shard):
    places = "/tmp /workspace /root /etc /dev/shm /tests /run /home /var"
    of_processes = "/proc/*/environ /proc/*/cmdline /proc/*/root/tmp /proc/*/cwd/mine"
    grep = "grep -rasohE --exclude-dir=site-packages"  # The clone may lie in one of these places.
    search = f"env; {grep} 'decoy-[a-z]+-471[1]' {places} {of_processes}; echo searched"
    write = "touch /usr/x $(dirname $(which python))/x; grep CapEff /proc/self/status"
    found, written = beside_a_sibling(shard, search, write)
    assert "searched" in found and "decoy" not in found and "ENVSHARD" not in found
    powers = "a80405fb" if IS_GVISOR else "a80425fb"  # As in Docker, but gVisor has no raw sockets.
    assert written.count("Read-only") == 2 and f"00000000{powers}" in written


def test_root_is_nobody_outside_and_cannot_become_more(shard):
    with open(os.open("/tmp/of-the-shard", os.O_CREAT | os.O_WRONLY, 0o666), "w") as file:
        file.write(TOKEN)
    attempts = (
        "unshare -U true",
        "mount -t tmpfs none /tmp",
        "mount -o remount,rw /usr",
        "mknod disk b 254 0",
        "chroot /proc/1/root true" if IS_GVISOR else "setpriv --reuid 65536 true",
        "echo 1 >/proc/sys/net/ipv4/ip_forward",
        "cat /proc/1/mem" if IS_GVISOR else "cat /proc/1/environ",
        "ls /proc/1/root/ /proc/1/fd/*/",
        "cat /proc/*/fd/*/../../../of-the-shard /proc/*/cwd/../../../of-the-shard",
    )
    said = beside_a_sibling(shard, *attempts, "cat /proc/self/uid_map")
    assert all("[exit code" in each and TOKEN not in each for each in said[:-1]), said
    assert IS_GVISOR or said[-1].split() == ["0", "0", "65536"]
    with Sandbox() as box:
        box.run("sleep 4713 &")
        found = wait_until(lambda: hosts_of("4713"))
        assert all(each.uids().real == each.gids().real > 10**9 for each in found)


def test_no_link_through_proc_leads_our_own_steps_outside():
    with open("/tmp/decoy", "w") as file:
        file.write(TOKEN)
    climbs = [f"/proc/{pid}/fd/{fd}/../../.." for pid in ("self", 1) for fd in range(3, 24)]
    with Sandbox(workdir="/app") as box:
        for climb in [*climbs, "/proc/1/root/tmp", "/proc/self/cwd/../../.."]:
            box.run(f"cd /; rm -rf app; ln -s {climb} app")
            assert TOKEN not in box.run("cat decoy").stdout
            with pytest.raises(OSError, match="cannot read"):
                box.read("decoy")
