"""A sandbox's files, through pickle and through every way in which a shard copies an env."""

import asyncio
import pickle
import stat

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import envshard
from envshard.formats import blobs
from envshard.sandbox import Sandbox, tree
from tests.sandbox.images import busybox_image
from tests.support.faults import OTHER_KEY
from tests.support.shards import until

TERMINAL = "envshard.sandbox:Terminal"
LIST = """for each in $(find /etc /workspace /data -mindepth 1 2>/dev/null | sort); do
  stat -c '%N %F %a %y' $each; [ -f $each ] && [ ! -L $each ] && stat -c %h $each && md5sum $each
done 2>&1; true"""

paths = st.builds(
    "{}/{}".format,
    st.sampled_from(["/workspace", "/data", "/data/d", "/data/d/e", "/workspace/a"]),
    st.sampled_from(["a", "b", "d", "e"]),
)
changes = st.one_of(
    st.builds("echo {} >>{}".format, st.integers(), paths),
    st.builds("head -c {} /dev/urandom >{}".format, st.sampled_from([0, 5000, 2**20 + 1]), paths),
    st.builds("{} {} {}".format, st.sampled_from(["mv", "ln", "ln -s", "cp -a"]), paths, paths),
    st.builds("{} {}".format, st.sampled_from(["rm -rf", "mkdir -p", "touch"]), paths),
    st.builds("rm -rf {0}; mkdir {0}".format, paths),
    st.builds("chmod {} {}".format, st.sampled_from(["0", "400", "755", "1777", "111"]), paths),
)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    files = {"data/a": b"1", "data/d/b": b"2", "data/d/e/a": b"3", "workspace/b": b"4"}
    return busybox_image(tmp_path_factory.mktemp("image"), files)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(changes, min_size=1, max_size=6), min_size=1, max_size=3))
def test_a_restored_tree_equals_its_original_and_then_they_change_apart(image, rounds):
    with Sandbox(image=image) as original:
        for commands in rounds:
            original.run("\n".join(commands))
            data = pickle.dumps(original)
        with pickle.loads(data) as copy:
            listing = original.run(LIST).stdout
            assert "/etc/hosts" in listing and copy.run(LIST).stdout == listing
            copy.run("echo copy >/etc/who; rm -rf /data /workspace/*")
            assert original.run(LIST).stdout == listing
            original.run("echo original >/etc/who")
            assert copy.read("/etc/who") == b"copy\n"


@pytest.mark.parametrize("path", [b"../out", b"link/out", b"root/../../out"])
def test_a_forged_snapshot_writes_nothing_outside(tmp_path, path):
    entries = [
        tree.Entry(b"link", stat.S_IFLNK, 0, target=bytes(tmp_path)),
        tree.Entry(path, stat.S_IFREG | 0o644, 0),
    ]
    head, listed = blobs.encode([], msgspec.msgpack.encode(entries))
    root, top = blobs.encode([head], b"")
    with pytest.raises(ValueError, match=r"\.\.|link"):
        tree.restore(tmp_path / "tree", root, {head: listed, root: top})
    assert not (tmp_path / "out").exists()


async def bash(episode, command):
    return (await episode.step({"tool": "bash", "arguments": {"command": command}}))[0]


@pytest.mark.parametrize("flags", [(), ("--isolation=process",)])
def test_groups_forks_checkpoints_and_recovery_carry_the_files(shards, flags):
    servers = [shards.start(TERMINAL, *flags) for _ in range(2)]
    noise = "head -c 9M /dev/urandom >noise; date +%N >>log; md5sum noise log"

    async def play():
        async with envshard.aio.connect([each.url for each in servers]) as pool:
            group = await pool.group(3, options={"files": {"log": "start\n"}})
            sums = [await bash(each, noise) for each in group]
            fork, saved = await group[0].fork(), await group[1].save()
            await bash(fork, "echo fork >>log")
            for each in servers:
                each.kill_worker()
            assert [await bash(each, "md5sum noise log") for each in group] == sums
            assert (await bash(fork, "cat log")).endswith("fork\n")
            servers[0].process.terminate()
            await until(lambda: servers[0].process.poll() is not None)
            assert [await bash(each, "md5sum noise log") for each in group] == sums
        async with envshard.aio.connect(servers[1].url) as pool:
            assert await bash(await pool.restore(saved), "md5sum noise log") == sums[1]
        async with envshard.aio.connect(shards.start(TERMINAL, variables=OTHER_KEY).url) as pool:
            with pytest.raises(envshard.EpisodeLost, match="signed with another key"):
                await pool.restore(saved)
        assert len(set(sums)) == 3

    asyncio.run(play())


def test_a_step_sends_only_what_it_changed(shards):
    server = shards.start(TERMINAL, "--snapshots=step")

    async def play():
        async with envshard.aio.connect(server.url) as pool, pool.episode() as episode:
            await bash(episode, "head -c 20M /dev/urandom >big; seq 500 | xargs touch")
            before = server.metric("snapshot_bytes_sum")
            await bash(episode, "echo x >small; mv big moved")
            assert before > 20 * 2**20 and server.metric("snapshot_bytes_sum") - before < 2**14

    asyncio.run(play())


def test_a_background_process_is_never_silently_left_out(shards):
    server = shards.start(TERMINAL, "--snapshots=step")

    async def play():
        async with envshard.aio.connect(server.url) as pool, pool.episode() as episode:
            await bash(episode, "sleep 999 &")
            for copy in (episode.fork, episode.save):
                with pytest.raises(envshard.EpisodeLost, match="'sleep' in the background"):
                    await copy()
            await bash(episode, "pkill sleep; while pgrep sleep; do :; done")
            await episode.fork()
            await bash(episode, "sleep 999 &")
            server.kill_worker()
            with pytest.raises(envshard.EpisodeLost, match="background") as lost:
                await bash(episode, "true")
            assert lost.value.cause == "shard"

    asyncio.run(play())


def test_without_snapshots_it_is_replayed_and_a_loss_names_the_setting(shards):
    server = shards.start(TERMINAL, "--snapshots=never")

    async def play():
        async with envshard.aio.connect(server.url) as pool:
            steady, chancy = await pool.group(2, options={"files": {"a": "b"}})
            await bash(steady, "pwd; ls -l a; echo kept >file")
            await bash(chancy, "date +%N")
            server.kill_worker()
            assert await bash(steady, "cat file") == "kept\n"
            with pytest.raises(envshard.EpisodeLost, match='snapshots="never"'):
                await bash(chancy, "true")

    asyncio.run(play())
