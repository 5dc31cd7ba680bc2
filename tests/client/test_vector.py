import asyncio
import gc
import os
import pickle
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import envshard
from tests.support.compare import Twins
from tests.support.envs import Gate
from tests.support.shards import wait_until


def puppets(pool, n, **arguments):
    envs = pool.vector(n, kwargs={"id": "Puppet"}, **arguments)
    envs.reset()
    return envs


def test_reset_and_step_are_inside_every_shard_at_once(pool):
    envs, gate = puppets(pool, 3), Gate()
    gate.open_when(3)
    assert len(set(envs.reset(options={"do": gate.action})[1]["pid"])) == 3
    gate.open_when(3)
    assert envs.step([gate.action] * 3)[0].tolist() == [1, 1, 1]


def test_envs_are_spread_evenly(pool):
    pids = puppets(pool, 7).reset()[1]["pid"]
    assert sorted(np.unique(pids, return_counts=True)[1]) == [2, 2, 3]


def test_recv_returns_the_first_results_and_leaves_the_rest_in_flight(pool):
    envs, gate = puppets(pool, 3), Gate()
    envs.send([0, gate.action, 0])
    assert envs.recv(2)[4]["env_id"].tolist() == [0, 2]
    with pytest.raises(TimeoutError):
        envs.recv(timeout=0.01)
    with pytest.raises(envshard.EnvShardError, match=r"envs \[1\].*recv"):
        envs.send([0], env_id=[1])
    envs.async_reset(seed=[4], env_id=[2])
    assert envs.recv(1)[4]["resets"].tolist() == [2]
    gate.open_when(1)
    observations, *_, info = envs.recv()
    assert (observations.tolist(), info["env_id"].tolist()) == ([1], [1])


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda envs: envs.step([0]), ValueError),
        (lambda envs: envs.step([0, threading.Lock()]), TypeError),
        (lambda envs: envs.send([0, 0], env_id=[1, 1]), ValueError),
        (lambda envs: envs.send([0], env_id=[2]), ValueError),
        (lambda envs: envs.reset(seed=[1]), ValueError),
        (lambda envs: envs.reset(seed=[1, "2"]), TypeError),
        (lambda envs: envs.reset(seed=-1), ValueError),
        (lambda envs: envs.reset(options={"reset_mask": [True, True]}), TypeError),
        (lambda envs: envs.set_attr("steps", [1, 2, 3]), ValueError),
        (lambda envs: envs.set_attr("steps", [5, threading.Lock()]), TypeError),
        (lambda envs: envs.recv(), RuntimeError),
        (lambda envs: envs.get_attr("missing"), AttributeError),
        (lambda envs: envs.get_attr("_np_random"), AttributeError),
        (lambda envs: envs.call("get_wrapper_attr", "__dict__"), AttributeError),
        (lambda envs: envs.get_attr("lock"), envshard.EnvError),
    ],
)
def test_a_wrong_call_moves_no_env(pool, call, error):
    envs = puppets(pool, 2)
    envs.step([0, 0])
    with pytest.raises(error):
        call(envs)
    assert envs.step([0, 0])[0].tolist() == [2, 2]


def test_calls_at_the_wrong_time_say_so(pool):
    envs = pool.vector(2, kwargs={"id": "Puppet", "length": 1}, autoreset_mode="Disabled")
    with pytest.raises(envshard.EnvShardError, match="reset them"):
        envs.step([0, 0])
    envs.reset()
    envs.step([0, 0])
    with pytest.raises(envshard.EnvShardError, match="reset them"):
        envs.step([0, 0])
    envs.close()
    for call in (envs.reset, envs.render, envs.recv, lambda: envs.step([0, 0])):
        with pytest.raises(envshard.EnvShardError, match="closed"):
            call()


def test_an_env_that_raises_leaves_the_others_and_can_be_reset(pool):
    envs = puppets(pool, 3)
    envs.reset(seed=10)
    envs.step(["a", "b", "c"])
    with pytest.raises(
        envshard.EnvError, match=r"env 1 on local-\d raised.*told to fail"
    ) as caught:
        envs.step([0, ("fail",), 0])
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.env_id, error.seed, error.actions) == (1, 11, ["b", ("fail",)])
    assert "in fail" in error.remote_traceback
    with pytest.raises(envshard.EnvShardError, match="recv or reset"):
        envs.step([0, 0, 0])
    observations, _ = envs.reset(options={"reset_mask": np.array([False, True, False])})
    assert observations.tolist() == [2, 0, 2]
    assert envs.step([0, 0, 0])[0].tolist() == [3, 1, 3]


def test_an_env_that_cannot_be_made_frees_the_whole_vector(pool):
    gc.collect()
    with pytest.raises(envshard.EnvError, match="Nope") as first:
        pool.vector(3, kwargs=[{}, {"id": "Nope-v0"}, {}])
    with pytest.raises(ValueError, match="env 1 has other spaces") as second:
        pool.vector(2, kwargs=[{}, {"id": "Puppet"}])
    wait_until(lambda: not any(shard.used for shard in pool.shards))
    del first, second  # Their tracebacks kept the collector from freeing the slots for us.


