"""A sandbox's files, through pickle and through every way in which a shard copies an env."""

import ast
import asyncio
import pickle
import stat

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import envshard
from envshard.formats import blobs
from envshard.sandbox import Sandbox, SandboxError, box, tree
from tests.sandbox.confined.conftest import IS_GVISOR, only_on
from tests.sandbox.images import busybox_image
from tests.support.faults import OTHER_KEY
from tests.support.shards import until

TERMINAL = "envshard.sandbox:Terminal"
LIST = """for each in $(find /etc /workspace /data /dev/shm -mindepth 1 2>&- | sort); do
  stat -c '%N %F %a %u:%g %y %h' $each
  [ -f $each ] && [ ! -L $each ] && md5sum $each
done 2>&1; true"""

paths = st.builds(
    "{}/{}".format,
    st.sampled_from(["/workspace", "/data", "/data/d", "/data/d/e", "/workspace/a", "/dev/shm"]),
    st.sampled_from(["a", "b", "d", "e"]),
)
changes = st.one_of(
    st.builds("echo {} >>{}".format, st.integers(), paths),
    st.builds("head -c {} /dev/urandom >{}".format, st.sampled_from([0, 5000, 2**20 + 1]), paths),
    st.builds("{} {} {}".format, st.sampled_from(["mv", "ln", "ln -s", "cp -a"]), paths, paths),
    st.builds("{} {}".format, st.sampled_from(["rm -rf", "mkdir -p", "touch"]), paths),
    st.builds("rm -rf {0}; mkdir {0}".format, paths),
    st.builds("chmod {} {}".format, st.sampled_from(["0", "400", "755", "4711", "111"]), paths),
    st.builds("chown -h {} {}".format, st.sampled_from(["33", "7:50", "65534:65534"]), paths),
)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    files = {"data/a": b"1", "data/d/b": b"2", "data/d/e/a": b"3", "workspace/b": b"4"}
    return busybox_image(tmp_path_factory.mktemp("image"), files)


@settings(max_examples=8 if IS_GVISOR else 60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(changes, min_size=1, max_size=5), min_size=1, max_size=5), st.booleans())
def test_a_restored_tree_equals_its_original_and_then_they_change_apart(image, rounds, is_large):
    with Sandbox(image=image) as original:
        if is_large:  # Then it is watched, and no longer listed after each command.
            original.run("mkdir /many; cd /many; seq 510 | xargs touch")
        known = {}
        for commands in rounds:
            original.run("\n".join(commands))
            spec, saved = box.save(original, known, 2**30)
            known = {k: v for k, v in (known | saved.fresh).items() if k in saved.digests}
        with box.restore(spec, saved.root, known) as copy:
            listing = original.run(LIST).stdout
            assert "/etc/hosts" in listing and copy.run(LIST).stdout == listing
            copy.run("echo copy >/etc/who; rm -rf /data /workspace/*")
            assert original.run(LIST).stdout == listing
            original.run("echo original >/etc/who")
            assert copy.read("/etc/who") == b"copy\n"


def test_a_forged_snapshot_writes_nothing_outside(tmp_path):
    entries = [tree.Entry(b"root/link", stat.S_IFLNK, 0, target=bytes(tmp_path))]
    for path in (b"root/link/out", b"root/../../../../../.." + bytes(tmp_path / "up")):
        entries.append(tree.Entry(path, stat.S_IFREG | 0o644, 0))
    head, listed = blobs.encode([], msgspec.msgpack.encode(entries))
    root, top = blobs.encode([head], b"")
    with Sandbox() as plain:
        spec, _ = box.save(plain, (), 2**30)
    with box.restore(spec, root, {head: listed, root: top}) as copy:
        assert copy.run(f"ls {tmp_path}").stdout == "out\nup\n"
    assert not [*tmp_path.iterdir()]


def test_a_write_through_a_name_that_has_gone_is_seen_in_a_large_tree():
    with Sandbox() as original:
        for command in ("seq 600 | xargs touch", "true", "true", "ln 1 a; echo x >>a; rm a"):
            original.run(command)
            data = pickle.dumps(original)
    with pickle.loads(data) as copy:
        assert copy.read("1") == b"x\n"


def test_a_write_to_mapped_memory_is_seen():
    write = "import mmap, os; mmap.mmap(os.open('a', os.O_RDWR), 1)[0] = 50"
    with Sandbox({"a": "1"}) as original:
        for command in ("sleep 0.1", "true", f'python -c "{write}"'):
            original.run(command)
            data = pickle.dumps(original)
    with pickle.loads(data) as copy:
        assert copy.read("a") == b"2"


@only_on("native")
def test_a_running_process_cannot_be_pickled():
    with Sandbox() as original:
        original.run("sleep 99 & until pgrep sleep; do :; done")
        with pytest.raises(SandboxError, match="'sleep' in the background"):
            pickle.dumps(original)


def test_a_copy_has_attributes_and_paths_of_any_length():
    depth = 150 if IS_GVISOR else 300  # There bash cannot enter a path of over 4 KiB.
    deep = "for n in $(seq {0}); do mkdir -p {1}; cd {1}; done".format(depth, "d" * 20)
    acl = "0200000001000600ffffffff020004002100000004000400ffffffff10000400ffffffff20000000ffffffff"
    wanted = {"user.a": "62"}
    if not IS_GVISOR:
        wanted["system.posix_acl_access"] = acl
        wanted["security.capability"] = "0100000200040000" + "00" * 12
    files = {
        "set.py": f"import os\nfor k, v in {wanted}.items(): os.setxattr('f', k, bytes.fromhex(v))",
        "get.py": "import os\nprint({k: os.getxattr('f', k).hex() for k in os.listxattr('f')})",
    }
    with Sandbox(files) as original:
        assert original.run(f"touch f; python set.py && {deep}; echo far >g").exit_code == 0
        with pickle.loads(pickle.dumps(original)) as copy:
            assert ast.literal_eval(copy.run("python get.py").stdout) == wanted
            assert copy.run(f"{deep}; cat g").stdout == "far\n"


@pytest.mark.parametrize("version", [2, 4])
def test_git_finds_a_copy_as_it_found_the_original(version):
    commit = "git add .; git -c user.name=a -c user.email=a@b.test commit -qm first"
    look = "git diff-files --name-only"
    with Sandbox({"a": "1\n", "lib/b": "2\n", "lib/bc": "3\n", "z": {"link": "a"}}) as original:
        original.run(f"git init -q; {commit}; git update-index --index-version {version}")
        original.add({"lib/new": "", "lib/b": {"link": "a"}})
        original.add({"lib/b": "9\n"})  # Then its size and its time are as they were.
        original.run("touch -r a lib/b; echo more >>lib/bc")
        with pickle.loads(pickle.dumps(original)) as copy:
            assert copy.run(look).stdout == "lib/b\nlib/bc\n"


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


@only_on("native")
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
