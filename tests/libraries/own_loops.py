"""Plays three turns of each env in its library's own loop, and prints what a model would see.

It is a program, so that it has a shard's hash seed. Envs that cannot run offline are left out.
"""

import contextlib
import importlib
import json
import random
import sys

import numpy as np

MOVES = {
    "gem": [r"\boxed{1}", r"\boxed{1 1 1}", r"\boxed{2}"],
    "textarena": ["[1]", "[2]", "[0 1]"],
}


def offline():
    def refuse(*_, **__):
        raise OSError("this test downloads nothing")

    importlib.import_module("nltk").download = refuse


def seed_all(seed):
    random.seed(seed), np.random.seed(seed)


def gem_turns(name):
    from gem import make
    from gem.wrappers.observation_wrapper import ObservationWrapper

    env = ObservationWrapper(make(name), include_action=False, include_chat_template=False)
    seed_all(1)
    text, info = env.reset(seed=1)
    suffix = None
    for move in [*MOVES["gem"], None]:
        fresh = [env.obs_queue[-1][0], info.get("suffix", "") * (info.get("suffix") != suffix)]
        suffix = info.get("suffix")
        yield text, "\n".join(fresh)
        if move is None:
            return
        text, _, terminated, truncated, info = env.step(move)
        if terminated or truncated:
            return


def textarena_turns(name, players):
    env = importlib.import_module("textarena").make(name)
    seed_all(1)
    env.reset(num_players=players, seed=1)
    for move in [*MOVES["textarena"], None]:
        fresh = [each[1] for each in env.state.observations[env.state.current_player_id]]
        text = env.get_observation()[1]
        yield text if isinstance(text, str) else "\n".join(fresh), "\n".join(fresh)
        if move is None or env.step(move)[0]:
            return


def play_all(library, stride):
    """Each turn is the whole text that the library shows, and what its env has newly said."""
    registry = importlib.import_module(f"{library}.envs.registration").ENV_REGISTRY
    for name in [*registry][::stride]:
        if library == "gem" and not name.startswith(("game:", "rg:")):
            continue  # The others read data sets from a hub.
        for players in [None] if library == "gem" else range(1, 9):
            seed_all(0)
            try:
                turns = [*(textarena_turns(name, players) if players else gem_turns(name))]
            except AssertionError:
                continue
            except Exception:
                break
            yield name, players, turns
            break


def make(library, name=None, players=None):
    """For the shard. Constructors draw too, so they start from the same seed as above."""
    offline()
    seed_all(0)
    served = importlib.import_module(f"envpod.worker.envs.libraries.{library}")
    if library == "gem":
        return served.make(name or "game:Sudoku-v0-easy")
    return served.make(name or "GuessTheNumber-v0", players or 1)


if __name__ == "__main__":
    offline()
    with contextlib.redirect_stdout(sys.stderr):
        played = [*play_all(sys.argv[1], int(sys.argv[2]))]
    print(json.dumps(played))
