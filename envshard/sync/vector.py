"""Many remote envs as one `VectorEnv`. Lockstep `step` is `send` and then `recv` of everything."""

import warnings
from collections.abc import Callable, Collection, Sequence, Set
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_differing_spaces, batch_space
from msgspec.structs import replace

from envshard.client.steps import returned
from envshard.core import requests
from envshard.core.slots.state import Kind
from envshard.errors import EpisodeLost, ResetNeeded, UsageError
from envshard.formats import batches, checkpoints, columns
from envshard.formats.entries import Call, Reset
from envshard.sync import arguments, saved_rows
from envshard.sync.owned import OwnedSlots
from envshard.sync.results import Batch, Receipt, Results


class RemoteVectorEnv(VectorEnv[Any, Any, Any]):
    """A `gymnasium.vector.VectorEnv` whose envs run on shards. Made by `Pool.vector`."""

    def __init__(self, owned: OwnedSlots, settings: checkpoints.Vector) -> None:
        self._owned, self._owner, self._session = owned, owned.owner, owned.session
        self._results: Results = owned.owner.inbox
        self._all = list(owned.owner.slots)
        self.num_envs = self._count_rows(self._all)
        self.autoreset_mode = owned.owner.autoreset
        self.metadata = {**owned.details["metadata"], "autoreset_mode": self.autoreset_mode}
        self.render_mode = owned.details["render_mode"]
        self.wrapper_names: tuple[str, ...] = tuple(owned.details["wrappers"])
        self.single_observation_space = owned.observation_space
        self.single_action_space = owned.action_space
        self.observation_space = batch_space(owned.observation_space, self.num_envs)
        if settings.observation_mode == "different" and owned.owner.kind is Kind.VECTOR:
            self.observation_space = batch_differing_spaces(owned.observation_spaces)
        self.action_space = batch_space(owned.action_space, self.num_envs)
        self._splitter = batches.Splitter(self.action_space)
        space, count = owned.observation_space, self.num_envs
        self._reused = None if settings.copy else batches.new_reusable(space, count)
        self._joiner = batches.Joiner(space, self._reused)
        self._results.observations.bind = self._joiner.plan
        self._read_only = requests.check_names(settings.read_only)
        self._settings = replace(settings, rows=[], read_only=self._read_only)
        self._flights = owned.session.core.flights
        slots_are_rows = owned.owner.kind is Kind.VECTOR
        self._takes_array = slots_are_rows and self._splitter.takes_array
        self._results.slots_are_rows = slots_are_rows
        self._results.merges_infos = settings.merge_infos
        self._results.on_repr = owned.session.driver.report_repr
        self._loaded, self._warnings = owned.owner.actions, owned.session.core.slots.warnings
        self._receipts: list[Receipt] = []  # For results that are on their way to the caller.

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        if not isinstance(options, dict | None):
            raise TypeError(f"options must be a dict or None, not {options!r}")
        results, resets = self._results, self._resets(self._all, seed, options)
        spared = set(self._all) - resets.keys()
        self._discard_owed(spared)
        if unseen := sorted(index for index in spared if not results.observations.has(index)):
            raise ResetNeeded(f"reset_mask leaves out envs {unseen[:8]}, which were never reset")
        receipts = self._receipts = []
        try:
            with self._session:
                self._start_resets(resets)
                # The first failure ends the wait, since each further one may crash two more
                # workers.
                self._session.wait(lambda: results.are_all_ready() or bool(results.errors))
                observations, *_, info = self._take(sorted(results.ready), True, receipts)
            self._session.driver.show_warnings()
            return observations, info
        except BaseException as error:
            self._keep_for_recv(receipts, error)
            raise
        finally:
            self._receipts = []

    def step(self, actions: Any) -> Batch:
        outer = self._receipts  # A signal handler may step in the middle of a step.
        receipts = self._receipts = []
        try:
            batch = self._session.step(self._owner, self._all, actions, self._load, receipts)
            if batch is None:
                with self._session:
                    batch = self._take(self._all, True, receipts)
            if self._warnings:
                self._session.driver.show_warnings()
            return batch
        except BaseException as error:
            self._keep_for_recv(receipts, error)
            raise
        finally:
            self._receipts = outer

    def async_reset(self, seed: Any = None, options: Any = None, env_id: Any = None) -> None:
        """Start resets, for `recv` to return. Lists hold one value for each of `env_id`."""
        slots = self._slots_for(env_id)
        resets = self._resets(slots, seed, options)
        self._check_idle(slots)
        with self._session:
            self._start_resets(resets)

    def send(self, actions: Any, env_id: Any = None) -> None:
        """Start steps, for `recv` to return. `actions` has one row for each of `env_id`."""
        slots = self._slots_for(env_id)
        with self._session:
            self._load(slots, actions)
            self._flights.step(self._owner, slots)
            self._results.expect(slots)

    def recv(self, count: int | None = None, timeout: float | None = None) -> Batch:
        """The first `count` results, in order of their indices, which are in `info["env_id"]`."""
        self._owned.check_open()
        results, owed = self._results, self._count_rows(self._results.owed)
        if not owed:
            raise UsageError("nothing is in flight; call send or async_reset before recv")
        count = owed if count is None else requests.check_count("count", count)
        if count > owed:
            raise ValueError(f"count is {count}, but only {owed} envs are in flight")
        wanted = self._slots_with(count)
        receipts = self._receipts = []
        try:
            with self._session:
                self._session.wait(
                    lambda: len(results.ready) >= min(wanted, len(results.owed)), timeout
                )
                if results.owed and not results.ready:
                    raise TimeoutError(f"none of {owed} envs in flight answered in {timeout:g} s")
                slots = sorted(results.ready[:wanted])
                batch = self._take(slots, len(slots) == len(self._all), receipts)
            self._session.driver.show_warnings()
            rows = self._rows_of(slots)
            batch[4]["env_id"] = np.arange(len(rows)) if slots == self._all else np.array(rows)
            return batch
        except BaseException as error:
            self._keep_for_recv(receipts, error)
            raise
        finally:
            self._receipts = []

    def save(self) -> bytes:
        """A checkpoint, from which `Pool.restore` goes on exactly, in any process.

        Steps in flight are waited for. `recv` then gives their results, both on this vector and on
        a restored one.
        """
        return self._owned.save(
            lambda: replace(self._settings, rows=saved_rows.save(self._owner, self._receipts))
        )

    def discard(self) -> None:
        """Wait for whatever is in flight, and drop its results."""
        self._discard_owed(())

    def call_on(self, env_id: Any, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`call` on some envs only."""
        slots, call = self._slots_for(env_id), requests.call(name, args, kwargs, self._read_only)
        return self._call(slots, lambda _: call)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's attribute `name`, or what calling it returns."""
        return self.call_on(None, name, *args, **kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or a tuple holds one value for each env."""
        each = arguments.per_env("values", values, len(self._all))
        self._call(self._all, lambda i: requests.call("set_wrapper_attr", (name, each[i]), {}))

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
        self._results.hand_over([*self._results.owed])  # Ends a wait that a signal handler is in.
        self._owned.close()

    # Here each row is a slot. `SharedVectorEnv` overrides these seven for slots of many rows.

    def _slots_for(self, env_id: Any) -> list[int]:
        return self._all if env_id is None else arguments.indices(env_id, self.num_envs, self._all)

    def _rows_of(self, slots: list[int]) -> list[int]:
        return slots

    def _slots_with(self, count: int) -> int:
        return count

    def _count_rows(self, slots: Sequence[int] | Set[int]) -> int:
        return len(slots)

    def _resets(self, slots: list[int], seed: Any, options: Any) -> dict[int, Reset]:
        seeds = dict(zip(slots, arguments.seeds(seed, slots), strict=True))
        if isinstance(options, dict) and "reset_mask" in options and slots is self._all:
            options = dict(options)
            slots = arguments.masked(options.pop("reset_mask"), self.num_envs)
        each = arguments.per_env("options", options, len(slots))
        return {i: requests.reset(seeds[i], own) for i, own in zip(slots, each, strict=True)}

    def _actions(self, slots: list[int], actions: Any) -> columns.Column:
        return self._splitter.split(actions)

    def _batch(self, slots: list[int], whole: bool) -> Batch:
        """`slots` must be sorted. If `whole`, the batch has a row for every env."""
        results, rows = self._results, None if whole else slots
        observations = results.observations.whole() if whole else None
        if observations is None:
            observations = self._joiner.join(results.observations.get(rows), whole)
        return observations, *results.scores(rows), results.info(slots, whole)

    def _check_idle(self, slots: list[int]) -> None:
        self._owned.check_open()
        if (owed := self._results.owed) and not owed.isdisjoint(slots):
            busy = self._rows_of(sorted(owed & set(slots)))[:8]
            raise UsageError(f"envs {busy} have a result that was not taken; call recv or reset")

    def _load(self, slots: list[int], actions: Any) -> None:
        """Gives the owner these slots' actions. Call this inside the session, so that no signal
        handler replaces the actions, and Gymnasium does not mistake a handler's error for a bad
        action."""
        owner, loaded = self._owner, self._loaded
        if self._results.owed or owner.is_unsettled or not owner.slots:
            self._check_idle(slots)
            if owner.is_unsettled:
                self._owned.settle(slots)
                self._check_idle(slots)
        if not (self._takes_array and loaded.load_array(actions)):
            loaded.load(self._actions(slots, actions))
        if loaded.count != len(slots):
            raise ValueError(f"got {loaded.count} actions for {len(slots)} envs")

    def _start_resets(self, resets: dict[int, Reset]) -> None:
        self._owned.settle([*resets])
        self._flights.reset(self._owner, resets)
        self._results.expect([*resets])

    def _take(self, slots: list[int], whole: bool, receipts: list[Receipt]) -> Batch:
        """If a slot has failed, raises its error, and keeps the other results for `recv`."""
        results = self._results
        if len(results.ready) < len(slots) or not slots:
            self._owned.check_open()
            raise UsageError("a signal handler has taken the results that this call waited for")
        if results.errors and (failed := [index for index in slots if index in results.errors]):
            error = results.errors[failed[0]]
            receipts.append(results.receipt(failed[:1]))
            results.hand_over(failed[:1])
            raise error
        batch = self._batch(slots, whole)
        if results.losses:
            self._warn_of_losses(slots)
        receipts.append(results.receipt(slots))
        results.hand_over(slots)
        return batch

    def _keep_for_recv(self, receipts: list[Receipt], error: BaseException) -> None:
        """A signal handler may raise after results were taken, and before the caller has them."""
        for indices, notes in receipts:
            is_the_result = notes and notes[0].get(indices[0]) is error
            if not (is_the_result or isinstance(error, Warning) or self._session.driver.closed):
                with self._session:
                    self._results.take_back((indices, notes))

    def _call(self, slots: list[int], request: Callable[[int], Call]) -> tuple[Any, ...]:
        outcomes = self._owned.call(slots, request)
        for index, outcome in zip(slots, outcomes, strict=True):
            if loss := self._owner.slots[index].loss:  # The next step reports it too.
                if not self._owner.truncates or isinstance(outcome, Exception):
                    raise loss
                warnings.warn(f"{loss}; a fresh env answers", RuntimeWarning, stacklevel=3)
        return tuple(map(returned, outcomes))

    def _discard_owed(self, spared: Collection[int]) -> None:
        """Let what is in flight finish, before a reset. `spared` envs go on from where it ends."""
        self._owned.check_open()
        results, notes = self._results, self._session.core.slots.warnings
        if not results.owed:
            return
        with self._session:
            self._session.wait(results.are_all_ready)
            self._warn_of_losses(results.ready)
            _, terminated, truncated = results.scores(None)
            for index in results.ready:
                if error := results.errors.get(index):
                    if index in spared or isinstance(error, EpisodeLost):
                        notes.append(str(error))
                elif index in spared and (terminated[index] or truncated[index]):
                    notes.append(f"env {index} ended an episode in a step that recv did not take")
            results.hand_over(results.ready)

    def _warn_of_losses(self, slots: list[int]) -> None:
        for index in slots:
            if loss := self._results.losses.get(index):
                self._session.core.slots.warnings.append(f"{loss}; going on with a fresh env")