class Owner:
    """Only the collector frees it, and then it closes, as the vectors of Gymnasium 1.2 do."""

    def __init__(self, envs):
        self.envs, self.cycle = envs, self

    def __del__(self):
        self.envs.close()


def test_a_vector_that_the_collector_closes_frees_its_slots(pool):
    Owner(puppets(pool, 2))
    gc.collect()
    wait_until(lambda: not any(shard.used for shard in pool.shards))


def test_the_collector_may_close_a_vector_at_any_point_of_another_call(pool):
    before = gc.get_threshold()
    try:
        for allocations in range(1, 200, 2):
            dropped = puppets(pool, 1)
            gc.collect(0)
            Owner(dropped)
            gc.set_threshold(gc.get_count()[0] + allocations)
            envs = puppets(pool, 8)
            gc.set_threshold(*before)
            envs.close()
    finally:
        gc.set_threshold(*before)
    gc.collect()
    wait_until(lambda: not any(shard.used for shard in pool.shards))


def test_a_value_that_cannot_travel_warns_once(pool):
    envs = puppets(pool, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        for _ in range(2):
            info = envs.step([("hold_lock",)] * 2)[4]
    assert [str(each.message).split()[0] for each in caught] == ["info['lock']"]
    assert "lock object" in info["lock"][0]
    assert info["fine"].tolist() == [1, 1]


def interrupt_at(gate):
    def interrupt():
        gate.wait_for(1)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()


def test_after_ctrl_c_no_call_gets_an_earlier_calls_reply(pool):
    envs, gate = puppets(pool, 2), Gate()
    interrupt_at(gate)
    with pytest.raises(KeyboardInterrupt):
        envs.step([gate.action, 0])
    gate.release()
    with pytest.raises(envshard.EnvShardError, match="recv or reset"):
        envs.step([0, 0])
    assert envs.get_attr("level") == (0, 0)
    assert envs.recv()[0].tolist() == [1, 1]
    interrupt_at(gate)
    with pytest.raises(KeyboardInterrupt):
        envs.call_on(0, *gate.action)
    gate.release()
    assert envs.step([0, 0])[0].tolist() == [2, 2]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_threads_share_a_pool(pool):
    def play(seed):
        with Twins(pool, 3, seed=seed) as twins:
            twins.step(100)
            return twins.episodes.sum()

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(play, range(4)))


def test_the_blocking_client_works_inside_a_running_loop(pool):
    async def notebook():
        return puppets(pool, 1).step([0])[0].tolist()

    assert asyncio.run(notebook()) == [1]


def test_an_env_that_prints_a_lot_never_blocks(pool):
    assert puppets(pool, 1).step([("shout",)])[0].tolist() == [1]


def test_ctrl_c_while_results_are_unpacked_loses_none(pool, monkeypatch):
    envs = puppets(pool, 2, merge_infos=False)
    take = envs._take
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(envs._results, "slots_are_rows", False)  # So Python unpacks them.
        patched.setattr(envs, "_take", lambda *a: signal.raise_signal(signal.SIGINT) or take(*a))
        envs.step([0, 0])
    assert envs.recv()[0].tolist() == [1, 1]
    assert envs.step([0, 0])[0].tolist() == [2, 2]


def test_ctrl_c_is_still_held_back_after_one_that_came_as_a_call_began(pool, monkeypatch):
    class Interrupting:
        """The handlers are compared with the last call's before any is held back."""

        def __call__(self, *_): ...

        def __eq__(self, _):
            del Interrupting.__eq__
            signal.raise_signal(signal.SIGINT)

    envs = puppets(pool, 2)
    before = signal.signal(signal.SIGUSR1, Interrupting())
    try:
        with pytest.raises(KeyboardInterrupt):
            envs.step([0, 0])
    finally:
        signal.signal(signal.SIGUSR1, before)
    test_ctrl_c_while_results_are_unpacked_loses_none(pool, monkeypatch)


def test_a_signal_handler_may_close_the_pool():
    with envshard.local("tests.support.envs:Puppet", shards=1) as own:
        env, gate = own.env(), Gate()
        env.reset()
        before = signal.signal(signal.SIGINT, lambda *_: (gate.release(), env.close(), own.close()))
        try:
            interrupt_at(gate)
            with pytest.raises(envshard.EnvShardError, match="closed"):
                env.step(gate.action)
        finally:
            signal.signal(signal.SIGINT, before)


def test_a_partial_reset_says_if_it_hides_another_envs_ending(pool):
    envs = pool.vector(2, kwargs={"id": "Puppet", "length": 1})
    envs.reset()
    with pytest.raises(envshard.EnvError):
        envs.step([("fail",), 0])
    with pytest.warns(RuntimeWarning, match="env 1 ended an episode"):
        envs.reset(options={"reset_mask": np.array([True, False])})


def test_a_result_does_not_wait_behind_an_env_that_is_known_to_be_slow(pool):
    envs, gate = puppets(pool, 6), Gate()
    pids = envs.reset()[1]["pid"]
    quick, slow = np.flatnonzero(pids == pids[0])
    envs.send([("sleep", 0.02)], env_id=[slow]), envs.recv()
    envs.send([0, gate.action], env_id=[quick, slow])
    assert envs.recv(1)[4]["env_id"] == [quick]
    gate.open_when(1)
    envs.recv()
