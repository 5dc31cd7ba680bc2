"""An env's folders and processes are in no pickle, so they have one owner or the user is told."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

import envshard
from envshard import aio
from tests.support.shards import free_port, kill_worker, local_shard, wait_until
from tests.support.stateful import Repo, note

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*until a snapshot")]

_running = []


class Served(Repo):
    def __init__(self, how):
        self.how = how

    def reset(self, seed=None):
        if self.how == "popen":
            _running.append(subprocess.Popen(["sleep", "600"]))
        else:
            _running.append(multiprocessing.get_context("spawn").Process(target=signal.pause))
            _running[-1].start()
        return "", {}


class Packed(Repo):
    def __getstate__(self):
        folder = getattr(self, "folder", None)
        files = Path(folder.name).iterdir() if folder else ()
        return {"was": folder and folder.name, "files": {p.name: p.read_bytes() for p in files}}

    def __setstate__(self, state):
        self.reset()
        for name, content in state["files"].items():
            Path(self.folder.name, name).write_bytes(content)


class Reader(Repo):
    """It names a folder that it did not make, and has made one that it no longer names."""

    def reset(self, seed=None):
        self.folder, self.data = Path("/"), os.path.dirname(__file__)
        _running.append(tempfile.TemporaryDirectory())
        subprocess.run(["true"])
        return "", {}

    def step(self, action):
        return self.data, 0.0, False, False, {}


class Rented(Repo):
    def __init__(self, log):
        self.log = log

    def close(self):
        if hasattr(self, "folder"):
            note(self.log, "closed")
            self.folder.cleanup()


def make(id="Repo", **kwargs):
    return globals()[id](**kwargs)


MAKE = f"{__name__}:make"


def play(test):
    async def main():
        async with aio.local(MAKE, shards=1, snapshots="step") as pool:
            await test(pool)

    asyncio.run(main())


def test_each_member_of_a_group_has_its_own_folder_and_no_copy_is_made():
    async def test(pool):
        first, *others = group = await pool.group(3)
        await first.step("touch fixed")
        assert [(await each.step("ls"))[0] for each in group] == ["fixed\n", "", ""]
        words = r'owns the temporary folder /.*__getstate__.*snapshots="auto"'
        for copy in (first.fork, first.save):
            with pytest.raises(envshard.EpisodeLost, match=words):
                await copy()
        kill_worker(local_shard(pool))
        with pytest.raises(envshard.EpisodeLost, match=words):
            await others[0].step("ls")

    play(test)


def test_a_live_child_is_named_however_it_was_started():
    async def test(pool):
        for how, name in (("popen", "sleep"), ("spawn", "python")):
            async with pool.episode(kwargs={"id": "Served", "how": how}) as episode:
                with pytest.raises(envshard.EpisodeLost, match=f"the running process {name}"):
                    await episode.fork()

    play(test)


def test_an_env_that_packs_its_files_or_only_names_a_folder_is_copied():
    async def test(pool):
        packed = await pool.episode(kwargs={"id": "Packed"})
        await packed.step("touch a")
        branch = await packed.fork()
        await branch.step("touch b")
        assert [(await each.step("ls"))[0] for each in (packed, branch)] == ["a\n", "a\nb\n"]
        reader = await pool.episode(kwargs={"id": "Reader"})
        assert (await (await reader.fork()).step(""))[0] == os.path.dirname(__file__)

    play(test)


class Rental:
    """An env that is not replayable on a first shard, and a port for a second."""

    def __init__(self, shards, tmp_path, *flags):
        self.shards, self.log, self.port = shards, tmp_path / "log", free_port()
        self.flags = MAKE, "--client-kwargs", "*", "--snapshots", "step", "--no-replay", *flags
        self.first = shards.start(*self.flags)
        self.log.touch()

    def open(self):
        self.pool = envshard.connect([self.first.url, f"http://127.0.0.1:{self.port}"])
        self.env = self.pool.env(kwargs={"id": "Rented", "log": str(self.log)})
        self.env.reset()
        self.folder = Path(self.env.step("touch kept; pwd")[0].strip())
        return self.pool

    def start_second(self, **options):
        self.shards.start(*self.flags, port=self.port, **options)
        wait_until(lambda: any(str(self.port) in each.url for each in self.pool.shards))


def test_a_hand_over_runs_no_close_or_finalizer_of_the_original(shards, tmp_path):
    rental = Rental(shards, tmp_path)
    with rental.open() as pool:
        rental.start_second()
        rental.first.process.terminate()
        assert rental.first.process.wait(60) == 0
        assert (rental.env.step("ls")[0], pool.stats.moved) == ("kept\n", 1)
        rental.env.close()
    assert rental.log.read_text() == "closed\n" and not rental.folder.exists()


def test_an_env_whose_move_was_refused_is_still_closed(shards, tmp_path, caplog):
    rental = Rental(shards, tmp_path)
    with rental.open():
        rental.start_second(variables={"ENVSHARD_SNAPSHOT_KEY": "another"})
        rental.first.process.terminate()
        wait_until(lambda: "stays on" in caplog.text)
        rental.env.close()
    assert rental.log.read_text() == "closed\n"


def test_an_env_that_was_closed_at_a_drains_deadline_is_lost(shards, tmp_path):
    rental = Rental(shards, tmp_path, "--drain", 0.2)
    with rental.open():
        rental.first.process.terminate()
        rental.first.process.wait(60)
        rental.start_second()
        with pytest.raises(envshard.EpisodeLost, match="not replayable"):
            rental.env.step("ls")


def test_an_env_on_a_shard_that_went_silent_gets_no_second_owner(shards, tmp_path, monkeypatch):
    monkeypatch.setattr("envshard.core.recovery.fleet.SILENT_SECONDS", 1.0)
    rental = Rental(shards, tmp_path)
    with rental.open() as pool:
        busy = pool.env(kwargs={"id": "Reader"})
        rental.start_second()
        rental.first.signal_all(signal.SIGSTOP)
        busy.reset()  # The client gives the shard up, while the other env is between steps.
        with pytest.raises(envshard.EpisodeLost, match="not replayable"):
            rental.env.step("ls")
