import asyncio
import random

import gem
import pytest
import reasoning_gym
import skyrl_gym
import textarena

import envshard
from envshard import aio

MOVES = {
    "GuessTheNumber-v0": [f"[{number}]" for number in range(1, 21)],
    "Sudoku-v0": ["[1 1 1]", "[2 2 2]", "[3 3 3]", "pass", "pass"],
    "TicTacToe-v0": ["[0]", "[3]", "[1]", "[4]", "[2]"],
}


@pytest.mark.parametrize("snapshots", ["never", "step"])
@pytest.mark.parametrize("name", MOVES)
def test_textarena(compare, name, snapshots):
    players = 2 if name == "TicTacToe-v0" else 1

    def direct(seed):
        game = textarena.make(name)
        game.reset(num_players=players, seed=seed)
        yield None, game.get_observation()[1]
        for move in MOVES[name]:
            done, _ = game.step(move)
            text = game.get_observation()[1]
            rewards = game.close()[0] if done else {0: 0.0, 1: 0.0}
            yield move, text, rewards if players > 1 else float(rewards[0]), done
            if done:
                return

    compare(f"textarena:{name}", direct, kwargs={"num_players": players}, snapshots=snapshots)


def test_a_two_player_game_is_played_against_itself():
    async def main():
        async with aio.local("textarena:TicTacToe-v0", shards=1, kwargs={"num_players": 2}) as pool:
            for _ in range(2):  # The second is on the same instance, and must not show the first.
                async with pool.episode(seed=0) as episode:
                    assert "placed" not in episode.observation
                    players = []
                    for move in MOVES["TicTacToe-v0"]:
                        players.append(episode.info["player"])
                        reward = (await episode.step(move))[1]
                    assert (players, reward, episode.done) == ([0, 1, 0, 1, 0], {0: 1, 1: -1}, True)

    asyncio.run(main())


@pytest.mark.parametrize("name", ["game:GuessTheNumber-v0-easy", "rg:leg_counting"])
def test_gem(compare, name):
    def direct(seed):
        env = gem.make(name)
        yield None, env.reset(seed=seed)[0]
        for number in range(1, 99):
            text, reward, *flags, _ = env.step(move := f"\\boxed{{{number}}}")
            yield move, text, float(reward), any(flags)
            if any(flags):
                return

    compare(f"gem:{name}", direct)


def test_gems_instances_are_not_reused():
    async def main():
        async with aio.local("gem:rg:leg_counting", shards=1, kwargs={"size": 2}) as pool:
            seen = set()
            for _ in range(5):
                async with pool.episode(seed=1) as episode:
                    seen.add(episode.observation)
            assert len(seen) == 1

    asyncio.run(main())


@pytest.mark.parametrize("name", ["leg_counting", "basic_arithmetic"])
def test_reasoning_gym(compare, name):
    dataset = reasoning_gym.create_dataset(name, size=9, seed=4)

    def direct(seed):
        row = dataset[seed + 3]
        answer = row["answer"] if seed == 2 else "no idea"
        yield row if seed == 2 else {"index": seed + 3}, row["question"]
        yield answer, "", float(dataset.score_answer(answer, row)), True

    compare(f"reasoning_gym:{name}", direct, kwargs={"size": 9, "seed": 4})


@pytest.mark.parametrize("name", ["gsm8k", "gsm8k_multi_turn"])
def test_skyrl_gym(compare, name):
    def direct(seed):
        answer = str(random.Random(seed).randrange(99))
        prompt = [{"role": "user", "content": f"Say {answer}."}]
        row = {"prompt": prompt, "reward_spec": {"ground_truth": answer}, "max_turns": 3}
        env = skyrl_gym.make(name, env_config={}, extras=row)
        yield row, env.init(prompt)[0]
        for reply in ["#### 100"] * (name != "gsm8k") + [f"#### {answer}"]:
            result = env.step(reply)
            yield reply, result["observations"], float(result["reward"]), result["done"]

    compare(f"skyrl_gym:{name}", direct)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ("textarena:Nope-v0", "Nope-v0 not found"),
        ("textarena:TicTacToe-v0", "set num_players"),
        ("gem:game:Nope", "game:Nope not found"),
        ("skyrl_gym:nope", "nope"),
        ("reasoning_gym:nope", "'nope' not registered"),
    ],
)
def test_a_wrong_name_is_refused_at_the_start(env, words):
    with pytest.raises(envshard.EnvError, match=words):
        envshard.local(env, shards=1)
