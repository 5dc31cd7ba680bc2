"""Many remote envs as one `VectorEnv`. Lockstep `step` is `send` and then `recv` of everything."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from msgspec.structs import replace

from envshard.core import requests
from envshard.core.slot import Inbox
from envshard.errors import EpisodeLost, ResetNeeded, UsageError
from envshard.sync import arguments, infos
from envshard.sync.held import Held, returned
from envshard.wire import batches, values
from envshard.wire import messages as m

Batch = tuple[Any, Any, Any, Any, dict[str, Any]]


class RemoteVectorEnv(VectorEnv[Any, Any, Any]):
    """A `gymnasium.vector.VectorEnv` whose envs run on shards. Made by `Pool.vector`."""

    def __init__(self, held: Held, autoreset_mode: AutoresetMode, on_lost: str) -> None:
        self._held, self._session, self._slots = held, held.session, held.slots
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
        self._same_step = autoreset_mode is AutoresetMode.SAME_STEP
        self._joiner = batches.Joiner(held.observation_space)
        self._merge_infos = infos.merge
        self._all = range(self.num_envs)
        self._observations: list[bytes] = [b""] * self.num_envs
        self._needs_reset = set(self._all)
        self._owed: set[int] = set()  # Sent, and not yet returned to the caller.
        self._inbox = Inbox()  # From the core.
        self._ready = Inbox()  # Whole outcomes, in the order in which they came.
        self._resetting: dict[int, m.Reset] = {}
        self._finals: dict[int, m.Result] = {}  # Last steps that wait for their same-step reset.
        self._lost: dict[int, EpisodeLost] = {}

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        seeds, envs = arguments.seeds(seed, self._all), list(self._all)
        if isinstance(options, dict) and "reset_mask" in options:
            options = dict(options)
            envs = arguments.masked(options.pop("reset_mask"), self.num_envs)
            if unseen := [i for i in self._all if not self._observations[i] and i not in envs]:
                raise ResetNeeded(
                    f"reset_mask leaves out envs {unseen[:8]}, which were never reset"
                )
        resets = {index: requests.reset(seeds[index], options) for index in envs}
        self._discard_owed()
        self._start_resets(resets)
        with self._session:
            self._await(len(envs), None)
        info = self._take(envs, envs, self.num_envs)[-1]
        return self._joiner.join(self._observations), info

    def step(self, actions: Any) -> Batch:
        encoded = self._check_step(actions, self._all)
        with self._session:
            self._start_steps(self._all, encoded)
            self._await(self.num_envs, None)
        rest = self._take(self._all, self._all, self.num_envs)
        return self._joiner.join(self._observations), *rest

    def async_reset(self, seed: Any = None, options: Any = None, env_id: Any = None) -> None:
        """Start resets, for `recv` to return. Lists hold one value for each of `env_id`."""
        envs = arguments.indices(env_id, self.num_envs)
        seeds, options = (
            arguments.seeds(seed, envs),
            arguments.per_env("options", options, len(envs)),
        )
        resets = {i: requests.reset(*given) for i, *given in zip(envs, seeds, options, strict=True)}
        self._check_idle(envs)
        self._start_resets(resets)

    def send(self, actions: Any, env_id: Any = None) -> None:
        """Start steps, for `recv` to return. `actions` has one row for each of `env_id`."""
        envs = arguments.indices(env_id, self.num_envs)
        encoded = self._check_step(actions, envs)
        with self._session:
            self._start_steps(envs, encoded)

    def recv(self, count: int | None = None, timeout: float | None = None) -> Batch:
        """The first `count` results, in order of their indices, which are in `info["env_id"]`."""
        self._held.check_open()
        if not self._owed:
            raise UsageError("nothing is in flight; call send or async_reset before recv")
        count = len(self._owed) if count is None else requests.check_count("count", count)
        if count > len(self._owed):
            raise ValueError(f"count is {count}, but only {len(self._owed)} envs are in flight")
        with self._session:
            self._await(count, timeout)
        if not self._ready:
            raise TimeoutError(
                f"none of {len(self._owed)} envs in flight answered in {timeout:g} s"
            )
        envs = sorted(islice(self._ready, count))
        rewards, terminated, truncated, info = self._take(envs, range(len(envs)), len(envs))
        observations = self._joiner.join([self._observations[index] for index in envs])
        return observations, rewards, terminated, truncated, {**info, "env_id": np.array(envs)}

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
        if stepping := self._owed.intersection(envs):

            def finished() -> bool:
                self._sort_inbox()
                return stepping <= self._ready.keys()

            with self._session:
                self._session.wait(finished)
        return tuple(map(returned, self._held.run(envs, request)))

    def _check_idle(self, envs: Sequence[int]) -> None:
        self._held.check_open()
        if self._owed and not self._owed.isdisjoint(envs):
            busy = sorted(self._owed.intersection(envs))[:8]
            raise UsageError(f"envs {busy} have a result that was not taken; call recv or reset")

    def _check_step(self, actions: Any, envs: Sequence[int]) -> list[bytes]:
        self._check_idle(envs)
        if self._needs_reset and not self._needs_reset.isdisjoint(envs):
            ended = sorted(self._needs_reset.intersection(envs))[:8]
            raise ResetNeeded(f"envs {ended} are not in an episode; reset them before step")
        encoded = batches.split(self.action_space, actions)
        if len(encoded) != len(envs):
            raise ValueError(f"got {len(encoded)} actions for {len(envs)} envs")
        m.check_fits("an action", max(encoded, key=len, default=b""))
        return encoded

    def _start_steps(self, envs: Sequence[int], actions: list[bytes]) -> None:
        slots = self._slots if envs is self._all else [self._slots[index] for index in envs]
        if self._held.interrupted:
            self._held.settle(slots)
        self._owed.update(envs)
        self._session.core.step(slots, actions, self._inbox, self._same_step)

    def _start_resets(self, resets: dict[int, m.Reset]) -> None:
        with self._session:
            self._held.settle([self._slots[index] for index in resets])
            self._owed.update(resets)
            self._needs_reset.difference_update(resets)
            self._resetting.update(resets)
            for index, request in resets.items():
                self._session.core.submit(self._slots[index], request, self._inbox)

    def _await(self, count: int, timeout: float | None) -> None:
        def enough() -> bool:
            if len(self._inbox) + len(self._ready) >= count or timeout is not None or self._finals:
                self._sort_inbox()
            return len(self._ready) >= count

        self._session.wait(enough, timeout)

    def _sort_inbox(self) -> None:
        inbox = self._inbox
        if not (self._same_step or self._resetting) and set(map(type, inbox.values())) <= {
            m.Result
        }:
            self._ready.update(inbox)
            inbox.clear()
            return
        while inbox:
            arrived = list(inbox.items())
            inbox.clear()
            for index, outcome in arrived:
                if (outcome := self._complete(index, outcome)) is not None:
                    self._ready[index] = outcome
        self._session.driver.flush()

    def _complete(self, index: int, outcome: Any) -> Any:
        """Returns the whole outcome, or None if it has to wait for a reset that this starts."""
        reset, final = self._resetting.pop(index, None), self._finals.pop(index, None)
        if isinstance(outcome, EpisodeLost) and not self._raises_on_loss:
            self._lost[index] = outcome
            if not reset:
                last = self._observations[index]
                outcome = m.Result(0, 0, last, 0.0, False, True, values.EMPTY_DICT, 0)
        elif isinstance(outcome, Exception):
            return outcome
        elif reset:
            return replace(final, restart=outcome) if final else outcome
        if not reset:
            if (
                not (self._same_step and (outcome.terminated or outcome.truncated))
                or outcome.restart
            ):
                return outcome
            reset, final = requests.reset(None, None), outcome
        self._resetting[index] = reset
        if final:
            self._finals[index] = final
        self._session.core.submit(self._slots[index], reset, self._inbox)
        return None

    def _discard_owed(self) -> None:
        """Let what is in flight finish. Only the observations are kept, for a partial reset."""
        self._held.check_open()
        if self._owed:
            with self._session:
                self._await(len(self._owed), None)
            for index, outcome in list(self._ready.items()):
                if isinstance(outcome, Exception):
                    self._drop_failure(index)
            self._take(list(self._owed), range(len(self._owed)), len(self._owed))

    def _drop_failure(self, index: int) -> Exception:
        self._owed.remove(index)
        self._needs_reset.add(index)
        self._lost.pop(index, None)
        error: Exception = self._ready.pop(index)
        return error

    def _take(
        self, envs: Sequence[int], rows: Sequence[int], width: int
    ) -> tuple[Any, Any, Any, dict[str, Any]]:
        """Hand over these envs' outcomes, with their infos at `rows` of `width`.

        If one failed, raise its error instead and keep the others for `recv`.
        """
        ready, observations, driver = self._ready, self._observations, self._session.driver
        results: list[m.Result] = [ready[index] for index in envs]
        if not set(map(type, results)) <= {m.Result}:
            raise self._drop_failure(next(i for i in envs if isinstance(ready[i], Exception)))
        self._owed.difference_update(envs)
        found: list[tuple[int, dict[str, Any]]] = []
        for index, row, result in zip(envs, rows, results, strict=True):
            del ready[index]
            if result.restart:
                final_obs, final_info = (
                    values.decode(result.observation),
                    driver.decode_info(result.info),
                )
                found.append((row, {"final_obs": final_obs, "final_info": final_info}))
                result = result.restart
            observations[index] = result.observation
            if result.info != values.EMPTY_DICT:
                found.append((row, driver.decode_info(result.info)))
        if self.autoreset_mode is AutoresetMode.DISABLED:
            ended = (
                i
                for i, each in zip(envs, results, strict=True)
                if each.terminated or each.truncated
            )
            self._needs_reset.update(ended)
        if self._lost:
            for index, row in zip(envs, rows, strict=True):
                if loss := self._lost.pop(index, None):
                    found.append((row, {"envshard_lost": True}))
                    driver.core.slots.warnings.append(f"{loss}; going on with a fresh env")
        driver.show_warnings()
        return (
            np.array([result.reward for result in results], np.float64),
            np.array([result.terminated for result in results], np.bool_),
            np.array([result.truncated for result in results], np.bool_),
            self._merge_infos(found, width) if found else {},
        )
