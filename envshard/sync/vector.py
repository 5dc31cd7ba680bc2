"""Many remote envs as one `VectorEnv`. Lockstep `step` is `send` and then `recv` of everything."""

import warnings
from collections.abc import Callable, Collection, Sequence
from itertools import compress, islice
from operator import or_
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from msgspec.structs import replace

from envshard.core import requests
from envshard.core.convoy import Columns
from envshard.errors import EpisodeLost, ResetNeeded, UsageError
from envshard.sync import arguments, infos
from envshard.sync.flight import Flight
from envshard.sync.held import Held, returned
from envshard.wire import batches, values
from envshard.wire import messages as m

Batch = tuple[Any, Any, Any, Any, dict[str, Any]]

_FLOAT, _BOOL = np.dtype(np.float64), np.dtype(np.bool_)


class RemoteVectorEnv(VectorEnv[Any, Any, Any]):
    """A `gymnasium.vector.VectorEnv` whose envs run on shards. Made by `Pool.vector`."""

    def __init__(self, held: Held, autoreset_mode: AutoresetMode, on_lost: str) -> None:
        self._held, self._session = held, held.session
        self.num_envs = len(held.slots)
        self.autoreset_mode = autoreset_mode
        self.metadata = {**held.details["metadata"], "autoreset_mode": autoreset_mode}
        self.render_mode = held.details["render_mode"]
        self.wrapper_names: tuple[str, ...] = tuple(held.details["wrappers"])
        self.single_observation_space = held.observation_space
        self.single_action_space = held.action_space
        self.observation_space = batch_space(held.observation_space, self.num_envs)
        self.action_space = batch_space(held.action_space, self.num_envs)
        self._raises_on_loss = on_lost == "raise"
        self._resets_by_hand = autoreset_mode is AutoresetMode.DISABLED
        self._flight = Flight(held, autoreset_mode is AutoresetMode.SAME_STEP, self._raises_on_loss)
        self._splitter = batches.Splitter(self.action_space)
        self._joiner = batches.Joiner(held.observation_space)
        self._merge_infos = infos.merge
        self._all = range(self.num_envs)
        self._needs_reset = set(self._all)

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        flight, seeds, envs = self._flight, arguments.seeds(seed, self._all), list(self._all)
        if isinstance(options, dict) and "reset_mask" in options:
            options = dict(options)
            envs = arguments.masked(options.pop("reset_mask"), self.num_envs)
        resets = {index: requests.reset(seeds[index], options) for index in envs}
        self._discard_owed(spared=set(self._all) - resets.keys())
        if unseen := [i for i in self._all if not flight.observations[i] and i not in resets]:
            raise ResetNeeded(f"reset_mask leaves out envs {unseen[:8]}, which were never reset")
        with self._session:
            self._needs_reset.difference_update(envs)
            flight.reset(resets)
            flight.wait_for_resets()
            observations, *_, info = self._take(sorted(flight.ready), whole=True)
        self._session.driver.show_warnings()
        return observations, info

    def step(self, actions: Any) -> Batch:
        encoded = self._check_step(actions, self._all)
        with self._session:
            self._flight.step(self._all, encoded)
            self._flight.wait_for_all()
            batch = self._take(self._all, whole=True)
        self._session.driver.show_warnings()
        return batch

    def async_reset(self, seed: Any = None, options: Any = None, env_id: Any = None) -> None:
        """Start resets, for `recv` to return. Lists hold one value for each of `env_id`."""
        envs = arguments.indices(env_id, self.num_envs)
        seeds, each = arguments.seeds(seed, envs), arguments.per_env("options", options, len(envs))
        resets = {i: requests.reset(*given) for i, *given in zip(envs, seeds, each, strict=True)}
        self._check_idle(envs)
        with self._session:
            self._flight.reset(resets)
            self._needs_reset.difference_update(envs)

    def send(self, actions: Any, env_id: Any = None) -> None:
        """Start steps, for `recv` to return. `actions` has one row for each of `env_id`."""
        envs = arguments.indices(env_id, self.num_envs)
        encoded = self._check_step(actions, envs)
        with self._session:
            self._flight.step(envs, encoded)

    def recv(self, count: int | None = None, timeout: float | None = None) -> Batch:
        """The first `count` results, in order of their indices, which are in `info["env_id"]`."""
        self._held.check_open()
        flight, owed = self._flight, len(self._flight.owed)
        if not owed:
            raise UsageError("nothing is in flight; call send or async_reset before recv")
        count = owed if count is None else requests.check_count("count", count)
        if count > owed:
            raise ValueError(f"count is {count}, but only {owed} envs are in flight")
        with self._session:
            if count == owed and timeout is None:
                flight.wait_for_all()
                envs = sorted(flight.owed)
            else:
                flight.wait(count, timeout)
                envs = sorted(islice(flight.ready, count))
            if not envs:
                raise TimeoutError(f"none of {owed} envs in flight answered in {timeout:g} s")
            batch = self._take(envs, whole=False)
        self._session.driver.show_warnings()
        batch[4]["env_id"] = np.array(envs)
        return batch

    def call_on(self, env_id: Any, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`call` on some envs only."""
        envs, call = arguments.indices(env_id, self.num_envs), requests.call(name, args, kwargs)
        return self._run(envs, lambda _: replace(call))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's attribute `name`, or what calling it returns."""
        return self.call_on(None, name, *args, **kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or a tuple holds one value for each env."""
        each = arguments.per_env("values", values, self.num_envs)
        self._run(self._all, lambda i: requests.call("set_wrapper_attr", (name, each[i]), {}))

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """Copies of the envs' generators."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    def close_extras(self, **kwargs: Any) -> None:
        self._held.close()

    def _run(self, envs: Sequence[int], request: Callable[[int], m.Call]) -> tuple[Any, ...]:
        with self._session:
            self._flight.wait_for(envs)
        outcomes = self._held.run(envs, request)
        for index, outcome in zip(envs, outcomes, strict=True):
            if loss := self._held.slots[index].loss:  # The next step reports it too.
                if self._raises_on_loss or isinstance(outcome, Exception):
                    raise loss
                warnings.warn(f"{loss}; a fresh env answers", RuntimeWarning, stacklevel=3)
        return tuple(map(returned, outcomes))

    def _check_idle(self, envs: Sequence[int]) -> None:
        self._held.check_open()
        if (owed := self._flight.owed) and not owed.isdisjoint(envs):
            busy = sorted(owed.intersection(envs))[:8]
            raise UsageError(f"envs {busy} have a result that was not taken; call recv or reset")

    def _check_step(self, actions: Any, envs: Sequence[int]) -> list[bytes]:
        self._check_idle(envs)
        if self._needs_reset and not self._needs_reset.isdisjoint(envs):
            ended = sorted(self._needs_reset.intersection(envs))[:8]
            raise ResetNeeded(f"envs {ended} are not in an episode; reset them before step")
        encoded = self._splitter.split(actions)
        if len(encoded) != len(envs):
            raise ValueError(f"got {len(encoded)} actions for {len(envs)} envs")
        return encoded

    def _discard_owed(self, spared: Collection[int] = ()) -> None:
        """Let what is in flight finish, before a reset. `spared` envs go on from where it ends."""
        self._held.check_open()
        flight, notes = self._flight, self._session.core.slots.warnings
        if not flight.owed:
            return
        with self._session:
            flight.wait(len(flight.owed))
            notes += (f"{loss}; going on with a fresh env" for loss in flight.lost.values())
            for index, outcome in flight.ready.items():
                if isinstance(outcome, Exception):
                    self._needs_reset.add(index)
                    notes += [str(outcome)] * (index in spared or isinstance(outcome, EpisodeLost))
                    continue
                flight.observations[index] = (outcome.restart or outcome).observation
                if index in spared and (outcome.terminated or outcome.truncated):
                    notes.append(f"env {index} ended an episode in a step that recv did not take")
                    self._needs_reset.update([index] * self._resets_by_hand)
            flight.hand_over(list(flight.owed))

    def _take(self, envs: Sequence[int], whole: bool) -> Batch:
        """These envs' outcomes, in rows of their own or, if `whole`, among those of all envs.

        If one failed, its error is raised instead and the others are kept for `recv`.
        """
        flight = self._flight
        if (columns := flight.columns(envs)) is None:
            failed = next(i for i in envs if isinstance(flight.ready[i], Exception))
            error: Exception = flight.ready[failed]
            flight.hand_over([failed])
            self._needs_reset.add(failed)
            raise error
        observations, rewards, terminated, truncated, encoded_infos, restarts = columns
        info, restarted = {}, any(restarts)
        if restarted or flight.lost or encoded_infos.count(values.EMPTY_DICT) < len(envs):
            info = self._infos(envs, columns, whole)
        if restarted:
            pairs = zip(restarts, observations, strict=True)
            observations = [restart.observation if restart else last for restart, last in pairs]
        latest = list(observations)
        if len(envs) < self.num_envs:
            latest = flight.observations.copy() if whole else flight.observations
            for index, observation in zip(envs, observations, strict=True):
                latest[index] = observation
        batch = (
            self._joiner.join(latest if whole else observations),
            np.fromiter(rewards, _FLOAT, len(envs)),
            np.frombuffer(bytearray(terminated), _BOOL),
            np.frombuffer(bytearray(truncated), _BOOL),
            info,
        )
        self._session.allow_interrupt()  # Up to here, `recv` can still give all of this again.
        flight.observations = latest
        flight.hand_over(envs)
        if self._resets_by_hand:
            self._needs_reset.update(compress(envs, map(or_, terminated, truncated)))
        return batch

    def _infos(self, envs: Sequence[int], columns: Columns, whole: bool) -> dict[str, Any]:
        driver, lost = self._session.driver, self._flight.lost
        found: list[tuple[int, dict[str, Any]]] = []
        observations, *_, encoded_infos, restarts = columns
        for position, index in enumerate(envs):
            row, info = index if whole else position, encoded_infos[position]
            if restart := restarts[position]:
                last = values.decode(observations[position])
                found.append((row, {"final_obs": last, "final_info": driver.decode_info(info)}))
                info = restart.info
            if info != values.EMPTY_DICT:
                found.append((row, driver.decode_info(info)))
            if index in lost:
                found.append((row, {"envshard_lost": True}))
                driver.core.slots.warnings.append(f"{lost[index]}; going on with a fresh env")
        return self._merge_infos(found, self.num_envs if whole else len(envs))
