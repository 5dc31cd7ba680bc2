"""Large observations from shards on this machine. They come as SyncVectorEnv's do."""

import copy
import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import envshard
from envshard.errors import ProtocolError
from envshard.formats import layouts
from envshard.net import shared_memory
from envshard.protocol.messages import SharedMemory
from tests.support.compare import Twins, assert_same
from tests.support.shards import ENVIRON, Shards, kill_worker, local_shard, processes, wait_until

PICTURE = spaces.Box(0, 255, (200, 200, 4), np.uint8)


class Camera(gymnasium.Env):
    """Some of its pictures are not contiguous, or have another dtype."""

    observation_space = spaces.Dict(picture=PICTURE, state=spaces.Box(0, 1, (3,)))
    action_space = spaces.Discrete(2)

    def __init__(self, oddness=0.0):
        self.oddness = oddness

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        draw = self.np_random.random(3, np.float32)
        picture = self.np_random.integers(0, 255, PICTURE.shape, np.uint8)
        if draw[0] < self.oddness:
            picture = picture[::-1] if draw[1] < 0.5 else picture > 99
        return {"state": draw, "picture": picture}, float(action), draw[2] < 0.2, False, {}


@pytest.fixture(scope="module")
def pool():
    with envshard.local(Camera, shards=2) as opened:
        yield opened


def is_lent(batch):
    return not batch["picture"].flags.owndata


