import asyncio
import gc
import random
from contextlib import AsyncExitStack

import pytest

import envshard
from envshard import aio
from tests.support.envs import ANY, Dice, Gate
from tests.support.shards import until
from tests.support.waiting import alone

PUPPET, DICE = {"id": "Puppet"}, {"id": "Dice"}


@pytest.fixture(scope="module")
def servers(module_shards):
    return [module_shards.start(ANY, "--slots", 8, "--client-kwargs", "*") for _ in range(2)]


@pytest.fixture
def run(servers):
    """Each test has a loop of its own, and must leave no slot held."""

    def run_test(test, pools=1, **arguments):
        async def main():
            async with AsyncExitStack() as stack:
                opening = aio.connect([each.url for each in servers], min_shards=2, **arguments)
                opened = [await opening for _ in range(pools)]
                for pool in opened:
                    stack.push_async_callback(pool.close)
                await test(*opened)
                await until(lambda: not any(each.metric("slots_used") for each in servers))

        asyncio.run(main())

    return run_test


def test_a_group_plays_a_game_on_global_generators_as_if_alone(run):
    async def test(pool):
        seed, order = 2**40 + 7, random.Random(0)
        async with (
            pool.group(8, seed=seed, kwargs=DICE) as group,
            pool.group(4, kwargs=DICE) as rest,
        ):
            assert [shard.used for shard in pool.shards] == [6, 6]
            seen = {episode: [episode.observation] for episode in (*group, *rest)}
            while playing := [episode for episode in seen if not episode.done]:
                episode = order.choice(playing)
                seen[episode].append((await episode.step("go"))[:2])
        assert [seen[each] for each in group] == [alone(seed, ["go"] * 6)] * 8
        assert [seen[each] for each in rest] == [alone(rest[0].seed, ["go"] * 6)] * 4

    run(test)


def test_a_vector_keeps_each_envs_global_generators_across_unseeded_resets(pool):
    envs = pool.vector(6, kwargs={**DICE, "length": 1})
    others = pool.vector(3, kwargs=DICE)
    seen = [envs.reset(seed=3)[0]]
    others.close()
    seen += [envs.step(["a"] * 6)[0], envs.step(["a"] * 6)[0]]
    for index in range(6):
        first, (second, _) = alone(3 + index, ["a"])
        assert [each[index] for each in seen] == [first, second, Dice().reset()[0]]


def test_a_fork_goes_its_own_way(run):
    async def test(pool):
        async with pool.episode(seed=1, kwargs=DICE) as parent:
            await parent.step("a")
            async with parent.fork() as branch:
                assert (branch.observation, branch.seed) == (parent.observation, 1)
                await branch.step("b")
                assert (await branch.step("c"))[:2] == alone(1, "abc")[-1]
            assert (await parent.step("z"))[:2] == alone(1, "az")[-1]

    run(test)


def test_a_fork_or_a_group_that_would_not_be_exact_raises(run):
    async def test(pool):
        async with pool.episode(kwargs={"id": "Entropy"}) as parent:
            await parent.step(0)
            with pytest.raises(envshard.EpisodeLost, match="not exact"):
                await parent.fork()
            assert (await parent.step(0))[0] == 2
        with pytest.raises(envshard.EnvError, match="began differently"):
            await pool.group(2, kwargs={"id": "Unseedable"})

    run(test)


def test_2000_episodes_pass_through_16_slots_while_a_third_are_cancelled(run):
    async def test(pool):
        rng, finished = random.Random(0), []

        async def play(number):
            task, moment = asyncio.current_task(), rng.randrange(5) if number % 3 == 0 else None
            if moment == 0:
                asyncio.get_running_loop().call_later(rng.random() * 0.3, task.cancel)
            async with pool.episode(kwargs={**PUPPET, "length": 4}) as episode:
                for step in range(1, 5):
                    if moment == step:
                        asyncio.get_running_loop().call_soon(task.cancel)
                    assert (await episode.step(0))[0] == step
            finished.append(number)

        ends = await asyncio.gather(*map(play, range(2000)), return_exceptions=True)
        assert all(end is None or isinstance(end, asyncio.CancelledError) for end in ends)
        assert set(finished) >= {number for number in range(2000) if number % 3}
        assert len(finished) < 1500

    run(test)


def test_a_group_larger_than_the_pool_is_refused_with_the_numbers(run):
    async def test(pool):
        with pytest.raises(envshard.CapacityError, match=r"17 cannot fit .* 16 slots on 2 shards"):
            await pool.group(17)

    run(test)


