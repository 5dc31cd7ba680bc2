"""A signal handler may raise at any moment, or use the pool."""

import itertools
import os
import random
import signal
import sys
import threading
from contextlib import closing, contextmanager, suppress

import numpy as np
import pytest

import envshard
from tests.support.envs import Gate


class Alarm(Exception):
    pass


def ring(*_):
    raise Alarm


@contextmanager
def handling(handler, number=signal.SIGUSR1):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@pytest.fixture(scope="module")
def pool():
    with envshard.local("tests.support.envs:Puppet", shards=2) as opened:
        yield opened


@contextmanager
def signal_at_call(count):
    """Python runs handlers where a function begins or a C function returns. This picks one."""
    calls = itertools.count()

    def on_event(frame, event, _):
        is_ours = frame.f_globals["__name__"] in (__name__, "contextlib")
        if event in ("call", "c_return") and not is_ours and next(calls) == count:
            sys.setprofile(None)
            signal.getsignal(signal.SIGUSR1)(signal.SIGUSR1, frame)

    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_wherever_a_handler_raises_the_envs_have_not_moved_or_recv_has_the_results(pool):
    envs, outcomes, seen = pool.vector(4), set(), 0
    envs.reset()
    with handling(ring):
        for count in random.Random(0).sample(range(500), 500):
            batch = None
            try:
                with signal_at_call(count):
                    batch = envs.step([0] * 4)
                outcomes.add("returned")
            except Alarm:
                try:
                    batch = batch or envs.recv()
                    outcomes.add("received")
                except RuntimeError:
                    outcomes.add("not moved")
            seen += batch is not None
            assert batch is None or batch[0].tolist() == [seen] * 4
            assert envs.get_attr("steps") == (seen,) * 4
            assert signal.getsignal(signal.SIGUSR1) is ring
    assert outcomes == {"returned", "received", "not moved"}
    envs.close()


@contextmanager
def signalled_in_step(handler):
    """Gives an action that holds its env until the handler has begun."""
    gate = Gate()

    def send():
        gate.wait_for(1)
        os.kill(os.getpid(), signal.SIGUSR1)

    def handle(*_):
        gate.release()
        handler()

    with handling(handle):
        threading.Thread(target=send, daemon=True).start()
        yield gate


def test_a_handler_can_read_and_save_a_vector_that_is_in_a_step(pool):
    envs, got = pool.vector(2), []
    envs.reset()
    with signalled_in_step(lambda: got.extend([envs.get_attr("steps"), envs.save()])) as gate:
        assert envs.step([gate.action, 0])[0].tolist() == [1, 1]
    assert got[0] == (1, 1)
    gate.open_when(1)  # For the replay.
    restored = pool.restore(got[1])
    assert np.array_equal(restored.recv()[0], [1, 1])


@pytest.mark.parametrize(
    ("method", "words"), [("close", "closed"), ("recv", "a signal handler has taken")]
)
def test_a_step_whose_results_a_handler_took_says_so(pool, method, words):
    envs = pool.vector(1)
    envs.reset()
    with signalled_in_step(getattr(envs, method)) as gate, pytest.raises(RuntimeError, match=words):
        envs.step([gate.action])


def test_a_single_env_says_that_it_cannot_be_saved_in_a_step(pool):
    env = pool.env()
    env.reset()
    with signalled_in_step(env.save) as gate, pytest.raises(RuntimeError, match="set a flag"):
        env.step(gate.action)


def test_a_handler_that_a_handler_sets_stays(pool):
    envs = pool.vector(1)
    envs.reset()
    with signalled_in_step(lambda: signal.signal(signal.SIGUSR1, signal.SIG_IGN)) as gate:
        envs.step([gate.action])
        assert signal.getsignal(signal.SIGUSR1) is signal.SIG_IGN


def test_wherever_a_handler_saves_the_checkpoint_is_from_before_the_step_or_has_its_results(pool):
    envs, saved, outcomes = pool.vector(2), [], set()
    with handling(lambda *_: saved.append(envs.save())):
        for count in range(400):
            envs.reset()
            with signal_at_call(count):
                envs.step([0, 0])
            while saved:
                with closing(pool.restore(saved.pop())) as restored:
                    if has_moved := restored.get_attr("steps") == (1, 1):
                        assert restored.recv()[0].tolist() == [1, 1]
                    outcomes.add(has_moved)
    assert outcomes == {False, True}


def test_wherever_a_handler_steps_the_same_vector_no_step_takes_the_others_actions():
    with envshard.local("tests.support.envs:Recorder", shards=1) as own:
        envs, lengths = own.vector(2), set()

        def step_too(*_):
            with suppress(RuntimeError):  # The other step is in flight.
                envs.step(np.array([2, 2]))

        with handling(step_too):
            for count in range(300):
                envs.reset()
                envs.step(np.array([0, 0]))
                with signal_at_call(count):
                    envs.step(np.array([1, 1]))
                for actions in envs.get_attr("actions"):
                    assert sorted(actions) in ([0, 1], [0, 1, 2])
                    lengths.add(len(actions))
    assert lengths == {2, 3}
