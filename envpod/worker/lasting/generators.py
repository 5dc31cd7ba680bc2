"""Reads and sets the state of any of Python's and NumPy's generators, as plain values."""

import random
from typing import Any

import numpy as np

from envshard.formats import values

KINDS = random.Random, np.random.RandomState, np.random.Generator


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(values.checked_state(state))
    else:
        generator.bit_generator.state = values.checked_state(state)


def packed(state: Any) -> bytes:
    if type(state) is tuple:  # An array packs far quicker than its 625 numbers.
        state = state[0], np.array(state[1], np.uint32), state[2]
    return values.encode(state)


def unpacked(data: bytes) -> Any:
    state = values.decode(data)
    return (state[0], tuple(state[1].tolist()), state[2]) if type(state) is tuple else state


def made_from(state: Any) -> Any:
    if type(state) is tuple:
        set_state(made := random.Random(0), state)
        return made
    generator = values.generator_from(state)
    if "gauss" not in state:
        return generator
    set_state(legacy := np.random.RandomState(generator.bit_generator), state)
    return legacy


def seeded_state(like: Any, seed: int) -> Any:
    """A state of the same kind as `like`."""
    if type(like) is tuple:
        return random.Random(seed).getstate()
    return like | getattr(np.random, like["bit_generator"])(seed).state