def mappings(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("memfd:envshard-")


@pytest.mark.parametrize("oddness", [0, 0.2])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_they_are_gymnasiums_in_each_mode(pool, mode, oddness):
    with Twins(pool, 4, {"oddness": oddness}, mode, make=Camera) as twins:
        twins.play(5)


def test_an_array_that_the_trainer_holds_never_changes(pool):
    with Twins(pool, 4, make=Camera) as twins:
        held, wanted = [], []
        for step in range(40):
            held.append(twins.remote.step([0] * 4)[0])
            wanted.append(twins.local.step([0] * 4)[0])
            if step % 3 == 0:
                held[-1], wanted[-1] = held[-1]["picture"][1], wanted[-1]["picture"][1]
            if step % 13 == 12:
                del held[:5], wanted[:5]
            assert_same(held, wanted)
        held.clear()
        assert is_lent(twins.remote.step([0] * 4)[0])


def test_what_the_trainer_writes_to_its_arrays_stays_there(pool):
    with Twins(pool, 4, make=Camera) as twins:
        for _ in range(3):
            batch, _ = twins.remote.step([0] * 4)[0], twins.local.step([0] * 4)
            assert is_lent(batch)
            batch["picture"][:] = 7
            twins.both("reset", options={"reset_mask": np.arange(4) == 1})
            assert (batch["picture"] == 7).all()
            del batch


def test_halves_in_flight_and_a_checkpoint_have_their_own_rows(pool):
    with Twins(pool, 4, make=Camera) as twins:
        for _ in range(6):
            wanted = twins.local.step([0] * 4)[0]["picture"]
            for rows in ([0, 3], [2], [1]):
                twins.remote.send([0] * len(rows), rows)
            for _ in range(2):
                batch, *_, info = twins.remote.recv(2)
                assert_same(batch["picture"], wanted[info["env_id"]])
        twins.remote.send([0] * 4)
        restored = pool.restore(twins.remote.save())
        assert_same(restored.recv()[0], twins.local.step([0] * 4)[0])
        restored.close()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_keeps_the_array_that_its_parent_drops(pool):
    with Twins(pool, 4, make=Camera) as twins:
        batch, wanted = twins.remote.step([0] * 4)[0], twins.local.step([0] * 4)[0]
        waiting, go = os.pipe()
        if not (pid := os.fork()):
            os.read(waiting, 1)
            os._exit(int(not np.array_equal(batch["picture"], wanted["picture"])))
        assert is_lent(batch)
        del batch
        twins.step(10)
        os.write(go, b"!")
        assert os.waitpid(pid, 0)[1] == 0


def test_a_kill_changes_nothing_and_a_closed_vector_leaves_no_memory():
    gc.collect()
    before = mappings(os.getpid())
    with envshard.local(Camera, shards=1) as own:
        with Twins(own, 4, make=Camera) as twins:
            twins.step(3)
            kill_worker(local_shard(own))
            twins.step(3)
            (worker,) = processes(local_shard(own).pid, "envpod.worker")
            assert mappings(worker.pid)
        wait_until(lambda: not mappings(worker.pid))
        del twins
        gc.collect()
        assert mappings(os.getpid()) == before


def test_isolated_envs_share_memory_too():
    with envshard.local(Camera, shards=1, isolation="process") as own:
        with Twins(own, 4, {"oddness": 0.1}, AutoresetMode.SAME_STEP, make=Camera) as twins:
            twins.play(3)
        with Twins(own, 4, make=Camera) as twins:
            assert is_lent(twins.remote.step([0] * 4)[0])


@pytest.mark.slow
def test_a_shard_that_was_given_up_and_wakes_writes_to_no_batch_in_use():
    with Shards() as shards:
        frozen, other = (shards.start(f"{__name__}:Camera").ready() for _ in range(2))
        with (
            envshard.connect([frozen.url, other.url], min_shards=2) as own,
            Twins(own, 4, make=Camera) as twins,
        ):
            twins.step(2)
            frozen.signal_all(signal.SIGSTOP)
            twins.step(3)
            held = [twins.remote.step([0] * 4)[0] for _ in range(3)]
            wanted, steps = copy.deepcopy(held), psutil.Process(frozen.pid)
            assert all(map(is_lent, held)) and steps.status() == psutil.STATUS_STOPPED
            frozen.signal_all(signal.SIGCONT)
            wait_until(lambda: frozen.metric("steps_total") + frozen.metric("resets_total") >= 8)
            assert_same(held, wanted)


def test_a_shard_maps_only_a_clients_own_sealed_file(tmp_path):
    columns = shared_memory.Columns(layouts.pack(np.zeros(9))[0], 2)
    file, own = shared_memory.create(columns)
    unsealed = os.memfd_create(f"envshard-{own.secret}")

    def cells(fd=own.fd, secret=own.secret, count=2, row=1):
        memory = SharedMemory(own.pid, fd, secret, own.layout, count)
        return shared_memory.Mapped().cells(memory, [row])

    with file, (tmp_path / f"envshard-{own.secret}").open("wb") as plain:
        os.ftruncate(unsealed, 4096)
        plain.truncate(4096)
        assert cells()[0].write(np.ones(9)) and columns.cell(1).record() == np.ones(9).tobytes()
        assert cells(secret="a guess") is cells(unsealed) is cells(plain.fileno()) is None
        for wrong in ({"count": 3}, {"count": 0}, {"count": 2**53}, {"row": 2}):
            with pytest.raises(ProtocolError, match="shared memory"):
                cells(**wrong)
    os.close(unsealed)


def test_a_trainer_keeps_half_of_its_descriptors_its_sigpipe_and_its_socket_timeout():
    script = f"""
import os, resource, signal, socket, envshard
from tests.support.shards import kill_worker, local_shard
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
socket.setdefaulttimeout(0.2)
with envshard.local("{__name__}:Camera", shards=1) as pool:
    socket.setdefaulttimeout(None)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    vectors = [pool.vector(4) for _ in range(16)]
    held = [each.reset() for each in vectors]
    held = [each.step([0] * 4) for each in vectors for _ in range(4)]
    files = [open(os.devnull) for _ in range(40)]
    kill_worker(local_shard(pool))
    vectors[0].step([0] * 4)
    assert pool.stats.recreated_workers == 1
"""
    subprocess.run([sys.executable, "-c", script], env=ENVIRON, check=True)