def test_groups_of_several_trainers_never_deadlock(run):
    async def test(*pools):
        async def play(pool):
            async with pool.group(11, kwargs=PUPPET) as group:
                return len(await asyncio.gather(*(each.step(0) for each in group)))

        assert await asyncio.gather(*(play(pool) for pool in pools * 10)) == [11] * 30

    run(test, pools=3)


def test_waiting_is_in_order_and_bounded(run):
    async def test(pool):
        started = []

        async def wait(name, count):
            async with pool.group(count, kwargs=PUPPET):
                started.append(name)

        async with pool.group(15, kwargs=PUPPET):
            with pytest.raises(envshard.CapacityError, match="2 slots wanted, 1 free"):
                await pool.group(2, kwargs=PUPPET)
            waits = asyncio.gather(wait("large", 16), wait("small", 1))
            await asyncio.sleep(0)
        await waits
        assert started == ["large", "small"]

    run(test, wait_timeout=2)


def test_a_busy_trainer_does_not_starve_another(run):
    async def test(busy, other):
        async def churn():
            while True:
                async with busy.episode(kwargs=PUPPET) as episode:
                    await episode.step(0)

        tasks = [asyncio.create_task(churn()) for _ in range(64)]
        await until(lambda: sum(shard.used for shard in busy.shards) == 16)
        async with other.group(12, kwargs=PUPPET) as group:
            assert len(group) == 12
        for task in tasks:
            task.cancel()

    run(test, pools=2, wait_timeout=60)


def test_episodes_avoid_another_trainers_load(run, servers):
    async def test(pool):
        async with aio.connect(servers[0].url) as other, other.group(5, kwargs=PUPPET):
            await until(lambda: pool.shards[0].used == 5)
            episodes = [await pool.episode(kwargs=PUPPET) for _ in range(5)]
            assert [shard.used for shard in pool.shards] == [5, 5]
        del episodes  # Dropped unclosed.
        gc.collect()

    run(test)


def test_a_big_vector_does_not_starve_an_episode(run, servers):
    async def test(pool):
        gate = Gate()
        with envshard.connect(servers[0].url) as blocking:
            envs = blocking.vector(3, kwargs=PUPPET)
            envs.reset()
            async with aio.connect(servers[0].url) as own, own.episode(kwargs=PUPPET) as episode:
                envs.send([("sleep", 0.2), ("sleep", 0.2), gate.action])
                assert (await episode.step(0))[0] == 1  # While the vector's step cannot end.
            gate.open_when(1)
            envs.recv()

    run(test)


def test_each_episode_starts_as_on_a_new_instance_also_after_an_error(servers):
    async def main():
        kwargs = {**PUPPET, "length": 99}
        async with aio.connect(servers[0].url) as pool:
            for _ in range(2):
                async with pool.episode(kwargs=kwargs) as episode:
                    assert episode.info["resets"] == 1
            episode = await pool.episode(seed=5, kwargs=kwargs)
            with pytest.raises(envshard.EnvError, match="told to fail") as caught:
                await episode.step(("fail",))
            assert (caught.value.seed, caught.value.actions) == (5, [("fail",)])
            assert (await pool.episode(kwargs=kwargs)).info["resets"] == 1

    asyncio.run(main())


def test_a_cancelled_step_counts_and_its_reply_reaches_no_other_call(run):
    async def test(pool):
        gate = Gate()
        async with pool.episode(kwargs={**PUPPET, "length": 2}) as episode:
            slow = asyncio.create_task(episode.step(gate.action))
            await asyncio.to_thread(gate.wait_for, 1)
            with pytest.raises(envshard.EnvShardError, match="in a step already"):
                await episode.step(0)
            slow.cancel()
            gate.release()
            assert (await episode.step(0))[0] == 2
            assert not any(shard.used for shard in pool.shards)
            with pytest.raises(envshard.EnvShardError, match="is over"):
                await episode.step(0)

    run(test)


def test_an_opentinker_game_gets_only_the_callers_own_seed(run):
    async def test(pool):
        game = {"id": "GuessingGame"}
        async with pool.episode(options={"secret": 4}, kwargs=game) as episode:
            assert episode.observation == "Guess."
            assert episode.info["system_prompt"] == "Play with ['secret']."
            assert (await episode.step("4"))[:4] == ("right", 1.0, True, False)
        async with pool.episode(seed=1, kwargs=game) as episode:
            assert episode.info["system_prompt"] == "Play with ['seed']."

    run(test)


def test_a_pool_belongs_to_its_loop():
    async def open_pool():
        return await aio.local("CartPole-v1", shards=1)

    async def use(pool):
        with pytest.raises(envshard.EnvShardError, match="loop that opened it"):
            await pool.episode()
        await pool.close()

    asyncio.run(use(asyncio.run(open_pool())))
