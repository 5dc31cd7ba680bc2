"""The state that decides how an env's next `reset` goes, so that another instance can repeat it."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from gymnasium.spaces import Space

from envpod.worker.envs.libraries.base import Env, Plain
from envpod.worker.lasting.module_state import ModuleState
from envpod.worker.patches.global_random import Streams
from envshard.formats import spaces, values
from envshard.formats.packing import GeneratorState


class _Start(msgspec.Struct, array_like=True):
    generators: list[bytes | tuple[bytes, bytes, int, int]]
    streams: bytes
    emulator: bytes | None
    modules: dict[str, bytes] = {}


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Start).decode


class StartingState:
    def __init__(self, env: Env, streams: Streams, modules: ModuleState) -> None:
        self._streams, self._modules = streams, modules if modules.generators else None
        self._core: Any = env.core if isinstance(env, Plain) else env.unwrapped
        found = {
            id(part): part
            for layer in (env, self._core)
            for name in ("observation_space", "action_space")
            for part in _walk(getattr(layer, name, None))
        }
        self._owners: list[Any] = list(found.values())
        if isinstance(getattr(self._core, "np_random", None), np.random.Generator):
            self._owners.append(self._core)
        # Each owner's generator as it was last seen, and its reader if it is of Gymnasium's kind.
        self._generators: list[Any] = [None] * len(self._owners)
        self._readers: list[GeneratorState | None] = [None] * len(self._owners)
        self._is_atari = hasattr(self._core, "ale") and hasattr(self._core, "clone_state")

    def save(self, seeded: bool) -> bytes:
        emulator = None
        if self._is_atari and not seeded:  # Sticky actions draw from the emulator's own generator.
            emulator = self._core.clone_state(include_rng=True).serialize()
        generators: list[Any] = []
        for at, owner in enumerate(self._owners):
            if (generator := owner.np_random) is not self._generators[at]:
                bits = generator.bit_generator
                is_usual = bits.state["bit_generator"] == "PCG64"
                self._generators[at] = generator
                self._readers[at] = GeneratorState(bits) if is_usual else None
            reader = self._readers[at]
            if reader is None:
                generators.append(values.encode(generator.bit_generator.state))
            else:
                generators.append(reader.read())
        if self._modules is not None:
            return _encode((generators, self._streams.save(), emulator, self._modules.save()))
        return _encode((generators, self._streams.save(), emulator))

    def restore(self, data: bytes) -> None:
        start = _decode(data)
        for owner, saved in zip(self._owners, start.generators, strict=True):
            # In place, since envs keep references to their generator.
            owner.np_random.bit_generator.state = _load(saved)
        self._streams.restore(start.streams)
        if self._modules is not None:
            self._modules.restore(start.modules)
        if start.emulator is not None:
            self._core.restore_state(type(self._core.clone_state())(start.emulator))


def _walk(space: Any) -> Iterator[Space[Any]]:
    if isinstance(space, Space):
        yield space
        for part in spaces.subspaces(space):
            yield from _walk(part)


def _load(saved: bytes | tuple[bytes, bytes, int, int]) -> Any:
    if isinstance(saved, bytes):
        return values.checked_state(values.decode(saved))
    words = {"state": int.from_bytes(saved[0]), "inc": int.from_bytes(saved[1])}
    return {"bit_generator": "PCG64", "state": words, "has_uint32": saved[2], "uinteger": saved[3]}
